"""Describes a model without building it, and registers the kinds of block."""

from __future__ import annotations

import inspect
import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import nn

from swin.errors import InputError
from swin.model.blocks import Block, BlockMlp, counted_costs
from swin.model.blocks.moe import BlockMoe, Experts
from swin.model.blocks.v2 import BlockV2
from swin.model.geometry import Cost, Geometry
from swin.model.heads import HeadInput, HeadSpec


class UnitSpec(NamedTuple):
    """The name, output shape and per-image cost of a unit: the smallest part a pipeline places.

    A unit is the stem, a block's attention or MLP, a patch merging, the final norm or the head.
    """

    name: str
    stage: int
    layer: int  # the depth for layer decay; a merge shares its block's, and the norm the head's
    shape: tuple[int, ...]  # of the output
    inputs: int  # values that enter the unit
    parameters: int
    flops: int
    activations: int
    working: int  # values kept for the update: gradients, and any copies of a head's sampled rows


# Only a task with a per-pixel head reads the config keys that start with these.
PER_PIXEL_KEYS = (
    *("MODEL.SEG.", "DATA.ZOOM", "AUG.ZOOM", "AUG.OBJECT_CROPS"),
    *("TEST.SLIDING_WINDOW", "TEST.BLEND", "TEST.MASK_FILES"),
)


# The class of block for each MODEL.TYPE. `swin.register_block` adds to it.
BLOCKS: dict[str, type[Block]] = {
    "swin": Block,
    "swinv2": BlockV2,
    "swin_mlp": BlockMlp,
    "swin_moe": BlockMoe,
}
SHIPPED = {block: name for name, block in BLOCKS.items()}
SECTIONS = tuple(block.section for block in SHIPPED)


@dataclass(frozen=True)
class Architecture(Geometry):
    """The sizes, block class and head, which decide a model's parameters. The default is Swin-T."""

    custom_block: type[Block] | None = None  # None: Swin V1's or V2's block, by `version`
    head: type[HeadSpec] = HeadSpec
    experts: Experts = Experts()  # false unless some block has any

    @property
    def block(self) -> type[Block]:
        return self.custom_block or BLOCKS["swinv2" if self.version == 2 else "swin"]

    @property
    def has_linear_head(self) -> bool:
        return self.head is HeadSpec

    @cached_property
    def units(self) -> list[UnitSpec]:
        return describe_units(self)

    @property
    def unit_names(self) -> list[str]:
        return [unit.name for unit in self.units]

    @property
    def boundary_shapes(self) -> list[tuple[int, ...]]:
        """One image's tensor shapes: the input's, then the output's of each layer in `units`."""
        return [self.input_shape, *(unit.shape for unit in self.units)]


def unit_of(parameter: str, block: type[Block] = Block) -> str:
    """Return the name of the layer, such as `layers.0.blocks.1.attn`, that owns a parameter."""
    parts = parameter.split(".")
    if parts[0] in ("absolute_pos_embed", "mask_token"):
        return "patch_embed"
    if parts[0] != "layers":
        return parts[0]
    if len(parts) < 5 or parts[2] != "blocks":  # a merge, or what a user has added to a stage
        return ".".join(parts[:3])
    return ".".join([*parts[:4], "attn" if parts[4] in block.first_half else "mlp"])


def describe_units(arch: Architecture) -> list[UnitSpec]:
    """Return the name, output shape and cost of each layer, from the stem to the head."""
    units: list[UnitSpec] = []
    stages = arch.stages
    layer = index = 0

    def add(name: str, shape: tuple[int, ...], cost: Cost) -> None:
        inputs = math.prod(units[-1].shape if units else arch.input_shape)
        units.append(UnitSpec(name, index, layer, shape, inputs, *cost, cost.parameters))

    add("patch_embed", (*stages[0].size, stages[0].dim), _stem_cost(arch))
    for index, stage in enumerate(stages):
        shape = (*stage.size, stage.dim)
        for block in range(stage.depth):
            layer += 1
            for half, cost in zip(("attn", "mlp"), arch.block.costs(arch, index, block)):
                add(f"layers.{index}.blocks.{block}.{half}", shape, cost)
        if index + 1 < len(stages):
            merged = stages[index + 1]
            dim = merged.dim
            parameters = 2 * dim * dim + (4 if arch.version == 1 else 2) * dim
            cost = Cost(parameters, 4 * merged.tokens * dim * dim, 4 * merged.tokens * dim)
            add(f"layers.{index}.downsample", (*merged.size, dim), cost)
    layer += 1
    dim = stages[-1].dim
    is_pooled = arch.head.takes is HeadInput.POOLED
    add("norm", (dim,) if is_pooled else shape, Cost(2 * dim, 0, math.prod(shape)))
    add("head", arch.head.output_shape(arch), arch.head.cost(arch))
    if arch.sampled_classes:
        units[-1] = units[-1]._replace(working=2 * (dim + 1) * arch.sampled_classes)
    return units


def _stem_cost(arch: Architecture) -> Cost:
    stage = arch.stages[0]
    values = stage.tokens * stage.dim
    parameters = stage.dim * (2 * arch.patch_norm + arch.head.needs_mask_token) + values * arch.ape
    flops = 0
    activations = math.prod(arch.input_shape)
    # Each convolution has its inputs for one output, its output channels, and its positions.
    convolutions = [(arch.in_chans * arch.patch_size**2, stage.dim, stage.tokens)]
    if arch.stem == "conv":
        widths = arch.stem_widths
        pixels = stage.tokens * arch.patch_size**2
        pairs = enumerate(zip(widths, widths[1:]))
        convolutions = [(9 * before, after, pixels // 4**n) for n, (before, after) in pairs]
    for inputs, outputs, positions in convolutions:
        parameters += (inputs + 1) * outputs
        flops += 2 * inputs * outputs * positions
        activations += outputs * positions
    return Cost(parameters, flops, activations)


_ARGUMENTS = ("arch", "stage", "index", "drop", "dropout")


@dataclass(frozen=True)
class CustomBlock:
    """Adapts a user's block class that does not subclass `Block`, for the `BLOCKS` registry."""

    module: type[nn.Module]
    shrinks = False

    def __getattr__(self, name: str) -> Any:
        """Look up any missing attribute, such as `section` or `not_decayed`, on `Block`."""
        if name.startswith("_"):  # as pickle and deepcopy look for their methods here
            raise AttributeError(name)
        return getattr(Block, name)

    def __call__(self, *arguments: Any) -> nn.Module:
        block: Any = self.module(*arguments)
        block.is_registered = True  # so that it gets the drop mask
        block.checkpointing = False
        return block

    def costs(self, arch: Geometry, stage: int, index: int) -> tuple[Cost, Cost]:
        return counted_costs(self.module, arch, stage, index, Block.costs(arch, stage, index))


def register(name: str, block: Any) -> None:
    """Make MODEL.TYPE `name` select the class `block`, after checking its methods' signatures."""
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name)):
        raise InputError(f"A block's name is {name!r}; use small letters, digits and underscores.")
    if name in SHIPPED.values():
        raise InputError(
            f"{name!r} is the name of a built-in block. Register yours under another name."
        )
    if not (isinstance(block, type) and issubclass(block, nn.Module)):
        given = repr(block) if isinstance(block, type) else f"a {type(block).__name__} object"
        raise InputError(f"The block {name!r} is {given}; give a subclass of swin.model.Block.")
    _check_signature(block, "__init__", ", ".join(_ARGUMENTS), *_ARGUMENTS)
    _check_signature(block, "forward", "x, keep=None", "x", keep=None)
    entry: Any = block if issubclass(block, Block) else CustomBlock(block)
    BLOCKS[name] = entry


def _check_signature(block: type, method: str, wanted: str, *arguments: Any, **named: Any) -> None:
    signature = inspect.signature(getattr(block, method))
    try:
        signature.bind("self", *arguments, **named)
    except TypeError:
        raise InputError(
            f"{block.__name__}.{method} takes ({', '.join(signature.parameters)}); a block's "
            f"must take (self, {wanted})."
        ) from None
