"""What the kernels compute, in torch's operators and independent of the model's code.

These formulas have two uses. The model's code is compared with them, to find edits. And they take
over in a backward pass that is differentiated or batched, which no kernel supports.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from swin.utils import compat

MASKED = -100.0  # added to the score of two tokens from different regions, as in cpu/attention.c


def region_mask(regions: Tensor) -> Tensor:
    """Return the [windows, N, N] additive mask that blocks attention between regions."""
    return (regions[:, :, None] != regions[:, None]) * MASKED


def attend_in_place(
    qkv: Tensor, bias: Tensor, tokens: Tensor, regions: Tensor, scale: float
) -> Tensor:
    """Compute window attention on qkv [batch, height, width, 3 * channels], without a partition.

    `bias` is [heads, N, N]. `tokens` and `regions` are the tables of `Windows`.
    """
    windows = qkv.flatten(1, 2)[:, tokens].unflatten(-1, (3, len(bias), -1))
    q, k, v = windows.permute(3, 0, 1, 4, 2, 5)  # each [batch, windows, heads, N, head width]
    scores = (q * scale) @ k.transpose(-2, -1) + bias + region_mask(regions)[:, None]
    x = (scores.softmax(-1).to(v.dtype) @ v).transpose(2, 3).flatten(3).flatten(1, 2)
    return x[:, tokens.flatten().argsort()].unflatten(1, qkv.shape[1:3])


def needs_plain(grad: Tensor) -> bool:
    """Return whether the running backward pass is differentiated, captured or batched.

    Inside a backward pass, gradients are enabled only under `create_graph=True`. A gradient that
    `vmap` has batched has no storage.
    """
    return torch.is_grad_enabled() or compat.is_capturing() or not torch._C._has_storage(grad)


def plain_gradients(
    plain: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad: Tensor
) -> list[Tensor | None]:
    """Backpropagate `grad` through `plain(*inputs)`, and return each input's gradient or None."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), compat.without_autocast(grad.device.type):
        # Each input gets its own view, so that autograd treats the inputs as independent.
        views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        wanted = [tensor for tensor in views if tensor is not None and tensor.requires_grad]
        grads = iter(torch.autograd.grad(plain(*views), wanted, grad, create_graph=create_graph))
    return [next(grads) if t is not None and t.requires_grad else None for t in views]


class TwiceDifferentiable(torch.autograd.Function):
    """Gives second derivatives to a fast operator that has only first ones.

    Call it as `apply(fast(*inputs), plain, *inputs)`, where `plain` computes the same result in
    plain torch. An ordinary backward pass still uses the fast operator's backward.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor, plain: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.plain = plain
        ctx.save_for_backward(*inputs)
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # A compiled graph has no second derivative, whatever is in it.
        if not compat.is_only_compiling() and needs_plain(grads[0]):
            return (None, None, *plain_gradients(ctx.plain, ctx.saved_tensors, grads[0]))
        return (grads[0], *[None] * (len(ctx.needs_input_grad) - 1))
