"""Turns a count of blocks for each device into its units, and searches for the best split."""

from __future__ import annotations

import itertools
from typing import Sequence

from swin.architecture.memory import MemoryModel
from swin.architecture.shape import Architecture
from swin.errors import InputError


class Splitter:
    """Checks and searches the ways to split one model over a fixed number of devices."""

    def __init__(self, arch: Architecture, devices: int, mapping_for_21k: bool) -> None:
        self.arch = arch
        self.devices = devices
        self.mapping_for_21k = mapping_for_21k
        self._names = arch.unit_names
        self._block_starts = [i for i, name in enumerate(self._names) if name.endswith(".attn")]

    def stages(self, layers: Sequence[int]) -> list[range]:
        """Return the indices of each device's units, given its number of blocks."""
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
        """Return the split whose slowest stage has the fewest FLOPs, within `limit` bytes each."""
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
        """Return a device's first unit. A merge between two blocks stays with the earlier one."""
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
