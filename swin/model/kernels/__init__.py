"""The one place that chooses how the same mathematics is carried out, from the tensor."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from swin import compat
from swin.model.kernels import cpu
from swin.model.windows import Windows

KERNELS = {
    "native": "tuned, with compiled CPU kernels",
    "fused": "tuned, with fused attention",
    "gather": "tuned, with torch operations only",
    "plain": "plain roll and matmul attention",
}
# A setting is one of KERNELS, `auto` for the fastest, or `torch` for the fastest of torch's own.
SETTINGS = ("auto", "torch", *KERNELS)
READING_THE_MAP = ("native",)  # these need no roll and no partition


class Layer(nn.Module):
    """A layer that has several forms. `SwinTransformer.use_kernels` changes the setting."""

    kernels = "auto"


def choose(setting: str, x: Tensor) -> str:
    """One of KERNELS. Whatever records or transforms the computation can only see plain torch."""
    if compat.is_capturing() or type(x) is not Tensor:
        return "plain"
    if setting in ("fused", "gather", "plain"):
        return setting
    if x.is_cuda:
        return "fused"
    # Any float mask sends the NPU's fused attention down the matmul path, so it gains nothing.
    return "native" if setting != "torch" and cpu.takes(x) else "gather"


def is_native(setting: str, x: Tensor) -> bool:
    return choose(setting, x) == "native"


def is_native_matmul(setting: str, x: Tensor) -> bool:
    return is_native(setting, x) and cpu.multiplies_in(compat.cpu_autocast_dtype())


def attention(chosen: str, qkv: Tensor, bias: Tensor, windows: Windows, scale: float) -> Tensor:
    """qkv [batch, height, width, 3 * channels] and bias [heads, N, N] -> the attended map."""
    return cpu.attention(qkv.float(), bias.float(), windows.tokens, windows.regions, scale)


def describe(setting: str, device: torch.device) -> str:
    chosen = choose(setting, torch.empty(1, device=device))
    if chosen == "gather" and device.type == "cpu" and setting in ("auto", "native"):
        return f"{KERNELS[chosen]} ({cpu.why_unavailable()})"
    return KERNELS[chosen]
