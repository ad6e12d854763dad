"""Swin-MLP against a loop over windows, and through the commands."""

import dataclasses
import itertools

import pytest
import torch

import swin
from swin.model import SwinTransformer
from swin.model.architecture import BLOCKS
from swin.model.blocks import SpatialMlp
from tests.support import SGD, cli, randomised
from tests.support.configs import tiny_as
from tests.support.layouts import start
from tests.support.models import random_architecture

MLP = tiny_as("swin_mlp")


def mixed_token_by_token(layer, x, shift):
    """Each output is its head's row of the matrix, times the tokens of its window in the map."""
    _, height, width, channels = x.shape
    tall, wide = layer.window
    weight = layer.weight.reshape(layer.heads, tall, wide, tall, wide)
    weight = weight.repeat_interleave(channels // layer.heads, 0)
    bias = layer.bias.reshape(layer.heads, tall, wide).repeat_interleave(channels // layer.heads, 0)
    out = torch.zeros_like(x)
    for row, column in itertools.product(range(height), range(width)):
        i, j = (row - shift[0]) % tall, (column - shift[1]) % wide
        out[:, row, column] = bias[:, i, j]
        for k, n in itertools.product(range(tall), range(wide)):
            if 0 <= row - i + k < height and 0 <= column - j + n < width:
                out[:, row, column] += weight[:, i, j, k, n] * x[:, row - i + k, column - j + n]
    return out


@pytest.mark.parametrize("seed", range(8))
@torch.no_grad()
def test_it_equals_a_loop_over_tokens(seed):
    arch = dataclasses.replace(
        random_architecture(seed), version=1, custom_block=BLOCKS["swin_mlp"]
    )
    stage = arch.stages[-1]
    x = torch.randn(2, *stage.size, stage.dim)
    for shifted in (False, True):
        layer = randomised(SpatialMlp(arch, len(arch.depths) - 1, shifted))
        expected = mixed_token_by_token(layer, x, stage.shift if shifted else (0, 0))
        torch.testing.assert_close(layer(x), expected, atol=1e-5, rtol=1e-5)
    parameters = sum(parameter.numel() for parameter in SwinTransformer(arch).parameters())
    assert sum(unit.parameters for unit in arch.units) == parameters


def test_its_weights_go_out_and_come_back_in_microsofts_layout(project, tmp_path):
    project.train("--max-steps", 2, "--optim", "muon", opts=MLP).ok()
    last = project.folder() / "last.pth"
    swin.export(last, "official", tmp_path / "mlp.pth")
    state = torch.load(tmp_path / "mlp.pth")["model"]
    assert state["layers.1.blocks.1.spatial_mlp.weight"].shape == (2 * 16, 16, 1)
    images = torch.randn(2, 3, 32, 32)
    assert torch.equal(swin.load_model(tmp_path / "mlp.pth")(images), swin.load_model(last)(images))
    flags = ["--checkpoint", last, "--out", tmp_path / "timm.pth"]
    cli("export", "--format", "timm", *flags).refused("swin_mlp", "onnx")


@pytest.mark.slow
def test_a_pipeline_may_cut_its_blocks(project):
    opts = [*SGD, *MLP]
    project.train("--max-steps", 4, opts=opts, tag="one").ok()
    start(project, "4 stages with the 21k mapping", "--max-steps", 4, opts=opts).wait().ok()
    project.assert_close_runs("default", "one")
