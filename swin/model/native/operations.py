"""The kernels as differentiable functions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin import compat
from swin.model.native.library import call, why_unavailable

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


def attention(qkv: Tensor, bias: Tensor, tokens: Tensor, regions: Tensor, scale: float) -> Tensor:
    """qkv [batch, height, width, 3 * channels] and bias [heads, N, N] -> the attended map."""
    _expect(bias, bias.shape[0], tokens.shape[1], tokens.shape[1])
    return _Attention.apply(qkv.contiguous(), bias.contiguous(), tokens, regions, float(scale))


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    _expect(weight, x.shape[-1])
    _expect(bias, x.shape[-1])
    return _LayerNorm.apply(x.contiguous(), weight.contiguous(), bias.contiguous(), eps)


def mlp(x: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor) -> Tensor:
    """Linear, GELU, linear. GELU's output is recomputed in backward rather than stored."""
    _expect(bias1, len(weight1))
    rows = x.reshape(-1, x.shape[-1])
    out = _Mlp.apply(rows, weight1, bias1.contiguous(), weight2, bias2, torch.is_grad_enabled())
    return out.reshape(*x.shape[:-1], -1)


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
        grad_bias = bias.new_zeros(ctx.slots, heads, n, n + -n % 8)
        inputs = (qkv, bias, tokens, regions, grad.contiguous())
        call("attention", *ctx.sizes, *inputs, grad_qkv, grad_bias)
        return grad_qkv, grad_bias.sum(0)[..., :n], None, None, None


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        rows, width = x.numel() // x.shape[-1], x.shape[-1]
        out, moments = torch.empty_like(x), x.new_empty(rows, 2)
        call("layer_norm", _SLOTS, rows, width, float(eps), x, weight, bias, out, moments)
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


def _runs(rows: int, hidden: int) -> list[slice]:
    count = max(1, rows // max(_SHORTEST_RUN, _HIDDEN_PER_RUN // hidden))
    length = -(-rows // count)
    return [slice(start, min(start + length, rows)) for start in range(0, rows, length)]


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, recording: bool
    ) -> Tensor:
        runs = _runs(len(x), len(w1))
        stores = recording and any(ctx.needs_input_grad)
        hidden = x.new_empty(len(x) if stores else 0, len(w1))
        buffer, out = x.new_empty(runs[0].stop, len(w1)), x.new_empty(len(x), len(w2))
        for run in runs:
            active = buffer[: run.stop - run.start]
            before = torch.mm(x[run], w1.t(), out=hidden[run] if stores else active)
            call("gelu", _SLOTS, *active.shape, before, b1, active)
            torch.addmm(b2, active, w2.t(), out=out[run])
        ctx.save_for_backward(x, hidden, w1, b1, w2)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, hidden, w1, b1, w2 = ctx.saved_tensors
        runs, grad = _runs(len(x), len(w1)), grad.contiguous()
        buffers = x.new_empty(2, runs[0].stop, len(w1))
        grad_x, grad_w1, grad_w2 = (t.new_empty(t.shape) for t in (x, w1, w2))
        grad_b1 = x.new_zeros(_SLOTS, len(w1))
        for run in runs:
            active, inner = buffers[:, : run.stop - run.start]
            torch.mm(grad[run], w2, out=inner)
            call("gelu_backward", _SLOTS, *inner.shape, hidden[run], b1, active, inner, grad_b1)
            earlier = int(run.start > 0)  # with beta 0, addmm ignores what the memory held
            grad_w2.addmm_(grad[run].t(), active, beta=earlier)
            grad_w1.addmm_(inner.t(), x[run], beta=earlier)
            torch.mm(inner, w1, out=grad_x[run])
        return grad_x, grad_w1, grad_b1.sum(0), grad_w2, grad.sum(0), None
