import importlib
import os
import sys

# Tests run side by side, and never use the network.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
if not os.path.exists("/sys/class/net/lo"):
    del os.environ["GLOO_SOCKET_IFNAME"]

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support import STANDINS, TINY, Project, write_classes  # noqa: E402


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """48 training and 101 validation images in three classes. Do not change them."""
    folder = tmp_path_factory.mktemp("images")
    write_classes(folder / "train", 48)
    write_classes(folder / "val", 101, seed=1)
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "tiny.yaml"
    path.write_text(TINY)
    return path


@pytest.fixture
def project(tiny, images, tmp_path):
    return Project(tiny, images, tmp_path / "output")


@pytest.fixture(scope="session")
def finished(tiny, images, tmp_path_factory):
    """A run that has learned its three colours. Do not change it."""
    done = Project(tiny, images, tmp_path_factory.mktemp("finished"))
    done.train(opts=["TRAIN.EPOCHS", 6, "AUG.AUTO_AUGMENT", "none"]).ok()
    return done


@pytest.fixture(scope="session")
def best(finished):
    return finished.folder() / "best.pth"


@pytest.fixture
def poptorch(monkeypatch):
    """The stand-in for PopTorch, importable during this test only."""
    monkeypatch.syspath_prepend(str(STANDINS / "ipu"))
    yield importlib.import_module("poptorch")
    for name in [name for name in sys.modules if name.startswith("poptorch")]:
        del sys.modules[name]
