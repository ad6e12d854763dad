"""The sizes of a Swin, and the feature maps and windows that follow from them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Tuple

Size = Tuple[int, int]  # height, width

_NARROWEST_STEM = 16


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Cost(NamedTuple):
    """The parameters, FLOPs and stored activations of a part of the model, for one image."""

    parameters: int
    flops: int  # of the forward pass's matmuls, counting a multiply-add as two
    activations: int  # values that plain autograd keeps for backward


class StageShape(NamedTuple):
    """The sizes of one Swin stage: its feature map, attention window, channels, heads and depth."""

    size: Size
    window: Size
    shift: Size  # of every second block
    dim: int
    heads: int
    depth: int

    @property
    def tokens(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def padded(self) -> Size:
        return padded_size(self.size, self.window)


def padded_size(size: Size, window: Size) -> Size:
    return ceil_div(size[0], window[0]) * window[0], ceil_div(size[1], window[1]) * window[1]


def shift_for(size: Size, window: Size, always: bool = False) -> Size:
    """Return the (down, across) shift of shifted attention windows: half a window on each axis.

    An axis on which one window covers the feature map's `size` gets 0, unless `always` is set.
    """
    sides = zip(size, window)
    down, across = (side // 2 if always or extent > side else 0 for extent, side in sides)
    return down, across


@dataclass(frozen=True)
class Geometry:
    """The hyperparameters that size a Swin. The defaults are Swin-T's."""

    version: int = 1
    img_size: Size = (224, 224)
    patch_size: int = 4
    in_chans: int = 3
    num_classes: int = 1000
    embed_dim: int = 96
    depths: tuple[int, ...] = (2, 2, 6, 2)
    num_heads: tuple[int, ...] = (3, 6, 12, 24)
    window_size: int = 7
    mlp_ratio: float = 4.0
    qkv_bias: bool = True
    qk_scale: float | None = None
    ape: bool = False
    patch_norm: bool = True
    pretrained_window_sizes: tuple[int, ...] = ()  # V2 only; 0 or absent means the window itself
    sampled_classes: int = 0  # rows of the head in one update; 0: all
    extra_norm_period: int = 0  # V2 only; 0: no norm on the residual stream
    init_std: float = 0.02  # of the linear layers' first weights
    stem: str = "patch"  # or "conv"
    always_shift: bool = False  # and never shrink a window, as dense backbones do
    head_channels: int = 64  # these three are UperNet's
    auxiliary_channels: int | None = None  # None: half of `head_channels`
    head_norm: str = "weight"  # or "frozen"

    @property
    def depth(self) -> int:
        return sum(self.depths)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.in_chans, *self.img_size)

    @property
    def stages(self) -> list[StageShape]:
        stages = []
        for index, (depth, heads) in enumerate(zip(self.depths, self.num_heads)):
            stride = self.stride(index)
            size = ceil_div(self.img_size[0], stride), ceil_div(self.img_size[1], stride)
            window = min(size[0], self.window_size), min(size[1], self.window_size)
            if self.always_shift:
                window = self.window_size, self.window_size
            shift = shift_for(size, window, self.always_shift)
            dim = self.embed_dim * 2**index
            stages.append(StageShape(size, window, shift, dim, heads, depth))
        return stages

    @property
    def stem_widths(self) -> list[int]:
        """The channels before and after each of the conv stem's convolutions."""
        later = reversed(range(self.patch_size.bit_length() - 1))
        narrowest = min(self.embed_dim, _NARROWEST_STEM)
        return [self.in_chans, *(max(narrowest, self.embed_dim // 4**n) for n in later)]

    def stride(self, stage: int) -> int:
        """Return how many pixels one token of that stage covers along a side."""
        return self.patch_size * 2**stage

    def pretrained_window(self, stage: int) -> int:
        sizes = self.pretrained_window_sizes
        return sizes[stage] if stage < len(sizes) else 0

    def has_extra_norm(self, index: int) -> bool:
        """Return whether Swin V2's extra LayerNorm follows the block at `index` within a stage."""
        return self.extra_norm_period > 0 and (index + 1) % self.extra_norm_period == 0

    def hidden_dim(self, dim: int) -> int:
        return int(dim * self.mlp_ratio)
