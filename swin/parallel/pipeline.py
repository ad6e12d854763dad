"""The `IPU.LAYERS_PER_IPU` split over ranks: rank r runs pipeline stage r % stages."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from swin.architecture.shape import Architecture
from swin.data.batch import Batch
from swin.parallel.data_parallel import Transform
from swin.parallel.ranks import Ranks


class _Stage(nn.Module):
    """torch's schedule passes only activations along. 1F1B takes the micro-batches in order."""

    parts: Iterator[Batch]

    def __init__(self, section: nn.Module) -> None:
        super().__init__()
        self.section = section

    def forward(self, x: Tensor) -> Tensor:
        return self.section(x, next(self.parts)).contiguous()


class Pipeline:
    """It has the members of `DataParallel`."""

    def __init__(
        self,
        ranks: Ranks,
        arch: Architecture,
        stages: Sequence[range],
        micro_batch: int,
        micro_batches: int,
        device: torch.device,
        shares_images: bool,
    ) -> None:
        self._ranks, self._device, self._micro_batches = ranks, device, micro_batches
        self._shares_images, self._image_shape = shares_images, arch.input_shape
        self._stages = count = len(stages)
        self.dp_rank, self._index = divmod(ranks.rank, count)
        self.dp_size = ranks.world_size // count
        self.units, self.chunk = stages[self._index], micro_batch
        self.reads_images, self._is_last = self._index == 0, self._index == count - 1
        self._first_rank = ranks.rank - self._index
        self._input_shape = arch.boundary_shapes[self.units.start]
        self._output_shape = () if self._is_last else arch.boundary_shapes[self.units.stop]

        everyone = range(ranks.world_size)
        # Every rank takes part in making every group.
        pipelines = [dist.new_group(list(everyone[n : n + count])) for n in everyone[::count]]
        peers = [dist.new_group(list(everyone[n::count])) for n in range(count)]
        self._pipeline: Any = pipelines[self.dp_rank]
        self._peers: Any = peers[self._index]

    def connect(self, section: nn.Module, scaled: Transform, blank: Batch) -> None:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        def example(shape: tuple[int, ...]) -> Tensor:
            return torch.empty(self.chunk, *shape, device="meta", requires_grad=True)

        self.module, self._scaled = _Stage(section), scaled
        stage = PipelineStage(
            self.module,
            self._index,
            self._stages,
            self._device,
            input_args=blank.images.to("meta") if self.reads_images else example(self._input_shape),
            output_args=example(self._output_shape),
            group=self._pipeline,
        )
        self._schedule = Schedule1F1B(stage, self._micro_batches, self._loss, scale_grads=False)

    def _loss(self, losses: Tensor, target: Tensor) -> Tensor:
        loss = losses.sum()
        self._loss_sum += loss.detach()
        return self._scaled(loss / (self.chunk * self._micro_batches))

    def share(self, batch: Batch) -> Batch:
        """Only the first stage reads the data."""
        fields = [batch.targets, batch.lam, batch.weights]
        if self._shares_images:
            if not self.reads_images:
                batch = batch._replace(
                    images=batch.images.new_empty(len(batch.images), *self._image_shape)
                )
            fields.append(batch.images)
        for field in fields:
            dist.broadcast(field, self._first_rank, self._pipeline)
        return batch

    def accumulate(self, batch: Batch) -> Tensor:
        batch = self.share(batch)
        self.module.parts = iter(batch.split(self.chunk))
        self._loss_sum: Tensor = batch.weights.new_zeros(())
        self._scaled(self._loss_sum)  # starts the scaler's step on the stages that have no loss
        inputs = [batch.images] if self.reads_images else []
        self._schedule.step(*inputs, target=batch.weights if self._is_last else None)

        if self.dp_size > 1:
            grads = [p.grad for p in self.module.parameters() if p.grad is not None]
            flat = torch.cat([grad.flatten() for grad in grads]).div_(self.dp_size)
            dist.all_reduce(flat, group=self._peers)
            for grad, mean in zip(grads, flat.split([grad.numel() for grad in grads])):
                grad.copy_(mean.view_as(grad))
        return self._loss_sum

    def relay(self, images: Tensor, run: Transform) -> Tensor:
        """One stage after another. All get the output; only the first's samples have weight."""
        x, rank, last_rank = images, self._ranks.rank, self._first_rank + self._stages - 1
        if not self.reads_images:
            x = torch.empty(len(images), *self._input_shape, device=self._device)
            dist.recv(x, rank - 1, self._pipeline)
        x = run(x).contiguous()
        if not self._is_last:
            dist.send(x, rank + 1, self._pipeline)
        width = torch.tensor(x.shape[-1])
        dist.broadcast(width, last_rank, self._pipeline)
        x = x if self._is_last else x.new_empty(len(images), int(width))
        dist.broadcast(x, last_rank, self._pipeline)
        return x

    def gather(self, state: dict[str, Any]) -> dict[str, Any]:
        parts = self._ranks.gather(state)[: self._stages]
        if not parts:
            return {}
        whole = dict(parts[0])
        for key in ("model", "weights", "optimizer"):
            whole[key] = {name: value for part in parts for name, value in part[key].items()}
        return whole
