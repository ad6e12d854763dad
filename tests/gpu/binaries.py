"""The Triton kernels compile for the A100 and the H100. Needs no GPU; collected only by name."""

import re
import subprocess

import pytest
import torch

from swin.kernels import triton_attention, triton_source
from swin.model.windows import MASKED

triton = pytest.importorskip("triton")

TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
SHARED_MEMORY = 99 * 1024  # for one block, on the smallest cards of compute capability 8


def build(name, capability, dtype, window, width=32, mask=MASKED):
    """As a launch does: pointers are aligned to 16 bytes, and nothing is known of the counts."""
    kernel = getattr(triton_source, name)
    constants = triton_attention.constants(window**2, width, dtype, mask)
    types = {
        **dict.fromkeys(["qkv", "out", "d_out", "d_qkv"], f"*{TYPES[dtype]}"),
        **dict.fromkeys(["bias", "logsumexp", "d_bias"], "*fp32"),
        **dict.fromkeys(["tokens", "regions"], "*i64"),
        **dict.fromkeys(["batch", "windows", "heads"], "i32"),
        **dict.fromkeys(constants, "constexpr"),
        "scale": "fp32",
    }
    signature = {argument: types[argument] for argument in kernel.arg_names}
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, kind in enumerate(signature.values())
        if kind.startswith("*")
    }
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    return triton.compile(source, target, triton_attention.options(capability // 10))


def resources(binary, folder):
    """REG is registers for each thread. STACK and LOCAL are the bytes that did not fit them."""
    path = folder / "kernel.cubin"
    path.write_bytes(binary.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", path]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {key: int(value) for key, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}


@pytest.mark.parametrize("name", ["forward", "backward"])
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=TYPES.get)
@pytest.mark.parametrize(
    "window, mask", [(7, 0.0), (7, MASKED), (8, 0.0), (8, MASKED), (12, MASKED), (16, MASKED)]
)
def test_published_shapes(name, capability, dtype, window, mask, tmp_path):
    binary = build(name, capability, dtype, window, mask=mask)
    used = resources(binary, tmp_path)
    print(name, capability, dtype, window, mask, used, binary.metadata.shared)
    assert binary.metadata.shared <= SHARED_MEMORY
    assert "mma" in binary.asm["ptx"]
    assert not re.search(r"\b(atom|red)\.", binary.asm["ptx"])
    if window <= 8:
        assert used["STACK"] == used["LOCAL"] == 0


@pytest.mark.parametrize("name", ["forward", "backward"])
@pytest.mark.parametrize(
    "dtype, window, width",
    [(torch.float32, 7, 32), (torch.float16, 1, 5), (torch.bfloat16, 12, 128)],
)
def test_other_shapes(name, dtype, window, width):
    binary = build(name, 90, dtype, window, width)
    assert binary.metadata.shared <= SHARED_MEMORY
    assert "tf32" not in binary.asm["ptx"]
