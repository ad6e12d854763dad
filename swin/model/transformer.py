"""The Swin Transformer, under Microsoft's parameter names."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, NamedTuple, Optional, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.architecture.drop import DropSchedule
from swin.architecture.heads import HeadInput
from swin.architecture.shape import Architecture
from swin.model.blocks import Block
from swin.model.drop import Drop, LayerDropout, ambient_generator
from swin.model.heads import Head
from swin.model.kernels import SETTINGS, Layer
from swin.model.kernels.layers import LayerNorm
from swin.model.layers import PatchEmbed, Stage, call
from swin.utils import compat

Step = Callable[[Tensor, Optional[Tensor]], Tensor]


class Unit(NamedTuple):
    """A piece of the model, called as `run(x, keep)` with the whole model's drop mask."""

    name: str
    run: Step


def run_units(units: Sequence[Unit], x: Any, keep: Tensor | None) -> Tensor:
    for unit in units:
        x = unit.run(x, keep)
    return x


class SwinTransformer(nn.Module):
    """A Swin Transformer, V1 or V2, for images of [batch, channels, height, width].

    `arch` gives its shape, and `drop` and `drop_class` its stochastic depth. `checkpointing`
    recomputes each half of a block in backward, and `kernels` is a value of MODEL.KERNELS.
    """

    # `swin.load_model` sets these.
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
        self.head: Any = (
            arch.head(arch)
            if issubclass(arch.head, Head)
            else nn.Linear(last.dim, arch.num_classes)
        )
        self.mask_token = None
        if arch.head.needs_mask_token:
            self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, first.dim))

        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
            elif isinstance(module, Block):
                module.checkpointing = checkpointing
                module.drops_whole = self.drop.whole_blocks
        self.use_kernels(kernels)

    def use_kernels(self, setting: str) -> None:
        """Make every layer follow that value of MODEL.KERNELS."""
        if setting not in SETTINGS:
            raise ValueError(f"kernels is {setting!r}; use one of {', '.join(SETTINGS)}.")
        self.kernels = setting
        for module in self.modules():
            if isinstance(module, Layer):
                module.kernels = setting

    def forward(
        self, images: Tensor, keep: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Return the head's output, which is the logits unless the task has its own head.

        `keep` comes from `DropSchedule.draw_mask`. For a model with a mask token, `mask` is
        [batch, rows, columns], with 1 for each hidden patch.
        """
        if self.arch.head.takes is HeadInput.PYRAMID:
            return self.head(self._pyramid(images, keep))
        return self.head(self._norm(self._last_map(images, keep, mask)))

    def embed(self, images: Tensor, keep: Tensor | None = None) -> Tensor:
        """Return each image's embedding, as [batch, width]."""
        return self.norm(self._last_map(images, keep)).mean((1, 2))

    def _last_map(self, images: Tensor, keep: Tensor | None, mask: Tensor | None = None) -> Tensor:
        x = self._stem(images, mask)
        for stage, own in zip(self.layers, self._stage_masks(images, keep)):
            x = call(stage, x, own)
        return x

    def forward_features(self, images: Tensor, keep: Tensor | None = None) -> list[Tensor]:
        """Return each stage's unmerged, unnormalized map as [batch, channels, height, width]."""
        x = self._stem(images)
        maps = []
        for stage, own in zip(self.layers, self._stage_masks(images, keep)):
            x, unmerged = stage(x, keep=own, return_map=True)
            maps.append(unmerged.permute(0, 3, 1, 2))
        return maps

    def _pyramid(self, images: Tensor, keep: Tensor | None) -> Any:
        maps = [x.permute(0, 2, 3, 1) for x in self.forward_features(images, keep)]
        return [*maps[:-1], self.norm(maps[-1])]

    def take_auxiliary_loss(self, total: Tensor) -> Tensor:
        """Add the losses that blocks have stored to `total`, which is [batch], and clear them."""
        for block in self.modules():
            if isinstance(block, Block) and block.auxiliary_loss is not None:
                total = total + block.auxiliary_loss
                block.auxiliary_loss = None
        return total

    def units(self) -> list[Unit]:
        """Return the model's smallest pieces, as `arch.units` lists them."""
        if self.arch.head.takes is HeadInput.PYRAMID:  # several maps cross every other boundary
            return [Unit("norm", self._pyramid), self._unit("head")]
        return [self._unit(name) for name in self.arch.unit_names]

    def section(self, units: range) -> list[Unit]:
        """Return the fewest pieces that run those units, keeping uncut stages and blocks whole."""
        if self.arch.head.takes is HeadInput.PYRAMID:
            return self.units()[:1]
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
        x = self.norm(x)
        return x.mean((1, 2)) if self.arch.head.takes is HeadInput.POOLED else x


def resize_map(x: Tensor, size: Sequence[int]) -> Tensor:
    """Resize [batch, height, width, channels] bicubically, as Microsoft does position tables."""
    return F.interpolate(x.permute(0, 3, 1, 2), tuple(size), mode="bicubic").permute(0, 2, 3, 1)
