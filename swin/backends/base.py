"""The seam between the trainer and a device."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Callable, ContextManager, Generator, Iterable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from swin.data.batch import Batch, Loaded
from swin.devices.capabilities import Precision
from swin.objectives.base import Objective
from swin.optim.optimizers import OptimizerRecipe
from swin.parallel.ranks import Ranks

# (images) or (images, targets) -> float32 [samples, width], all on the host
Infer = Callable[..., Tensor]


@dataclass(frozen=True)
class RuntimeOptions:
    """How the work is laid out."""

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


@dataclass(frozen=True)
class OptimOptions:
    """What an update does. A backend without it only predicts."""

    optimizer: OptimizerRecipe
    max_grad_norm: float | None = None
    ema_decay: float = 0.0
    loss_scale: float | None = None


class Outcome(enum.Enum):
    APPLIED = enum.auto()
    OVERFLOWED = enum.auto()  # skipped while the loss scaler finds its scale, which is routine
    NOT_FINITE = enum.auto()  # skipped; the weights are as they were
    DIVERGED = enum.auto()  # not finite, on a device that updates before we can look


class Update(NamedTuple):
    loss: float
    grad_norm: float | None  # before clipping; None where the device keeps it to itself
    outcome: Outcome


class Backend(ABC):
    """With several ranks, every rank must make the same calls in the same order."""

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
        """Forward, backward, clipping and the update, `updates_per_call` times."""

    def queue(self, batch: Batch, lr: float) -> bool:
        """Starts one update, and does not wait for it. Only `queue` or `collect` may follow.

        True: it has started, and one that was queued before it has been applied.
        False: nothing has started, as this backend cannot queue, or the one before is not finite.
        """
        return False

    def collect(self) -> Update:
        """Waits for the update that was queued last."""
        raise NotImplementedError

    @abstractmethod
    def predicting(self) -> ContextManager[Infer]:
        """The objective's `infer`, in evaluation mode, with the EMA where there is one."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """On the main rank: `model`, whole and on the host, and all else that resuming needs.

        It may share memory with the live weights, so it is good until the next step.
        """

    @abstractmethod
    def load(self, state: Mapping[str, Any]) -> None:
        """Takes what `state` gave, or `model` alone. Call it before the first step."""

    def prefetch(
        self, items: Iterable[Loaded], in_background: bool = False
    ) -> Generator[Loaded, None, None]:
        """A chance to move each batch to the device ahead of its step. Close it before `items`.

        `in_background`: another thread may take the items, as they touch no global generator.
        """
        yield from items

    @abstractmethod
    def first_non_finite_unit(self, batch: Batch) -> str | None: ...

    def is_finite_on(self, batch: Batch) -> bool:
        """A last look at a run that ends unevaluated. It is worth no second compilation."""
        return True

    def close(self) -> None:  # noqa: B027 (most backends hold nothing that needs it)
        """Releases the device."""
