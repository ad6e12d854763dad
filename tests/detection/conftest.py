import pytest

from tests.detection import scenes
from tests.support import Project


@pytest.fixture(scope="session")
def detect(tmp_path_factory):
    """The config of a tiny detector."""
    return scenes.put(tmp_path_factory.mktemp("config") / "detect.yaml", scenes.CONFIG)


@pytest.fixture(scope="session")
def boxes(tmp_path_factory):
    return scenes.write(tmp_path_factory.mktemp("boxes"), "coco", train=32, val=12)


@pytest.fixture
def project(detect, boxes, tmp_path):
    return Project(detect, boxes, tmp_path / "output")


@pytest.fixture(scope="session")
def detector(detect, boxes, tmp_path_factory):
    """A checkpoint that finds most rectangles, but not exactly."""
    done = Project(detect, boxes, tmp_path_factory.mktemp("detector"))
    done.train("--epochs", 20, opts=["TRAIN.EVAL_FREQ", 20]).ok()
    return done.folder() / "last.pth"
