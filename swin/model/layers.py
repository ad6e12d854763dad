"""The stems, patch merging and the stages. Maps are [batch, height, width, channels]."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from swin.model.architecture import Architecture
from swin.model.blocks import Block, is_custom
from swin.model.drop import Drop
from swin.model.geometry import Geometry
from swin.model.replaceable import LayerNorm, Linear, checkpoint


class PatchEmbed(nn.Module):
    """Turns each patch of an image into a token, padding the image to whole patches."""

    def __init__(self, arch: Geometry) -> None:
        super().__init__()
        self.patch = arch.patch_size
        self.proj = nn.Conv2d(arch.in_chans, arch.embed_dim, self.patch, stride=self.patch)
        self.norm = LayerNorm(arch.embed_dim) if arch.patch_norm else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        # Under autocast, the residual stream stays in the weights' precision.
        x = self.proj(_padded_to_patches(images, self.patch)).to(self.proj.weight.dtype)
        return self.norm(x.permute(0, 2, 3, 1).contiguous())


class ConvStem(nn.Module):
    """Turns an image into tokens by 3 x 3 convolutions, each followed by a 2 x 2 max-pool."""

    def __init__(self, arch: Geometry) -> None:
        super().__init__()
        self.patch = arch.patch_size
        widths = arch.stem_widths
        self.convs = nn.ModuleList(
            nn.Conv2d(before, after, 3, padding=1) for before, after in zip(widths, widths[1:])
        )
        self.norm = LayerNorm(arch.embed_dim) if arch.patch_norm else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        x = _padded_to_patches(images, self.patch).to(memory_format=torch.channels_last)
        for index, conv in enumerate(self.convs):
            x = F.max_pool2d(conv(F.gelu(x) if index else x), 2)
        return self.norm(x.to(images.dtype).permute(0, 2, 3, 1).contiguous())


STEMS = {"patch": PatchEmbed, "conv": ConvStem}


def _padded_to_patches(images: Tensor, patch: int) -> Tensor:
    below, right = -images.shape[2] % patch, -images.shape[3] % patch
    return F.pad(images, (0, right, 0, below)) if below or right else images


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
    """One Swin stage: the blocks at one resolution, and the patch merging that follows them."""

    def __init__(self, arch: Architecture, stage: int, drops: list[Drop], dropout: float) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            arch.block(arch, stage, index, drop, dropout) for index, drop in enumerate(drops)
        )
        is_last = stage == len(arch.depths) - 1
        dim = arch.stages[stage].dim
        self.downsample = None if is_last else PatchMerging(dim, arch.version == 2)

    def forward(self, x: Tensor, keep: Tensor | None = None, return_map: bool = False) -> Any:
        """Run the blocks and the patch merging, and return the downsampled feature map.

        `keep` is the stochastic depth mask, [batch, 2 * blocks]. With `return_map`, return a pair:
        the feature maps after and before patch merging.
        """
        for index, block in enumerate(self.blocks):
            x = call(block, x, None if keep is None else keep[:, 2 * index : 2 * index + 2])
        merged = x if self.downsample is None else self.downsample(x)
        return (merged, x) if return_map else merged


def call(module: nn.Module, x: Tensor, keep: Tensor | None) -> Tensor:
    """Return `module(x)`, passing the stochastic depth mask `keep` only if the module takes it.

    Built-in stages and blocks take it, as do registered blocks. Any other module gets x alone.
    """
    if isinstance(module, (Block, Stage)):
        return module(x, keep=keep)
    if not is_custom(module):
        return module(x)
    if module.checkpointing and module.training and torch.is_grad_enabled():
        return checkpoint(lambda x: module(x, keep=keep), x)
    return module(x, keep=keep)


@contextlib.contextmanager
def without_weights() -> Iterator[None]:
    """Create new parameters on the meta device within the context, so that they hold no memory.

    Buffers are created as usual, as no checkpoint would restore them.
    """
    thread = threading.current_thread()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        # A shared parameter is registered twice, and the hook sees other threads' modules too.
        if parameter.is_meta or threading.current_thread() is not thread:
            return parameter
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):
        yield
