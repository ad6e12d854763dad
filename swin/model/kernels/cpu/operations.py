"""The kernels as differentiable functions."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swin.model.kernels.cpu.library import (
    call,
    has_own_matmul,
    lanes,
)
from swin.model.kernels.cpu.rounding import Rounding, current_rounding
from swin.model.kernels.second_order import needs_plain, plain_gradients
from swin.model.windows import attend_in_place

# Work is cut into this many slots whatever the thread count, which fixes the order of each sum.
_SLOTS = 32
# The MLP takes its rows in runs whose hidden activations (in floats) stay in the cache, but never
# in runs so short that reading the weights would dominate.
_HIDDEN_PER_RUN = 2**19
_SHORTEST_RUN = 1024


def attention(qkv: Tensor, bias: Tensor, tokens: Tensor, regions: Tensor, scale: float) -> Tensor:
    """qkv [batch, height, width, 3 * channels] and bias [heads, N, N] -> the attended map."""
    _expect(bias, bias.shape[0], tokens.shape[1], tokens.shape[1])
    return _Attention.apply(qkv.contiguous(), bias.contiguous(), tokens, regions, float(scale))


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    _expect(weight, x.shape[-1])
    _expect(bias, x.shape[-1])
    inputs = (x.contiguous(), weight.contiguous(), bias.contiguous())
    out = _LayerNorm.apply(*inputs, eps)
    if out.requires_grad:
        out._swin_norm = (out._version, eps, inputs)
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _is_ours(current_rounding()):
        return F.linear(x, weight, bias)
    _expect(weight, len(weight), x.shape[-1])
    if bias is not None:
        _expect(bias, len(weight))
    return _Linear.apply(x.contiguous(), weight, bias)


def mlp(x: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor) -> Tensor:
    """Linear, GELU, linear. GELU's output is recomputed in backward rather than stored."""
    _expect(weight1, len(weight1), x.shape[-1])
    _expect(bias1, len(weight1))
    _expect(weight2, len(weight2), len(weight1))
    _expect(bias2, len(weight2))
    recording = torch.is_grad_enabled()
    return _Mlp.apply(x.contiguous(), weight1, bias1.contiguous(), weight2, bias2, recording)


def _expect(parameter: Tensor, *shape: int) -> None:
    """The kernels trust their pointers."""
    if parameter.shape != shape or parameter.dtype != torch.float32 or not parameter.is_cpu:
        raise RuntimeError(
            f"A float32 input on the CPU needs a float32 parameter of shape {shape} there; "
            f"found {parameter.dtype} {tuple(parameter.shape)} on {parameter.device}."
        )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, bias: Tensor, tokens: Tensor, regions: Tensor, scale: float
    ) -> Tensor:
        (windows, n), heads, channels = tokens.shape, len(bias), qkv.shape[-1] // 3
        ctx.slots = min(len(qkv) * windows, max(1, 2 * _SLOTS // heads))
        ctx.sizes = (ctx.slots, len(qkv), windows, n, heads, channels // heads, scale)
        ctx.save_for_backward(qkv, bias, tokens, regions)
        out = qkv.new_empty(*qkv.shape[:-1], channels)
        call("attention", *ctx.sizes, qkv, bias, tokens, regions, None, out, None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, bias, tokens, regions = ctx.saved_tensors
        if needs_plain(grad):
            plain = partial(attend_in_place, tokens=tokens, regions=regions, scale=ctx.sizes[-1])
            return (*plain_gradients(plain, [qkv, bias], grad), None, None, None)
        heads, n, _ = bias.shape
        grad_qkv = torch.empty_like(qkv)
        grad_bias = bias.new_zeros(ctx.slots, heads, n, n + -n % lanes())
        inputs = (qkv, bias, tokens, regions, grad.contiguous())
        call("attention", *ctx.sizes, *inputs, grad_qkv, grad_bias)
        return grad_qkv, grad_bias.sum(0)[..., :n], None, None, None


def _normalize(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rows, width = x.numel() // x.shape[-1], x.shape[-1]
    out, moments = torch.empty_like(x), x.new_empty(rows, 2)
    call("layer_norm", _SLOTS, rows, width, float(eps), x, weight, bias, out, moments)
    return out, moments


def _save(ctx: Any, x: Tensor, *others: Tensor) -> None:
    """In place of a layer norm's untouched output, saves its input, which is stored anyway."""
    version, eps, inputs = getattr(x, "_swin_norm", (None, None, ()))
    ctx.eps = eps if inputs and version == x._version else None
    ctx.save_for_backward(*((x,) if ctx.eps is None else inputs), *others)


def _saved(ctx: Any, plain: bool) -> tuple[Tensor, ...]:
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
        grad_x, sums = torch.empty_like(x), x.new_zeros(_SLOTS, 2, len(weight))
        inputs = (x, weight, moments, grad.contiguous())
        call("layer_norm_backward", _SLOTS, len(moments), len(weight), *inputs, grad_x, sums)
        return (grad_x, *sums.sum(0), None)


def _is_ours(rounding: Rounding) -> bool:
    return rounding == Rounding.INT16 or has_own_matmul()


def matmul(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    rounding: Rounding,
    bias: Tensor | None = None,
    adds: bool = False,
) -> Tensor:
    """out = a @ b, plus a bias or plus itself."""
    if not _is_ours(rounding):
        if adds:
            return out.addmm_(a, b)
        return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)
    a, b = (matrix if 1 in matrix.stride() else matrix.contiguous() for matrix in (a, b))
    bias = None if bias is None else bias.contiguous()
    sizes = (*out.shape, len(b))
    call("matmul", rounding, *sizes, a, *a.stride(), b, *b.stride(), bias, adds, out)
    return out


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.rounding = current_rounding()
        _save(ctx, x, weight)
        out = x.new_empty(*x.shape[:-1], len(weight))
        matmul(_rows(x), weight.t(), _rows(out), ctx.rounding, bias)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if needs_plain(grad):
            x, weight = _saved(ctx, plain=True)
            grad_bias = _rows(grad).sum(0) if ctx.needs_input_grad[2] else None
            return grad @ weight, _rows(grad).t() @ _rows(x), grad_bias
        (x, weight), grad = _saved(ctx, plain=False), _rows(grad)
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = torch.empty_like(x)
            matmul(grad, weight, _rows(grad_x), ctx.rounding)
        if ctx.needs_input_grad[1]:
            grad_weight = matmul(grad.t(), _rows(x), x.new_empty(weight.shape), ctx.rounding)
        return grad_x, grad_weight, grad.sum(0) if ctx.needs_input_grad[2] else None


def _runs(rows: int, hidden: int) -> list[slice]:
    count = max(1, rows // max(_SHORTEST_RUN, _HIDDEN_PER_RUN // hidden))
    length = -(-rows // count)
    return [slice(start, min(start + length, rows)) for start in range(0, rows, length)]


def _plain_mlp(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, recording: bool
    ) -> Tensor:
        ctx.rounding = rounding = current_rounding()
        out = x.new_empty(*x.shape[:-1], len(w2))
        rows, out_rows = _rows(x), _rows(out)
        runs = _runs(len(rows), len(w1))
        stores = recording and any(ctx.needs_input_grad)
        hidden = x.new_empty(len(rows) if stores else 0, len(w1))
        buffer = x.new_empty(runs[0].stop, len(w1))
        for run in runs:
            active = buffer[: run.stop - run.start]
            before = matmul(rows[run], w1.t(), hidden[run] if stores else active, rounding)
            call("gelu", _SLOTS, *active.shape, before, b1, active)
            matmul(active, w2.t(), out_rows[run], rounding, b2)
        _save(ctx, x, hidden, w1, b1, w2, b2)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plain = needs_plain(grad)
        x, hidden, w1, b1, w2, b2 = _saved(ctx, plain)
        if plain:
            return (*plain_gradients(_plain_mlp, [x, w1, b1, w2, b2], grad), None)
        grad_x, grad_w1, grad_w2 = (t.new_empty(t.shape) for t in (x, w1, w2))
        rows, grad, grad_rows, rounding = (
            _rows(x),
            _rows(grad.contiguous()),
            _rows(grad_x),
            ctx.rounding,
        )
        runs = _runs(len(rows), len(w1))
        buffers, grad_b1 = x.new_empty(2, runs[0].stop, len(w1)), x.new_zeros(_SLOTS, len(w1))
        for run in runs:
            active, inner = buffers[:, : run.stop - run.start]
            matmul(grad[run], w2, inner, rounding)
            call("gelu_backward", _SLOTS, *inner.shape, hidden[run], b1, active, inner, grad_b1)
            matmul(grad[run].t(), active, grad_w2, rounding, adds=run.start > 0)
            matmul(inner.t(), rows[run], grad_w1, rounding, adds=run.start > 0)
            matmul(inner, w1, grad_rows[run], rounding)
        return grad_x, grad_w1, grad_b1.sum(0), grad_w2, grad.sum(0), None
