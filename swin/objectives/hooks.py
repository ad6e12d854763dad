"""Lets an objective take part in each optimizer update of the eager backend."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager, Mapping

import torch

from swin.data.batch import Batch
from swin.engine.parallel.ranks import Ranks


class UpdateHook:
    """Does nothing. An objective that overrides it must set `needs_host`."""

    optimizer: torch.optim.Optimizer | None = None  # stepped and zeroed with the model's own

    def before_update(self, batch: Batch, lr: float, ranks: Ranks) -> Batch:
        """Return the batch to train on. Every rank calls this before the forward pass."""
        return batch

    def after_update(self, ema_kept: float) -> None:
        """Follow an update that was applied, in which the EMA kept that fraction of itself."""

    def evaluating(self) -> ContextManager[Any]:
        """Return a context in which the model holds the weights to be evaluated."""
        return contextlib.nullcontext()

    def add_state(self, state: dict[str, Any]) -> None:
        """Add to the backend's state whatever resuming needs."""

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore what `add_state` stored. The state may hold `model` alone."""
