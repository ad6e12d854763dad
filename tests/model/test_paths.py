"""Every fast path against the plain one."""

import itertools
import os
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from swin.inference.check import Target, compare
from swin.kernels import cpu
from swin.kernels.cpu import library, operations
from swin.kernels.cpu.branches import Options, Weights, branch
from swin.kernels.cpu.state import Rounding
from swin.model import SwinTransformer
from swin.model.architecture import Architecture
from tests.support import ROOT, SGD, assert_equal, cli, distance, randomised, relative
from tests.support.models import needs_kernels, random_architecture


def errors(arch, path, target=None):
    plain, fast = (randomised(SwinTransformer(arch, kernels=name)) for name in ("plain", path))
    images = torch.randn(2, *arch.boundary_shapes[0], generator=torch.Generator().manual_seed(0))
    return compare(plain, [images], target or Target(), fast)


@needs_kernels
def test_kernels_on_any_shape(instruction_set):
    assert cpu.why_unavailable() is None
    for seed in range(12):
        assert max(errors(random_architecture(seed), "native")) < 1e-4, seed


@needs_kernels
def test_kernels_under_bfloat16(instruction_set):
    target = Target(autocast=lambda: torch.autocast("cpu", torch.bfloat16))
    arch = Architecture(1, (32, 32), embed_dim=32, depths=(2,), num_heads=(2,), window_size=4)
    forward, backward = errors(arch, "native", target)
    assert 1e-4 < forward < 0.02 and backward < 0.05


@pytest.mark.parametrize("path", ["gather", "fused"])
@pytest.mark.parametrize("seed", range(6))
def test_torch_paths_on_any_shape(path, seed):
    assert max(errors(random_architecture(seed), path)) < 1e-4


@needs_kernels
def test_products_of_any_shape_stride_and_thread_count(instruction_set):
    rng, threads = random.Random(0), torch.get_num_threads()
    for _ in range(60):
        rows, columns, depth = (rng.choice([1, 2, 7, 48, 65, 400, 1100]) for _ in range(3))
        a = torch.randn(rows, depth) if rng.random() < 0.5 else torch.randn(depth, rows).t()
        b = torch.randn(depth, columns) if rng.random() < 0.5 else torch.randn(columns, depth).t()
        bf16 = library.has_bf16_matmul() and rng.random() < 0.5
        start, bias = torch.randn(rows, columns), rng.choice([None, torch.randn(columns)])
        adds = bias is None and rng.random() < 0.5
        left, right = (m.bfloat16().double() if bf16 else m.double() for m in (a, b))
        expected = left @ right + (start if adds else 0 if bias is None else bias)
        torch.set_num_threads(rng.choice([1, 2, 3]))
        found = operations.matmul(a, b, start.clone(), bf16, bias, adds)
        torch.set_num_threads(threads)
        assert (found - expected).abs().max() < 1e-5 * depth, (rows, columns, depth)


@needs_kernels
@pytest.mark.parametrize("rows, columns", [(40, 30), (100, 400), (500, 50)])
def test_threads_that_help_one_another_keep_the_order_of_a_products_sums(rows, columns):
    a, b, threads = torch.randn(rows, 3000), torch.randn(3000, columns), torch.get_num_threads()
    results = []
    for count in [1, *[2, 3, 7] * 10]:
        torch.set_num_threads(count)
        results.append(operations.matmul(a, b, torch.empty(rows, columns), False))
    torch.set_num_threads(threads)
    assert all(torch.equal(result, results[0]) for result in results)


@needs_kernels
@pytest.mark.parametrize("changed_in_place", [False, True])
def test_a_norms_output_is_remade_in_backward_unless_it_was_changed(changed_in_place):
    shapes = [(5, 8), (8,), (8,), (16, 8), (16,), (8, 16), (8,)]
    x, weight, bias, w1, b1, w2, b2 = inputs = [torch.randn(s, requires_grad=True) for s in shapes]
    ours, theirs = cpu.layer_norm(x, weight, bias, 1e-5), F.layer_norm(x, (8,), weight, bias)
    if changed_in_place:
        ours.mul_(2), theirs.mul_(2)
    normed, stored = ours.data_ptr(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: stored.append(t) or t, lambda t: t):
        ours = branch(ours, Weights(w1, b1, w2, b2), Options())
    theirs = F.linear(F.gelu(F.linear(theirs, w1, b1)), w2, b2)
    assert (normed in [tensor.data_ptr() for tensor in stored]) == changed_in_place
    found, expected = (torch.autograd.grad(out.square().sum(), inputs) for out in (ours, theirs))
    assert max(map(relative, found, expected)) < 1e-4


@pytest.mark.parametrize("path", ["native", "gather"])
def test_gradients_repeat_to_the_bit_on_several_threads(path):
    arch = Architecture(1, (56, 56), embed_dim=96, depths=(2,), num_heads=(24,), num_classes=3)
    model, images = randomised(SwinTransformer(arch, kernels=path)), torch.randn(2, 3, 56, 56)
    threads, runs = torch.get_num_threads(), []
    torch.set_num_threads(4)
    for _ in range(3):
        model.zero_grad()
        model(images).square().sum().backward()
        runs.append({name: parameter.grad for name, parameter in model.named_parameters()})
    torch.set_num_threads(threads)
    assert_equal(runs[0], runs[1])
    assert_equal(runs[0], runs[2])


def test_feature_maps_at_another_size_than_the_configured():
    arch = Architecture(
        2, (32, 32), embed_dim=8, depths=(2, 2, 2), num_heads=(1, 1, 1), window_size=4
    )
    maps = SwinTransformer(arch).forward_features(torch.randn(2, 3, 50, 70))
    assert [tuple(m.shape) for m in maps] == [(2, 8, 13, 18), (2, 16, 7, 9), (2, 32, 4, 5)]


def test_v2_is_finite_on_a_map_of_one_token():
    arch = Architecture(2, (8, 8), embed_dim=8, depths=(2, 2), num_heads=(1, 1))
    assert randomised(SwinTransformer(arch))(torch.randn(2, 3, 8, 8)).isfinite().all()


def test_a_hook_inside_the_mlp_is_not_bypassed():
    arch = Architecture(1, (8, 8), embed_dim=8, depths=(1,), num_heads=(1,))
    model, images, seen = SwinTransformer(arch), torch.randn(1, 3, 8, 8), []
    before = model(images)
    model.layers[0].blocks[0].mlp.fc1.register_forward_hook(lambda *args: seen.append(1))
    assert relative(model(images), before) < 1e-5 and seen == [1]


@pytest.mark.slow
def test_training_without_a_compiler_says_so(project, tmp_path):
    environment = {**os.environ, "CC": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, "-m", "swin", *project.command("--max-steps", 1)]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "with torch operations only (" in done.stdout, done.stderr


def in_int16(a, b):
    return operations.matmul(a, b, torch.empty(len(a), b.shape[1]), Rounding.INT16)


@needs_kernels
def test_int16_products_of_any_shape_scale_and_thread_count(instruction_set):
    rng, threads = random.Random(0), torch.get_num_threads()
    torch.manual_seed(0)
    for _ in range(40):
        rows, columns, depth = (rng.choice([1, 2, 7, 48, 65, 400, 1100]) for _ in range(3))
        a = torch.randn(rows, depth) if rng.random() < 0.5 else torch.randn(depth, rows).t()
        b = torch.randn(depth, columns) if rng.random() < 0.5 else torch.randn(columns, depth).t()
        a *= 10 ** (4 * torch.randn(rows, 1)).clamp(-9, 9)
        b *= 10 ** (4 * torch.randn(columns)).clamp(-9, 9)
        found, unit = in_int16(a, b), a.abs().amax(1, keepdim=True) * b.abs().amax(0) / 2047
        assert ((found - a.double() @ b.double()).abs() < 1.5 * depth**0.5 * unit).all()
        torch.set_num_threads(3)
        again = in_int16(a, b)
        torch.set_num_threads(threads)
        assert torch.equal(again, found)


@needs_kernels
def test_int16_sums_are_those_of_integer_arithmetic(instruction_set):
    torch.manual_seed(0)
    for depth in (2, 3, 4, 5, 31, 34, 511, 512):
        a, b = torch.randint(-2047, 2048, (2, 53, depth))
        a[:, 0], b[:, 0] = 2047, -2047  # which makes every scale 1
        a[0], b[0] = 2047, 2047  # the largest sum, whose partial sums may wrap around
        for left, right in itertools.product(
            (a, a.t().contiguous().t()), (b, b.t().contiguous().t())
        ):
            assert torch.equal(in_int16(left.float(), right.float().t()), (a @ b.t()).float())


@needs_kernels
def test_int16_neither_overflows_nor_hides_what_is_not_finite(instruction_set):
    full = torch.ones(20, 4096)
    torch.testing.assert_close(in_int16(full, -full.t()), torch.full((20, 20), -4096.0))
    assert not in_int16(0 * full, full.t()).any()
    for value in (torch.nan, torch.inf, -torch.inf):
        for a in (torch.randn(20, 700), torch.randn(700, 20).t()):
            a[3, 600] = value
            for found in (
                in_int16(a, torch.zeros(700, 5)),
                in_int16(torch.zeros(5, 700), a.t()).t(),
            ):
                assert (~found.isfinite()).sum(1).tolist() == [5 * (n == 3) for n in range(20)]


@needs_kernels
@pytest.mark.slow
def test_an_int16_run_is_near_float32_and_repeats_when_resumed_or_recomputed(project, reference):
    opts = [*SGD, "PRECISION", "int16"]
    reference(opts=SGD, tag="float")
    project.train(opts=opts, tag="whole").ok()
    assert 0 < distance(*(project.checkpoint(tag)["model"] for tag in ("whole", "float"))) < 1e-3
    project.train("--max-steps", 3, "--use-checkpoint", opts=opts).ok()
    project.train(opts=opts).ok()
    project.assert_same_run("default", "whole")
    assert cli("check", "--cfg", project.cfg, "--json", "--opts", *opts).json()["passed"]
    project.train(opts=[*opts, "MODEL.KERNELS", "torch"]).refused("PRECISION", "MODEL.KERNELS auto")
