"""Moves tensors between their whole form and shards, which are runs of rows as FSDP cuts them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from swin.model.geometry import ceil_div


@dataclass(frozen=True)
class Shards:
    """The group of ranks that together hold one copy of the parameters."""

    group: Any
    size: int
    index: int  # of this rank in the group
    whole_shapes: dict[Tensor, torch.Size] = field(default_factory=dict)  # by this rank's shard

    def rows(self, whole: Tensor, index: int) -> Tensor:
        """Return a view of the rows that the group's rank `index` holds. There may be none."""
        count = ceil_div(len(whole), self.size)
        return whole[index * count : (index + 1) * count]

    def collect(self, shard: Tensor, shape: Sequence[int], owner: int) -> Tensor | None:
        """Return the whole tensor on the group's rank `owner`, and None on the others."""
        if self.index != owner:
            if shard.numel():
                dist.send(shard.contiguous(), group=self.group, group_dst=owner)
            return None
        whole = shard.new_empty(shape)
        for index in range(self.size):
            rows = self.rows(whole, index)
            if index == owner:
                rows.copy_(shard)
            elif rows.numel():
                dist.recv(rows, group=self.group, group_src=index)
        return whole

    def deal(self, whole: Tensor | None, shard: Tensor, owner: int) -> None:
        """Fill each rank's `shard` from the whole tensor, which only the rank `owner` has."""
        if whole is None:
            if shard.numel():
                dist.recv(shard, group=self.group, group_src=owner)
            return
        for index in range(self.size):
            rows = self.rows(whole, index)
            if index == owner:
                shard.copy_(rows)
            elif rows.numel():
                dist.send(rows.to(shard.dtype).contiguous(), group=self.group, group_dst=index)

    def apply_to_whole(
        self, function: Callable[[Tensor], Tensor], shards: list[Tensor], shapes: list[torch.Size]
    ) -> None:
        """Replace each tensor by the function of its whole. The ranks take one tensor each."""
        for start in range(0, len(shards), self.size):
            turn = range(start, min(start + self.size, len(shards)))
            wholes = [self.collect(shards[n], shapes[n], n - start) for n in turn]
            results = [None if whole is None else function(whole) for whole in wholes]
            for n, result in zip(turn, results):
                self.deal(result, shards[n], n - start)

    def norms(self, shards: list[Tensor]) -> Tensor:
        """Return the norm of each whole tensor."""
        squares = torch.stack([shard.norm() for shard in shards]).square()
        dist.all_reduce(squares, group=self.group)
        return squares.sqrt()


class NeedsWholeTensors:
    """Marks an optimizer whose update of one value depends on the rest of its tensor."""

    shards: Shards | None = None  # set if its parameters are shards
