"""Reference implementations of the kernels in torch's operators, independent of the model's code.

The model's code is compared with them, to detect edits. They also replace the kernels in a backward
pass under `create_graph=True` or `vmap`, which no kernel supports.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from swin.utils import compat

MASKED = -100.0  # added to the score of two tokens from different regions, as in cpu/attention.c


def region_mask(regions: Tensor) -> Tensor:
    """Return the shifted-window attention mask [windows, N, N], to be added to the scores.

    `regions` [windows, N] is each token's region id. Tokens of different regions get -100, others
    0.
    """
    return (regions[:, :, None] != regions[:, None]) * MASKED


def attend_in_place(
    qkv: Tensor, bias: Tensor, tokens: Tensor, regions: Tensor, scale: float
) -> Tensor:
    """Return the window attention of qkv [batch, height, width, 3 * channels], as a feature map.

    `bias` is the position bias [heads, N, N], for windows of N tokens. `tokens` and `regions` are
    [windows, N]: each token's index in the flattened map, and its mask region. No input is
    modified.
    """
    windows = qkv.flatten(1, 2)[:, tokens].unflatten(-1, (3, len(bias), -1))
    q, k, v = windows.permute(3, 0, 1, 4, 2, 5)  # each [batch, windows, heads, N, head width]
    scores = (q * scale) @ k.transpose(-2, -1) + bias + region_mask(regions)[:, None]
    x = (scores.softmax(-1).to(v.dtype) @ v).transpose(2, 3).flatten(3).flatten(1, 2)
    return x[:, tokens.flatten().argsort()].unflatten(1, qkv.shape[1:3])


def needs_plain(grad: Tensor) -> bool:
    """Return whether this backward pass must use torch's operators instead of a custom kernel.

    It must under `create_graph=True`, which leaves gradients enabled, during graph capture, and
    when `vmap` has batched `grad`, which then has no storage.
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
