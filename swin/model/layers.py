"""The stages and patch merging. Maps are [batch, height, width, channels]."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin import kernels
from swin.kernels.layers import LayerNorm, Linear
from swin.model.architecture import Architecture
from swin.model.blocks import Block, block_class
from swin.model.blocks.foreign import is_foreign
from swin.model.drop import Drop
from swin.model.stock import mirrored


class PatchMerging(nn.Module):
    """Merges each 2 x 2 tokens into one of twice the width."""

    def __init__(self, dim: int, post_norm: bool) -> None:
        super().__init__()
        self.post_norm = post_norm
        self.reduction = Linear(4 * dim, 2 * dim, bias=False)
        self.norm = LayerNorm(2 * dim if post_norm else 4 * dim)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] % 2 or x.shape[2] % 2:
            x = F.pad(x, (0, 0, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
        height, width = x.shape[1] // 2, x.shape[2] // 2
        channels = x.shape[3]
        # Every library joins the four neighbours as (row, column) 00, 10, 01, 11.
        x = x.reshape(-1, height, 2, width, 2, channels).permute(0, 1, 3, 4, 2, 5)
        x = x.reshape(-1, height, width, 4 * channels)
        if self.post_norm:
            return self.norm(self.reduction(x).to(x.dtype))
        return self.reduction(self.norm(x)).to(x.dtype)


class Stage(nn.Module):
    """Holds the blocks of one map size, and the merge that leads to the next size."""

    def __init__(self, arch: Architecture, stage: int, drops: list[Drop], dropout: float) -> None:
        super().__init__()
        block = block_class(arch.block)
        self.blocks = nn.ModuleList(
            block(arch, stage, index, drop, dropout) for index, drop in enumerate(drops)
        )
        is_last = stage == len(arch.depths) - 1
        dim = arch.stages[stage].dim
        self.downsample = None if is_last else PatchMerging(dim, arch.version == 2)

    @mirrored
    def forward(self, x: Tensor, keep: Tensor | None = None, return_map: bool = False) -> Any:
        """Run the stage. `keep` is [batch, 2 * blocks]; `return_map` adds the unmerged map."""
        for index, block in enumerate(self.blocks):
            x = call(block, x, None if keep is None else keep[:, 2 * index : 2 * index + 2])
        merged = x if self.downsample is None else self.downsample(x)
        return (merged, x) if return_map else merged


def call(module: nn.Module, x: Tensor, keep: Tensor | None) -> Tensor:
    """Call a block or stage with its drop mask, or a user's replacement with x alone."""
    if isinstance(module, (Block, Stage)):
        return module(x, keep=keep)
    if not is_foreign(module):
        return module(x)
    if module.checkpointing and module.training and torch.is_grad_enabled():
        return kernels.checkpoint(lambda x: module(x, keep=keep), x)
    return module(x, keep=keep)
