"""The model is an ordinary module, whichever kernels run it."""

import copy
import dataclasses
import pickle
from collections import Counter

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap

from swin.model import Block, SwinTransformer
from swin.model.architecture import Architecture
from swin.model.drop import DropSchedule
from swin.model.layers import Stage
from tests.support import distance, randomised, relative

ARCH = Architecture(
    1, (24, 24), num_classes=3, embed_dim=8, depths=(2, 2), num_heads=(1, 2), window_size=4
)
IMAGES = torch.randn(3, 3, 24, 24, generator=torch.Generator().manual_seed(0))
versions = pytest.mark.parametrize("version", [1, 2])


def model_of(version=1, kernels="auto", **options):
    arch = dataclasses.replace(ARCH, version=version)
    return randomised(SwinTransformer(arch, kernels=kernels, **options))


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("call", ["forward", "forward_features"])
def test_hooks_fire_once_on_every_stage_and_block(checkpointing, call):
    model, fired = model_of(drop=DropSchedule(0.5), checkpointing=checkpointing), Counter()
    for name, module in model.named_modules():
        if isinstance(module, (Block, Stage)):
            module.register_forward_hook(lambda *_, name=name: fired.update([f"> {name}"]))
            module.register_full_backward_hook(lambda *_, name=name: fired.update([f"< {name}"]))
    getattr(model, call)(IMAGES)[-1].sum().backward()
    assert len(fired) == 12 and set(fired.values()) == {1}


@versions
def test_gradients_for_each_sample(version):
    model, plain = model_of(version), model_of(version, "plain")

    def loss(parameters, image):
        return functional_call(model, parameters, (image[None],)).square().sum()

    found = vmap(grad(loss), (None, 0))(dict(model.named_parameters()), IMAGES)
    plain(IMAGES[1:2]).square().sum().backward()
    assert distance({name: each[1] for name, each in found.items()}, gradients(plain)) < 1e-5


def test_each_sample_gets_its_own_mask_under_vmap():
    model = model_of(drop=DropSchedule(0.5, "uniform"))
    logits = vmap(model, randomness="different")(IMAGES[:1].expand(8, 1, -1, -1, -1))
    assert len(logits.detach().flatten(1).unique(dim=0)) > 4


@versions
@pytest.mark.parametrize("kernels", ["auto", "fused", "gather"])
def test_a_gradient_penalty(version, kernels):
    found = []
    for model in (model_of(version, kernels), model_of(version, "plain")):
        images = IMAGES.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(images).square().sum(), images, create_graph=True)
        slope.square().sum().backward()
        found.append(gradients(model))
    assert distance(*found) < 1e-4


def test_a_vectorised_jacobian():
    found = [
        torch.autograd.functional.jacobian(model_of(kernels=kernels), IMAGES[:1], vectorize=True)
        for kernels in ("auto", "plain")
    ]
    assert relative(*found) < 1e-4


@pytest.mark.slow
@versions
@pytest.mark.filterwarnings("ignore")
def test_export_compile_and_trace(version):
    model, expected = model_of(version).eval(), model_of(version, "plain").eval()(IMAGES)
    captured = [
        torch.export.export(model, (IMAGES * 0,)).module(),
        torch.compile(model, backend="eager", fullgraph=True),
        torch.jit.trace(model, IMAGES * 0),
    ]
    assert max(relative(module(IMAGES), expected) for module in captured) < 1e-5


@versions
def test_copies_and_other_types(version):
    model = model_of(version).eval()
    expected = model(IMAGES)
    assert torch.equal(copy.deepcopy(model)(IMAGES), expected)
    assert torch.equal(pickle.loads(pickle.dumps(model))(IMAGES), expected)
    assert relative(model.double()(IMAGES.double()), expected) < 1e-5
    assert model.to("meta")(IMAGES.double().to("meta")).shape == expected.shape


def test_a_users_module_takes_the_place_of_ours():
    model = model_of(drop=DropSchedule(0.5, "uniform", rescale=False))
    keep = torch.ones(3, 8)
    keep[:, 2:4] = 0
    expected = model(IMAGES, keep)
    model.layers[0].blocks[1] = nn.Identity()
    assert torch.equal(model(IMAGES, torch.ones(3, 8)), expected)
    model.layers[1].blocks[0].mlp.act = nn.GELU("tanh")
    assert not torch.equal(model(IMAGES, torch.ones(3, 8)), expected)


def test_only_what_a_cut_falls_inside_comes_apart():
    model = model_of()
    first, second = model.section(range(7)), model.section(range(7, 12))
    assert [unit.name for unit in first] == ["patch_embed", "layers.0", "layers.1.blocks.0.attn"]
    assert [unit.name for unit in second[:2]] == ["layers.1.blocks.0.mlp", "layers.1.blocks.1"]
    x = IMAGES
    for unit in first + second:
        x = unit.run(x, None)
    assert torch.equal(x, model(IMAGES))
