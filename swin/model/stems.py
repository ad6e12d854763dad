"""The stems, which turn images into the first map of [batch, height, width, channels]."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.kernels.layers import LayerNorm
from swin.model.geometry import Geometry


class PatchEmbed(nn.Module):
    """Turns each patch of an image into a token, padding the image to whole patches."""

    def __init__(self, arch: Geometry) -> None:
        super().__init__()
        self.patch = arch.patch_size
        self.proj = nn.Conv2d(arch.in_chans, arch.embed_dim, self.patch, stride=self.patch)
        self.norm = LayerNorm(arch.embed_dim) if arch.patch_norm else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        # Under autocast, the residual stream stays in the weights' precision.
        x = self.proj(_in_whole_patches(images, self.patch)).to(self.proj.weight.dtype)
        return self.norm(x.permute(0, 2, 3, 1).contiguous())


class ConvStem(nn.Module):
    """Reaches the patch's stride by 3 x 3 convolutions, each followed by a 2 x 2 max-pool."""

    def __init__(self, arch: Geometry) -> None:
        super().__init__()
        self.patch = arch.patch_size
        widths = arch.stem_widths
        self.convs = nn.ModuleList(
            nn.Conv2d(before, after, 3, padding=1) for before, after in zip(widths, widths[1:])
        )
        self.norm = LayerNorm(arch.embed_dim) if arch.patch_norm else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        x = _in_whole_patches(images, self.patch).to(memory_format=torch.channels_last)
        for index, conv in enumerate(self.convs):
            x = F.max_pool2d(conv(F.gelu(x) if index else x), 2)
        return self.norm(x.to(images.dtype).permute(0, 2, 3, 1).contiguous())


STEMS = {"patch": PatchEmbed, "conv": ConvStem}


def _in_whole_patches(images: Tensor, patch: int) -> Tensor:
    below, right = -images.shape[2] % patch, -images.shape[3] % patch
    return F.pad(images, (0, right, 0, below)) if below or right else images
