"""Swin-MLP's block, in which a learned matrix for each head takes the place of attention."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.model.blocks import Block
from swin.model.drop import Drop
from swin.model.geometry import Cost, Geometry, ceil_div, shift_for


class SpatialMlp(nn.Module):
    """Mixes the N tokens of each window of a map of [batch, height, width, channels].

    The parameters have the shapes of Microsoft's grouped convolution.
    """

    def __init__(self, arch: Geometry, stage: int, shifted: bool) -> None:
        super().__init__()
        geometry = arch.stages[stage]
        self.heads = geometry.heads
        self.window = geometry.window
        self.shifted = shifted
        self.always_shift = arch.always_shift
        tokens = self.window[0] * self.window[1]
        self.weight = nn.Parameter(0.02 * torch.randn(self.heads * tokens, tokens, 1))
        self.bias = nn.Parameter(torch.zeros(self.heads * tokens))

    def forward(self, x: Tensor) -> Tensor:
        _, height, width, channels = x.shape
        tall, wide = self.window
        # Nothing wraps around: a shift pads the map with zeros, above and to the left.
        shift = shift_for((height, width), self.window, self.always_shift)
        down, across = shift if self.shifted else (0, 0)
        top = -down % tall
        left = -across % wide
        bottom = -(top + height) % tall
        right = -(left + width) % wide
        if top or left or bottom or right:
            x = F.pad(x, (0, 0, left, right, top, bottom))
        rows = (top + height + bottom) // tall
        columns = (left + width + right) // wide

        tokens = tall * wide
        x = x.reshape(-1, rows, tall, columns, wide, channels).transpose(2, 3)
        x = x.reshape(-1, tokens, self.heads, channels // self.heads).permute(2, 1, 0, 3)
        x = x.reshape(self.heads, tokens, -1)  # one matmul for each head, over all windows
        x = self.weight.reshape(-1, tokens, tokens) @ x + self.bias.reshape(-1, tokens, 1)
        x = x.reshape(self.heads, tokens, -1, channels // self.heads).permute(2, 1, 0, 3)
        x = x.reshape(-1, rows, columns, tall, wide, channels).transpose(2, 3)
        x = x.reshape(-1, rows * tall, columns * wide, channels)
        return x[:, top : top + height, left : left + width]


class BlockMlp(Block):
    """Swin-MLP's block, which mixes a window's tokens by a learned matrix instead of attention."""

    section = "MODEL.SWIN_MLP"
    first_half = ("norm1", "spatial_mlp")
    shrinks = False

    def __init__(self, arch: Geometry, stage: int, index: int, drop: Drop, dropout: float) -> None:
        super().__init__(arch, stage, index, drop, dropout)
        del self.attn
        self.spatial_mlp = SpatialMlp(arch, stage, index % 2 == 1)

    def attention_half(self, x: Tensor, keep: Tensor | None) -> Tensor:
        return self.residual(self.spatial_mlp, self.norm1, x, keep)

    @classmethod
    def estimate_costs(cls, arch: Geometry, stage: int, index: int) -> tuple[Cost, Cost]:
        shape = arch.stages[stage]
        window = math.prod(shape.window)
        shift = shape.shift if index % 2 else (0, 0)
        sides = zip(shape.size, shift, shape.window)
        padded = math.prod(ceil_div(size + -by % side, side) * side for size, by, side in sides)
        mixing = Cost(
            parameters=shape.heads * window * (window + 1) + 2 * shape.dim,
            flops=2 * padded * window * shape.dim,
            activations=(shape.tokens + padded) * shape.dim,
        )
        return mixing, super().estimate_costs(arch, stage, index)[1]
