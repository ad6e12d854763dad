"""Parameters, FLOPs and activations of each unit, worked out without building the model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Sequence

from swin.spec.architecture import Architecture, Level


class UnitCost(NamedTuple):
    """All but the parameters are for one image."""

    parameters: int
    flops: int  # of the forward pass's matrix products, counting a multiply-add as two
    inputs: int  # values that enter the unit
    activations: int  # values that plain autograd keeps for backward


def unit_costs(arch: Architecture) -> list[UnitCost]:
    """In the order of `arch.unit_names`."""
    levels = arch.levels
    costs = [_patch_embed(arch, levels[0])]
    for level, following in zip(levels, [*levels[1:], None]):
        costs += [_attention(arch, level), _mlp(arch, level)] * level.depth
        if following:
            costs.append(_merge(arch, level, following))
    dim, values, classes = levels[-1].dim, _tokens(levels[-1]) * levels[-1].dim, arch.num_classes
    head = UnitCost((dim + 1) * classes, 2 * dim * classes, dim, dim + 2 * classes)
    return [*costs, UnitCost(2 * dim, 0, values, values), head]


def _tokens(level: Level) -> int:
    return level.size[0] * level.size[1]


def _patch_embed(arch: Architecture, level: Level) -> UnitCost:
    patch, values = arch.in_chans * arch.patch_size**2, _tokens(level) * level.dim
    parameters = (patch + 1 + 2 * arch.patch_norm) * level.dim + values * arch.ape
    pixels = arch.in_chans * arch.img_size[0] * arch.img_size[1]
    return UnitCost(parameters, 2 * patch * values, pixels, pixels + values)


def _attention(arch: Architecture, level: Level) -> UnitCost:
    dim, tokens, padded = level.dim, _tokens(level), level.padded[0] * level.padded[1]
    window = level.window[0] * level.window[1]
    if arch.version == 1:
        offsets = (2 * level.window[0] - 1) * (2 * level.window[1] - 1)
        extras = offsets * level.heads + 3 * dim * arch.qkv_bias
    else:
        extras = level.heads + (3 + level.heads) * 512 + 2 * dim * arch.qkv_bias
    flops = 2 * dim * (padded * (3 * dim + 2 * window) + tokens * dim)
    activations = 2 * tokens * dim + padded * (4 * dim + window * level.heads)
    return UnitCost(4 * dim * dim + 3 * dim + extras, flops, tokens * dim, activations)


def _mlp(arch: Architecture, level: Level) -> UnitCost:
    dim, hidden, tokens = level.dim, arch.hidden_dim(level.dim), _tokens(level)
    parameters = 2 * dim * hidden + hidden + 3 * dim
    return UnitCost(
        parameters, 4 * tokens * dim * hidden, tokens * dim, 2 * tokens * (dim + hidden)
    )


def _merge(arch: Architecture, level: Level, following: Level) -> UnitCost:
    dim, tokens = level.dim, _tokens(following)
    parameters = 8 * dim * dim + (8 if arch.version == 1 else 4) * dim
    return UnitCost(parameters, 16 * tokens * dim * dim, _tokens(level) * dim, 8 * tokens * dim)


@dataclass(frozen=True)
class MemoryModel:
    """An estimate: it leaves out code, temporaries and the allocator's waste."""

    micro_batch: int = 1
    accumulation: int = 1
    weight_bytes: int = 4
    activation_bytes: int = 4
    optimizer_bytes: float = 8  # per parameter
    recomputes: bool = False  # the IPU's pipeline keeps a stage's input and runs the stage again
    checkpointing: bool = False

    def breakdown(self, units: Sequence[UnitCost], device: int, devices: int) -> dict[str, int]:
        parameters = sum(unit.parameters for unit in units)
        stored = sum(unit.activations for unit in units)
        later = devices - 1 - device
        if self.recomputes and devices > 1:
            parts = 2 if self.checkpointing else 1
            values = (2 * later + 1) * parts * units[0].inputs + stored // parts
        else:
            in_flight = min(later + 1, self.accumulation)  # one forward, one backward
            if self.checkpointing:
                largest = max(unit.activations for unit in units)
                values = in_flight * sum(unit.inputs for unit in units) + largest
            else:
                values = in_flight * stored
        return {
            "weights": 2 * parameters * self.weight_bytes,  # with their gradients
            "optimizer": int(parameters * self.optimizer_bytes),
            "activations": values * self.micro_batch * self.activation_bytes,
        }

    def total(self, units: Sequence[UnitCost], device: int, devices: int) -> int:
        return sum(self.breakdown(units, device, devices).values())
