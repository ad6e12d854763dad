"""The `IPU.LAYERS_PER_IPU` split over ranks. Rank r runs stage r % stages of copy r // stages."""

from __future__ import annotations

from typing import Any, Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from swin.backends.eager import EagerBackend, Watcher
from swin.data.batch import Batch
from swin.spec.architecture import unit_of


class _Stage(nn.Module):
    def __init__(self, model: nn.Module, run: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model = model
        self.run = run

    def forward(self, x: Tensor) -> Tensor:
        return self.run(x)


class PipelineBackend(EagerBackend):
    _masks: Iterator[Tensor]  # of the micro-batches still to come; 1F1B takes them in order
    _targets: Batch
    _loss_sum: Tensor

    def _take_place(self) -> None:
        stages, rank = self.execution.stages, self.ranks.rank
        self._count, self._chunk = len(stages), self.execution.micro_batch
        self.copy, self._index = divmod(rank, self._count)
        self.copies = self.ranks.count // self._count
        self.reads_images = self._index == 0
        self._is_last = self._index == self._count - 1
        self._first_rank = rank - self._index

        own, shapes = stages[self._index], self.model.arch.boundary_shapes
        self._units = self._units[own.start : own.stop]
        self._input_shape, self._output_shape = shapes[own.start], shapes[own.stop]
        names = {unit.name for unit in self._units}
        for name, parameter in self.model.named_parameters():
            if unit_of(name) not in names:
                parameter.requires_grad_(False).data = parameter.new_empty(0)

        everyone = range(self.ranks.count)
        starts = everyone[:: self._count]
        # Every rank takes part in making every group.
        pipelines = [dist.new_group(list(everyone[n : n + self._count])) for n in starts]
        peers = [dist.new_group(list(everyone[n :: self._count])) for n in range(self._count)]
        self._pipeline: Any = pipelines[self.copy]
        self._peers: Any = peers[self._index]

    def _connect(self) -> None:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        def example(shape: tuple[int, ...], images: bool = False) -> Tensor:
            dtype = torch.uint8 if images else torch.float32
            return torch.empty(
                self._chunk, *shape, dtype=dtype, device="meta", requires_grad=not images
            )

        stage = PipelineStage(
            _Stage(self.model, self._run_micro_batch),
            self._index,
            self._count,
            self.device.place,
            input_args=example(self._input_shape, self.reads_images),
            output_args=example(self._output_shape),
            group=self._pipeline,
        )
        self._schedule = Schedule1F1B(
            stage, self.execution.accumulation, self._micro_batch_loss, scale_grads=False
        )

    def _run_micro_batch(self, x: Tensor) -> Tensor:
        x = self._normalise(x) if self.reads_images else x
        return self._run_units(x, next(self._masks)).contiguous()

    def _micro_batch_loss(self, logits: Tensor, rows: Tensor) -> Tensor:
        targets = self._targets
        part = targets._replace(
            labels=targets.labels[rows], share=targets.share[rows], weights=targets.weights[rows]
        )
        loss = self._summed_loss(logits, part)
        self._loss_sum += loss.detach()
        return self._scaled(loss / len(targets.weights))

    def _accumulate(self, batch: Batch) -> Tensor:
        for field in (batch.labels, batch.share, batch.weights):  # only the first stage has them
            dist.broadcast(field, self._first_rank, self._pipeline)
        self._targets, self._masks = batch, iter(batch.keep.split(self._chunk))
        self._loss_sum = batch.weights.new_zeros(())
        self._scaled(self._loss_sum)  # starts the scaler's step on the stages that have no loss
        inputs = [batch.images] if self.reads_images else []
        rows = torch.arange(len(batch.weights), device=self.device.place)
        self._schedule.step(*inputs, target=rows if self._is_last else None)

        if self.copies > 1:
            grads = [p.grad for p in self._parameters.values() if p.grad is not None]
            flat = torch.cat([grad.flatten() for grad in grads]).div_(self.copies)
            dist.all_reduce(flat, group=self._peers)
            for grad, mean in zip(grads, flat.split([grad.numel() for grad in grads])):
                grad.copy_(mean.view_as(grad))
        return self._loss_sum

    def _forward(
        self, images: Tensor, keep: Tensor | None = None, watch: Watcher | None = None
    ) -> Tensor:
        """One stage after another. All get the logits; only the first stage's rows have weight."""
        place, rank = self.device.place, self.ranks.rank
        if self.reads_images:
            x = self._normalise(images)
        else:
            x = torch.empty(len(images), *self._input_shape, device=place)
            dist.recv(x, rank - 1, self._pipeline)
        x = self._run_units(x, keep, watch).contiguous()
        if not self._is_last:
            dist.send(x, rank + 1, self._pipeline)
            x = torch.empty(len(images), self.model.arch.num_classes, device=place)
        dist.broadcast(x, self._first_rank + self._count - 1, self._pipeline)
        return x

    def state(self) -> dict[str, Any]:
        parts = self.ranks.collect(super().state())[: self._count]
        if not parts:
            return {}
        whole = dict(parts[0])
        for key in ("model", "weights", "optimizer"):
            whole[key] = {name: value for part in parts for name, value in part[key].items()}
        return whole
