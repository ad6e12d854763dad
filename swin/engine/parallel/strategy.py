"""How an update is divided over ranks: the interface, and plain data parallelism."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from typing import Any, Callable, ContextManager, Mapping

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from swin.data.batch import Batch
from swin.engine.parallel.ranks import Ranks
from swin.engine.parallel.shards import Shards
from swin.utils import compat

Transform = Callable[[Tensor], Tensor]


class Strategy(ABC):
    """A way to spread a model and its batches over ranks. The defaults suit a whole replica."""

    dp_rank: int  # which replica this rank belongs to
    dp_size: int  # the number of replicas
    units: range  # those that this rank runs
    chunk: int  # samples in one forward pass
    reads_images = True
    shards: Shards | None = None  # set if this rank holds only some rows of each parameter

    def place(self, model: Any) -> None:
        """Free the parameters that this rank does not hold. It comes before the optimizer."""
        elsewhere = self.units_elsewhere(model)
        for name, parameter in model.named_parameters():
            if model.unit_of(name) in elsewhere:
                parameter.requires_grad_(False).data = parameter.new_empty(0)

    def hold(self, stage: Any, device: torch.device) -> dict[str, nn.Parameter]:
        """Move this rank's `StageModule` to the device, and return the parameters that it holds."""
        stage.to(device)
        return {name: p for name, p in stage.model.named_parameters() if p.numel()}

    def trained(self, stage: nn.Module) -> list[nn.Parameter]:
        """Return the parameters in which `accumulate` leaves this rank's gradients."""
        return [parameter for parameter in stage.parameters() if parameter.requires_grad]

    def units_elsewhere(self, model: Any) -> set[str]:
        """Return the names of the units that this rank does not run."""
        return {name for index, name in enumerate(model.arch.unit_names) if index not in self.units}

    def share_buffers(self, buffers: list[Tensor]) -> None:
        """Give every replica the first one's buffers, as only those are saved."""
        if self.dp_size > 1:
            for buffer in buffers:
                torch.distributed.broadcast(buffer, 0)

    @abstractmethod
    def connect(self, stage: nn.Module, scaled: Transform, blank: Batch) -> None:
        """Wrap this rank's `StageModule` for training.

        `scaled` applies the loss scale, and `blank` is one empty chunk.
        """

    @abstractmethod
    def accumulate(self, batch: Batch) -> Tensor:
        """Accumulate the gradients of the global mean loss, and return this rank's summed loss."""

    def grad_norm(self, grads: list[Tensor]) -> Tensor:
        """Return this rank's part of the gradient norm. The parts' squares sum to the whole's."""
        norm = torch.stack(torch._foreach_norm(grads)).norm()
        return torch.zeros_like(norm) if self.dp_rank else norm

    def broadcast_batch(self, batch: Batch) -> Batch:
        """Return the batch, filled with what the rank that holds the head needs of it."""
        return batch

    def forward_eval(self, images: Tensor, run: Transform) -> Tensor:
        """Return the whole model's output, where `run` is this rank's part of the model."""
        return run(images)

    def passes_to_match(self, passes: int) -> int:
        """Return how many more forward passes this rank must make, as other ranks wait for it."""
        return 0

    def running(self, unit: str) -> ContextManager[None]:
        """Return a context in which that unit can run on its own."""
        return contextlib.nullcontext()

    def gather(self, own_state: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Return the whole training state on the main rank, from each rank's own."""
        return {} if self.dp_rank else own_state()

    def local_state(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the whole state with each tensor cut to the part that this rank holds."""
        return state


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
