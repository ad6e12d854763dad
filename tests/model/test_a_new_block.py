"""A kind of block of someone's own, with an auxiliary loss, in this one file."""

import pytest
import torch
from torch import nn

import swin
from swin.engine.optim import parameter_groups
from swin.model import BLOCKS, Block
from tests.support import SGD, changed, cli, distance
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


class Mixer(nn.Module):
    """Shares only its constructor's arguments and its `forward` with our block."""

    def __init__(self, arch, stage, index, drop, dropout):
        super().__init__()
        dim = arch.stages[stage].dim
        self.mix = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, dim), nn.Tanh())
        self.skip = drop

    def forward(self, x, keep=None):
        return self.skip(self.mix, x, None if keep is None else keep[:, 1], add=True)


def register():
    swin.register_block("gated", GatedBlock)
    swin.register_block("mixer", Mixer)


@pytest.fixture
def registered():
    register()
    yield
    del BLOCKS["gated"], BLOCKS["mixer"]


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_block_of_another_class_is_split_recomputed_and_decayed(project, registered, poptorch):
    opts = [*changed(OPTS, {"MODEL.TYPE": "mixer"}), "TRAIN.LAYER_DECAY", 0.5]
    project.train(opts=opts).ok()
    project.train("--use-checkpoint", opts=opts, tag="recomputed").ok()
    project.train(opts=[*opts, *IPU], tag="ipu").ok()
    layout = "4 stages with the 21k mapping"
    start(project, layout, opts=opts, tag="pipeline", prepare=register).wait().ok()
    project.assert_same_run("default", "recomputed")
    project.assert_close_runs("default", "pipeline")
    assert distance(project.checkpoint("ipu")["model"], project.checkpoint()["model"]) < 1e-5
    given = ["--checkpoint", project.folder() / "last.pth", "--out", project.output / "x.pth"]
    cli("export", *given, "--format", "timm").refused("registered block", "onnx")

    groups = parameter_groups(swin.load_model(given[1]), 0.05, 0.5)
    scales = {name: group.lr_scale for group in groups for name in group.names}
    assert scales["layers.2.blocks.0.mix.1.weight"] == 0.25


@pytest.mark.parametrize(
    "name, block, words",
    [
        ("swin", GatedBlock, "built-in"),
        ("My Block", GatedBlock, "small letters"),
        ("mine", nn.ReLU(), "a ReLU object"),
        ("mine", nn.ReLU, "must take .self, arch, stage, index, drop, dropout"),
        ("mine", nn.Identity, "must take .self, x, keep=None"),
    ],
)
def test_what_cannot_be_registered(name, block, words):
    with pytest.raises(swin.InputError, match=words):
        swin.register_block(name, block)


@pytest.mark.parametrize("name", ["gated", "mixer"])
def test_the_planner_counts_its_parameters(tiny, registered, name):
    cfg = swin.load_config(tiny, ["MODEL.TYPE", name, "IPU.LAYERS_PER_IPU", "3,3"])
    model = swin.build_model(cfg)
    planned = sum(unit.parameters for unit in model.arch.units)
    assert planned == sum(parameter.numel() for parameter in model.parameters())
    assert swin.plan(cfg)["parameters"] == planned


def test_an_unregistered_name_is_refused(project):
    project.train(opts=OPTS).refused("MODEL.TYPE", "swin, swinv2", "--import")
