"""Partition a feature map into shifted windows, and index the relative positions within one."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.model.geometry import Size, padded_size, shift_for

MASKED = -100.0  # not -inf: published weights were trained with this value


class Windows(nn.Module):
    """The window partition for one size of feature map.

    Maps are [batch, height, width, channels]. N is the number of tokens in a window.
    """

    tokens: Tensor  # [windows, N]: each token's index in the flattened map
    unpadded_tokens: Tensor  # the same in the map before padding, and -1 for the padding
    inverse_tokens: Tensor  # the inverse permutation of `tokens`
    regions: Tensor  # [windows, N]: a token attends only within its own region
    mask: Tensor | None  # [windows, N, N]: added to the attention scores to separate regions

    def __init__(self, size: Size, window: Size, shifted: bool, always_shift: bool = False) -> None:
        super().__init__()
        self.size = size
        self.window = window
        self.shifted = shifted
        self.always_shift = always_shift
        self.padded = height, width = padded_size(size, window)
        self.shift = shift_for(size, window, always_shift) if shifted else (0, 0)
        self.counts = height // window[0], width // window[1]

        tokens = self.split(torch.arange(height * width).reshape(1, height, width, 1))[..., 0]
        rows, columns = tokens // width, tokens % width
        is_padding = (rows >= size[0]) | (columns >= size[1])
        unpadded = (rows * size[1] + columns).masked_fill(is_padding, -1)
        # The cyclic shift wraps the first rows and columns around to the opposite edge.
        regions = 2 * (rows < self.shift[0]) + (columns < self.shift[1])
        mask = (regions[:, :, None] != regions[:, None]) * MASKED if any(self.shift) else None
        self.register_buffer("tokens", tokens.contiguous(), persistent=False)
        self.register_buffer("unpadded_tokens", unpadded.contiguous(), persistent=False)
        self.register_buffer("inverse_tokens", tokens.flatten().argsort(), persistent=False)
        self.register_buffer("regions", regions.contiguous(), persistent=False)
        self.register_buffer("mask", mask, persistent=False)

    def for_map(self, x: Tensor) -> Windows:
        """Return self if it was built for the feature map x's size, or else a new `Windows`."""
        if x.shape[1:3] == self.size:
            return self
        size = x.shape[1], x.shape[2]
        return Windows(size, self.window, self.shifted, self.always_shift).to(x.device, x.dtype)

    def pad(self, x: Tensor) -> Tensor:
        """Add zeros below and to the right of a map, so that windows tile it."""
        if self.padded == self.size:
            return x
        return F.pad(x, (0, 0, 0, self.padded[1] - self.size[1], 0, self.padded[0] - self.size[0]))

    def crop(self, x: Tensor) -> Tensor:
        """Remove the padding that `pad` added."""
        return x if self.padded == self.size else x[:, : self.size[0], : self.size[1]]

    def split(self, x: Tensor) -> Tensor:
        """Shift a padded map and partition it into [batch * windows, N, channels]."""
        rows, columns = self.counts
        height, width = self.window
        channels = x.shape[-1]
        if any(self.shift):
            x = x.roll((-self.shift[0], -self.shift[1]), (1, 2))
        x = x.reshape(-1, rows, height, columns, width, channels).transpose(2, 3)
        return x.reshape(-1, height * width, channels)

    def join(self, x: Tensor) -> Tensor:
        """Merge windows into a map and undo the shift. This is the inverse of `split`."""
        channels = x.shape[-1]
        x = x.reshape(-1, *self.counts, *self.window, channels).transpose(2, 3)
        x = x.reshape(-1, *self.padded, channels)
        return x.roll(self.shift, (1, 2)) if any(self.shift) else x


def relative_position_index(window: Size) -> Tensor:
    """Return [N, N] indices into the position bias table, for all pairs of a window's N tokens."""
    height, width = window
    token = torch.arange(height * width)
    row, column = token // width, token % width
    row_offset = row[:, None] - row[None] + height - 1
    return row_offset * (2 * width - 1) + column[:, None] - column[None] + width - 1


def log_spaced_offsets(window: Size, pretrained_window: int) -> Tensor:
    """Return the input of V2's position bias MLP: each log-scaled (dy, dx) offset in a window.

    The result is [offsets, 2]. Offsets are normalized by the window size in pre-training,
    `pretrained_window`, or by `window` itself if that is 0.
    """
    axes = [
        # A window of 1 has only the offset 0; dividing it by 0 would give NaN.
        torch.arange(1 - side, side) * 8 / max((pretrained_window or side) - 1, 1)
        for side in window
    ]
    offsets = torch.cartesian_prod(*axes)
    return offsets.sign() * torch.log2(offsets.abs() + 1) / 3
