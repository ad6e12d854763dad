import gc
import importlib
import os
import shutil
import sys
from unittest import mock

# Tests run side by side, and never use the network.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", MLFLOW_DISABLE_TELEMETRY="true")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
if not os.path.exists("/sys/class/net/lo"):
    del os.environ["GLOO_SOCKET_IFNAME"]

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support import STANDINS, TINY, Project, write_classes  # noqa: E402


def pytest_collection_finish():
    gc.freeze()  # so that no full collection walks through what torch and transformers imported


@pytest.fixture(autouse=True)
def no_fsync(request):
    """Only the tests of faults wait for the disk."""
    if "faults" in request.node.nodeid.partition("::")[0]:
        yield
    else:
        with mock.patch("os.fsync", lambda descriptor: None):
            yield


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
def reference_runs():
    """The folder of each run that `reference` has trained, by its arguments."""
    return {}


@pytest.fixture
def reference(project, tiny, images, reference_runs, tmp_path_factory):
    """A function like `project.train`, for an unpatched run that is only compared against.

    It trains once for each set of arguments, and copies the run's folder to `tag`.
    """

    def copy_run(*flags, opts=(), tag):
        assert (project.cfg, project.data) == (tiny, images)
        key = repr((flags, list(opts)))
        if key not in reference_runs:
            shared = Project(tiny, images, tmp_path_factory.mktemp("reference"))
            shared.train(*flags, opts=opts).ok()
            reference_runs[key] = shared.folder()
        shutil.copytree(reference_runs[key], project.folder(tag))

    return copy_run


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
