"""Each objective gives one process's result in every layout, on both stand-ins, and when killed."""

import os
import signal

import pytest

from tests.support import Job, Project, distance
from tests.support.ipu import IPU
from tests.support.layouts import start
from tests.support.npu import FLOAT, SMALL, on_npu
from tests.support.objectives import NUMBERS, TAGS

COMMON = ["TRAIN.OPTIMIZER.EPS", 1e-4, "TRAIN.EMA_DECAY", 0.9, "TRAIN.SAVE_STEPS", 3]
# The fixture that has its data, and its options.
TASKS = {
    "multilabel": ("tables", [*TAGS, "TRAIN.BALANCE", "loss"]),
    "regression": ("tables", NUMBERS),
    "sampled": ("forty_classes", ["MODEL.HEAD.SAMPLED_CLASSES", 20, "TRAIN.BALANCE", "sampler"]),
    "simmim": ("images", ["MODEL.TASK", "simmim", "DATA.MASK_PATCH_SIZE", 8]),
    "distillation": ("images", ["TRAIN.DISTILL.TEMPERATURE", 2]),
}
REFUSED_ON_THE_IPU = {
    "sampled": ["MODEL.HEAD.SAMPLED_CLASSES"],
    "simmim": ["simmim"],
    "distillation": ["TRAIN.DISTILL.TEACHER"],
}


@pytest.fixture(scope="module", params=TASKS)
def task(request, tiny, tmp_path_factory):
    """A project that has run it in one process."""
    data, opts = TASKS[request.param]
    project = Project(tiny, request.getfixturevalue(data), tmp_path_factory.mktemp(request.param))
    project.name, project.opts = request.param, [*COMMON, *opts]
    if request.param == "distillation":
        project.opts += ["TRAIN.DISTILL.TEACHER", request.getfixturevalue("best")]
    project.train(opts=project.opts, tag="one").ok()
    return project


def assert_agrees(task, tag):
    assert distance(task.checkpoint(tag)["model"], task.checkpoint("one")["model"]) < 1e-5
    found, expected = (task.metrics("val", name) for name in (tag, "one"))
    assert len(found) == 2
    for line, wanted in zip(found, expected):
        assert line.pop("split") == wanted.pop("split")
        assert line == pytest.approx(wanted, rel=1e-4)


@pytest.mark.slow
def test_layouts(task):
    more = ["accumulation", "3 ranks"] if task.name == "sampled" else []
    for layout in ["2 stages x 2 replicas", *more]:
        start(task, layout, opts=task.opts, tag=layout).wait().ok()
        assert_agrees(task, layout)


@pytest.mark.slow
def test_the_npu(task):
    on_npu(*task.command(*SMALL, opts=[*task.opts, *FLOAT], tag="npu")).ok()
    assert_agrees(task, "npu")


@pytest.mark.slow
def test_the_ipu(task, poptorch):
    result = task.train(opts=[*task.opts, *IPU], tag="ipu")
    if task.name in REFUSED_ON_THE_IPU:
        result.refused("ipu", *REFUSED_ON_THE_IPU[task.name])
    else:
        result.ok()
        assert_agrees(task, "ipu")


def die_in_the_sixth_update():
    from swin.engine.optim import Schedule

    rate = Schedule.__call__
    Schedule.__call__ = lambda s, n: os.kill(os.getpid(), signal.SIGKILL) if n == 5 else rate(s, n)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_bit(task):
    job = Job(*task.command(opts=task.opts), prepare=die_in_the_sixth_update)
    assert job.wait().code == -signal.SIGKILL and task.checkpoint()["step"] == 4
    task.train(opts=task.opts).ok()
    task.assert_same_run("default", "one")
