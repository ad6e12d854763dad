"""Replaces `WindowAttention.attend` by our C or Triton kernel, or by faster torch operators."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swin.kernels import cpu, guards, triton_attention
from swin.kernels.formulas import TwiceDifferentiable, attend_in_place
from swin.model.attention import DotProductAttention, WindowAttention
from swin.model.blocks.v2 import CosineAttention
from swin.model.equivalence import TINY, agree, compared_once
from swin.model.windows import Windows
from swin.utils import compat

# CUDA's fused attention has a grid axis for the batch and one for the heads, which end here. Torch
# divides a longer batch itself, but then cannot return the bias's gradient.
_LONGEST_GRID_AXIS = 65_535


def attend(attention: WindowAttention, x: Tensor, bias: Tensor, windows: Windows) -> Tensor | None:
    """Return the result of `attention.attend` from a kernel, or None if no kernel applies."""
    chosen = guards.choose(attention.kernels, x)
    if chosen == "plain" or not has_kernel(attention):
        return None
    if chosen in ("fused", "gather"):
        return _attend_gathered(attention, x, bias, windows, is_fused=chosen == "fused")
    # Our own kernels read each window straight from the map, with no roll and no partition.
    qkv = attention.project(x, windows.padded != windows.size)
    if chosen == "triton":
        return triton_attention.attention(qkv, bias, windows, attention.scale)
    return cpu.attention(
        qkv.float(), bias.float(), windows.tokens, windows.regions, attention.scale
    )


def has_kernel(attention: WindowAttention) -> bool:
    """Return whether a fast kernel may replace `attention.attend`, and log the reason if not.

    A kernel may not be used if the user has hooked, patched or edited code that it would bypass.
    """
    change = guards.changed_attend(attention)
    if not change and not _attend_matches(isinstance(attention, CosineAttention)):
        change = "the source of its window attention is edited"
    return guards.allows_kernel(attention, change)


@compared_once
def _attend_matches(is_cosine: bool) -> bool:
    """Return whether `WindowAttention.attend` still computes what the kernels do, on test inputs.

    This detects edits to its source. `is_cosine` tests Swin V2's attention instead of V1's.
    """

    def matches(size: tuple[int, int], shifted: bool) -> bool:
        kind = CosineAttention if is_cosine else DotProductAttention
        layer = kind(replace(TINY, img_size=size), 0, shifted, dropout=0.5)
        windows = layer.windows

        def formula(x: Tensor) -> Tensor:
            qkv = layer.project(x, windows.padded != size)
            bias = layer.position_bias()
            return attend_in_place(qkv, bias, windows.tokens, windows.regions, layer.scale)

        shape = (2, *windows.padded, TINY.embed_dim)
        return agree(
            layer, shape, lambda x: layer.attend(x, layer.position_bias(), windows), formula
        )

    return matches((3, 5), shifted=True) and matches((2, 4), shifted=False)


def _attend_gathered(
    attention: WindowAttention, x: Tensor, bias: Tensor, windows: Windows, is_fused: bool
) -> Tensor:
    """Compute window attention on the padded feature map x, using torch's operators only.

    One `index_select` does both the cyclic shift and the window partition. `bias` is the position
    bias, and `is_fused` selects `F.scaled_dot_product_attention` over explicit matmuls.
    """
    heads, tokens = bias.shape[:2]
    channels = x.shape[-1]
    order = windows.tokens.flatten()
    x = _Permute.apply(x.flatten(1, 2), order, windows.inverse_tokens).reshape(-1, tokens, channels)
    qkv = attention.project(x, windows.padded != windows.size)
    q, k, v = qkv.reshape(-1, tokens, 3, heads, channels // heads).permute(2, 0, 3, 1, 4).unbind(0)
    bias = bias[None] if windows.mask is None else bias + windows.mask[:, None]
    # CUDA's fused kernel reads out of bounds in backward if only the bias needs a gradient.
    if is_fused and (qkv.requires_grad or not bias.requires_grad):
        x = _fused_attention(q, k, v, bias, attention.scale)
    else:
        scores = ((q * attention.scale) @ k.transpose(-2, -1)).reshape(-1, *bias.shape) + bias
        x = scores.softmax(-1).reshape(-1, heads, tokens, tokens) @ v
    x = x.reshape(q.shape).transpose(1, 2).reshape(-1, len(order), channels)
    return _Permute.apply(x, windows.inverse_tokens, order).unflatten(1, windows.padded)


class _Permute(torch.autograd.Function):
    """A permutation of tokens whose backward is a gather, where autograd would scatter-add."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return x.index_select(1, order)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return grads[0].index_select(1, ctx.inverse), None, None


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> Tensor:
    """Return torch's fused attention of q, k and v, each [batch * windows, heads, N, head width].

    N is the number of tokens in a window. `bias` [windows or 1, heads, N, N] is added to the
    scores.
    """
    heads, tokens, head_dim = q.shape[1:]
    # Windows count as heads here, so that one bias broadcasts over the batch.
    q, k, v = (t.reshape(-1, len(bias) * heads, tokens, head_dim) for t in (q, k, v))
    if not math.isclose(scale, head_dim**-0.5):
        q = q * (scale * head_dim**0.5)  # torch 2.0 has no `scale=`
    # V2's bias lies near 16, where bfloat16 is coarse. A softmax ignores the shift.
    bias = bias - bias.detach().amax(-1, keepdim=True)
    bias = bias.reshape(1, -1, tokens, tokens).to(v.dtype).contiguous()
    return TwiceDifferentiable.apply(_sdpa(q, k, v, bias), _unfused_sdpa, q, k, v, bias)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Call `F.scaled_dot_product_attention`, in pieces if the input outgrows CUDA's grid."""
    if q.shape[0] > _LONGEST_GRID_AXIS:
        pieces = zip(*(t.split(_LONGEST_GRID_AXIS) for t in (q, k, v)))
        return torch.cat([_sdpa(q, k, v, bias) for q, k, v in pieces])
    if q.shape[1] > _LONGEST_GRID_AXIS:
        pieces = zip(*(t.split(_LONGEST_GRID_AXIS, 1) for t in (q, k, v, bias)))
        return torch.cat([_sdpa(*piece) for piece in pieces], 1)
    if compat.is_capturing():
        return F.scaled_dot_product_attention(q, k, v, bias)
    # A frozen bias admits cuDNN, which builds a plan for each batch size of `LayerDropout`.
    with compat.without_cudnn_attention():
        return F.scaled_dot_product_attention(q, k, v, bias)


def _unfused_sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    return (q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5 + bias).softmax(-1) @ v
