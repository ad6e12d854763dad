"""OpenMMLab's files. The merges' order is found by running torch's Unfold, as its models do."""

import dataclasses
import re

import pytest
import torch
import torch.nn.functional as F

import swin
from swin.model import SwinTransformer
from tests.support import V2, assert_equal, randomised
from tests.support.models import ARCH

NAMES = {
    r"^layers": "stages",
    r"embed\.proj": "embed.projection",
    r"\.attn\.": ".attn.w_msa.",
    r"mlp\.fc1": "ffn.layers.0.0",
    r"mlp\.fc2": "ffn.layers.1",
    r"^norm": "norm2",
}


def unfolded(values):
    """Reorder the last axis, which holds a 2 x 2 patch as we join it, as Unfold would join it."""
    neighbours = dict(
        zip([(0, 0), (1, 0), (0, 1), (1, 1)], torch.arange(values.shape[-1]).chunk(4))
    )
    patch = torch.zeros(1, values.shape[-1] // 4, 2, 2)
    for (row, column), indices in neighbours.items():
        patch[0, :, row, column] = indices
    return values[..., F.unfold(patch, 2).flatten().long()]


def as_mmlab(model):
    is_v2 = model.arch.version == 2
    state = {}
    for name, value in model.state_dict().items():
        if "downsample" in name:
            value = value if is_v2 and "norm" in name else unfolded(value)
            name = re.sub(r"\d", lambda found: str(int(found[0]) + is_v2), name)
        for ours, theirs in NAMES.items():
            name = re.sub(ours, theirs, name)
        state[name.replace("head", "head.fc") if "head" in name else f"backbone.{name}"] = value
    return state


@pytest.mark.parametrize("version", [1, 2])
def test_a_classifier_loads_with_its_classes(tiny, tmp_path, version):
    period = 2 * (version == 2)
    model = SwinTransformer(dataclasses.replace(ARCH, version=version, extra_norm_period=period))
    meta = {"dataset_meta": {"classes": ("cat", "dog", "eel")}}
    torch.save({"meta": meta, "state_dict": as_mmlab(randomised(model))}, tmp_path / "mm.pth")
    opts = [*V2, "MODEL.SWINV2.EXTRA_NORM_PERIOD", 2] if period else []
    loaded = swin.load_model(tmp_path / "mm.pth", tiny, opts=["DATA.IMG_SIZE", 64, *opts])
    assert_equal(dict(loaded.state_dict()), dict(model.state_dict()))
    assert loaded.classes == ["cat", "dog", "eel"]


@pytest.mark.parametrize("is_microsofts_fork", [False, True])
def test_a_detectors_backbone_is_a_start(tiny, tmp_path, is_microsofts_fork):
    model = randomised(SwinTransformer(ARCH))
    state = as_mmlab(model)
    if is_microsofts_fork:
        state = {
            f"backbone.{re.sub('^norm', 'norm2', k)}": v for k, v in model.state_dict().items()
        }
    state = {name: value for name, value in state.items() if "head" not in name}
    for name in ("backbone.norm0.weight", "neck.lateral_convs.0.conv.bias", "roi_head.fc.weight"):
        state[name] = torch.ones(8)
    torch.save({"meta": {"CLASSES": ("cat",)}, "state_dict": state}, tmp_path / "mm.pth")
    cfg = swin.load_config(tiny, ["DATA.IMG_SIZE", 64, "MODEL.PRETRAINED", tmp_path / "mm.pth"])
    images = torch.randn(2, *ARCH.input_shape)
    assert torch.equal(swin.build_model(cfg, True).eval().embed(images), model.eval().embed(images))
