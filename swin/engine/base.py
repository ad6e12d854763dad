"""The interface between the training loop and a device: `Backend`, its options and its hook."""

from __future__ import annotations

import contextlib
import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    ContextManager,
    Generator,
    Iterable,
    Mapping,
    NamedTuple,
    Sequence,
)

import torch
from torch import Tensor, nn

from swin.data.batch import Batch, Loaded
from swin.engine.devices.base import Precision
from swin.engine.optim import OptimizerRecipe
from swin.engine.parallel.ranks import Ranks
from swin.model.changes import Snapshot, restoring, temporarily_loaded
from swin.model.geometry import Size

if TYPE_CHECKING:
    from swin.objectives.base import Objective


class UpdateHook:
    """Callbacks by which a training objective runs its own code around each optimizer update.

    An objective that uses a subclass must set `needs_host`, as queued updates skip the callbacks.
    """

    optimizer: torch.optim.Optimizer | None = None  # stepped and zeroed with the model's own

    def before_update(self, batch: Batch, lr: float, ranks: Ranks) -> Batch:
        """Return the batch to train on. Every rank calls this before the forward pass."""
        return batch

    def after_update(self, ema_kept: float) -> None:
        """React to an applied optimizer update. `ema_kept` is the EMA decay that it used."""

    def evaluating(self) -> ContextManager[Any]:
        """Return a context in which the model holds the weights to be evaluated."""
        return contextlib.nullcontext()

    def add_state(self, state: dict[str, Any]) -> None:
        """Add the entries that this hook needs for resuming to the checkpoint dict `state`."""

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore what `add_state` saved. The checkpoint `state` may have only a `model` key."""


# (images) or (images, a dict of targets) -> float32 outputs, all on the host
Infer = Callable[..., Tensor]


@dataclass(frozen=True)
class RuntimeOptions:
    """A backend's precision and pixel normalization, and how it splits a batch and the model."""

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
    """How a backend updates the weights. A backend that is built without these only predicts."""

    optimizer: OptimizerRecipe
    max_grad_norm: float | None = None
    ema_decay: float = 0.0
    loss_scale: float | None = None


class Outcome(enum.Enum):
    """Whether an optimizer update was applied, and if not, why."""

    APPLIED = enum.auto()
    OVERFLOWED = enum.auto()  # skipped while the loss scaler finds its scale, which is routine
    NOT_FINITE = enum.auto()  # skipped; the weights are as they were
    DIVERGED = enum.auto()  # not finite, on a device that updates before we can look


class Update(NamedTuple):
    """The result of one optimizer update."""

    loss: float
    grad_norm: float | None  # before clipping; None if the device does not report it
    outcome: Outcome


class Backend(ABC):
    """Trains and runs a model. Every rank must make the same calls in the same order.

    A backend that only predicts need not implement the methods for training.
    """

    ranks: Ranks
    objective: Objective
    eval_batch_size: int  # the most images that the function from `predicting` takes at once
    updates_per_call = 1
    # This process gets part `dp_rank` of the `dp_size` parts of each global batch.
    dp_rank = 0
    dp_size = 1
    reads_images = True

    def step(self, batch: Batch, lr: float) -> list[Update]:
        """Train on the batch, and return one result for each of `updates_per_call` updates."""
        raise NotImplementedError

    def queue(self, batch: Batch, lr: float) -> bool:
        """Start an optimizer update asynchronously. The next call must be `queue` or `collect`.

        Return True if the update has started, which implies that the previous one was applied.
        Return False if this backend cannot queue updates, or if the previous one was not finite.
        """
        return False

    def collect(self) -> Update:
        """Wait for the optimizer update that `queue` last started, and return its result."""
        raise NotImplementedError

    @abstractmethod
    def predicting(self) -> ContextManager[Infer]:
        """Return a context that yields a function from images to the objective's outputs.

        The function uses the EMA weights if there are any.
        """

    def predict_nothing(self) -> None:  # noqa: B027 (most backends need nothing here)
        """Join the collectives of other ranks' inference, when this rank has no images left."""

    def state(self) -> dict[str, Any]:
        """Return the checkpoint dict, complete on rank 0 only, with the weights under `model`.

        The tensors may share memory with the live weights, so use them before the next step.
        """
        raise NotImplementedError

    def load(self, state: Mapping[str, Any]) -> None:
        """Load the result of `state`, or a dict with only `model`, before the first step."""
        raise NotImplementedError

    def prefetch(
        self, items: Iterable[Loaded], in_background: bool = False
    ) -> Generator[Loaded, None, None]:
        """Yield the batches of `items`, perhaps moved to the device ahead of time.

        Close the generator before closing `items`. Pass `in_background` if loading draws from no
        global random generator, so that a thread may do it.
        """
        yield from items

    def first_non_finite_unit(self, batch: Batch) -> str | None:
        """Run the batch, and name the first layer whose output has inf or NaN, or return None."""
        raise NotImplementedError

    def expert_shares(self) -> dict[str, list[float]]:
        """Map each MoE block's name to each expert's fraction of the last update's tokens."""
        return {}

    def is_finite_on(self, batch: Batch) -> bool:
        """Return whether the model's outputs on the batch are finite.

        This checks a run that ends without an evaluation. A backend that would have to compile for
        it returns True.
        """
        return True

    def close(self) -> None:  # noqa: B027 (most backends hold nothing that needs it)
        """Release the device."""


class BorrowingBackend(Backend):
    """Predicts with a user's model, and restores that model after every batch.

    `build` loads weights into the model and returns the real backend. Several of these wrappers can
    share one model, as the members of an ensemble do.
    """

    def __init__(self, model: nn.Module, build: Callable[[], Backend]) -> None:
        self._model = model
        with temporarily_loaded(model):
            self._backend = backend = build()
            self._prepared = Snapshot(model)
        self.ranks = backend.ranks
        self.objective = backend.objective
        self.eval_batch_size = backend.eval_batch_size
        self.dp_rank = backend.dp_rank
        self.dp_size = backend.dp_size

    def predicting(self) -> ContextManager[Infer]:
        return contextlib.nullcontext(self._predict)

    def _predict(self, *inputs: Tensor) -> Tensor:
        with restoring(self._model):
            self._prepared.restore()
            with self._backend.predicting() as infer:
                outputs = infer(*inputs)
            self._prepared = Snapshot(self._model)  # with what its modules have cached
        return outputs

    def close(self) -> None:
        self._backend.close()
