"""Describes a model without building it: its sizes, its kind of block, its head and their costs."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from swin.model.geometry import Geometry, StageShape, ceil_div


class Cost(NamedTuple):
    """What a unit costs for one image."""

    parameters: int
    flops: int  # of the forward pass's matmuls, counting a multiply-add as two
    activations: int  # values that plain autograd keeps for backward


class UnitSpec(NamedTuple):
    """A unit's position, shape and cost for one image. The split and layer decay read these."""

    name: str
    stage: int
    layer: int  # for layer decay: the stem, each block with any merge after it, the norm and head
    shape: tuple[int, ...]  # of the output
    inputs: int  # values that enter the unit
    parameters: int
    flops: int
    activations: int
    working: int  # values beside the parameters: their gradients, or the sampled rows and theirs


# The config keys, or their beginnings, that only a task with a per-pixel head reads
PER_PIXEL_KEYS = ("MODEL.SEG.", "DATA.ZOOM", "AUG.ZOOM", "TEST.SLIDING_WINDOW")


class HeadInput(enum.Enum):
    """The features that a head takes. The last stage's map has passed the model's final norm."""

    POOLED = enum.auto()  # [batch, channels]
    MAP = enum.auto()  # [batch, height, width, channels]
    PYRAMID = enum.auto()  # a list of such maps, one for each stage


class HeadSpec:
    """Describes the linear head without torch. Every `swin.model.Head` inherits these members."""

    takes = HeadInput.POOLED
    needs_mask_token = False  # a learned token that the stem puts in the place of hidden patches
    per_pixel = False  # its output is a map, which is resized to an image of any size
    classifiers: tuple[str, ...] = ()  # of a task's own head: the layers with a row for each class

    @classmethod
    def output_shape(cls, arch: Geometry) -> tuple[int, ...]:
        return (arch.num_classes,)

    @classmethod
    def cost(cls, arch: Geometry) -> Cost:
        dim = arch.stages[-1].dim
        used = arch.sampled_classes or arch.num_classes
        return Cost((dim + 1) * arch.num_classes, 2 * dim * used, dim + 2 * used)


@dataclass(frozen=True)
class Experts:
    """Says which blocks have experts and how tokens reach them, as MODEL.SWIN_MOE.* does."""

    moe_blocks: tuple[tuple[int, ...], ...] = ()  # for each stage; -1 stands for none
    num_experts: int = 0
    num_local_experts: int = 1  # Microsoft's, which decides nothing here
    top_value: int = 1
    capacity_factor: float = 1.25
    group_size: int = 1
    eval_capacity: bool = False
    use_bpr: bool = True
    normalize_gate: bool = False
    gate_noise: float = 1.0
    is_gshard_loss: bool = False
    aux_loss_weight: float = 0.01
    cosine_router: bool = False
    cosine_router_dim: int = 256
    cosine_router_init_t: float = 0.5
    moe_drop: float = 0.0
    mlp_fc2_bias: bool = True

    def __bool__(self) -> bool:
        return any(index >= 0 for indices in self.moe_blocks for index in indices)

    def are_in(self, stage: int, index: int) -> bool:
        return stage < len(self.moe_blocks) and index in self.moe_blocks[stage]

    def capacity(self, tokens: int) -> int:
        """Return how many of a routing group's tokens one expert takes at most."""
        return self.top_value * int(self.capacity_factor * ceil_div(tokens, self.num_experts))


class BlockSpec:
    """Describes Swin V1's block without torch. Every `swin.model.Block` inherits these members."""

    version = 1  # 2: patch merging normalizes last
    section = "MODEL.SWIN"  # the config keys that size it
    first_half = ("norm1", "attn")  # the submodules of the attention half; all others are the MLP's
    not_decayed: tuple[str, ...] = ("relative_position_bias_table",)  # parts of parameters' names
    stacked: tuple[str, ...] = ()  # parameters that are stacks of matrices, to Muon
    has_auxiliary_loss = False
    shrinks = True  # its parameters also serve a smaller window, for TRAIN.IMG_SIZES

    @classmethod
    def costs(cls, arch: Geometry, stage: int, index: int) -> tuple[Cost, Cost]:
        """Return the costs of the attention half and the MLP half of a stage's block `index`."""
        shape = arch.stages[stage]
        dim, tokens = shape.dim, shape.tokens
        padded = math.prod(shape.padded)
        window = math.prod(shape.window)
        hidden = arch.hidden_dim(dim)
        attention = Cost(
            parameters=4 * dim * dim + 3 * dim + cls._bias_parameters(arch, shape),
            flops=2 * dim * (padded * (3 * dim + 2 * window) + tokens * dim),
            activations=2 * tokens * dim + padded * (4 * dim + window * shape.heads),
        )
        mlp_parameters = 2 * dim * hidden + hidden + 3 * dim
        return attention, Cost(
            mlp_parameters, 4 * tokens * dim * hidden, 2 * tokens * (dim + hidden)
        )

    @staticmethod
    def _bias_parameters(arch: Geometry, shape: StageShape) -> int:
        offsets = (2 * shape.window[0] - 1) * (2 * shape.window[1] - 1)
        return offsets * shape.heads + (3 * shape.dim if arch.qkv_bias else 0)


class BlockSpecV2(BlockSpec):
    """Describes Swin V2's block, whose position bias comes from a small MLP."""

    version = 2
    section = "MODEL.SWINV2"
    not_decayed = ("cpb_mlp", "logit_scale")

    @classmethod
    def costs(cls, arch: Geometry, stage: int, index: int) -> tuple[Cost, Cost]:
        attention, mlp = super().costs(arch, stage, index)
        if arch.has_extra_norm(index):
            shape = arch.stages[stage]
            activations = mlp.activations + shape.tokens * shape.dim
            mlp = Cost(mlp.parameters + 2 * shape.dim, mlp.flops, activations)
        return attention, mlp

    @staticmethod
    def _bias_parameters(arch: Geometry, shape: StageShape) -> int:
        return shape.heads + (3 + shape.heads) * 512 + (2 * shape.dim if arch.qkv_bias else 0)


class BlockSpecMlp(BlockSpec):
    """Describes Swin-MLP's block, which mixes a window's tokens by a learned matrix."""

    section = "MODEL.SWIN_MLP"
    first_half = ("norm1", "spatial_mlp")
    shrinks = False

    @classmethod
    def costs(cls, arch: Geometry, stage: int, index: int) -> tuple[Cost, Cost]:
        shape = arch.stages[stage]
        window = math.prod(shape.window)
        shift = shape.shift if index % 2 else (0, 0)
        sides = zip(shape.size, shift, shape.window)
        padded = math.prod(ceil_div(size + -by % side, side) * side for size, by, side in sides)
        mixing = Cost(
            parameters=shape.heads * window * (window + 1) + 2 * shape.dim,
            flops=2 * padded * window * shape.dim,
            activations=(shape.tokens + padded) * shape.dim,
        )
        return mixing, super().costs(arch, stage, index)[1]


class BlockSpecMoe(BlockSpec):
    """Describes Swin-MoE's block, of which some have experts in the place of the MLP."""

    section = "MODEL.SWIN_MOE"
    not_decayed = ("cpb_mlp", "fc1_bias", "fc2_bias", "cosine_projector", "sim_matrix")
    stacked = ("batched_fc1_w", "batched_fc2_w")
    has_auxiliary_loss = True

    @classmethod
    def costs(cls, arch: Any, stage: int, index: int) -> tuple[Cost, Cost]:
        attention, mlp = super().costs(arch, stage, index)
        experts = arch.experts
        shape = arch.stages[stage]
        norm = 2 * shape.dim
        each = mlp.parameters - norm - (0 if experts.mlp_fc2_bias else shape.dim)
        if not experts.are_in(stage, index):
            return attention, mlp._replace(parameters=norm + each)
        router = shape.dim * experts.num_experts
        if experts.cosine_router:
            router = (shape.dim + 1 + experts.num_experts) * experts.cosine_router_dim + 1
        return attention, Cost(
            parameters=norm + router + experts.num_experts * each,
            flops=experts.top_value * mlp.flops + 2 * shape.tokens * router,
            activations=experts.top_value * (mlp.activations + 2 * shape.tokens * shape.dim),
        )

    @staticmethod
    def _bias_parameters(arch: Geometry, shape: StageShape) -> int:
        return (3 + shape.heads) * 512 + (3 * shape.dim if arch.qkv_bias else 0)


# MODEL.TYPE -> its spec. A new kind of block adds its subclass of `swin.model.Block` here.
BLOCKS: dict[str, type[BlockSpec]] = {
    "swin": BlockSpec,
    "swinv2": BlockSpecV2,
    "swin_mlp": BlockSpecMlp,
    "swin_moe": BlockSpecMoe,
}
SHIPPED = {spec: name for name, spec in BLOCKS.items()}
SECTIONS = tuple(spec.section for spec in SHIPPED)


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
