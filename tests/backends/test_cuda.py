"""What torch's source says of CUDA, as far as it can be checked without a GPU."""

import gc
import json
import os
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F

from swin.data import workers
from swin.data.batch import Batch, Loaded
from swin.engine.devices.accelerators import Cuda
from swin.engine.devices.base import BFLOAT16
from swin.engine.devices.cpu import Cpu
from swin.engine.parallel.ranks import Ranks
from swin.errors import DeviceMissing
from swin.model import attention
from swin.model.architecture import Architecture
from tests.support import ROOT, Job, cli, randomised, relative, slow

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90a"]


def show_a_card(patch, capability=(8, 0), built=CUDA_13):
    for name, value in {
        "is_available": True,
        "device_count": 1,
        "set_device": None,
        "get_device_name": "A card",
        "get_device_capability": capability,
        "get_arch_list": built,
    }.items():
        patch(torch.cuda, name, lambda *_, value=value: value)


@pytest.mark.parametrize(
    "capability, built, needed",
    [
        ((7, 0), CUDA_13, "cu126"),
        ((7, 0), CUDA_12, None),
        ((8, 9), CUDA_13, None),
        ((9, 0), CUDA_12, None),
        ((12, 0), CUDA_12, "cu130"),
        ((13, 0), CUDA_13, None),
        ((3, 7), CUDA_12, "newer GPU"),
        ((9, 4), ["gfx942"], None),
    ],
)
def test_a_card_without_kernels_names_the_build_that_it_needs(
    monkeypatch, capability, built, needed
):
    show_a_card(monkeypatch.setattr, capability, built)
    if needed:
        with pytest.raises(DeviceMissing, match="capability {}.{}.*{}".format(*capability, needed)):
            Cuda(Ranks())
    else:
        assert Cuda(Ranks()).describe() == "cuda:0 (A card)"


def test_auto_does_not_pass_over_such_a_card_in_silence(best, monkeypatch):
    show_a_card(monkeypatch.setattr, (7, 0))
    cli("eval", "--checkpoint", best).refused("7.5, 8.0", "cu126", "--device cpu")


FLAGS = [
    "torch.get_float32_matmul_precision()",
    "torch.backends.cuda.matmul.allow_tf32",
    "torch.backends.cudnn.allow_tf32",
    "torch.backends.cuda.matmul.fp32_precision",
    "torch.backends.cudnn.conv.fp32_precision",
    "torch.backends.mkldnn.matmul.fp32_precision",
]


def read_flags():
    values = []
    for flag in FLAGS:
        try:
            values.append(eval(flag))
        except RuntimeError:
            values.append("contradicted")
    return values


def print_flags_around_a_run():
    exec(sys.argv[1])
    show_a_card(setattr)
    before = read_flags()
    with Cuda(Ranks()).configured():
        during = read_flags()
    print(json.dumps([before, during, read_flags()]))


def assert_float32_and_then_restored(before, during, after):
    assert during == ["highest", False, False, "ieee", "ieee", "ieee"]
    assert after == before


@pytest.mark.parametrize(
    "line",
    [
        "pass",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.cudnn.allow_tf32 = False",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'ieee'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    ],
)
def test_float_means_float32_whichever_flag_was_set(line):
    assert_float32_and_then_restored(*Job(line, main=print_flags_around_a_run).wait().json())


@pytest.mark.slow
def test_float_means_float32_in_a_container_that_asks_for_tf32():
    environment = {**os.environ, "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}  # read as torch loads
    program = f"import {__name__} as tests; tests.print_flags_around_a_run()"
    command = [sys.executable, "-c", program, "pass"]
    before, during, after = json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))
    assert before[1] is True
    assert_float32_and_then_restored(before, during, after)


@pytest.mark.parametrize(
    "images, side, shifted", [(66_560, 2, False), slow(2, 364, False), slow(1, 364, True)]
)
def test_no_fused_attention_call_outgrows_cudas_grid(monkeypatch, images, side, shifted):
    real, longest = F.scaled_dot_product_attention, []

    def watched(q, *others):
        longest.append(max(q.shape[:2]))
        return real(q, *others)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    arch = Architecture(1, (4 * side,) * 2, embed_dim=4, depths=(2,), num_heads=(2,), window_size=2)
    layer = randomised(attention.DotProductAttention(arch, 0, shifted, 0.0)).double()
    x, results = torch.randn(images, side, side, 4, dtype=torch.float64), []
    for layer.kernels in ("fused", "plain"):
        out = layer(x)
        results.append([out, *torch.autograd.grad(out.square().sum(), list(layer.parameters()))])
    assert len(longest) == 2 and max(longest) == 65_535
    assert max(map(relative, *results)) < 1e-9


def test_a_bias_that_trains_alone_avoids_the_fused_attention(monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", None)
    arch = Architecture(1, (16, 16), embed_dim=4, depths=(2,), num_heads=(2,), window_size=2)
    layer = randomised(attention.DotProductAttention(arch, 0, True, 0.0)).requires_grad_(False)
    table = layer.relative_position_bias_table.requires_grad_()
    x, grads = torch.randn(2, 4, 4, 4), []
    for layer.kernels in ("fused", "plain"):
        grads += torch.autograd.grad(layer(x).square().sum(), table)
    assert relative(*grads) < 1e-5


def test_cublas_is_configured_before_any_runs_first_matmul(monkeypatch):
    show_a_card(monkeypatch.setattr)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    with Cuda(Ranks()).configured(deterministic=False):
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"


def test_autocast_keeps_no_16_bit_copy_of_the_weights():
    with Cpu(Ranks()).autocast(BFLOAT16):
        assert torch.is_autocast_enabled("cpu") and not torch.is_autocast_cache_enabled()


def test_a_worker_never_frees_the_garbage_that_it_inherits():
    class PinnedBuffer:
        pass

    def load(job):
        gc.collect()
        return Loaded(Batch.blank(1, (1, 1, 1)), [inherited() is not None, gc.isenabled()])

    gc.collect()  # so that the next collection here is far off
    buffer = PinnedBuffer()
    buffer.cycle = buffer
    inherited = weakref.ref(buffer)
    del buffer
    (loaded,) = workers.in_order(load, [0], workers=1, job_bytes=4)
    assert loaded.problems == [True, True] and gc.isenabled()
