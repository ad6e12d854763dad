"""A fast backward pass cannot itself be differentiated or batched. Plain torch then does it."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from swin.utils import compat


def needs_plain(grad: Tensor) -> bool:
    """Inside a backward pass, gradients are on only under `create_graph=True`."""
    return torch.is_grad_enabled() or compat.is_capturing() or not torch._C._has_storage(grad)


def plain_gradients(
    plain: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad: Tensor
) -> list[Tensor | None]:
    """Of `plain(*inputs)`, for each input."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), compat.without_autocast(grad.device.type):
        # Views, so that none depends on another.
        own = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        wanted = [tensor for tensor in own if tensor is not None and tensor.requires_grad]
        found = iter(torch.autograd.grad(plain(*own), wanted, grad, create_graph=create_graph))
    return [next(found) if t is not None and t.requires_grad else None for t in own]


class TwiceDifferentiable(torch.autograd.Function):
    """`apply(fast(*inputs), plain, *inputs)`, for a fast operator whose backward is not ours."""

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
