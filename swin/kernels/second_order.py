"""This module falls back to plain torch when a backward pass is differentiated or batched.

The backward passes of the fast kernels support neither.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from swin.utils import compat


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
        found = iter(torch.autograd.grad(plain(*views), wanted, grad, create_graph=create_graph))
    return [next(found) if t is not None and t.requires_grad else None for t in views]


class TwiceDifferentiable(torch.autograd.Function):
    """This function gives second derivatives to a fast operator that has only first ones.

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
