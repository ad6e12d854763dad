"""The pieces between which a Swin can be cut. The split, the costs and layer decay read these."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from swin.architecture.shape import Architecture, StageShape


class UnitSpec(NamedTuple):
    """Shapes and costs are for one image."""

    name: str
    stage: int
    layer: int  # for layer decay: the stem, each block with any merge after it, the norm and head
    shape: tuple[int, ...]  # of the output
    inputs: int  # values that enter the unit
    parameters: int
    flops: int  # of the forward pass's matmuls, counting a multiply-add as two
    activations: int  # values that plain autograd keeps for backward
    working: int  # values beside the parameters: their gradients, or the sampled rows and theirs


class _Cost(NamedTuple):
    parameters: int
    flops: int
    activations: int


def describe_units(arch: Architecture) -> list[UnitSpec]:
    """In running order."""
    units: list[UnitSpec] = []
    stages, layer, index = arch.stages, 0, 0

    def add(name: str, shape: tuple[int, ...], cost: _Cost) -> None:
        inputs = math.prod(units[-1].shape if units else arch.input_shape)
        units.append(UnitSpec(name, index, layer, shape, inputs, *cost, cost.parameters))

    add("patch_embed", (*stages[0].size, stages[0].dim), _patch_embed(arch, stages[0]))
    for index, stage in enumerate(stages):
        for block in range(stage.depth):
            layer += 1
            name, shape = f"layers.{index}.blocks.{block}", (*stage.size, stage.dim)
            add(f"{name}.attn", shape, _attention(arch, stage))
            add(f"{name}.mlp", shape, _mlp(arch, stage))
        if index + 1 < len(stages):
            merged = stages[index + 1]
            add(f"layers.{index}.downsample", (*merged.size, merged.dim), _merge(arch, merged))
    layer += 1
    last, dim = stages[-1], stages[-1].dim
    norm = _Cost(2 * dim, 0, last.tokens * dim)
    if arch.reconstructs:
        values = arch.in_chans * arch.stride(index) ** 2  # that a token gives
        add("norm", (*last.size, dim), norm)
        cost = _Cost(
            (dim + 1) * values, 2 * last.tokens * dim * values, last.tokens * (dim + 2 * values)
        )
        add("head", (arch.in_chans, *(side * arch.stride(index) for side in last.size)), cost)
    else:
        classes, used = arch.num_classes, arch.sampled_classes or arch.num_classes
        add("norm", (dim,), norm)
        add("head", (classes,), _Cost((dim + 1) * classes, 2 * dim * used, dim + 2 * used))
        if arch.sampled_classes:
            units[-1] = units[-1]._replace(working=2 * (dim + 1) * used)
    return units


def _patch_embed(arch: Architecture, stage: StageShape) -> _Cost:
    patch, values = arch.in_chans * arch.patch_size**2, stage.tokens * stage.dim
    parameters = (patch + (3 if arch.patch_norm else 1)) * stage.dim + (values if arch.ape else 0)
    if arch.reconstructs:
        parameters += stage.dim
    return _Cost(parameters, 2 * patch * values, math.prod(arch.input_shape) + values)


def _attention(arch: Architecture, stage: StageShape) -> _Cost:
    dim, tokens = stage.dim, stage.tokens
    padded, window = math.prod(stage.padded), math.prod(stage.window)
    if arch.version == 1:
        offsets = (2 * stage.window[0] - 1) * (2 * stage.window[1] - 1)
        extras = offsets * stage.heads + (3 * dim if arch.qkv_bias else 0)
    else:
        extras = stage.heads + (3 + stage.heads) * 512 + (2 * dim if arch.qkv_bias else 0)
    flops = 2 * dim * (padded * (3 * dim + 2 * window) + tokens * dim)
    activations = 2 * tokens * dim + padded * (4 * dim + window * stage.heads)
    return _Cost(4 * dim * dim + 3 * dim + extras, flops, activations)


def _mlp(arch: Architecture, stage: StageShape) -> _Cost:
    dim, hidden, tokens = stage.dim, arch.hidden_dim(stage.dim), stage.tokens
    parameters = 2 * dim * hidden + hidden + 3 * dim
    return _Cost(parameters, 4 * tokens * dim * hidden, 2 * tokens * (dim + hidden))


def _merge(arch: Architecture, merged: StageShape) -> _Cost:
    dim = merged.dim
    parameters = 2 * dim * dim + (4 if arch.version == 1 else 2) * dim
    return _Cost(parameters, 4 * merged.tokens * dim * dim, 4 * merged.tokens * dim)
