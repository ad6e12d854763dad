"""A unit is a piece of the model that no pipeline cuts: the stem, half a block, a merge, a head."""

from __future__ import annotations

from typing import NamedTuple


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
