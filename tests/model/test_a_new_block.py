"""A kind of block of someone's own, with an auxiliary loss, in this one file."""

import pytest
import torch
from torch import nn

import swin
from swin.model import BLOCKS, Block
from tests.support import SGD, cli, distance
from tests.support.ipu import IPU
from tests.support.layouts import start

OPTS = [*SGD, "TRAIN.CLIP_GRAD", 0, "MODEL.TYPE", "gated"]


class GatedBlock(Block):
    """Scales its input by a learned gate, which an auxiliary loss pulls toward zero."""

    first_half = (*Block.first_half, "gate")
    has_auxiliary_loss = True

    def __init__(self, arch, stage, index, drop, dropout):
        super().__init__(arch, stage, index, drop, dropout)
        self.gate = nn.Linear(arch.stages[stage].dim, 1)

    def attention_half(self, x, keep):
        gate = self.gate(x).sigmoid()
        if self.training:
            self.auxiliary_loss = gate.float().mean((1, 2, 3))
        return super().attention_half(x * (1 + gate), keep)


def register():
    BLOCKS["gated"] = GatedBlock


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(BLOCKS, "gated", GatedBlock)


def test_it_trains_alone_as_a_pipeline_and_on_the_ipu(project, registered, poptorch):
    project.train(opts=OPTS).ok()
    start(project, "2 stages", opts=OPTS, tag="pipeline", prepare=register).wait().ok()
    project.train(opts=[*OPTS, *IPU], tag="ipu").ok()

    weights = project.checkpoint()["model"]
    biases = torch.cat([value for name, value in weights.items() if name.endswith("gate.bias")])
    assert len(biases) == 6
    assert (biases < 0).all()  # they began at 0, so every block's loss has reached its gate
    project.assert_close_runs("default", "pipeline")
    assert distance(project.checkpoint("ipu")["model"], weights) < 1e-5
    scores = cli("eval", "--checkpoint", project.folder() / "last.pth", "--json").json()
    assert scores["loss"] == pytest.approx(project.metrics("val")[-1]["loss"])


def test_the_planner_counts_its_parameters(tiny, registered):
    cfg = swin.load_config(tiny, [*OPTS, "IPU.LAYERS_PER_IPU", "3,3"])
    model = swin.build_model(cfg)
    planned = sum(unit.parameters for unit in model.arch.units)
    assert planned == sum(parameter.numel() for parameter in model.parameters())
    assert swin.plan(cfg)["parameters"] == planned


def test_an_unregistered_name_is_refused(project):
    project.train(opts=OPTS).refused("MODEL.TYPE", "swin, swinv2")
