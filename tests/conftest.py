import gc
import importlib
import os
import shutil
import sys
from unittest import mock

# Tests run side by side, and never use the network.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ["SWIN_TRUST_PICKLES"] = (
    "1"  # The tests write their own, which an old torch would refuse.
)
os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", MLFLOW_DISABLE_TELEMETRY="true")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
if not os.path.exists("/sys/class/net/lo"):
    del os.environ["GLOO_SOCKET_IFNAME"]

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support import STANDINS, TINY, Project, write_classes  # noqa: E402

# Both lists hold starts of test ids, below tests/, and apply only to tests that are marked `slow`.
# CI runs the first slow case of each of these tests, and a release runs every case.
MATRICES = (
    "api/test_own_model.py",
    "backends/test_layouts.py",
    "backends/test_npu.py",
    "backends/test_sharding.py",
    "data/test_any_source.py",
    "data/test_geometry.py",
    "data/test_sources.py",
    "detection/",
    "inference/",
    "model/",
    "objectives/test_everywhere.py",
    "segmentation/",
    "training/",
)
# Only a release runs these. Each takes long, and CI has another test of its kind.
RELEASE_ONLY = (
    "backends/test_layouts.py::test_a_run_goes_on_through_every_kind_of_layout",
    "backends/test_sharding.py::test_running_out_of_memory",
    "model/test_compile.py::test_a_run_compiles_once",
    "model/test_triton.py::test_the_gpu_check",
    "scripts/test_launch.py::test_evaluation_on_several_ranks",
    "scripts/test_launch.py::test_slurm_saves_and_requeues",
    "scripts/test_launch.py::test_two_nodes",
    "scripts/test_stopping.py::test_a_stop_",
    "scripts/test_stopping.py::test_an_update_may_outlast",
    "training/test_faults.py::test_memory_files_and_processes_stay_flat",
    "training/test_sizes.py::test_each_size_is_compiled_once",
    "weights/test_finetuning.py::test_the_quickstart_at_twice_the_size",
)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by marks
def pytest_collection_modifyitems(items):
    """Mark as `release` the slow tests for which CI has no time."""
    seen = set()
    for item in items:
        if not item.get_closest_marker("slow"):
            continue
        test = item.nodeid.partition("tests/")[2].partition("[")[0]
        if test.startswith(RELEASE_ONLY) or (test.startswith(MATRICES) and test in seen):
            item.add_marker(pytest.mark.release)
        seen.add(test)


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
