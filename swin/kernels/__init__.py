"""Chooses, at each call and from the tensor, which implementation of a layer runs."""

from __future__ import annotations

from typing import Callable

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor, nn

from swin.kernels import cpu, triton_attention
from swin.kernels.cpu.constants import constant_weights as constant_weights
from swin.kernels.cpu.rounding import keeping_rounding
from swin.model import stock
from swin.model.windows import Windows
from swin.utils import compat

KERNELS = {
    "native": "tuned, with compiled CPU kernels",
    "fused": "tuned, with fused attention",
    "gather": "tuned, with torch operations only",
    "plain": "plain roll and matmul attention",
}
# A setting is one of KERNELS, which run anywhere, `triton`, which needs CUDA, `auto` for the
# fastest, or `torch` for the fastest of torch's own.
SETTINGS = ("auto", "torch", "triton", *KERNELS)
READING_THE_MAP = ("native", "triton")  # these need no roll and no partition


class Layer(nn.Module):
    """A layer with several implementations. `SwinTransformer.use_kernels` changes the setting."""

    kernels = "auto"
    label = ""  # its name in the model, for messages


def choose(setting: str, x: Tensor) -> str:
    """Return `triton` or one of KERNELS. Export, tracing and `torch.func` get plain torch."""
    compiling = compat.is_only_compiling()
    if (compat.is_capturing() and not compiling) or type(x) is not Tensor:
        return "plain"
    if setting in ("fused", "gather", "plain"):
        return setting
    if setting == "triton":
        return "plain" if _is_watched() else setting
    if x.is_cuda:
        return "fused"
    if compiling:
        return "plain"
    # Any float mask sends the NPU's fused attention down the matmul path, so it gains nothing.
    if setting == "torch" or not cpu.takes(x):
        return "gather"
    return "plain" if _is_watched() else "native"


def _is_watched() -> bool:
    """Return whether a mode of torch's is active, which could not see into our own kernels."""
    mode = compat.active_mode()
    if mode:
        stock.log_once("mode", mode, f"Under {mode}, every layer runs without our kernels.")
    return bool(mode)


def is_native(setting: str, x: Tensor) -> bool:
    return choose(setting, x) == "native"


def is_native_matmul(setting: str, x: Tensor) -> bool:
    return is_native(setting, x) and cpu.multiplies_in(compat.cpu_autocast_dtype())


def attention(chosen: str, qkv: Tensor, bias: Tensor, windows: Windows, scale: float) -> Tensor:
    """Attend within qkv [batch, height, width, 3 * channels], with a bias of [heads, N, N]."""
    if chosen == "triton":
        return triton_attention.attention(qkv, bias, windows, scale)
    return cpu.attention(qkv.float(), bias.float(), windows.tokens, windows.regions, scale)


def fused_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Run torch's fused attention on tensors of [batch, heads, N, head width]."""
    if compat.is_capturing():
        return F.scaled_dot_product_attention(q, k, v, bias)
    # A frozen bias admits cuDNN, which builds a plan for each batch size of `LayerDropout`.
    with compat.without_cudnn_attention():
        return F.scaled_dot_product_attention(q, k, v, bias)


def checkpoint(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Call the function, and recompute it in backward with the same rounding of its matmuls."""
    x = x.view_as(x)  # without a norm's record of its inputs, which a restored x would lack
    return torch.utils.checkpoint.checkpoint(keeping_rounding(function), x, use_reentrant=False)


def describe(setting: str, device: torch.device) -> str:
    """Say in words which kernels that setting runs on the device."""
    if setting == "triton":
        triton_attention.require_device(device)
        where = "Triton's interpreter" if triton_attention.is_interpreted() else "Triton"
        return f"tuned, with window attention in {where}"
    chosen = choose(setting, torch.empty(1, device=device))
    if chosen == "gather" and device.type == "cpu" and setting in ("auto", "native"):
        return f"{KERNELS[chosen]} ({cpu.why_unavailable()})"
    return KERNELS[chosen]
