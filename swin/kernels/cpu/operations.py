"""Wraps the C attention, layer norm and GEMM as autograd functions."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swin.kernels.cpu.library import Attention, Operand, RowMap, call, empty, floats, lanes
from swin.kernels.cpu.state import Rounding, are_constant, current_rounding, once
from swin.kernels.formulas import attend_in_place, needs_plain, plain_gradients

# A sum over rows is split into this many partial sums (slots) whatever the thread count, so that
# the order of its additions is fixed.
SLOTS = 32


def attention(qkv: Tensor, bias: Tensor, tokens: Tensor, regions: Tensor, scale: float) -> Tensor:
    """Return the window attention of qkv [batch, height, width, 3 * channels], using the C kernel.

    `bias` is the position bias [heads, N, N], for windows of N tokens. `tokens` and `regions` are
    [windows, N]: each token's index in the flattened feature map, and its mask region.
    """
    expect(bias, bias.shape[0], tokens.shape[1], tokens.shape[1])
    return _Attention.apply(qkv.contiguous(), bias, tokens, regions, float(scale))


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Return the layer norm of x over its last dimension, using the C kernel.

    The output is tagged with the norm's inputs, so that the next layer can recompute it in backward
    instead of storing it.
    """
    expect(weight, x.shape[-1])
    expect(bias, x.shape[-1])
    inputs = (x.contiguous(), weight.contiguous(), bias.contiguous())
    out = _LayerNorm.apply(*inputs, eps)
    if out.requires_grad:
        out._swin_norm = (out._version, eps, inputs)
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` with the C GEMM, in the precision that `current_rounding` gives."""
    expect(weight, len(weight), x.shape[-1])
    if bias is not None:
        expect(bias, len(weight))
    return _Linear.apply(x.contiguous(), weight, bias)


def expect(parameter: Tensor, *shape: int) -> None:
    """Raise unless `parameter` is a float32 CPU tensor of this shape. The C code checks nothing."""
    if parameter.shape != shape or parameter.dtype != torch.float32 or not parameter.is_cpu:
        raise RuntimeError(
            f"A float32 input on the CPU needs a float32 parameter of shape {shape} there; "
            f"found {parameter.dtype} {tuple(parameter.shape)} on {parameter.device}."
        )


def attention_struct(bias: Tensor, regions: Tensor, channels: int, scale: float) -> Attention:
    windows, n = regions.shape
    heads = len(bias)
    bias = bias.transpose(1, 2).contiguous()  # The kernel's scores are [keys, queries].
    sizes = {"windows": windows, "n": n, "heads": heads, "dim": channels // heads}
    return Attention(**sizes, scale=scale, bias=bias, regions=regions)


def window_slots(windows: int, heads: int) -> int:
    """Return into how many chunks to divide `windows` attention windows for the CPU's threads.

    One job of a thread computes one head over one chunk.
    """
    return min(windows, max(1, 2 * SLOTS // heads))


def bias_sums(bias: Tensor, slots: int) -> Tensor:
    """Return `slots` zeroed accumulators for the gradient of the position bias [heads, N, N].

    The result is [slots, heads, N, N], with the last dimension padded to whole SIMD vectors.
    """
    heads, n, _ = bias.shape
    return bias.new_zeros(slots, heads, n, n + -n % lanes())


def bias_gradient(sums: Tensor) -> Tensor:
    """Reduce the partial sums from `bias_sums` to a gradient [heads, N queries, N keys]."""
    return sums.sum(0)[..., : sums.shape[2]].transpose(1, 2)


def _attend(
    qkv: Tensor, bias: Tensor, tokens: Tensor, regions: Tensor, scale: float, *rest: Tensor | None
) -> None:
    """Call the C attention kernel, forward or backward.

    `rest` holds its output buffers and gradients: out, grad_out, grad_qkv and grad_bias.
    """
    windows = len(qkv) * len(tokens)
    row_map = RowMap(tokens=tokens.numel(), map_tokens=tokens.numel(), order=tokens)
    problem = attention_struct(bias, regions, qkv.shape[-1] // 3, scale)
    call("attend", window_slots(windows, len(bias)), problem, 0, windows, row_map, qkv, *rest, None)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, bias: Tensor, tokens: Tensor, regions: Tensor, scale: float
    ) -> Tensor:
        ctx.scale = scale
        ctx.save_for_backward(qkv, bias, tokens, regions)
        out = empty(*qkv.shape[:-1], qkv.shape[-1] // 3)
        _attend(qkv, bias, tokens, regions, scale, out, None, None, None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, bias, tokens, regions = ctx.saved_tensors
        if needs_plain(grad):
            plain = partial(attend_in_place, tokens=tokens, regions=regions, scale=ctx.scale)
            return (*plain_gradients(plain, [qkv, bias], grad), None, None, None)
        grad_qkv = empty(*qkv.shape)
        sums = bias_sums(bias, window_slots(len(qkv) * len(tokens), len(bias)))
        _attend(qkv, bias, tokens, regions, ctx.scale, None, grad.contiguous(), grad_qkv, sums)
        return grad_qkv, bias_gradient(sums), None, None, None


def _normalize(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rows, width = x.numel() // x.shape[-1], x.shape[-1]
    out = empty(*x.shape)
    moments = empty(rows, 2)
    call("layer_norm", rows, width, float(eps), x, weight, bias, out, moments)
    return out, moments


def save_input(ctx: Any, x: Tensor, *others: Tensor | None) -> None:
    """Save `x` and `others` for backward.

    If `x` is the unmodified output of `layer_norm`, save that norm's inputs instead. The norm has
    saved them already, so this takes no more memory.
    """
    version, eps, inputs = getattr(x, "_swin_norm", (None, None, ()))
    ctx.eps = eps if inputs and version == x._version else None
    ctx.save_for_backward(*((x,) if ctx.eps is None else inputs), *others)


def saved_input(ctx: Any, plain: bool) -> tuple[Tensor, ...]:
    """Return the tensors given to `save_input`, recomputing `x` if it came from a layer norm.

    With `plain`, torch's operators recompute `x`, so that it can be differentiated.
    """
    if ctx.eps is None:
        return ctx.saved_tensors
    x, weight, bias, *others = ctx.saved_tensors
    if plain:
        with torch.enable_grad():
            return (_plain_norm(ctx.eps, x, weight, bias), *others)
    return (_normalize(x, weight, bias, ctx.eps)[0], *others)


def _plain_norm(eps: float, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out, moments = _normalize(x, weight, bias, eps)
        ctx.save_for_backward(x, weight, bias, moments)
        ctx.eps = eps
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, moments = ctx.saved_tensors
        if needs_plain(grad):
            return (*plain_gradients(partial(_plain_norm, ctx.eps), [x, weight, bias], grad), None)
        grad_x = empty(*x.shape)
        sums = x.new_zeros(SLOTS, 2, len(weight))
        inputs = (x, weight, moments, grad.contiguous())
        call("layer_norm_backward", SLOTS, len(moments), len(weight), *inputs, grad_x, sums)
        return (grad_x, *sums.sum(0), None)


def operand(matrix: Tensor) -> Operand:
    """Wrap a matrix as an argument of the C matmul, copying it only if neither stride is 1."""
    matrix = matrix if 1 in matrix.stride() else matrix.contiguous()
    return Operand(data=matrix, row_stride=matrix.stride(0), col_stride=matrix.stride(1))


def packed(matrix: Tensor, rounding: Rounding) -> Operand:
    """Copy a weight [N, K] into the layout that the C matmul reads fastest, for repeated use.

    Inside `constant_weights`, the copy is cached.
    """

    def pack() -> Operand:
        b = operand(matrix)
        memory = empty(floats("packed", rounding, *matrix.shape))
        call("pack", rounding, *matrix.shape, b, memory)
        b.update(packed=memory)
        return b

    return once(matrix, rounding, pack)


def matmul(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    rounding: Rounding,
    bias: Tensor | None = None,
    adds: bool = False,
) -> Tensor:
    """Write a @ b to `out`, plus the old `out` if `adds` is set, or else plus `bias` if given."""
    bias = contiguous(bias)
    call("matmul", rounding, *out.shape, len(b), operand(a), operand(b.t()), bias, adds, out)
    return out


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.rounding = current_rounding()
        save_input(ctx, x, weight)
        out = empty(*x.shape[:-1], len(weight))
        b = packed(weight, ctx.rounding) if are_constant() else operand(weight)
        sizes = (len(_rows(x)), *weight.shape)
        call("matmul", ctx.rounding, *sizes, operand(_rows(x)), b, contiguous(bias), False, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if needs_plain(grad):
            x, weight = saved_input(ctx, plain=True)
            grad_bias = _rows(grad).sum(0) if ctx.needs_input_grad[2] else None
            return grad @ weight, _rows(grad).t() @ _rows(x), grad_bias
        x, weight = saved_input(ctx, plain=False)
        grad = _rows(grad)
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = empty(*x.shape)
            matmul(grad, weight, _rows(grad_x), ctx.rounding)
        if ctx.needs_input_grad[1]:
            grad_weight = matmul(grad.t(), _rows(x), empty(*weight.shape), ctx.rounding)
        return grad_x, grad_weight, grad.sum(0) if ctx.needs_input_grad[2] else None
