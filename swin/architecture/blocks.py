"""What planning must know about each kind of block, and the registry of those kinds."""

from __future__ import annotations

import math
from typing import Any

from swin.architecture.geometry import Geometry, StageShape, ceil_div
from swin.architecture.units import Cost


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
