"""How an update is divided over ranks: the interface, data parallelism, and sharded tensors."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Callable, ContextManager, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from swin.data.batch import Batch
from swin.engine.parallel.ranks import Ranks
from swin.model.geometry import ceil_div
from swin.utils import compat


@dataclass(frozen=True)
class Shards:
    """The ranks that together hold one copy of the parameters, each some rows of every tensor."""

    group: Any
    size: int
    index: int  # of this rank in the group
    full_shapes: dict[Tensor, torch.Size] = field(default_factory=dict)  # by this rank's shard

    def rows(self, full: Tensor, index: int) -> Tensor:
        """Return a view of a tensor's rows that the group's rank `index` holds, perhaps none."""
        count = ceil_div(len(full), self.size)
        return full[index * count : (index + 1) * count]

    def collect(self, shard: Tensor, shape: Sequence[int], owner: int) -> Tensor | None:
        """Gather a tensor's shards on the group's rank `owner`. The other ranks get None."""
        if self.index != owner:
            if shard.numel():
                dist.send(shard.contiguous(), group=self.group, group_dst=owner)
            return None
        full = shard.new_empty(shape)
        for index in range(self.size):
            rows = self.rows(full, index)
            if index == owner:
                rows.copy_(shard)
            elif rows.numel():
                dist.recv(rows, group=self.group, group_src=index)
        return full

    def scatter(self, full: Tensor | None, shard: Tensor, owner: int) -> None:
        """Fill each rank's `shard` from the full tensor, which only the rank `owner` has."""
        if full is None:
            if shard.numel():
                dist.recv(shard, group=self.group, group_src=owner)
            return
        for index in range(self.size):
            rows = self.rows(full, index)
            if index == owner:
                shard.copy_(rows)
            elif rows.numel():
                dist.send(rows.to(shard.dtype).contiguous(), group=self.group, group_dst=index)

    def apply_to_full(
        self, function: Callable[[Tensor], Tensor], shards: list[Tensor], shapes: list[torch.Size]
    ) -> None:
        """Gather each sharded tensor, apply `function`, and write the result back into the shards.

        The ranks share the work, by taking one tensor each.
        """
        for start in range(0, len(shards), self.size):
            turn = range(start, min(start + self.size, len(shards)))
            collected = [self.collect(shards[n], shapes[n], n - start) for n in turn]
            results = [None if full is None else function(full) for full in collected]
            for n, result in zip(turn, results):
                self.scatter(result, shards[n], n - start)

    def norms(self, shards: list[Tensor]) -> Tensor:
        """Return the norm of each sharded tensor, taken over all of its shards."""
        squares = torch.stack([shard.norm() for shard in shards]).square()
        dist.all_reduce(squares, group=self.group)
        return squares.sqrt()


Transform = Callable[[Tensor], Tensor]


class Strategy(ABC):
    """A way to spread a model and its batches over ranks.

    The default methods are for a rank that holds a complete replica.
    """

    dp_rank: int  # which replica this rank belongs to
    dp_size: int  # the number of replicas
    units: range  # the model's units that this rank runs
    chunk: int  # samples in one forward pass
    reads_images = True
    shards: Shards | None = None  # set if this rank holds only some rows of each parameter

    def place(self, model: Any) -> None:
        """Free the parameters that other ranks hold. Call this before building the optimizer."""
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
        """Return the names of the model's units that other pipeline stages run."""
        return {name for index, name in enumerate(model.arch.unit_names) if index not in self.units}

    def share_buffers(self, buffers: list[Tensor]) -> None:
        """Copy the first replica's buffers to the other replicas, as only those are saved."""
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
        """Return this rank's part of the gradient norm, which is the L2 norm of all the parts."""
        norm = torch.stack(torch._foreach_norm(grads)).norm()
        return torch.zeros_like(norm) if self.dp_rank else norm

    def broadcast_batch(self, batch: Batch) -> Batch:
        """Return the batch, after sending its targets and weights to the rank with the head."""
        return batch

    def forward_eval(self, images: Tensor, run: Transform) -> Tensor:
        """Return the whole model's output, where `run` is this rank's part of the model."""
        return run(images)

    def passes_to_match(self, passes: int) -> int:
        """Return how many blank forward passes this rank must add to its `passes` real ones.

        Sharded ranks exchange weights in every pass, so all of them must make the same number.
        """
        return 0

    def running(self, unit: str) -> ContextManager[None]:
        """Return a context in which the named unit has its full weights, and can be called."""
        return contextlib.nullcontext()

    def gather(self, rank_state: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Combine every rank's `rank_state()` into the full training state, on the main rank."""
        return {} if self.dp_rank else rank_state()

    def local_state(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return a full training state with each tensor cut to the part that this rank holds."""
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
