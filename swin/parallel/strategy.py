"""The interface through which the eager backend divides an update over ranks."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from typing import Any, Callable, ContextManager, Mapping

import torch
from torch import Tensor, nn

from swin.data.batch import Batch
from swin.parallel.shards import Shards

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
