"""Estimate the memory that a device needs to train a part of the model."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Sequence

from swin.architecture.units import UnitSpec


@dataclass(frozen=True)
class MemoryModel:
    """An estimate of training memory, which omits code, temporaries and fragmentation."""

    micro_batch: int = 1
    accumulation: int = 1
    weight_bytes: int = 4
    activation_bytes: int = 4
    optimizer_bytes: float = 8  # per parameter
    recomputes: bool = False  # the IPU's pipeline keeps a stage's input and runs the stage again
    checkpointing: bool = False
    shards: int = 1  # ranks over which weights, gradients and optimizer state are divided

    def breakdown(self, units: Sequence[UnitSpec], device: int, devices: int) -> dict[str, int]:
        """Return the bytes, by use, that `units` need on stage `device` of `devices` stages."""
        parameters = sum(unit.parameters for unit in units)
        stored = sum(unit.activations for unit in units)
        later_stages = devices - 1 - device
        if self.recomputes and devices > 1:
            parts = 2 if self.checkpointing else 1
            values = (2 * later_stages + 1) * parts * units[0].inputs + stored // parts
        else:
            in_flight = min(
                later_stages + 1, self.accumulation
            )  # micro-batches in flight under 1F1B
            if self.checkpointing:
                largest = max(unit.activations for unit in units)
                values = in_flight * sum(unit.inputs for unit in units) + largest
            else:
                values = in_flight * stored
        weights = (parameters + sum(unit.working for unit in units)) // self.shards
        if self.shards > 1:
            weights += _gathered(units)
        return {
            "weights": weights * self.weight_bytes,
            "optimizer": int(parameters * self.optimizer_bytes / self.shards),
            "activations": values * self.micro_batch * self.activation_bytes,
        }

    def total(self, units: Sequence[UnitSpec], device: int, devices: int) -> int:
        return sum(self.breakdown(units, device, devices).values())


def _gathered(units: Sequence[UnitSpec]) -> int:
    """Return how many values of whole weights and gradients a sharded rank holds at most."""
    blocks: Counter[str] = Counter()
    outside = 0
    for unit in units:
        if unit.name.startswith("layers."):
            blocks[".".join(unit.name.split(".")[:4])] += unit.parameters
        else:
            outside += unit.parameters
    # Backward has a block's weights, their gradient, its copy to reduce, and the next block.
    return 2 * outside + 4 * max(blocks.values())
