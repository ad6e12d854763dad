"""The kernels as differentiable functions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin import compat
from swin.model.native.library import (
    call,
    has_brief_products,
    has_own_products,
    lanes,
    why_unavailable,
)

# Work is cut into this many shares whatever the thread count, which fixes the order of each sum.
_SLOTS = 32
# The MLP takes its rows in runs whose hidden activations (in floats) stay in the cache, but never
# in runs so short that reading the weights would dominate.
_HIDDEN_PER_RUN = 2**19
_SHORTEST_RUN = 1024


def handles(path: str, x: Tensor) -> bool:
    """Whether x is ordinary float32 memory on the host, with nothing recording its use."""
    return (
        path == "native"
        and not compat.is_capturing()
        and type(x) is Tensor
        and x.is_cpu
        and x.dtype == torch.float32
        and x.numel() > 0
        and not torch._C._are_functorch_transforms_active()
        and why_unavailable() is None
    )


def handles_products(path: str, x: Tensor) -> bool:
    """Under autocast, only our own products can round their inputs to bfloat16."""
    rounding = compat.cpu_autocast_dtype()
    return handles(path, x) and (
        not rounding or (rounding == torch.bfloat16 and has_brief_products())
    )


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
    if not has_own_products():
        return torch.nn.functional.linear(x, weight, bias)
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
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, bias, tokens, regions = ctx.saved_tensors
        heads, n, _ = bias.shape
        grad_qkv = torch.empty_like(qkv)
        grad_bias = bias.new_zeros(ctx.slots, heads, n, n + -n % lanes())
        inputs = (qkv, bias, tokens, regions, grad.contiguous())
        call("attention", *ctx.sizes, *inputs, grad_qkv, grad_bias)
        return grad_qkv, grad_bias.sum(0)[..., :n], None, None, None


def _normalise(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rows, width = x.numel() // x.shape[-1], x.shape[-1]
    out, moments = torch.empty_like(x), x.new_empty(rows, 2)
    call("layer_norm", _SLOTS, rows, width, float(eps), x, weight, bias, out, moments)
    return out, moments


def _save(ctx: Any, x: Tensor, *others: Tensor) -> None:
    """In place of a layer norm's untouched output, saves its input, which is stored anyway."""
    version, eps, inputs = getattr(x, "_swin_norm", (None, None, ()))
    ctx.eps = eps if inputs and version == x._version else None
    ctx.save_for_backward(*((x,) if ctx.eps is None else inputs), *others)


def _saved(ctx: Any) -> tuple[Tensor, ...]:
    if ctx.eps is None:
        return ctx.saved_tensors
    x, weight, bias, *others = ctx.saved_tensors
    return (_normalise(x, weight, bias, ctx.eps)[0], *others)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out, moments = _normalise(x, weight, bias, eps)
        ctx.save_for_backward(x, weight, moments)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, moments = ctx.saved_tensors
        grad_x, partial = torch.empty_like(x), x.new_zeros(_SLOTS, 2, len(weight))
        inputs = (x, weight, moments, grad.contiguous())
        call("layer_norm_backward", _SLOTS, len(moments), len(weight), *inputs, grad_x, partial)
        return (grad_x, *partial.sum(0), None)


def product(
    a: Tensor, b: Tensor, out: Tensor, brief: bool, bias: Tensor | None = None, adds: bool = False
) -> Tensor:
    """out = a @ b, plus a bias or plus itself. `brief` rounds a and b to bfloat16."""
    if not has_own_products():
        if adds:
            return out.addmm_(a, b)
        return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)
    a, b = (matrix if 1 in matrix.stride() else matrix.contiguous() for matrix in (a, b))
    bias = None if bias is None else bias.contiguous()
    sizes = (*out.shape, len(b))
    call("product", brief, *sizes, a, *a.stride(), b, *b.stride(), bias, adds, out)
    return out


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.brief = compat.cpu_autocast_dtype() is not None
        _save(ctx, x, weight)
        out = x.new_empty(*x.shape[:-1], len(weight))
        product(_rows(x), weight.t(), _rows(out), ctx.brief, bias)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad = _saved(ctx), _rows(grad)
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = torch.empty_like(x)
            product(grad, weight, _rows(grad_x), ctx.brief)
        if ctx.needs_input_grad[1]:
            grad_weight = product(grad.t(), _rows(x), x.new_empty(weight.shape), ctx.brief)
        return grad_x, grad_weight, grad.sum(0) if ctx.needs_input_grad[2] else None


def _runs(rows: int, hidden: int) -> list[slice]:
    count = max(1, rows // max(_SHORTEST_RUN, _HIDDEN_PER_RUN // hidden))
    length = -(-rows // count)
    return [slice(start, min(start + length, rows)) for start in range(0, rows, length)]


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, recording: bool
    ) -> Tensor:
        ctx.brief = brief = compat.cpu_autocast_dtype() is not None
        out = x.new_empty(*x.shape[:-1], len(w2))
        rows, out_rows = _rows(x), _rows(out)
        runs = _runs(len(rows), len(w1))
        stores = recording and any(ctx.needs_input_grad)
        hidden = x.new_empty(len(rows) if stores else 0, len(w1))
        buffer = x.new_empty(runs[0].stop, len(w1))
        for run in runs:
            active = buffer[: run.stop - run.start]
            before = product(rows[run], w1.t(), hidden[run] if stores else active, brief)
            call("gelu", _SLOTS, *active.shape, before, b1, active)
            product(active, w2.t(), out_rows[run], brief, b2)
        _save(ctx, x, hidden, w1, b1, w2)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, hidden, w1, b1, w2 = _saved(ctx)
        grad_x, grad_w1, grad_w2 = (t.new_empty(t.shape) for t in (x, w1, w2))
        rows, grad, grad_rows, brief = _rows(x), _rows(grad.contiguous()), _rows(grad_x), ctx.brief
        runs = _runs(len(rows), len(w1))
        buffers, grad_b1 = x.new_empty(2, runs[0].stop, len(w1)), x.new_zeros(_SLOTS, len(w1))
        for run in runs:
            active, inner = buffers[:, : run.stop - run.start]
            product(grad[run], w2, inner, brief)
            call("gelu_backward", _SLOTS, *inner.shape, hidden[run], b1, active, inner, grad_b1)
            product(grad[run].t(), active, grad_w2, brief, adds=run.start > 0)
            product(inner.t(), rows[run], grad_w1, brief, adds=run.start > 0)
            product(inner, w1, grad_rows[run], brief)
        return grad_x, grad_w1, grad_b1.sum(0), grad_w2, grad.sum(0), None
