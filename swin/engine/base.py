"""The interface between the trainer and a device."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Callable, ContextManager, Generator, Iterable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from swin.data.batch import Batch, Loaded
from swin.engine.devices.capabilities import Precision
from swin.engine.optim.optimizers import OptimizerRecipe
from swin.engine.parallel.ranks import Ranks
from swin.model.geometry import Size
from swin.objectives.base import Objective

# (images) or (images, targets) -> float32 [samples, width], all on the host
Infer = Callable[..., Tensor]


@dataclass(frozen=True)
class RuntimeOptions:
    """Says in what precision a backend computes, and how it cuts a batch and the model."""

    precision: Precision
    mean: Sequence[float]
    std: Sequence[float]
    micro_batch: int
    accumulation: int = 1
    chunk: int = 0  # samples in one forward pass, if fewer than the micro-batch
    stages: Sequence[range] = ()  # each device's units, where the model is split
    compile: bool = False
    pin_memory: bool = True
    pixels: torch.dtype = torch.uint8
    shard_size: int = 0  # ranks over which each parameter is divided; 0: it is not
    smaller_sizes: Mapping[Size, int] = field(default_factory=dict)  # each with its `chunk`


@dataclass(frozen=True)
class OptimOptions:
    """Says how the weights are updated. A backend that is given none only predicts."""

    optimizer: OptimizerRecipe
    max_grad_norm: float | None = None
    ema_decay: float = 0.0
    loss_scale: float | None = None


class Outcome(enum.Enum):
    """What became of an optimizer update."""

    APPLIED = enum.auto()
    OVERFLOWED = enum.auto()  # skipped while the loss scaler finds its scale, which is routine
    NOT_FINITE = enum.auto()  # skipped; the weights are as they were
    DIVERGED = enum.auto()  # not finite, on a device that updates before we can look


class Update(NamedTuple):
    """The result of one optimizer update."""

    loss: float
    grad_norm: float | None  # before clipping; None where the device keeps it to itself
    outcome: Outcome


class Backend(ABC):
    """Trains and runs a model. Every rank must make the same calls in the same order."""

    ranks: Ranks
    objective: Objective
    eval_batch_size: int  # the most that the predictor takes at once
    updates_per_call = 1
    # The part of each global batch that this process is to be given.
    dp_rank = 0
    dp_size = 1
    reads_images = True

    @abstractmethod
    def step(self, batch: Batch, lr: float) -> list[Update]:
        """Run forward, backward, clipping and the optimizer, `updates_per_call` times."""

    def queue(self, batch: Batch, lr: float) -> bool:
        """Start one update without waiting for it. Only `queue` or `collect` may follow.

        Return True if it has started, in which case the update before it has been applied.
        Return False if this backend cannot queue, or if the update before it is not finite.
        """
        return False

    def collect(self) -> Update:
        """Wait for the update that was queued last."""
        raise NotImplementedError

    @abstractmethod
    def predicting(self) -> ContextManager[Infer]:
        """Return a context that gives the objective's `infer`, on the EMA if there is one."""

    def predict_nothing(self) -> None:  # noqa: B027 (most backends' ranks predict on their own)
        """Stand in for a call of the predictor, on a rank that has no images left."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Return, on the main rank, the whole `model` on the host and all that resuming needs.

        It may share memory with the live weights, so it is good until the next step.
        """

    @abstractmethod
    def load(self, state: Mapping[str, Any]) -> None:
        """Load what `state` returned, or `model` alone. Call it before the first step."""

    def prefetch(
        self, items: Iterable[Loaded], in_background: bool = False
    ) -> Generator[Loaded, None, None]:
        """Yield the batches, perhaps moved to the device ahead of time. Close it before `items`.

        Pass `in_background` if loading touches no global generator, so that a thread may do it.
        """
        yield from items

    @abstractmethod
    def first_non_finite_unit(self, batch: Batch) -> str | None:
        """Return the name of the first unit whose output on this batch holds inf or NaN."""

    def expert_shares(self) -> dict[str, list[float]]:
        """Return each expert's share of the last update's tokens, by block. Most have none."""
        return {}

    def is_finite_on(self, batch: Batch) -> bool:
        """Check the outputs of a run that ends unevaluated, unless that needs a compilation."""
        return True

    def close(self) -> None:  # noqa: B027 (most backends hold nothing that needs it)
        """Release the device."""
