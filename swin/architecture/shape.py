"""A whole model's description: its geometry, its kind of block, its head, and its units."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from swin.architecture.blocks import BLOCKS, BlockSpec
from swin.architecture.experts import Experts
from swin.architecture.geometry import Geometry
from swin.architecture.heads import HeadInput, HeadSpec
from swin.architecture.units import Cost, UnitSpec


@dataclass(frozen=True)
class Architecture(Geometry):
    """All that decides a model's parameters. The defaults are Swin-T's."""

    custom_block: type[BlockSpec] | None = None  # None: the stock block of `version`
    head: type[HeadSpec] = HeadSpec
    experts: Experts = Experts()  # false unless some block has any

    @property
    def block(self) -> type[BlockSpec]:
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
        """The shape that enters each unit for one image, and then the head's output."""
        return [self.input_shape, *(unit.shape for unit in self.units)]


def unit_of(parameter: str, block: type[BlockSpec] = BlockSpec) -> str:
    """Return the name of the unit that owns a parameter, in a model with that kind of block."""
    parts = parameter.split(".")
    if parts[0] in ("absolute_pos_embed", "mask_token"):
        return "patch_embed"
    if parts[0] != "layers":
        return parts[0]
    if len(parts) < 5 or parts[2] != "blocks":  # a merge, or what a user has added to a stage
        return ".".join(parts[:3])
    return ".".join([*parts[:4], "attn" if parts[4] in block.first_half else "mlp"])


def describe_units(arch: Architecture) -> list[UnitSpec]:
    """Return the model's units in the order in which they run."""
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
