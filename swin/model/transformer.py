"""The Swin Transformer, under Microsoft's parameter names."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, NamedTuple, Optional, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.architecture.drop import DropSchedule
from swin.architecture.shape import Architecture
from swin.model.drop import Drop, LayerDropout, ambient_generator
from swin.model.kernels import SETTINGS, Layer
from swin.model.kernels.layers import LayerNorm
from swin.model.layers import Block, PatchEmbed, PixelDecoder, Stage, call
from swin.utils import compat

Step = Callable[[Tensor, Optional[Tensor]], Tensor]


class Unit(NamedTuple):
    """A piece of the model: `run(x, keep) -> x`, where `keep` is the whole model's drop mask."""

    name: str
    run: Step


def run_units(units: Sequence[Unit], x: Any, keep: Tensor | None) -> Tensor:
    for unit in units:
        x = unit.run(x, keep)
    return x


class SwinTransformer(nn.Module):
    # `swin.load_model` gives these.
    classes: list[str]
    transform: Callable[[Any], Tensor]

    def __init__(
        self,
        arch: Architecture,
        drop: DropSchedule | None = None,
        drop_class: type[Drop] = LayerDropout,
        dropout: float = 0.0,
        checkpointing: bool = False,
        kernels: str = "auto",
    ) -> None:
        super().__init__()
        self.arch = arch
        self.drop = drop or DropSchedule()

        first, last = arch.stages[0], arch.stages[-1]
        self._grid = first.size
        self.absolute_pos_embed = (
            nn.Parameter(0.02 * torch.randn(1, first.tokens, first.dim)) if arch.ape else None
        )
        self.patch_embed = PatchEmbed(arch)
        self.pos_drop = nn.Dropout(dropout)
        rates = iter(self.drop.block_rates(arch.depth))
        self.layers = nn.ModuleList()
        for stage, depth in enumerate(arch.depths):
            drops = [drop_class(next(rates), rescale=self.drop.rescale) for _ in range(depth)]
            self.layers.append(Stage(arch, stage, drops, dropout))
        self.norm = LayerNorm(last.dim)
        self.head: Any
        self.mask_token = None
        if arch.reconstructs:
            self.head = PixelDecoder(last.dim, arch.in_chans, arch.stride(len(arch.depths) - 1))
            self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, first.dim))
        else:
            self.head = nn.Linear(last.dim, arch.num_classes)

        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
            elif isinstance(module, Block):
                module.checkpointing, module.drops_whole = checkpointing, self.drop.whole_blocks
        self.use_kernels(kernels)

    def use_kernels(self, setting: str) -> None:
        if setting not in SETTINGS:
            raise ValueError(f"kernels is {setting!r}; use one of {', '.join(SETTINGS)}.")
        self.kernels = setting
        for module in self.modules():
            if isinstance(module, Layer):
                module.kernels = setting

    def forward(
        self, images: Tensor, keep: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """[batch, channels, height, width] -> logits. `keep` is as `DropSchedule.draw` makes it.

        A SimMIM model gives pixels. Its `mask` is [batch, rows, columns], 1 for a hidden patch.
        """
        return self.head(self._norm(self._last_map(images, keep, mask)))

    def embed(self, images: Tensor, keep: Tensor | None = None) -> Tensor:
        """[batch, width]: what a linear head sees."""
        return self.norm(self._last_map(images, keep)).mean((1, 2))

    def _last_map(self, images: Tensor, keep: Tensor | None, mask: Tensor | None = None) -> Tensor:
        x = self._stem(images, mask)
        for stage, own in zip(self.layers, self._stage_masks(images, keep)):
            x = call(stage, x, own)
        return x

    def forward_features(self, images: Tensor, keep: Tensor | None = None) -> list[Tensor]:
        """Each stage's map as [batch, channels, height, width], before it is merged or normed."""
        x, maps = self._stem(images), []
        for stage, own in zip(self.layers, self._stage_masks(images, keep)):
            x, unmerged = stage(x, keep=own, return_map=True)
            maps.append(unmerged.permute(0, 3, 1, 2))
        return maps

    def units(self) -> list[Unit]:
        """The smallest pieces, as `arch.units` lists them."""
        return [self._unit(name) for name in self.arch.unit_names]

    def section(self, units: range) -> list[Unit]:
        """The fewest pieces that run those units. Only a stage or block that is cut comes apart."""
        names = self.arch.unit_names
        outside = names[: units.start] + names[units.stop :]

        def largest_holder(name: str) -> str:
            stage, block = (".".join(name.split(".")[:parts]) for parts in (2, 4))
            for holder in (stage, block):
                if not any(other.startswith(f"{holder}.") for other in outside):
                    return holder
            return name

        holders = dict.fromkeys(largest_holder(names[index]) for index in units)
        return [self._unit(name) for name in holders]

    def _unit(self, name: str) -> Unit:
        branches = [unit for unit in self.arch.unit_names if unit.endswith((".attn", ".mlp"))]
        columns = [n for n, unit in enumerate(branches) if f"{unit}.".startswith(f"{name}.")]
        own = slice(columns[0], columns[-1] + 1) if columns else None
        return Unit(name, partial(self._run_unit, name, own))

    def _run_unit(self, name: str, columns: slice | None, x: Any, keep: Tensor | None) -> Tensor:
        keep = None if keep is None or columns is None else keep[:, columns]
        if name == "patch_embed":
            return self._stem(*x) if isinstance(x, tuple) else self._stem(x)
        if name == "norm":
            return self._norm(x)
        holder, _, last = name.rpartition(".")
        if last in ("attn", "mlp"):
            block: Any = self.get_submodule(holder)
            half = block.attention_half if last == "attn" else block.mlp_half
            return half(x, None if keep is None else keep[:, 0])
        return call(self.get_submodule(name), x, keep)

    def _stage_masks(self, images: Tensor, keep: Tensor | None) -> Sequence[Tensor | None]:
        if keep is None and self.training and self.drop.rate > 0 and not compat.is_capturing():
            drawn = self.drop.draw_mask(self.arch.depth, len(images), ambient_generator())
            keep = torch.from_numpy(drawn)
        if keep is None:
            return [None] * len(self.layers)
        return keep.split([2 * depth for depth in self.arch.depths], 1)

    def _stem(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        x = self.patch_embed(images)
        if mask is not None and self.mask_token is not None:
            hidden = mask[..., None].to(x.dtype)
            x = x * (1 - hidden) + self.mask_token * hidden
        if self.absolute_pos_embed is not None:
            positions = self.absolute_pos_embed.reshape(1, *self._grid, -1)
            if positions.shape[1:3] != x.shape[1:3]:
                positions = resize_map(positions, x.shape[1:3])
            x = x + positions
        return self.pos_drop(x)

    def _norm(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.arch.reconstructs else self.norm(x).mean((1, 2))


def resize_map(x: Tensor, size: Sequence[int]) -> Tensor:
    """Bicubic, on [batch, height, width, channels], as Microsoft resizes position tables."""
    return F.interpolate(x.permute(0, 3, 1, 2), tuple(size), mode="bicubic").permute(0, 2, 3, 1)
