"""Wraps the Triton window attention as custom operators for `torch.compile`."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from swin.errors import InputError
from swin.kernels.formulas import MASKED, TwiceDifferentiable, attend_in_place
from swin.model.windows import Windows
from swin.utils import compat

# A launch aims at this many programs, several for each multiprocessor. The number is not read from
# the GPU, so that the shapes alone decide the order in which the bias's gradient is summed.
_PROGRAMS = 1024
_WIDEST_HEAD = 128
# These are the sides of a tile of scores. Wide heads and float32, which does not use tensor cores
# here, need more registers and take the small one.
_BLOCK, _SMALL_BLOCK = 64, 32


def attention(qkv: Tensor, bias: Tensor, windows: Windows, scale: float) -> Tensor:
    """Return the window attention of qkv [batch, height, width, 3 * channels], using Triton.

    The result is [batch, height, width, channels]. `bias` is the position bias [heads, N, N], for
    windows of N tokens. The bias and the softmax are float32 for any qkv dtype.
    """
    compat.require(compat.TRITON_OPERATORS, "MODEL.KERNELS triton", "2.7")
    tokens, regions = windows.tokens, windows.regions
    bias = bias.float().contiguous()
    mask = MASKED if any(windows.shift) else 0.0
    out, _ = torch.ops.swin.window_attention(qkv, bias, tokens, regions, scale, mask)
    if compat.is_only_compiling():
        return out
    plain = functools.partial(attend_in_place, tokens=tokens, regions=regions, scale=scale)
    return TwiceDifferentiable.apply(out, plain, qkv, bias)


def is_interpreted() -> bool:
    """Return whether TRITON_INTERPRET was set when the kernels were first imported."""
    from triton import JITFunction

    return not isinstance(_source().forward, JITFunction)


def require_device(device: torch.device) -> None:
    """Raise an error that says why, unless the Triton kernels can run on `device`."""
    compat.require(compat.TRITON_OPERATORS, "MODEL.KERNELS triton", "2.7")
    if not compat.has_triton():
        raise _refusal("Triton is not installed; it comes with torch's CUDA builds for Linux")
    if device.type == "cpu" and is_interpreted():
        return
    if device.type != "cuda":
        raise _refusal(f"that needs a CUDA device, and the model is on the {device.type}")
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        raise _refusal(f"that needs compute capability 8.0 or later; {device} has {major}.{minor}")


def _require_input(qkv: Tensor, width: int) -> None:
    require_device(qkv.device)
    if qkv.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise _refusal(f"that takes float32, bfloat16 or float16, and the model is {qkv.dtype}")
    if qkv.dtype == torch.bfloat16 and is_interpreted():
        raise _refusal("Triton's interpreter gets bfloat16 wrong; PRECISION float or half works")
    if width > _WIDEST_HEAD:
        raise _refusal(f"that takes heads of up to {_WIDEST_HEAD} channels, and these have {width}")


def _refusal(reason: str) -> InputError:
    return InputError(f"MODEL.KERNELS is triton, but {reason}. MODEL.KERNELS auto runs anywhere.")


def _source() -> Any:
    from swin.kernels import triton_source

    return triton_source


def constants(tokens: int, width: int, dtype: torch.dtype, mask: float) -> dict[str, Any]:
    """Return the Triton kernels' compile-time constants, such as their tile sizes, by name.

    `tokens` is the number of tokens in a window, `width` the channels of a head, and `mask` the
    value added to masked attention scores. Tile sides are powers of two, at least 16.
    """
    padded, tile_d = (max(16, 1 << (side - 1).bit_length()) for side in (tokens, width))
    tile = min(padded, _SMALL_BLOCK if dtype == torch.float32 or width > 64 else _BLOCK)
    tiles = math.ceil(tokens / tile)
    return {"N": tokens, "D": width, "BLOCK": tile, "BLOCK_D": tile_d, "TILES": tiles, "MASK": mask}


def options(capability: int) -> dict[str, int]:
    """Return Triton's launch options for a GPU of this major compute capability.

    A second pipeline stage loads the next window early. Only Hopper (9) has the registers for it.
    """
    return {"num_warps": 4, "num_stages": 2 if capability == 9 else 1}


def _launch(kernel: Any, grid: tuple[int, int], qkv: Tensor, *others: Any, **fixed: Any) -> None:
    capability = torch.cuda.get_device_capability(qkv.device)[0] if qkv.is_cuda else 0
    with torch.cuda.device_of(qkv):
        kernel[grid](qkv, *others, **fixed, **options(capability))


def _grid(programs_per_window: int, windows: int) -> tuple[int, int]:
    return programs_per_window, max(1, min(windows, _PROGRAMS // programs_per_window))


def _empty_outputs(qkv: Tensor, bias: Tensor, tokens: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    out = qkv.new_empty(*qkv.shape[:-1], qkv.shape[-1] // 3)
    return out, bias.new_empty(qkv.shape[0] * tokens.shape[0], *bias.shape[:2])


def _empty_gradients(qkv: Tensor, bias: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return qkv.new_empty(qkv.shape), bias.new_empty(bias.shape)


def _forward(
    qkv: Tensor, bias: Tensor, tokens: Tensor, regions: Tensor, scale: float, mask: float
) -> tuple[Tensor, Tensor]:
    """Return the attention's output, and the logsumexp of each query's scores for backward."""
    batch, windows, heads = len(qkv), len(tokens), len(bias)
    width = qkv.shape[-1] // (3 * heads)
    _require_input(qkv, width)
    fixed = constants(tokens.shape[1], width, qkv.dtype, mask)
    inputs = [tensor.contiguous() for tensor in (qkv, bias, tokens, regions)]
    outputs = _empty_outputs(qkv, bias, tokens)
    grid = _grid(heads * fixed["TILES"], batch * windows)
    _launch(_source().forward, grid, *inputs, *outputs, scale, batch, windows, heads, **fixed)
    return outputs


def _backward(
    qkv: Tensor,
    bias: Tensor,
    tokens: Tensor,
    regions: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    d_out: Tensor,
    scale: float,
    mask: float,
) -> tuple[Tensor, Tensor]:
    batch, windows, heads = len(qkv), len(tokens), len(bias)
    fixed = constants(tokens.shape[1], out.shape[-1] // heads, qkv.dtype, mask)
    tiles = fixed["TILES"]
    grid = _grid(heads * tiles**2, batch * windows)
    inputs = [tensor.contiguous() for tensor in (qkv, bias, tokens, regions, out, logsumexp, d_out)]
    d_qkv, d_bias = qkv.new_empty(tiles, *qkv.shape), bias.new_empty(grid[1], *bias.shape)
    _launch(_source().backward, grid, *inputs, d_qkv, d_bias, scale, batch, windows, heads, **fixed)
    return d_qkv[0] if tiles == 1 else d_qkv.sum(0, dtype=qkv.dtype), d_bias.sum(0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.scalars = inputs[4:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if d_out is None:  # `TwiceDifferentiable` has done the work in plain torch.
        return (None,) * 6
    grads = torch.ops.swin.window_attention_backward(*ctx.saved_tensors, d_out, *ctx.scalars)
    return (*grads, None, None, None, None)


if compat.TRITON_OPERATORS:
    _operator = torch.library.custom_op("swin::window_attention", _forward, mutates_args=())
    _operator.register_fake(_empty_outputs)
    _operator.register_autograd(_gradients, setup_context=_save)
    torch.library.custom_op(
        "swin::window_attention_backward", _backward, mutates_args=()
    ).register_fake(_empty_gradients)
