"""Attention within shifted windows: the base class, and V1's scaled dot products."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin import kernels
from swin.kernels import guards
from swin.kernels.layers import Linear
from swin.kernels.second_order import TwiceDifferentiable
from swin.model.geometry import Geometry
from swin.model.stock import mirrored
from swin.model.windows import Windows, relative_position_index

# CUDA's fused attention has a grid axis for the batch and one for the heads, which end here. Torch
# divides a longer batch itself, but then cannot return the bias's gradient.
_LONGEST_GRID_AXIS = 65_535


class WindowAttention(kernels.Layer):
    """Attends within the windows of a map of [batch, height, width, channels].

    A subclass supplies the queries, keys and values, and the table of position biases.
    """

    relative_position_index: Tensor
    qkv: nn.Linear
    scale: float

    def __init__(self, arch: Geometry, stage: int, shifted: bool, dropout: float) -> None:
        super().__init__()
        geometry = arch.stages[stage]
        self.heads = geometry.heads
        self.windows = Windows(geometry.size, geometry.window, shifted, arch.always_shift)
        index = relative_position_index(geometry.window)
        self.register_buffer("relative_position_index", index, persistent=False)
        self._add_parameters(arch, stage)
        self.softmax = nn.Softmax(-1)
        self.proj = Linear(geometry.dim, geometry.dim)
        self.proj_drop = nn.Dropout(dropout)

    def _add_parameters(self, arch: Geometry, stage: int) -> None:
        raise NotImplementedError

    def project(self, x: Tensor, padded: bool) -> Tensor:
        """Return the queries, keys and values of [..., channels] as [..., 3 * channels]."""
        raise NotImplementedError

    def bias_table(self) -> Tensor:
        """Return the bias of each relative position, as [offsets, heads]."""
        raise NotImplementedError

    @mirrored
    def position_bias(self) -> Tensor:
        """Return the bias of each pair among a window's N tokens, as [heads, N, N]."""
        # Ids repeat. The backward of `embedding` sums each id's gradients in a fixed order;
        # that of `table[index]` adds them in whatever order the threads arrive.
        return F.embedding(self.relative_position_index, self.bias_table()).permute(2, 0, 1)

    @mirrored
    def forward(self, x: Tensor) -> Tensor:
        windows = self.windows.for_map(x)
        height, width = windows.size
        padded = windows.padded != windows.size
        if padded:
            x = F.pad(x, (0, 0, 0, windows.padded[1] - width, 0, windows.padded[0] - height))
        bias = self.position_bias()
        chosen = guards.attention_kernel(self, x)

        if chosen in kernels.READING_THE_MAP:
            x = kernels.attention(chosen, self.project(x, padded), bias, windows, self.scale)
        elif chosen == "plain":
            x = windows.join(self._attend(windows.split(x), bias, windows))
        else:
            x = self._attend(windows.gather(x), bias, windows, fused=chosen == "fused")
            x = windows.scatter(x)

        if padded:
            x = x[:, :height, :width]
        return self.proj_drop(self.proj(x))

    @mirrored
    def _attend(self, x: Tensor, bias: Tensor, windows: Windows, fused: bool = False) -> Tensor:
        """Attend within x, which is [batch * windows, N, channels]."""
        tokens, channels = x.shape[1:]
        mask = windows.mask
        head_dim = channels // self.heads
        qkv = self.project(x, windows.padded != windows.size)
        qkv = qkv.reshape(-1, tokens, 3, self.heads, head_dim)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        bias = bias[None] if mask is None else bias + mask[:, None]  # [windows or 1, heads, N, N]

        if fused:
            # Windows count as heads here, so that one bias broadcasts over the batch.
            q, k, v = (t.reshape(-1, len(bias) * self.heads, tokens, head_dim) for t in (q, k, v))
            if not math.isclose(self.scale, head_dim**-0.5):
                q = q * (self.scale * head_dim**0.5)  # torch 2.0 has no `scale=`
            # V2's bias lies near 16, where bfloat16 is coarse. A softmax ignores the shift.
            bias = bias - bias.detach().amax(-1, keepdim=True)
            bias = bias.reshape(1, -1, tokens, tokens).to(v.dtype).contiguous()
            x = _fused_attention(q, k, v, bias)
            x = TwiceDifferentiable.apply(x, _plain_attention, q, k, v, bias)
        else:
            scores = ((q * self.scale) @ k.transpose(-2, -1)).reshape(-1, *bias.shape) + bias
            x = self.softmax(scores).reshape(-1, self.heads, tokens, tokens) @ v
        x = x.reshape(-1, self.heads, tokens, head_dim).transpose(1, 2)
        return x.reshape(-1, tokens, channels)


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Attend over [batch, heads, N, head width], in pieces where one call cannot take it all."""
    if q.shape[0] > _LONGEST_GRID_AXIS:
        pieces = zip(*(t.split(_LONGEST_GRID_AXIS) for t in (q, k, v)))
        return torch.cat([_fused_attention(q, k, v, bias) for q, k, v in pieces])
    if q.shape[1] > _LONGEST_GRID_AXIS:
        pieces = zip(*(t.split(_LONGEST_GRID_AXIS, 1) for t in (q, k, v, bias)))
        return torch.cat([kernels.fused_attention(*piece) for piece in pieces], 1)
    return kernels.fused_attention(q, k, v, bias)


def _plain_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    return (q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5 + bias).softmax(-1) @ v


class DotProductAttention(WindowAttention):
    """Scores by scaled dot products, with a learned table of position biases."""

    fuses_as = "attention"

    def _add_parameters(self, arch: Geometry, stage: int) -> None:
        geometry = arch.stages[stage]
        offsets = (2 * geometry.window[0] - 1) * (2 * geometry.window[1] - 1)
        self.scale = arch.qk_scale or (geometry.dim // self.heads) ** -0.5
        self.relative_position_bias_table = nn.Parameter(0.02 * torch.randn(offsets, self.heads))
        self.qkv = Linear(geometry.dim, 3 * geometry.dim, bias=arch.qkv_bias)

    @mirrored
    def project(self, x: Tensor, padded: bool) -> Tensor:
        return self.qkv(x)

    def bias_table(self) -> Tensor:
        return self.relative_position_bias_table
