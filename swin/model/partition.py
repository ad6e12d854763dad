"""Splits a model over devices, and estimates the memory that each part needs in training."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Sequence

from swin.errors import InputError
from swin.model.architecture import Architecture, UnitSpec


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
        """Estimate one pipeline stage's bytes of `weights`, `optimizer` and `activations`.

        The stage runs the layers `units`, and has the index `device` among `devices` stages.
        """
        parameters = sum(unit.parameters for unit in units)
        stored = sum(unit.activations for unit in units)
        later_stages = devices - 1 - device
        if self.recomputes and devices > 1:
            parts = 2 if self.checkpointing else 1
            values = (2 * later_stages + 1) * parts * units[0].inputs + stored // parts
        else:
            in_flight = min(later_stages + 1, self.accumulation)  # micro-batches, under 1F1B
            if self.checkpointing:
                largest = max(unit.activations for unit in units)
                values = in_flight * sum(unit.inputs for unit in units) + largest
            else:
                values = in_flight * stored
        weights = (parameters + sum(unit.working for unit in units)) // self.shards
        cast = 0
        if self.shards > 1:
            weights += _gathered(units)
            if self.activation_bytes < self.weight_bytes and not self.checkpointing:
                cast = parameters  # Autograd keeps each undivided 16-bit weight for backward.
        return {
            "weights": weights * self.weight_bytes + cast * self.activation_bytes,
            "optimizer": int(parameters * self.optimizer_bytes / self.shards),
            "activations": values * self.micro_batch * self.activation_bytes,
        }

    def total(self, units: Sequence[UnitSpec], device: int, devices: int) -> int:
        return sum(self.breakdown(units, device, devices).values())


def _gathered(units: Sequence[UnitSpec]) -> int:
    """Return the peak number of unsharded weight and gradient values that an FSDP rank holds."""
    blocks: Counter[str] = Counter()
    outside = 0
    for unit in units:
        if unit.name.startswith("layers."):
            blocks[".".join(unit.name.split(".")[:4])] += unit.parameters
        else:
            outside += unit.parameters
    # Backward has a block's weights, their gradient, its copy to reduce, and the next block.
    return 2 * outside + 4 * max(blocks.values())


class Splitter:
    """Divides a model's blocks among the devices of a pipeline, or validates a given division.

    With `mapping_for_21k`, a last device without blocks takes the head, and the first block of the
    device before it leaves its attention on the previous device.
    """

    def __init__(self, arch: Architecture, devices: int, mapping_for_21k: bool) -> None:
        self.arch = arch
        self.devices = devices
        self.mapping_for_21k = mapping_for_21k
        self._names = arch.unit_names
        self._block_starts = [i for i, name in enumerate(self._names) if name.endswith(".attn")]

    def stages(self, layers: Sequence[int]) -> list[range]:
        """Return each device's range of indices into `arch.units`, given its block count.

        `layers` holds each device's number of blocks. An invalid split raises InputError.
        """
        problem = self.problem_with(layers)
        if problem:
            raise InputError(
                f"IPU.LAYERS_PER_IPU is {list(layers)}, {problem}. "
                f"This split would work: {self._suggestion()}."
            )
        return self._ranges(layers)

    def problem_with(self, layers: Sequence[int]) -> str | None:
        if min(layers) < 0:
            return "which has a negative entry"
        if sum(layers) != self.arch.depth:
            return f"which sums to {sum(layers)}, but the model has {self.arch.depth} blocks"
        empty = [device for device, units in enumerate(self._ranges(layers)) if not units]
        return f"which leaves device {empty[0]} with nothing" if empty else None

    def best(self, memory: MemoryModel | None = None, limit: float = 0) -> list[int] | None:
        """Return each device's number of blocks, so that the slowest device has the fewest FLOPs.

        With `memory` and `limit`, no device may need more than `limit` bytes. If no split fits,
        return None.
        """
        costs = self.arch.units
        depth = self.arch.depth
        # blocks placed so far -> (slowest stage, sum of squares to favour even splits, the split)
        reached: dict[int, tuple[int, int, list[int]]] = {0: (0, 0, [])}
        for device in range(self.devices):
            extended: dict[int, tuple[int, int, list[int]]] = {}
            for before, (slowest, squares, layers) in reached.items():
                for after in range(before, depth + 1):
                    units = costs[self._start(device, before) : self._start(device + 1, after)]
                    if not units or (
                        memory and limit and memory.total(units, device, self.devices) > limit
                    ):
                        continue
                    flops = sum(unit.flops for unit in units)
                    option = (max(slowest, flops), squares + flops**2, [*layers, after - before])
                    extended[after] = min(option, extended.get(after, option))
            reached = extended
        return reached[depth][2] if depth in reached else None

    def _start(self, device: int, blocks_before: int) -> int:
        """Return the index in `arch.units` of the first layer that pipeline stage `device` runs.

        Earlier devices hold `blocks_before` blocks. A patch merging stays with the block before it.
        """
        end = len(self._names)
        if device in (0, self.devices):
            return end if device else 0
        if blocks_before == self.arch.depth:
            takes_head = self.mapping_for_21k and device == self.devices - 1
            return end - 1 if takes_head else end
        leaves_attention_behind = self.mapping_for_21k and device == self.devices - 2
        return self._block_starts[blocks_before] + (1 if leaves_attention_behind else 0)

    def _ranges(self, layers: Sequence[int]) -> list[range]:
        before = [0, *itertools.accumulate(layers)]
        starts = [self._start(device, blocks) for device, blocks in enumerate(before)]
        return [range(start, end) for start, end in zip(starts, starts[1:])]

    def _suggestion(self) -> list[int]:
        fewer = min(self.devices - 1, self.arch.depth)
        return self.best() or Splitter(self.arch, fewer, self.mapping_for_21k)._suggestion()
