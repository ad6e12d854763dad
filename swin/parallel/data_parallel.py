"""Data parallelism, of which a single process is the simplest case."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from swin.data.batch import Batch
from swin.parallel.ranks import Ranks
from swin.parallel.strategy import Strategy, Transform
from swin.utils import compat


class DataParallel(Strategy):
    """Keeps a replica on each rank, and averages their gradients with torch's DDP."""

    def __init__(self, ranks: Ranks, units: range, chunk: int) -> None:
        self.dp_rank = ranks.rank
        self.dp_size = ranks.world_size
        self.units = units
        self.chunk = chunk

    def connect(self, stage: nn.Module, scaled: Transform, blank: Batch) -> None:
        self.module = stage
        self._scaled = scaled
        if self.dp_size > 1:
            self.module = DistributedDataParallel(
                stage, gradient_as_bucket_view=True, **compat.DDP_WITHOUT_BUFFER_SYNC
            )
            # DDP regroups its buckets after its first backward pass, which changes the order of
            # its sums. Getting that over with makes the step after a resume like any other.
            self.accumulate(blank)

    def accumulate(self, batch: Batch) -> Tensor:
        module: Any = self.module
        parts = batch.split(self.chunk)
        total = torch.zeros_like(batch.weights[0])
        for part in parts:
            waits = self.dp_size > 1 and part is not parts[-1]
            with module.no_sync() if waits else contextlib.nullcontext():
                loss = module(part.images, part).sum()
                self._scaled(loss / len(batch.weights)).backward()
            total += loss.detach()
        return total
