"""What planning must know about each kind of block, and the registry of those kinds."""

from __future__ import annotations

import math

from swin.architecture.geometry import Geometry, StageShape, ceil_div
from swin.architecture.units import Cost


class BlockSpec:
    """Describes Swin V1's block without torch. Every `swin.model.Block` inherits these members."""

    version = 1  # 2: patch merging normalizes last
    section = "MODEL.SWIN"  # the config keys that size it
    first_half = ("norm1", "attn")  # the submodules of the attention half; all others are the MLP's
    not_decayed: tuple[str, ...] = ("relative_position_bias_table",)  # parts of parameters' names
    has_auxiliary_loss = False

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


# MODEL.TYPE -> its spec. A new kind of block adds its subclass of `swin.model.Block` here.
BLOCKS: dict[str, type[BlockSpec]] = {
    "swin": BlockSpec,
    "swinv2": BlockSpecV2,
    "swin_mlp": BlockSpecMlp,
}
SHIPPED = {spec: name for name, spec in BLOCKS.items()}
SECTIONS = tuple(spec.section for spec in SHIPPED)
