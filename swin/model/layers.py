"""The layers of a Swin. Feature maps are [batch, height, width, channels] throughout."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn

from swin.model import native
from swin.model.attention import CosineAttention, DotProductAttention
from swin.model.basic import LayerNorm, Linear
from swin.model.drop import Drop
from swin.spec.architecture import Architecture


class PatchEmbed(nn.Module):
    def __init__(self, arch: Architecture, path: str) -> None:
        super().__init__()
        self.patch = arch.patch_size
        self.proj = nn.Conv2d(arch.in_chans, arch.embed_dim, self.patch, stride=self.patch)
        self.norm = LayerNorm(arch.embed_dim, path) if arch.patch_norm else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        below, right = -images.shape[2] % self.patch, -images.shape[3] % self.patch
        if below or right:
            images = F.pad(images, (0, right, 0, below))
        # Under autocast, the residual stream stays in the weights' precision.
        x = self.proj(images).to(self.proj.weight.dtype)
        return self.norm(x.permute(0, 2, 3, 1).contiguous())


class Mlp(nn.Module):
    def __init__(self, dim: int, hidden: int, dropout: float, path: str) -> None:
        super().__init__()
        self.path = path
        self.fc1 = Linear(dim, hidden, path)
        self.act = nn.GELU()
        self.fc2 = Linear(hidden, dim, path)
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        if native.handles_products(self.path, x) and self._can_fuse():
            return native.mlp(x, self.fc1.weight, self.fc1.bias, self.fc2.weight, self.fc2.bias)
        return self.drop(self.fc2(self.drop(self.act(self.fc1(x)))))

    def _can_fuse(self) -> bool:
        """The kernel calls no submodule, so it would bypass a user's hook or replacement."""
        layers = (self.fc1, self.act, self.fc2)
        return (
            not (self.training and self.drop.p)
            and tuple(map(type, layers)) == (Linear, nn.GELU, Linear)
            and not any(
                layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
                for layer in layers
            )
        )


class Block(nn.Module):
    """Two residual branches: V1 normalises before each, V2 after. The model runs them as units."""

    def __init__(
        self, arch: Architecture, level: int, shifted: bool, drop: Drop, dropout: float, path: str
    ) -> None:
        super().__init__()
        dim = arch.levels[level].dim
        self.post_norm = arch.version == 2
        attention = CosineAttention if arch.version == 2 else DotProductAttention
        self.norm1 = LayerNorm(dim, path)
        self.attn = attention(arch, level, shifted, dropout, path)
        self.norm2 = LayerNorm(dim, path)
        self.mlp = Mlp(dim, arch.hidden_dim(dim), dropout, path)
        self.drop_path = drop
        if self.post_norm:  # a fresh V2 block is the identity
            nn.init.zeros_(self.norm1.weight)
            nn.init.zeros_(self.norm2.weight)

    def attention_half(self, x: Tensor, keep: Tensor | None) -> Tensor:
        return self._residual(self.attn, self.norm1, x, keep)

    def mlp_half(self, x: Tensor, keep: Tensor | None) -> Tensor:
        return self._residual(self.mlp, self.norm2, x, keep)

    def _residual(
        self, layer: nn.Module, norm: nn.Module, x: Tensor, keep: Tensor | None
    ) -> Tensor:
        def branch(x: Tensor) -> Tensor:
            return norm(layer(x).to(x.dtype)) if self.post_norm else layer(norm(x))

        return self.drop_path(branch, x, keep, add=True, owners=(layer, norm))


class PatchMerging(nn.Module):
    def __init__(self, dim: int, post_norm: bool, path: str) -> None:
        super().__init__()
        self.post_norm = post_norm
        self.reduction = Linear(4 * dim, 2 * dim, path, bias=False)
        self.norm = LayerNorm(2 * dim if post_norm else 4 * dim, path)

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


class Resolution(nn.Module):
    """The blocks at one map size, and the merge that leads to the next."""

    def __init__(
        self, arch: Architecture, level: int, drops: list[Drop], dropout: float, path: str
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            Block(arch, level, index % 2 == 1, drop, dropout, path)
            for index, drop in enumerate(drops)
        )
        is_last = level == len(arch.depths) - 1
        dim = arch.levels[level].dim
        self.downsample = None if is_last else PatchMerging(dim, arch.version == 2, path)
