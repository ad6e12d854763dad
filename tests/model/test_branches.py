"""Half a block in one kernel, against the same modules called one by one."""

import contextlib
import copy
import random
from dataclasses import replace

import pytest
import torch
from torch import nn

from swin.kernels.cpu import branches, library
from swin.kernels.cpu.state import constant_weights, int16_products
from swin.model import LayerDropout, SwinTransformer
from swin.model.architecture import Architecture
from tests.support import randomised, relative
from tests.support.models import needs_kernels

pytestmark = needs_kernels

SMALL = Architecture(1, (32, 32), embed_dim=16, depths=(2,), num_heads=(2,), window_size=4)
ROUNDINGS = {
    "float": (contextlib.nullcontext, 1e-4),
    "int16": (int16_products, 1e-2),
    "bfloat16": (lambda: torch.autocast("cpu", torch.bfloat16), 6e-2),
}


def both_blocks(arch):
    models = (randomised(SwinTransformer(arch, kernels=name)) for name in ("native", "plain"))
    blocks = [model.train().layers[0].blocks[1] for model in models]
    for block in blocks:
        block.drop_path = LayerDropout(0.3)
    return blocks


def results(block, x, keep):
    out = block(x, keep)
    wanted = [x, *(p for p in block.parameters() if p.requires_grad)]
    return [out - x, *torch.autograd.grad(out.square().sum(), wanted)]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def calls(monkeypatch):
    seen = []
    monkeypatch.setattr(branches, "call", lambda *args: library.call(*args) or seen.append(args[1]))
    return seen


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_any_shape_mask_frozen_weights_and_division_of_the_work(
    version, rounding, instruction_set, threads, calls, monkeypatch
):
    if rounding == "bfloat16" and not library.has_bf16_matmul():
        pytest.skip("these kernels have no bfloat16")
    (rounded, tolerance), rng = ROUNDINGS[rounding], random.Random(0)
    if version == 2 and rounding != "float":
        tolerance *= 3  # the terms of a temperature's gradient nearly cancel
    torch.manual_seed(0)
    for trial in range(16):
        window, heads, batch = rng.choice([2, 3, 7]), rng.randint(1, 3), rng.randint(2, 5)
        size, width = [window * rng.randint(1, 4) for _ in "hw"], heads * rng.choice([5, 17, 32])
        if trial % 4 > 1:  # then the map is padded
            size = [side + rng.randint(0, window - 1) for side in size]
        options = {"qkv_bias": rng.random() < 0.7, "mlp_ratio": rng.choice([1.5, 4.0])}
        shape = {"embed_dim": width, "depths": (2,), "num_heads": (heads,), "window_size": window}
        fused, plain = both_blocks(Architecture(version, tuple(size), 1, **shape, **options))
        for own, other in zip(fused.parameters(), plain.parameters()):
            own.requires_grad = other.requires_grad = rng.random() < 0.8
        monkeypatch.setattr(branches, "_MOST_WEIGHTS_ALONE", trial % 2 * 2**30)
        for name in ("_HIDDEN_ALONE", "_SHORTEST_ALONE", "_SHARED_RUN"):
            monkeypatch.setattr(branches, name, rng.choice([5, 60]))
        threads(rng.randint(1, 3))
        x, keep = torch.randn(batch, *size, width, requires_grad=True), torch.rand(batch, 2) < 0.6
        keep[rng.randrange(batch)] = True
        with rounded():
            found = results(fused, x, keep)
            with torch.no_grad():  # which saves nothing, and so reuses its buffers
                assert relative(fused(x, keep) - x, found[0]) < 1e-6, trial
        assert max(map(relative, found, results(plain, x, keep))) < tolerance, trial
    assert len(calls) == 16 * 6
    assert {call.parts > 1 for call in calls if call.rows > 3 * call.run} == {False, True}


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_stored_in_16_bits_stays_not_finite(value):
    x, weights = torch.randn(9, 8), [torch.randn(s) for s in [(40, 8), (40,), (8, 40), (8,)]]
    weights[1][33] = value
    with int16_products():
        out = branches.branch(x.requires_grad_(), branches.Weights(*weights), branches.Options())
    assert not torch.autograd.grad(out, x, torch.ones_like(out))[0].isfinite().any()


@pytest.mark.parametrize(
    "name", ["norm1", "attn", "attn.qkv", "attn.proj", "norm2", "mlp", "mlp.act", "mlp.fc2"]
)
@pytest.mark.parametrize("change", ["hook", "forward", "wrapper"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_module_that_a_user_changed_is_called(name, change, version):
    x, outputs = torch.randn(2, 8, 8, 16), []
    for block in both_blocks(replace(SMALL, version=version)):
        module, (owner, _, own) = block.get_submodule(name), name.rpartition(".")
        if change == "hook":
            module.register_forward_hook(lambda _, args, out: out.tanh())
        elif change == "forward":
            module.forward = nn.Sequential(copy.deepcopy(module), nn.Tanh()).forward
        else:
            setattr(block.get_submodule(owner), own, nn.Sequential(module, nn.Tanh()))
        outputs.append(block.eval()(x))
    assert relative(*outputs) < 1e-5


@torch.no_grad()
def test_packed_weights_follow_a_change():
    (fused, plain), x = (block.eval() for block in both_blocks(SMALL)), torch.randn(2, 8, 8, 16)
    derived = {}
    for _ in range(2):
        with constant_weights(derived):
            assert relative(fused(x), plain(x)) < 1e-5
        for parameter in (*fused.parameters(), *plain.parameters()):
            parameter.mul_(-2)
    assert len(derived) == 5  # four matrices and the position bias
    for parameter in (*fused.parameters(), *plain.parameters()):
        parameter.data.mul_(-0.5)
    assert relative(fused(x), plain(x)) < 1e-5


@pytest.mark.parametrize("version", [1, 2])
def test_second_derivatives_on_a_padded_map(version):
    x, keep = torch.randn(3, 7, 9, 16, requires_grad=True), torch.tensor([[1, 1], [0, 1], [1, 0]])
    found = []
    for block in both_blocks(replace(SMALL, version=version)):
        (grad,) = torch.autograd.grad(block(x, keep).square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(grad.square().sum(), [x, block.attn.qkv.weight]))
    assert max(map(relative, *found)) < 1e-4


@torch.no_grad()
@pytest.mark.parametrize("version", [1, 2])
def test_in_int16_an_image_does_not_depend_on_its_batch(version, instruction_set):
    arch = replace(SMALL, version=version, embed_dim=64, depths=(2, 2), num_heads=(2, 4))
    stages = nn.Sequential(*randomised(SwinTransformer(arch)).eval().layers)
    x = torch.randn(7, 7, 7, 64)
    with int16_products():
        assert torch.equal(stages(x), torch.cat([stages(one) for one in x.split(1)]))
