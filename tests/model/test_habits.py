"""The methods that timm's users expect, attention maps, and `swin.autocast`."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import swin
from swin.engine.devices.cpu import Cpu
from swin.engine.parallel.ranks import Ranks
from swin.formats import hf
from swin.model import SwinTransformer
from tests.support import V2, assert_equal, randomised, relative
from tests.support.models import ARCH
from tests.support.peers import hf_model, timm_model


def received(weights, side, window, shift):
    """Add up transformers' [batch * windows, heads, queries, keys] into a map, token by token."""
    count = -(-side // window)
    padded = count * window
    weights = weights.reshape(-1, count, count, weights.shape[1], window**2, window**2)
    total = torch.zeros(len(weights), weights.shape[3], padded, padded)
    for row in range(count):
        for column in range(count):
            places = [
                ((row * window + down + shift) % padded, (column * window + right + shift) % padded)
                for down in range(window)
                for right in range(window)
            ]
            real = [n for n, place in enumerate(places) if max(place) < side]
            for key, (y, x) in enumerate(places):
                total[:, :, y, x] = weights[:, row, column, :, real, key].sum(-1)
    return total[..., :side, :side]


@pytest.mark.parametrize("version, size", [(1, 64), (2, 64), (1, 80)])
def test_attention_maps_are_those_of_transformers(version, size):
    arch = replace(ARCH, version=version, img_size=(size, size))
    model = randomised(SwinTransformer(arch))
    theirs = hf_model(arch)
    theirs = type(theirs).from_pretrained(
        None,
        config=theirs.config,
        state_dict=hf.to_hf(dict(model.state_dict())),
        attn_implementation="eager",
    )
    weights = []
    for module in theirs.modules():  # `output_attentions` lists only each stage's last block
        if type(module).__name__ in ("SwinLayer", "Swinv2Layer"):
            module.register_forward_hook(lambda _, __, out: weights.append(out[1]))
    images = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        listed = theirs(images, output_attentions=True).attentions
    assert all(any(torch.equal(one, other) for other in weights) for one in listed)

    maps = model.attention_maps(images)
    assert len(maps) == len(weights) == 6
    for index, (found, own) in enumerate(zip(maps, weights)):
        side = size // 4 // 2 ** (index // 2)
        shift = 2 if index % 2 and side > 4 else 0
        assert relative(found, received(own, side, 4, shift)) < 1e-4, index


def test_attention_maps_leave_the_model_alone_and_take_any_size():
    model = randomised(SwinTransformer(ARCH)).train()
    model.layers[1].blocks[0] = nn.Identity()
    images = torch.randn(2, 3, 50, 70)
    before = model(images)
    maps = model.attention_maps(images)
    assert maps[2] is None and maps[3].shape == (2, 2, 7, 9)
    assert model.training and torch.equal(model(images), before)


def test_no_weight_decay_names_what_timm_names(tiny):
    assert SwinTransformer(ARCH).no_weight_decay() == timm_model(ARCH).no_weight_decay()
    names = swin.build_model(swin.load_config(tiny, V2)).no_weight_decay()
    assert {name.split(".")[5] for name in names} == {"cpb_mlp", "logit_scale"}


def test_reset_classifier(tiny):
    model = swin.build_model(swin.load_config(tiny, ["MODEL.TASK", "simmim"])).double().eval()
    images = torch.randn(2, 3, 32, 32).double()
    model.reset_classifier(7)
    assert model(images).shape == (2, 7) and len(model.classes) == 7
    assert "mask_token" not in model.state_dict()
    model.reset_classifier(0)
    assert torch.equal(model(images), model.embed(images))
    with pytest.raises(swin.InputError, match="num_classes is -1"):
        model.reset_classifier(-1)


def test_grad_checkpointing_stores_less_and_changes_nothing():
    model = randomised(SwinTransformer(ARCH))
    images = torch.randn(2, 3, 64, 64)
    stored, grads = [], []
    for enable in (True, False):
        model.set_grad_checkpointing(enable)
        model.zero_grad()
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, sizes=sizes: sizes.append(t.numel()) or t, lambda t: t
        ):
            model(images).sum().backward()
        stored.append(sum(sizes))
        grads.append({name: p.grad for name, p in model.named_parameters()})
    assert stored[0] < stored[1] * 0.7
    assert_equal(*grads)


def test_autocast_has_the_precision_of_a_run():
    model = randomised(SwinTransformer(ARCH)).eval()
    images = torch.randn(2, 3, 64, 64)
    before = model(images)
    device = Cpu(Ranks())
    with device.autocast(device.default_precision(96)):
        expected = model(images)
    with swin.autocast():
        assert torch.equal(model(images), expected)
    assert torch.equal(model(images), before)
