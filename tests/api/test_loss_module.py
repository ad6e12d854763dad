"""A user's loss that is a module, with parameters or buffers."""

import functools
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import swin
from tests.support import SGD, Job, assert_equal
from tests.support.ipu import IPU
from tests.support.layouts import TWO
from tests.support.npu import install


class ScaledLoss(nn.Module):
    """Learns a factor on the logits, and counts its calls."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(scale))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, outputs, targets):
        self.calls += 1
        return F.cross_entropy(outputs * self.scale, targets, reduction="none")


def train(project, loss, opts=(), **options):
    given = {"data": project.data, "output": project.output}
    return swin.train(project.cfg, opts, loss=loss, **given, **options)


def test_parameters_learn_and_resume_to_the_bit(project):
    uninterrupted, resumed = ScaledLoss(), ScaledLoss()
    train(project, uninterrupted, tag="uninterrupted")
    train(project, ScaledLoss(), max_steps=3)
    run = train(project, resumed)
    project.assert_same_run("default", "uninterrupted")
    assert_equal(dict(resumed.state_dict()), dict(uninterrupted.state_dict()))
    assert resumed.scale != 1
    assert swin.load_model(run.last).classes == project.checkpoint()["classes"]


def test_a_resume_may_bring_another_loss(project):
    last = train(project, nn.CrossEntropyLoss(reduction="none"), max_steps=2).last
    loss = ScaledLoss()
    train(project, loss, ["MODEL.RESUME", str(last)], max_steps=4)
    assert loss.scale != 1


def train_as_a_rank(project, opts, options):
    for steps in (2, 4):
        loss = ScaledLoss(1.0 + int(os.environ["RANK"]))  # Rank 0's value is the run's.
        train(project, loss, opts, tag="ranks", max_steps=steps, **options)


@pytest.mark.slow
@pytest.mark.parametrize("split, accumulation", [([], 2), (TWO, 4)], ids=["replicas", "stages"])
def test_two_ranks_learn_the_parameters_of_one(project, split, accumulation):
    loss = ScaledLoss()
    train(project, loss, SGD, max_steps=4)
    opts = [*SGD, *split, "DATA.BATCH_SIZE", 3, "TRAIN.ACCUMULATION_STEPS", accumulation]
    main = functools.partial(train_as_a_rank, project, opts, {"pipeline": bool(split)})
    Job(ranks=2, main=main).wait().ok()
    project.assert_close_runs("ranks", "default")
    learned = torch.load(project.folder("ranks") / "last.pth")["backend"]["loss"]["loss/scale"]
    assert learned.item() - 1 == pytest.approx(loss.scale.item() - 1, rel=1e-2)


@pytest.mark.parametrize(
    "opts, name",
    [(["TRAIN.PROBE", "only"], "PROBE"), (IPU, "ipu")],
)
def test_what_cannot_train_the_parameters_refuses_them(project, poptorch, opts, name):
    with pytest.raises(swin.InputError, match=f"with parameters.*{name}"):
        train(project, ScaledLoss(), opts)
    assert not list(project.output.rglob("*.pth"))


@pytest.mark.slow
def test_sharding_refuses_the_parameters(project):
    main = functools.partial(train, project, ScaledLoss(), ["TRAIN.SHARD_SIZE", 2])
    assert (
        "with parameters needs weights that are not sharded" in Job(ranks=2, main=main).wait().err
    )


def train_with_class_weights(project):
    import torch_npu

    torch_npu.npu.set_device(0)
    opts = [*SGD, "TRAIN.PROBE", "first", "PRECISION", "float", "DATA.NUM_WORKERS", 0]
    for tag, device, home in [("cpu", "cpu", "cpu"), ("moved", "npu", "cpu"), ("npu",) * 3]:
        loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]).to(home), reduction="none")
        train(project, loss, [*opts, "MODEL.DEVICE", device], tag=tag, max_steps=1)
        assert loss.weight.device.type == home


@pytest.mark.slow
def test_class_weights_follow_the_model_to_its_device_and_come_back(project):
    Job(prepare=install, main=functools.partial(train_with_class_weights, project)).wait().ok()
    project.assert_close_runs("moved", "npu")
    project.assert_close_runs("moved", "cpu", tolerance=0.01)
