"""Half a block as one differentiable function: a norm, two linear layers, and the residual."""

from __future__ import annotations

import ctypes
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swin.model.kernels.cpu import constants, operations, structs
from swin.model.kernels.cpu.library import call, empty, floats
from swin.model.kernels.cpu.rounding import Rounding, current_rounding
from swin.model.kernels.second_order import needs_plain, plain_gradients
from swin.model.windows import Windows, attend_in_place

# A thread takes rows through a branch on its own if the weights (in floats) suit its cache. Its
# runs keep their hidden activations there too. Else all threads share runs long enough that
# reading the weights does not dominate.
_MOST_WEIGHTS_ALONE = 2**19
_HIDDEN_ALONE, _SHORTEST_ALONE = 2**16, 192
_SHARED_RUN = 2048


class Weights(NamedTuple):
    first: Tensor
    first_bias: Tensor | None
    second: Tensor
    second_bias: Tensor | None
    norm: Tensor | None = None  # without a norm there is no residual either
    norm_bias: Tensor | None = None
    position_bias: Tensor | None = None  # [heads, N, N]


class Options(NamedTuple):
    eps: float = 0.0
    windows: Windows | None = None  # for attention; else the middle is GELU
    attention_scale: float = 1.0
    scale: float = 1.0
    kept: Tensor | None = None  # the samples that run the branch, in rising order


def mlp(x: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor) -> Tensor:
    """Linear, GELU, linear. GELU's output is recomputed in backward rather than stored."""
    return branch(x, Weights(weight1, bias1, weight2, bias2), Options())


def branch(x: Tensor, weights: Weights, options: Options) -> Tensor:
    """x + scale * second(middle(first(norm(x)))), for the kept samples."""
    x, records = x.contiguous(), torch.is_grad_enabled()
    if records and any(t is not None and t.requires_grad for t in (x, *weights)):
        return _Branch.apply(options, x, *weights)
    return _forward(x, weights, options, current_rounding(), stores=False)[0]


def _plain(options: Options, x: Tensor, *tensors: Any) -> Tensor:
    weights, windows = Weights(*tensors), options.windows
    y = x if options.kept is None else x[options.kept]
    if weights.norm is not None:
        y = F.layer_norm(y, y.shape[-1:], weights.norm, weights.norm_bias, options.eps)
    y = F.linear(y, weights.first, weights.first_bias)
    if windows is None or weights.position_bias is None:
        y = F.gelu(y)
    else:
        bias, scale = weights.position_bias, options.attention_scale
        y = attend_in_place(y, bias, windows.tokens, windows.regions, scale)
    y = F.linear(y, weights.second, weights.second_bias)
    if weights.norm is None:
        return y
    if options.kept is None:
        return torch.add(x, y, alpha=options.scale)
    return x.index_add(0, options.kept, y, alpha=options.scale)


def _check(x: Tensor, weights: Weights, windows: Windows | None) -> None:
    width, hidden = x.shape[-1], len(weights.first)
    out_width = len(weights.second) if weights.norm is None else width
    shapes: list[tuple[int, ...]] = [(hidden, width), (hidden,)]
    shapes += [(out_width, hidden if windows is None else hidden // 3), (out_width,)]
    shapes += [(width,), (width,)]
    if windows is not None and weights.position_bias is not None:
        shapes.append((len(weights.position_bias), *[windows.tokens.shape[1]] * 2))
    for tensor, shape in zip(weights, shapes):
        if tensor is not None:
            operations.expect(tensor, *shape)


def _describe(x: Tensor, weights: Weights, options: Options, rounding: Rounding) -> structs.Branch:
    """All that forward and backward have in common."""
    (hidden, width), (out_width, inner) = weights.first.shape, weights.second.shape
    windows, kept, threads = options.windows, options.kept, torch.get_num_threads()
    samples = len(x) if x.dim() > 1 else 1
    tokens = x.numel() // (samples * width)
    rows = tokens * (samples if kept is None else len(kept))
    unit = 1 if windows is None else windows.tokens.shape[1]

    suits_cache = hidden * width + out_width * inner <= _MOST_WEIGHTS_ALONE
    alone = suits_cache and rows >= threads * max(unit, _SHORTEST_ALONE)
    run = max(_SHORTEST_ALONE, _HIDDEN_ALONE // hidden) if alone else _SHARED_RUN
    run = min(rows, run + -run % unit)
    order = None if windows is None else windows.tokens
    described = structs.Branch(
        type=rounding,
        parts=threads if alone else 1,
        slots=1 if alone else operations.SLOTS,
        window_slots=1,
        rows=rows,
        run=run,
        width=width,
        hidden=hidden,
        inner=inner,
        out_width=out_width,
        samples=samples,
        kept=rows // tokens,
        eps=options.eps,
        scale=options.scale,
        places=structs.Places(tokens=tokens, samples=kept, order=order),
        norm_weight=_contiguous(weights.norm),
        norm_bias=_contiguous(weights.norm_bias),
        x=x,
    )
    if windows is not None and (bias := weights.position_bias) is not None:
        attention = operations.attention_struct(
            bias, windows.regions, inner, options.attention_scale
        )
        slots = 1 if alone else operations.window_slots(run // unit, len(bias))
        described.update(attention=ctypes.pointer(attention), window_slots=slots)
    return described


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _operand(weight: Tensor, described: structs.Branch) -> structs.Operand:
    if described.slots == 1 or constants.are_constant():
        return operations.packed(weight, described.type)
    return operations.operand(weight)


def _forward(
    x: Tensor, weights: Weights, options: Options, rounding: Rounding, stores: bool
) -> tuple[Tensor, Tensor | None]:
    _check(x, weights, options.windows)
    described = _describe(x, weights, options, rounding)
    out = empty(*x.shape[:-1], described.out_width)
    row = floats("stored", rounding, described.hidden)
    stored = empty(described.rows, row) if stores else None
    described.update(
        first=_operand(weights.first, described),
        second=_operand(weights.second, described),
        first_bias=_contiguous(weights.first_bias),
        second_bias=_contiguous(weights.second_bias),
        stored=stored,
        out=out,
    )
    call("branch", described)
    return out, stored


class _Branch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, x: Tensor, *weights: Any) -> Tensor:
        ctx.options, ctx.rounding = options, current_rounding()
        out, stored = _forward(x, Weights(*weights), options, ctx.rounding, stores=True)
        operations.save_input(ctx, x, stored, *weights)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plain = needs_plain(grad)
        x, stored, *tensors = operations.saved_input(ctx, plain)
        if plain:
            return (None, *plain_gradients(partial(_plain, ctx.options), [x, *tensors], grad))
        weights, wanted = Weights(*tensors), Weights(*ctx.needs_input_grad[2:])
        described = _describe(x, weights, ctx.options, ctx.rounding)
        parts, slots, bias = described.parts, described.slots, weights.position_bias
        widths = [2 * described.width, described.hidden, described.out_width]
        grad_x, sums = empty(*x.shape), x.new_zeros(parts, slots * sum(widths))
        first = empty(parts, *weights.first.shape) if wanted.first else None
        second = empty(parts, *weights.second.shape) if wanted.second else None
        if bias is not None:
            bias = operations.bias_sums(bias, parts * described.window_slots)
        described.update(
            first=_operand(weights.first.t(), described),
            second=_operand(weights.second.t(), described),
            stored=stored,
            out=grad_x,
            grad_out=grad.contiguous(),
            grad_first=first,
            grad_second=second,
            sums=sums,
            grad_bias=bias,
        )
        call("branch", described)

        tables = _total(sums).split([slots * width for width in widths])
        norm, first_bias, second_bias = (_total(table.view(slots, -1)) for table in tables)
        found = [first if first is None else _total(first), first_bias]
        found += [second if second is None else _total(second), second_bias, *norm.chunk(2)]
        found.append(bias if bias is None else operations.bias_gradient(bias))
        return (None, grad_x, *(own if want else None for own, want in zip(found, wanted)))


def _total(parts: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else parts.sum(0)
