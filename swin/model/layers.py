"""The layers of a Swin. Feature maps are [batch, height, width, channels] throughout."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from swin.architecture.shape import Architecture
from swin.model import kernels
from swin.model.attention import CosineAttention, DotProductAttention
from swin.model.drop import Branch, Drop
from swin.model.kernels.cpu import branches
from swin.model.kernels.cpu.branches import Options, Weights
from swin.model.kernels.cpu.rounding import keeping_rounding
from swin.model.kernels.fusing import FusedBranch, is_idle, is_untouched
from swin.model.kernels.layers import LayerNorm, Linear


class PatchEmbed(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.patch = arch.patch_size
        self.proj = nn.Conv2d(arch.in_chans, arch.embed_dim, self.patch, stride=self.patch)
        self.norm = LayerNorm(arch.embed_dim) if arch.patch_norm else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        below, right = -images.shape[2] % self.patch, -images.shape[3] % self.patch
        if below or right:
            images = F.pad(images, (0, right, 0, below))
        # Under autocast, the residual stream stays in the weights' precision.
        x = self.proj(images).to(self.proj.weight.dtype)
        return self.norm(x.permute(0, 2, 3, 1).contiguous())


class Mlp(kernels.Layer):
    def __init__(self, dim: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.fc1 = Linear(dim, hidden)
        self.act = nn.GELU()
        self.fc2 = Linear(hidden, dim)
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        if fused := self.for_kernel(x):
            return branches.branch(x, *fused)
        return self.drop(self.fc2(self.drop(self.act(self.fc1(x)))))

    def for_kernel(self, x: Tensor) -> tuple[Weights, Options] | None:
        if not kernels.is_native_matmul(self.kernels, x):
            return None
        fc1, act, fc2 = self.fc1, self.act, self.fc2
        is_gelu = is_untouched(act, nn.GELU) and act.approximate == "none"
        if (
            is_gelu
            and is_untouched(fc1, Linear)
            and is_untouched(fc2, Linear)
            and is_idle(self.drop)
        ):
            return Weights(fc1.weight, fc1.bias, fc2.weight, fc2.bias), Options()
        return None


class Block(nn.Module):
    """Two residual branches: V1 normalises before each, V2 after."""

    checkpointing = False  # recompute each branch in backward
    drops_whole = False  # with no `keep`, draw once for both branches

    def __init__(
        self, arch: Architecture, stage: int, shifted: bool, drop: Drop, dropout: float
    ) -> None:
        super().__init__()
        dim = arch.stages[stage].dim
        self.post_norm = arch.version == 2
        attention = CosineAttention if arch.version == 2 else DotProductAttention
        self.norm1 = LayerNorm(dim)
        self.attn = attention(arch, stage, shifted, dropout)
        self.norm2 = LayerNorm(dim)
        self.mlp = Mlp(dim, arch.hidden_dim(dim), dropout)
        self.drop_path = drop
        if self.post_norm:  # a fresh V2 block is the identity
            nn.init.zeros_(self.norm1.weight)
            nn.init.zeros_(self.norm2.weight)

    def forward(self, x: Tensor, keep: Tensor | None = None) -> Tensor:
        """`keep` is [batch, 2]: 1 where a sample runs the attention, and the MLP."""
        if keep is None and self.drops_whole and self.drop_path.is_active:
            keep = self.drop_path.draw(x)[:, None].expand(-1, 2)
        first, second = (None, None) if keep is None else keep.unbind(1)
        return self.mlp_half(self.attention_half(x, first), second)

    def attention_half(self, x: Tensor, keep: Tensor | None) -> Tensor:
        return self._residual(self.attn, self.norm1, x, keep)

    def mlp_half(self, x: Tensor, keep: Tensor | None) -> Tensor:
        return self._residual(self.mlp, self.norm2, x, keep)

    def _residual(
        self, layer: nn.Module, norm: nn.Module, x: Tensor, keep: Tensor | None
    ) -> Tensor:
        def branch(x: Tensor) -> Tensor:
            return norm(layer(x).to(x.dtype)) if self.post_norm else layer(norm(x))

        def residual(x: Tensor) -> Tensor:
            fused = self._for_kernel(layer, norm, x)
            whole = FusedBranch(branch, norm, *fused) if fused else Branch(branch)
            return self.drop_path(whole, x, keep, add=True, owners=(layer, norm))

        if self.checkpointing and self.training and torch.is_grad_enabled():
            return checkpoint(keeping_rounding(residual), x, use_reentrant=False)
        return residual(x)

    def _for_kernel(self, layer: Any, norm: Any, x: Tensor) -> tuple[Weights, Options] | None:
        if self.post_norm or type(layer) not in (Mlp, DotProductAttention):
            return None
        if not kernels.is_native_matmul(layer.kernels, x):
            return None
        untouched = is_untouched(layer, type(layer)) and is_untouched(norm, LayerNorm)
        return layer.for_kernel(x) if untouched else None


class PatchMerging(nn.Module):
    def __init__(self, dim: int, post_norm: bool) -> None:
        super().__init__()
        self.post_norm = post_norm
        self.reduction = Linear(4 * dim, 2 * dim, bias=False)
        self.norm = LayerNorm(2 * dim if post_norm else 4 * dim)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] % 2 or x.shape[2] % 2:
            x = F.pad(x, (0, 0, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
        height, width, channels = x.shape[1] // 2, x.shape[2] // 2, x.shape[3]
        # Every library joins the four neighbours as (row, column) 00, 10, 01, 11.
        x = x.reshape(-1, height, 2, width, 2, channels).permute(0, 1, 3, 4, 2, 5)
        x = x.reshape(-1, height, width, 4 * channels)
        if self.post_norm:
            return self.norm(self.reduction(x).to(x.dtype))
        return self.reduction(self.norm(x)).to(x.dtype)


class PixelDecoder(nn.Module):
    """SimMIM's head: each token of the last map gives the pixels that it covers."""

    def __init__(self, dim: int, channels: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.proj = nn.Conv2d(dim, channels * stride**2, 1)

    def forward(self, x: Tensor) -> Tensor:
        return F.pixel_shuffle(self.proj(x.permute(0, 3, 1, 2)).contiguous(), self.stride)


class Stage(nn.Module):
    """The blocks at one map size, and the merge that leads to the next."""

    def __init__(self, arch: Architecture, stage: int, drops: list[Drop], dropout: float) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            Block(arch, stage, index % 2 == 1, drop, dropout) for index, drop in enumerate(drops)
        )
        is_last = stage == len(arch.depths) - 1
        dim = arch.stages[stage].dim
        self.downsample = None if is_last else PatchMerging(dim, arch.version == 2)

    def forward(self, x: Tensor, keep: Tensor | None = None, return_map: bool = False) -> Any:
        """`keep` is [batch, 2 * blocks]. `return_map` adds the map from before the merge."""
        for index, block in enumerate(self.blocks):
            x = call(block, x, None if keep is None else keep[:, 2 * index : 2 * index + 2])
        merged = x if self.downsample is None else self.downsample(x)
        return (merged, x) if return_map else merged


def call(module: nn.Module, x: Tensor, keep: Tensor | None) -> Tensor:
    """A user's module in the place of ours gets x alone. Blocks inside it draw their own masks."""
    return module(x, keep=keep) if isinstance(module, (Block, Stage)) else module(x)
