"""A whole model on each rank, and a shard of each batch. One process is the simplest case."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from swin.data.batch import Batch
from swin.parallel.ranks import Ranks

Transform = Callable[[Tensor], Tensor]


class DataParallel:
    reads_images = True

    def __init__(self, ranks: Ranks, units: range, chunk: int) -> None:
        self.dp_rank, self.dp_size = ranks.rank, ranks.world_size
        self.units = units
        self.chunk = chunk  # samples in one forward pass

    def connect(self, section: nn.Module, scaled: Transform, blank: Batch) -> None:
        """`section(images, batch)` gives weighted losses. `blank` is one chunk."""
        self.module, self._scaled = section, scaled
        if self.dp_size > 1:
            self.module = DistributedDataParallel(
                section, broadcast_buffers=False, gradient_as_bucket_view=True
            )
            # DDP regroups its buckets after its first backward pass, which changes the order of
            # its sums. Getting that over with makes the step after a resume like any other.
            self.accumulate(blank)

    def accumulate(self, batch: Batch) -> Tensor:
        """Leaves the gradients of the mean loss over all samples. Returns this rank's sum."""
        module: Any = self.module
        parts, total = batch.split(self.chunk), torch.zeros_like(batch.weights[0])
        for part in parts:
            waits = self.dp_size > 1 and part is not parts[-1]
            with module.no_sync() if waits else contextlib.nullcontext():
                loss = module(part.images, part).sum()
                self._scaled(loss / len(batch.weights)).backward()
            total += loss.detach()
        return total

    def share(self, batch: Batch) -> Batch:
        """The batch with all that the head's rank needs of it."""
        return batch

    def relay(self, images: Tensor, run: Transform) -> Tensor:
        """The whole model's output, where `run` is this rank's part of it."""
        return run(images)

    def gather(self, state: dict[str, Any]) -> dict[str, Any]:
        """The whole model's state on the main rank, from each rank's own."""
        return state
