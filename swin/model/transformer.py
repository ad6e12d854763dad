"""The Swin Transformer, under Microsoft's parameter names, as a list of units."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, NamedTuple, Optional, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from swin.model.basic import LayerNorm
from swin.model.drop import Drop, LayerDropout, ambient_generator
from swin.model.layers import PatchEmbed, Resolution
from swin.spec.architecture import Architecture
from swin.spec.drop import DropSchedule

Step = Callable[[Tensor, Optional[Tensor]], Tensor]

# How the same mathematics is carried out.
PATHS = {
    "native": "tuned, with compiled CPU kernels",
    "fused": "tuned, with fused attention",
    "gather": "tuned, with torch operations only",
    "plain": "plain roll and matmul attention",
}


class Unit(NamedTuple):
    """A piece of the model: `run(x, keep) -> x`, where `keep` is the whole model's drop mask."""

    name: str
    run: Step


def run_units(units: Sequence[Unit], x: Tensor, keep: Tensor | None) -> Tensor:
    for unit in units:
        x = unit.run(x, keep)
    return x


class SwinTransformer(nn.Module):
    def __init__(
        self,
        arch: Architecture,
        drop: DropSchedule | None = None,
        drop_class: type[Drop] = LayerDropout,
        dropout: float = 0.0,
        checkpointing: bool = False,
        path: str = "native",
    ) -> None:
        super().__init__()
        if path not in PATHS:
            raise ValueError(f"path is {path!r}; use one of {', '.join(PATHS)}.")
        self.arch = arch
        self.drop = drop or DropSchedule()
        self.checkpointing = checkpointing
        self.path = path

        first, last = arch.levels[0], arch.levels[-1]
        tokens = first.size[0] * first.size[1]
        self.absolute_pos_embed = (
            nn.Parameter(0.02 * torch.randn(1, tokens, first.dim)) if arch.ape else None
        )
        self.patch_embed = PatchEmbed(arch, path)
        self.pos_drop = nn.Dropout(dropout)
        rates = iter(self.drop.block_rates(arch.depth))
        self.layers = nn.ModuleList()
        for level, depth in enumerate(arch.depths):
            drops = [drop_class(next(rates), rescale=self.drop.rescale) for _ in range(depth)]
            self.layers.append(Resolution(arch, level, drops, dropout, path))
        self.norm = LayerNorm(last.dim, path)
        self.head = nn.Linear(last.dim, arch.num_classes)

        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def forward(self, images: Tensor, keep: Tensor | None = None) -> Tensor:
        """[batch, channels, height, width] -> logits. `keep` is as `DropSchedule.draw` makes it."""
        return run_units(self.units(), images, self._mask_for(images, keep))

    def forward_features(self, images: Tensor, keep: Tensor | None = None) -> list[Tensor]:
        """Each stage's map as [batch, channels, height, width], before it is merged or normed."""
        keep = self._mask_for(images, keep)
        x, maps = images, []
        for unit in self.units()[:-1]:
            if unit.name == "norm" or unit.name.endswith("downsample"):
                maps.append(x.permute(0, 3, 1, 2))
            x = unit.run(x, keep)
        return maps

    def units(self) -> list[Unit]:
        steps: list[Step] = [self._embed]
        column = 0
        layer: Any
        for layer in self.layers:
            for block in layer.blocks:
                for half in (block.attention_half, block.mlp_half):
                    steps.append(partial(self._run_half, half, column))
                    column += 1
            if layer.downsample is not None:
                steps.append(partial(_without_mask, layer.downsample))
        steps += [self._pool, partial(_without_mask, self.head)]
        return [Unit(name, step) for name, step in zip(self.arch.unit_names, steps)]

    def _mask_for(self, images: Tensor, keep: Tensor | None) -> Tensor | None:
        if keep is not None or not self.training or self.drop.rate == 0:
            return keep
        return torch.from_numpy(self.drop.draw(self.arch.depth, len(images), ambient_generator()))

    def _embed(self, images: Tensor, keep: Tensor | None) -> Tensor:
        x = self.patch_embed(images)
        if self.absolute_pos_embed is not None:
            positions = self.absolute_pos_embed.reshape(1, *self.arch.levels[0].size, -1)
            if positions.shape[1:3] != x.shape[1:3]:
                positions = resize_map(positions, x.shape[1:3])
            x = x + positions
        return self.pos_drop(x)

    def _run_half(self, half: Step, column: int, x: Tensor, keep: Tensor | None) -> Tensor:
        kept = None if keep is None else keep[:, column]
        if self.checkpointing and self.training and torch.is_grad_enabled():
            draws = keep is None or self.pos_drop.p > 0
            return checkpoint(half, x, kept, use_reentrant=False, preserve_rng_state=draws)
        return half(x, kept)

    def _pool(self, x: Tensor, keep: Tensor | None) -> Tensor:
        return self.norm(x).mean((1, 2))


def _without_mask(module: nn.Module, x: Tensor, keep: Tensor | None) -> Tensor:
    return module(x)


def resize_map(x: Tensor, size: Sequence[int]) -> Tensor:
    """Bicubic, on [batch, height, width, channels], as Microsoft resizes position tables."""
    return F.interpolate(x.permute(0, 3, 1, 2), tuple(size), mode="bicubic").permute(0, 2, 3, 1)
