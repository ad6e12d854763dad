"""Swin V2's extra norms, and the two largest configs."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import swin
from swin.model import SwinTransformer
from swin.model.drop import DropSchedule
from tests.support import randomised
from tests.support.models import ARCH

V2 = dataclasses.replace(ARCH, version=2, depths=(2, 7, 3))


def test_a_norm_follows_every_third_block_even_for_dropped_samples():
    drop = DropSchedule(0.5, "uniform")
    model = randomised(SwinTransformer(dataclasses.replace(V2, extra_norm_period=3), drop))
    state = model.state_dict()
    plain = SwinTransformer(V2, drop)
    left_over = plain.load_state_dict(state, strict=False).unexpected_keys
    names = ["layers.1.blocks.2", "layers.1.blocks.5", "layers.2.blocks.2"]
    assert left_over == [f"{name}.norm3.{kind}" for name in names for kind in ("weight", "bias")]
    assert sum(unit.parameters for unit in model.arch.units) == sum(
        v.numel() for v in state.values()
    )

    for name in names:
        affine = state[f"{name}.norm3.weight"], state[f"{name}.norm3.bias"]
        plain.get_submodule(name).register_forward_hook(
            lambda block, inputs, x, affine=affine: F.layer_norm(x, x.shape[-1:], *affine)
        )
    images = torch.randn(4, *V2.input_shape)
    keep = (torch.rand(4, 2 * V2.depth) < 0.5).float()
    torch.testing.assert_close(model(images, keep), plain(images, keep), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "name, without_norms, norms, width",
    [("swinv2_h", 658_027_922, 3, 1408), ("swinv2_g", 3_001_912_008, 7, 2048)],
)
def test_the_sizes_of_h_and_g(name, without_norms, norms, width):
    plan = swin.plan(name, ["MODEL.NUM_CLASSES", 1000, "MODEL.DEVICE", "cpu"])
    assert plan["parameters"] == without_norms + norms * 2 * width
