import pytest
import torch
from timm.models.swin_transformer import SwinTransformer as TimmV1
from timm.models.swin_transformer_v2 import SwinTransformerV2 as TimmV2

import swin
from swin.formats.timm import to_timm
from swin.kernels import KERNELS
from swin.model import SwinTransformer
from swin.model.architecture import Architecture
from tests.support import randomised, relative

SHAPE = {"embed_dim": 16, "depths": (2, 2, 2), "num_heads": (2, 2, 4), "num_classes": 7}


@pytest.mark.parametrize("path", KERNELS)
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("size, window", [((56, 56), 7), ((32, 64), 4)])
def test_logits_and_every_gradient(version, path, size, window):
    shape = SHAPE if window == 4 else {**SHAPE, "depths": (2, 2), "num_heads": (2, 4)}
    ours = randomised(
        SwinTransformer(Architecture(version, size, window_size=window, **shape), kernels=path)
    )
    theirs = (TimmV1, TimmV2)[version - 1](size, window_size=window, drop_path_rate=0, **shape)
    theirs.load_state_dict(to_timm(ours.state_dict()))
    images = torch.randn(3, 3, *size, generator=torch.Generator().manual_seed(1))
    logits = [model(images) for model in (ours, theirs)]
    assert relative(*logits) < 1e-5
    for values in logits:
        torch.nn.functional.cross_entropy(values, torch.tensor([0, 3, 6])).backward()
    gradients = to_timm({name: parameter.grad for name, parameter in ours.named_parameters()})
    for name, parameter in theirs.named_parameters():
        assert relative(gradients[name], parameter.grad) < 1e-4, name


@pytest.mark.parametrize(
    "name, count",
    [
        ("swin_t", 28_288_354),
        ("swin_s", 49_606_258),
        ("swin_b", 87_768_224),
        ("swin_b_384", 87_903_584),
        ("swin_l", 196_532_476),
        ("swinv2_t", 28_347_154),
        ("swinv2_s", 49_728_418),
        ("swinv2_b", 87_918_816),
    ],
)
def test_published_parameter_counts(name, count):
    with torch.device("meta"):
        model = swin.build_model(swin.load_config(name))
    assert sum(parameter.numel() for parameter in model.parameters()) == count
