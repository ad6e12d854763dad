"""Runs half a block as one autograd function, on the fused kernel in branch.c.

A half-block is a layer norm, two linear layers with attention or GELU between them, and the
residual addition.
"""

from __future__ import annotations

import ctypes
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swin.kernels.cpu import operations
from swin.kernels.cpu.library import BranchStruct, Operand, RowMap, call, empty, floats
from swin.kernels.cpu.state import Rounding, are_constant, current_rounding
from swin.kernels.formulas import attend_in_place, needs_plain, plain_gradients
from swin.model.windows import Windows

# Up to this many weights stay in the cache, so each thread can run row tiles of its own.
_MOST_WEIGHTS_ALONE = 2**19
# A thread's own tile has about this many hidden activations, so that they stay in the cache too.
_HIDDEN_ALONE = 2**16
# Threads work alone only if each gets this many rows.
_SHORTEST_ALONE = 192
# Tiles that all threads share have about this many rows, which amortizes reading the weights.
_SHARED_RUN = 2048


class Weights(NamedTuple):
    """A residual branch's parameters. `first` and `second` are qkv and proj, or fc1 and fc2."""

    first: Tensor
    first_bias: Tensor | None
    second: Tensor
    second_bias: Tensor | None
    norm: Tensor | None = None  # Without a norm, there is no residual either.
    norm_bias: Tensor | None = None
    position_bias: Tensor | None = None  # [heads, N, N]
    temperatures: Tensor | None = None  # [heads]. With them, attention scores by cosines.


class Options(NamedTuple):
    """The arguments of the fused residual branch kernel that have no gradient."""

    eps: float = 0.0
    windows: Windows | None = None  # Without windows, GELU takes the place of attention.
    attention_scale: float = 1.0
    scale: float = 1.0  # This multiplies the branch before it is added to the residual.
    kept: Tensor | None = None  # Only the samples at these ascending indices run the branch.
    norms_last: bool = False  # The norm follows the second linear layer, as in V2.


def branch(x: Tensor, weights: Weights, options: Options) -> Tensor:
    """Compute a block's attention or MLP, with its norm and residual addition, in one C kernel.

    The result is x + scale * second(attention or GELU(first(norm(x)))), or V2's post-norm form.
    Samples that stochastic depth drops are unchanged. Without a norm, no residual is added.
    """
    x = x.contiguous()
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *weights)):
        return _Branch.apply(options, x, *weights)
    return _forward(x, weights, options, current_rounding(), stores=False)[0]


def formula(options: Options, x: Tensor, *tensors: Any) -> Tensor:
    """Compute the fused `branch` kernel's result in plain torch. `tensors` unpacks a `Weights`."""
    weights = Weights(*tensors)

    def norm(y: Tensor) -> Tensor:
        return F.layer_norm(y, y.shape[-1:], weights.norm, weights.norm_bias, options.eps)

    y = x if options.kept is None else x[options.kept]
    if weights.norm is not None and not options.norms_last:
        y = norm(y)
    if options.windows is None:
        y = F.gelu(F.linear(y, weights.first, weights.first_bias))
    else:
        y = _plain_attention(y, weights, options.windows, options.attention_scale)
    y = F.linear(y, weights.second, weights.second_bias)
    if options.norms_last:
        y = norm(y)
    if weights.norm is None:
        return y
    if options.kept is None:
        return torch.add(x, y, alpha=options.scale)
    return x.index_add(0, options.kept, y, alpha=options.scale)


def _plain_attention(x: Tensor, weights: Weights, windows: Windows, scale: float) -> Tensor:
    assert weights.position_bias is not None
    height, width = windows.size
    x = F.pad(x, (0, 0, 0, windows.padded[1] - width, 0, windows.padded[0] - height))
    qkv = F.linear(x, weights.first, weights.first_bias)
    if weights.temperatures is not None:
        q, k, v = qkv.unflatten(-1, (3, len(weights.temperatures), -1)).unbind(-3)
        q = _unit_length(q) * weights.temperatures[:, None]
        qkv = torch.stack([q, _unit_length(k), v], -3).flatten(-3)
    attended = attend_in_place(qkv, weights.position_bias, windows.tokens, windows.regions, scale)
    return attended[:, :height, :width]


def _unit_length(x: Tensor) -> Tensor:
    """Scale the last axis to length 1. A vector of zeros stays zero, and gets no gradient."""
    is_zero = (x == 0).all(-1, keepdim=True)
    return F.normalize(x + is_zero, dim=-1) * ~is_zero


def _check(x: Tensor, weights: Weights, windows: Windows | None) -> None:
    width = x.shape[-1]
    hidden = len(weights.first)
    out_width = len(weights.second) if weights.norm is None else width
    shapes: list[tuple[int, ...]] = [(hidden, width), (hidden,)]
    shapes += [(out_width, hidden if windows is None else hidden // 3), (out_width,)]
    shapes += [(width,), (width,)]
    if windows is not None and weights.position_bias is not None:
        heads = len(weights.position_bias)
        shapes += [(heads, *[windows.tokens.shape[1]] * 2), (heads,)]
    for tensor, shape in zip(weights, shapes):
        if tensor is not None:
            operations.expect(tensor, *shape)


def _describe(x: Tensor, weights: Weights, options: Options, rounding: Rounding) -> BranchStruct:
    """Return the C kernel's arguments that forward and backward share, including the tiling."""
    hidden, width = weights.first.shape
    out_width, inner = weights.second.shape
    windows, kept = options.windows, options.kept
    threads = torch.get_num_threads()
    samples = len(x) if x.dim() > 1 else 1
    map_tokens = x.numel() // (samples * width)
    tokens = map_tokens if windows is None else windows.tokens.numel()
    rows = tokens * (samples if kept is None else len(kept))
    unit = 1 if windows is None else windows.tokens.shape[1]

    fits_cache = hidden * width + out_width * inner <= _MOST_WEIGHTS_ALONE
    alone = fits_cache and rows >= threads * max(unit, _SHORTEST_ALONE)
    tile_rows = max(2 * _SHORTEST_ALONE, _HIDDEN_ALONE // hidden) if alone else _SHARED_RUN
    tile_rows = min(rows, tile_rows + -tile_rows % unit)  # A tile holds whole windows.
    order = None if windows is None else windows.unpadded_tokens
    args = BranchStruct(
        type=rounding,
        parts=threads if alone else 1,
        slots=1 if alone else operations.SLOTS,
        rows=rows,
        run=tile_rows,
        width=width,
        hidden=hidden,
        inner=inner,
        out_width=out_width,
        samples=samples,
        kept=rows // tokens,
        norms_last=options.norms_last,
        eps=options.eps,
        scale=options.scale,
        row_map=RowMap(tokens=tokens, map_tokens=map_tokens, samples=kept, order=order),
        norm_weight=operations.contiguous(weights.norm),
        norm_bias=operations.contiguous(weights.norm_bias),
        x=x,
    )
    if windows is not None and (bias := weights.position_bias) is not None:
        struct = operations.attention_struct(bias, windows.regions, inner, options.attention_scale)
        struct.update(temperatures=operations.contiguous(weights.temperatures))
        slots = 1 if alone else operations.window_slots(tile_rows // unit, len(bias))
        args.update(attention=ctypes.pointer(struct), window_slots=slots)
    return args


def _operand(weight: Tensor, args: BranchStruct) -> Operand:
    """Wrap a linear layer's weight for the C matmul, prepacking it if it will be reused."""
    if args.slots == 1 or are_constant():
        return operations.packed(weight, args.type)
    return operations.operand(weight)


def _forward(
    x: Tensor, weights: Weights, options: Options, rounding: Rounding, stores: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Run the fused C kernel forward, and return its output and two tensors for backward.

    If `stores` is set, the two tensors are the hidden activations and, for a post-norm branch only,
    the norm's input. Otherwise both are None.
    """
    _check(x, weights, options.windows)
    args = _describe(x, weights, options, rounding)
    out = empty(*x.shape[:-1], args.out_width)
    row = floats("stored", rounding, args.hidden)
    stored = empty(args.rows, row) if stores else None
    y = empty(args.rows, args.out_width) if stores and options.norms_last else None
    args.update(
        first=_operand(weights.first, args),
        second=_operand(weights.second, args),
        first_bias=operations.contiguous(weights.first_bias),
        second_bias=operations.contiguous(weights.second_bias),
        stored=stored,
        y=y,
        out=out,
    )
    call("branch", args)
    return out, stored, y


class _Branch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, x: Tensor, *weights: Any) -> Tensor:
        ctx.options = options
        ctx.rounding = current_rounding()
        out, stored, y = _forward(x, Weights(*weights), options, ctx.rounding, stores=True)
        operations.save_input(ctx, x, stored, y, *weights)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plain = needs_plain(grad)
        x, stored, y, *tensors = operations.saved_input(ctx, plain)
        if plain:
            return (None, *plain_gradients(partial(formula, ctx.options), [x, *tensors], grad))
        weights = Weights(*tensors)
        wanted = Weights(*ctx.needs_input_grad[2:])
        args = _describe(x, weights, ctx.options, ctx.rounding)
        parts, slots = args.parts, args.slots
        widths = [2 * args.width, args.hidden, args.out_width]
        grad_x = empty(*x.shape)
        sums = x.new_zeros(parts, slots * sum(widths))
        first = empty(parts, *weights.first.shape) if wanted.first else None
        second = empty(parts, *weights.second.shape) if wanted.second else None
        if (bias := weights.position_bias) is not None:
            bias = operations.bias_sums(bias, parts * args.window_slots)
        if (temperatures := weights.temperatures) is not None:
            temperatures = x.new_zeros(parts * args.window_slots, len(temperatures))
        args.update(
            first=_operand(weights.first.t(), args),
            second=_operand(weights.second.t(), args),
            stored=stored,
            y=y,
            out=grad_x,
            grad_out=grad.contiguous(),
            grad_first=first,
            grad_second=second,
            sums=sums,
            grad_bias=bias,
            grad_temperatures=temperatures,
        )
        call("branch", args)

        tables = _total(sums).split([slots * width for width in widths])
        norm, first_bias, second_bias = (_total(table.view(slots, -1)) for table in tables)
        grads = [first if first is None else _total(first), first_bias]
        grads += [second if second is None else _total(second), second_bias, *norm.chunk(2)]
        grads.append(bias if bias is None else operations.bias_gradient(bias))
        grads.append(temperatures if temperatures is None else _total(temperatures))
        return (None, grad_x, *(value if want else None for value, want in zip(grads, wanted)))


def _total(parts: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else parts.sum(0)
