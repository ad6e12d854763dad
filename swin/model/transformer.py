"""The Swin Transformer, under Microsoft's parameter names."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from functools import partial
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Optional, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.errors import InputError
from swin.model import equivalence
from swin.model.architecture import PER_PIXEL_KEYS, Architecture, unit_of
from swin.model.attention import record_attention
from swin.model.blocks import Block, has_halves, is_custom
from swin.model.blocks.moe import BlockMoe
from swin.model.drop import Drop, DropSchedule, LayerDropout, ambient_generator
from swin.model.heads import Head, HeadInput, HeadSpec, resized
from swin.model.layers import STEMS, Stage, call
from swin.model.replaceable import SETTINGS, Layer, LayerNorm, ProvisionalLinear
from swin.utils import compat

Step = Callable[[Tensor, Optional[Tensor]], Tensor]


class Origin(NamedTuple):
    """The config and weights that a model came from, so that it can be saved without its run."""

    settings: Mapping[str, Any] = {}  # the config that built it, by dotted keys
    weights: str = ""  # the name of the weights that it was given; empty if they were random
    objective: Mapping[str, Any] = {}  # what its task has fitted


class Unit(NamedTuple):
    """A named piece of the model, such as the stem, a block's attention or MLP, or the head.

    Call it as `run(x, keep)`, where `keep` is the stochastic depth mask of the entire model.
    """

    name: str
    run: Step


def run_units(units: Sequence[Unit], x: Any, keep: Tensor | None) -> Tensor:
    for unit in units:
        x = unit.run(x, keep)
    return x


class SwinTransformer(nn.Module):
    """A Swin Transformer, V1 or V2, for images of [batch, channels, height, width].

    Args:
        arch: The sizes, the kind of block and the head.
        drop: The stochastic depth rates. With None, nothing is dropped.
        drop_class: `LayerDropout`, which skips dropped samples, or `NpuDropPath`, which masks them.
        dropout: The dropout rate after the stem, and within the attention and the MLP.
        checkpointing: Whether to recompute each half of a block in backward, to save memory.
        kernels: A value of MODEL.KERNELS. With "plain", every layer runs as it is written.

    Example:
        >>> model = swin.build_model("swin_t")  # `swin.load_model` gives one with trained weights
        >>> model(torch.randn(2, 3, 224, 224)).shape
        torch.Size([2, 1000])
    """

    # `swin.load_model`, `swin.build_model` and `swin.train` set these.
    origin = Origin()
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
            nn.Parameter(arch.init_std * torch.randn(1, first.tokens, first.dim))
            if arch.ape
            else None
        )
        self.patch_embed = STEMS[arch.stem](arch)
        self.pos_drop = nn.Dropout(dropout)
        rates = iter(self.drop.block_rates(arch.depth))
        self.layers = nn.ModuleList()
        for stage, depth in enumerate(arch.depths):
            drops = [drop_class(next(rates), rescale=self.drop.rescale) for _ in range(depth)]
            self.layers.append(Stage(arch, stage, drops, dropout))
        self.norm = LayerNorm(last.dim)
        has_task_head = issubclass(arch.head, Head)
        head: Any = arch.head
        self.head: Any = head(arch) if has_task_head else nn.Linear(last.dim, arch.num_classes)
        self.mask_token = None
        if arch.head.needs_mask_token:
            self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, first.dim))

        for module in self.modules():
            if isinstance(module, ProvisionalLinear):
                module.initialize(arch.init_std)
            elif isinstance(module, Block):
                module.drops_whole = self.drop.whole_blocks
        if not has_task_head:
            nn.init.normal_(self.head.weight, std=arch.init_std)
            nn.init.zeros_(self.head.bias)
        self.set_grad_checkpointing(checkpointing)
        self.use_kernels(kernels)

    def use_kernels(self, setting: str) -> None:
        """Choose the kernels of every layer by a value of MODEL.KERNELS, such as `plain`."""
        if setting not in SETTINGS:
            raise ValueError(f"kernels is {setting!r}; use one of {', '.join(SETTINGS)}.")
        self.kernels = setting
        for name, module in self.named_modules():
            if isinstance(module, Layer):
                module.kernels = setting
                module.label = name

    @contextlib.contextmanager
    def evaluating_plainly(self) -> Iterator[None]:
        """Temporarily put the model in eval mode, and run it without the fast custom kernels."""
        with contextlib.ExitStack() as stack:
            for module in self.modules():
                stack.callback(setattr, module, "training", module.training)
                if isinstance(module, Layer):
                    stack.callback(setattr, module, "kernels", module.kernels)
                    module.kernels = "plain"
            self.eval()
            yield

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recompute each block's activations in backward instead of storing them."""
        block: Any
        for block in self.modules():
            if isinstance(block, Block) or is_custom(block):
                block.checkpointing = enable

    def no_weight_decay(self) -> set[str]:
        """Return the names of the position parameters and tokens, which get no weight decay."""
        words = ("absolute_pos_embed", "mask_token", *self.arch.block.not_decayed)
        return {name for name, _ in self.named_parameters() if any(word in name for word in words)}

    def reset_classifier(self, num_classes: int) -> None:
        """Put a new linear head on the pooled features. With 0 classes, there is no head."""
        if not isinstance(num_classes, int) or num_classes < 0:
            raise InputError(f"num_classes is {num_classes!r}; it must be a whole number from 0.")
        self.head = nn.Identity()
        if num_classes:
            head = nn.Linear(self.arch.stages[-1].dim, num_classes)
            nn.init.normal_(head.weight, std=0.02)
            nn.init.zeros_(head.bias)
            self.head = head.to(next(self.parameters()))
        self.head.train(self.training)
        self.mask_token = None
        self.arch = replace(self.arch, num_classes=num_classes, sampled_classes=0, head=HeadSpec)
        self.classes = [str(number) for number in range(num_classes)]
        of_the_task = ("MODEL.TASK", "MODEL.HEAD.", "TRAIN.BEST_METRIC", "TRAIN.BALANCE")
        stale = (*of_the_task, *PER_PIXEL_KEYS)
        settings = {k: v for k, v in self.origin.settings.items() if not k.startswith(stale)}
        self.origin = Origin(settings, self.origin.weights)

    @torch.no_grad()
    def attention_maps(self, images: Tensor) -> list[Tensor | None]:
        """Return the attention that each token receives: [batch, heads, height, width] by block.

        That is the sum of a token's weights over the queries of its window, so the mean is 1 where
        the map is not padded. It is computed in eval mode. A block without attention gives None.
        """
        with self.evaluating_plainly():
            return record_attention(self.blocks(), lambda: self._last_map(images, None))

    def blocks(self) -> list[nn.Module]:
        """Return the blocks of all stages, in the order in which they run."""
        stages: Any = self.layers
        return [block for stage in stages for block in stage.blocks]

    def forward(
        self, images: Tensor, keep: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Return the head's output, which is the logits unless the task has its own head.

        `keep` is the stochastic depth mask, [batch, 2 * blocks], drawn in training if None. For
        masked image modelling, `mask` is [batch, rows, columns], with 1 for each hidden patch.
        """
        if self.arch.head.takes is HeadInput.PYRAMID:
            outputs = self.head(self._pyramid(images, keep))
            return resized(outputs, images.shape[2:]) if self.arch.head.per_pixel else outputs
        return self.head(self._norm(self._last_map(images, keep, mask)))

    def embed(self, images: Tensor, keep: Tensor | None = None) -> Tensor:
        """Return pooled features [batch, channels]. `keep` is a stochastic depth mask."""
        return self.norm(self._last_map(images, keep)).mean((1, 2))

    def _last_map(self, images: Tensor, keep: Tensor | None, mask: Tensor | None = None) -> Tensor:
        x = self._stem(images, mask)
        for stage, stage_keep in zip(self.layers, self._stage_masks(images, keep)):
            x = call(stage, x, stage_keep)
        return x

    def forward_features(self, images: Tensor, keep: Tensor | None = None) -> list[Tensor]:
        """Return each stage's NCHW feature map, before patch merging and the final norm."""
        x = self._stem(images)
        maps = []
        for stage, stage_keep in zip(self.layers, self._stage_masks(images, keep)):
            x, unmerged = stage(x, keep=stage_keep, return_map=True)
            maps.append(unmerged.permute(0, 3, 1, 2))
        return maps

    def _pyramid(self, images: Tensor, keep: Tensor | None) -> Any:
        maps = [x.permute(0, 2, 3, 1) for x in self.forward_features(images, keep)]
        return [*maps[:-1], self.norm(maps[-1])]

    def take_auxiliary_loss(self, total: Tensor) -> Tensor:
        """Return `total` [batch] plus the blocks' stored auxiliary losses, and clear those."""
        for block in self.modules():
            if isinstance(block, Block) and block.auxiliary_loss is not None:
                total = total + block.auxiliary_loss
                block.auxiliary_loss = None
        return total

    def give_seeds(self, keep: Tensor) -> None:
        """Give each block the per-sample random seeds, such as for a mixture of experts' noise.

        The seeds are an optional extra last column of the stochastic depth mask `keep`.
        """
        if keep.shape[1] > 2 * self.arch.depth:
            for block in self.blocks():
                if isinstance(block, Block):
                    block.seeds = keep[:, -1]

    def take_expert_counts(self) -> dict[str, Tensor]:
        """Return each MoE block's token counts since the last call, by the block's name.

        A block's tensor has a count for each expert, and then the count of tokens that were
        rejected.
        """
        counts = {}
        for name, block in self.named_modules():
            if isinstance(block, BlockMoe) and block.expert_counts is not None:
                counts[name] = block.expert_counts
                block.expert_counts = None
        return counts

    def unit_of(self, name: str) -> str:
        """Return the name in `arch.unit_names` of the layer that owns the tensor `name`.

        If a block cannot be split into attention and MLP, all its tensors belong to `<block>.attn`.
        """
        unit = unit_of(name, self.arch.block)
        holder, _, last = unit.rpartition(".")
        is_uncut = last == "mlp" and not has_halves(self.get_submodule(holder))
        return f"{holder}.attn" if is_uncut else unit

    def check_sections(self, stages: Sequence[range]) -> None:
        """Raise InputError if running the model in pieces would bypass a user's hook or patch.

        `stages` holds each pipeline stage's range of `arch.units`. If empty, one stage runs them
        all.
        """
        for units in stages or [range(len(self.arch.units))]:
            if reason := self.skipped_by(units):
                raise InputError(
                    f"The model would not run as written: {reason}, and swin calls its parts in "
                    "turn. Move the change into patch_embed, a block, a downsample, norm or head."
                )

    def skipped_by(self, units: range) -> str | None:
        """Name a user's hook, patch or edit that a pipeline stage would bypass, or return None.

        The pipeline stage calls the layers at the indices `units` of `arch.units` directly. That
        skips the model's `forward`, and the `forward` of a Swin stage or block that it starts
        inside.
        """
        bypassed: list[nn.Module] = [self]
        names = self.arch.unit_names
        if 0 < units.start < len(names) and names[units.start].startswith("layers."):
            first = names[units.start].split(".")
            before = names[units.start - 1].split(".")
            if first[:2] == before[:2]:
                bypassed.append(self.layers[int(first[1])])
            block = self.get_submodule(".".join(first[:4]))
            if first[:4] == before[:4] and has_halves(block):
                bypassed.append(block)
        reasons = [
            *map(equivalence.hooked_or_patched, bypassed),
            equivalence.patched(self, "_last_map"),
        ]
        if any(reasons):
            return next(filter(None, reasons))
        if not _forward_matches_units():
            return "SwinTransformer.forward is edited"
        if len(bypassed) > 1 and not _stage_matches_units():
            return "Stage.forward is edited"
        return None

    def units(self) -> list[Unit]:
        """Return the smallest pieces that a pipeline can place, such as half a block, in order."""
        if self.arch.head.takes is HeadInput.PYRAMID:  # several maps cross every other boundary
            return [Unit("norm", self._pyramid), self._unit("head")]
        return [self._unit(name) for name in self.arch.unit_names]

    def section(self, units: range) -> list[Unit]:
        """Return callables that, in turn, run the layers at the indices `units` of `arch.units`.

        A Swin stage or block that lies wholly in the range is called as a module, so its hooks
        fire.
        """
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
        holder = name.rpartition(".")[0] if name in branches else name  # a half gets its block's
        columns = [n for n, unit in enumerate(branches) if unit.startswith(f"{holder}.")]
        mask_columns = slice(columns[0], columns[-1] + 1) if columns else None
        return Unit(name, partial(self._run_unit, name, mask_columns))

    def _run_unit(self, name: str, columns: slice | None, x: Any, keep: Tensor | None) -> Tensor:
        keep = None if keep is None or columns is None else keep[:, columns]
        if name == "patch_embed":
            return self._stem(*x) if isinstance(x, tuple) else self._stem(x)
        if name == "norm":
            return self._norm(x)
        holder, _, last = name.rpartition(".")
        if last in ("attn", "mlp"):
            block: Any = self.get_submodule(holder)
            if not has_halves(block):
                return call(block, x, keep) if last == "attn" else x
            half = block.attention_half if last == "attn" else block.mlp_half
            return half(x, None if keep is None else keep[:, int(last == "mlp")])
        return call(self.get_submodule(name), x, keep)

    def _stage_masks(self, images: Tensor, keep: Tensor | None) -> Sequence[Tensor | None]:
        if keep is None and self.training and self.drop.rate > 0 and not compat.is_capturing():
            drawn = self.drop.draw_mask(self.arch.depth, len(images), ambient_generator())
            keep = torch.from_numpy(drawn)
        if keep is None:
            return [None] * len(self.layers)
        if keep.shape[1] > 2 * self.arch.depth:
            self.give_seeds(keep)
            keep = keep[:, :-1]
        return keep.split([2 * depth for depth in self.arch.depths], 1)

    def _stem(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is not None and self.arch.stem == "conv":
            # Its convolutions overlap, and would carry hidden pixels into visible tokens.
            patch = self.arch.patch_size
            pixels = mask.repeat_interleave(patch, 1).repeat_interleave(patch, 2)
            images = images * (1 - pixels[:, None, : images.shape[2], : images.shape[3]].to(images))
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


equivalence.remember(SwinTransformer.forward, SwinTransformer._last_map, Stage.forward)


@equivalence.compared_once
def _forward_matches_units() -> bool:
    model, keep = _tiny_model()
    run_section = partial(run_units, model.section(range(len(model.arch.units))), keep=keep)
    shape = (len(keep), *model.arch.input_shape)
    return equivalence.agree(model, shape, partial(model.forward, keep=keep), run_section)


@equivalence.compared_once
def _stage_matches_units() -> bool:
    model, keep = _tiny_model()
    stage = model.layers[0]
    parts = [model._unit(f"layers.0.{name}") for name in ("blocks.0", "blocks.1", "downsample")]
    shape = (len(keep), *model.arch.boundary_shapes[1])
    run_parts = partial(run_units, parts, keep=keep)
    return equivalence.agree(stage, shape, partial(stage.forward, keep=keep[:, :4]), run_parts)


def _tiny_model() -> tuple[SwinTransformer, Tensor]:
    """Return a model of two stages for comparisons, and a drop mask for two samples."""
    arch = Architecture(1, (3, 5), 1, num_classes=2, embed_dim=4, depths=(2, 1), num_heads=(1, 1))
    keep = torch.tensor([[1, 0, 1, 1, 0, 1], [1, 1, 0, 1, 1, 0]])
    return SwinTransformer(arch, DropSchedule(0.5, "uniform")), keep


def resize_map(x: Tensor, size: Sequence[int]) -> Tensor:
    """Resize an NHWC tensor, such as a position embedding, to `size` by bicubic interpolation."""
    return F.interpolate(x.permute(0, 3, 1, 2), tuple(size), mode="bicubic").permute(0, 2, 3, 1)
