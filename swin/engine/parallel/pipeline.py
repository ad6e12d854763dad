"""Pipeline parallelism by the split in IPU.LAYERS_PER_IPU. Rank r runs stage r % stages."""

from __future__ import annotations

from typing import Any, Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from swin.data.batch import Batch
from swin.engine.parallel.strategy import BY_PARAMETER, Strategy, Transform
from swin.model.resolution import at_size


class _MicroBatches(nn.Module):
    """Wraps a pipeline stage to give it each micro-batch's targets and drop mask in turn.

    Torch's schedule itself passes only activations from stage to stage.
    """

    parts: Iterator[Batch]

    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        self.stage = stage

    def forward(self, x: Tensor, *auxiliary_loss: Tensor) -> Any:
        return self.stage(x, next(self.parts), *auxiliary_loss)


class Pipeline(Strategy):
    """Pipeline parallelism: each rank runs one slice of the model, under torch's 1F1B schedule."""

    def place(self) -> dict[str, nn.Parameter]:
        count = self._stage_count
        everyone = range(self._ranks.world_size)
        # Every rank takes part in making every group.
        pipelines = [dist.new_group(list(everyone[n : n + count])) for n in everyone[::count]]
        peers = [dist.new_group(list(everyone[n::count])) for n in range(count)]
        self._pipeline: Any = pipelines[self.dp_rank]
        self._peers = peers[self._stage_index]
        self._first_rank = self.dp_rank * count

        model = self._stage.model
        for name, parameter in model.named_parameters():
            if model.unit_of(name) in self._stage.units_elsewhere:
                parameter.requires_grad_(False).data = parameter.new_empty(0)
        return super().place()

    def connect(self, scaled: Transform, blank: Batch) -> None:
        self.module = _MicroBatches(self._stage)
        self._scaled = scaled
        self._plan(blank.images)

    def _plan(self, images: Tensor) -> None:
        """Build torch's pipeline schedule for this image size, as its buffers have fixed shapes."""
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        stage, arch = self._stage, self._stage.model.arch
        shapes = at_size(arch, images.shape[2:]).boundary_shapes

        def example(*shape: int) -> Tensor:
            return torch.empty(self.chunk, *shape, device="meta", requires_grad=True)

        def boundary(unit: int) -> tuple[Tensor, ...]:
            x = example(*shapes[unit])
            return (x, example()) if arch.block.has_auxiliary_loss else (x,)

        pixels = images[: self.chunk].to("meta")
        piped = PipelineStage(
            self.module,
            self._stage_index,
            self._stage_count,
            self._device,
            input_args=pixels if stage.has_stem else boundary(stage.units.start),
            output_args=example() if stage.has_head else boundary(stage.units.stop),
            group=self._pipeline,
        )
        micro_batches = self._runtime.accumulation
        self._schedule = Schedule1F1B(piped, micro_batches, self._loss, scale_grads=False)
        self._size = images.shape[2:]

    def _loss(self, losses: Tensor, target: Tensor) -> Tensor:
        loss = losses.sum()
        self._loss_sum += loss.detach()
        return self._scaled(loss / (self.chunk * self._runtime.accumulation))

    def broadcast_batch(self, batch: Batch) -> Batch:
        fields = [*batch.targets.values(), batch.lam, batch.weights]
        if self._stage.needs_images:
            if not self._stage.has_stem:
                samples, _, *size = batch.images.shape
                images = batch.images.new_empty(samples, self._stage.model.arch.in_chans, *size)
                batch = batch._replace(images=images)
            fields.append(batch.images)
        for field in fields:
            dist.broadcast(field, self._first_rank, self._pipeline)
        return batch

    def accumulate(self, batch: Batch) -> Tensor:
        if batch.images.shape[2:] != self._size:
            self._plan(batch.images)
        batch = self.broadcast_batch(batch)
        self.module.parts = iter(batch.split(self.chunk))
        self._loss_sum: Tensor = batch.weights.new_zeros(())
        self._scaled(self._loss_sum)  # starts the scaler's step on the stages that have no loss
        inputs = [batch.images] if self._stage.has_stem else []
        self._schedule.step(*inputs, target=batch.weights if self._stage.has_head else None)

        if self.dp_size > 1:
            grads = [p.grad for p in self.module.parameters() if p.grad is not None]
            flat = torch.cat([grad.flatten() for grad in grads]).div_(self.dp_size)
            dist.all_reduce(flat, group=self._peers)
            for grad, mean in zip(grads, flat.split([grad.numel() for grad in grads])):
                grad.copy_(mean.view_as(grad))
        return self._loss_sum

    def forward_eval(self, images: Tensor, run: Transform) -> Tensor:
        """Run inference through the pipeline, and return the model's output on all its ranks.

        `run` computes this rank's stage, from the images or from the previous stage's activations.
        """
        x = images
        rank = self._ranks.rank
        last_rank = self._first_rank + self._stage_count - 1
        if not self._stage.has_stem:
            shapes = at_size(self._stage.model.arch, images.shape[2:]).boundary_shapes
            x = torch.empty(len(images), *shapes[self._stage.units.start], device=self._device)
            dist.recv(x, rank - 1, self._pipeline)
        x = run(x).contiguous()
        if not self._stage.has_head:
            dist.send(x, rank + 1, self._pipeline)
        width = torch.tensor(x.shape[-1], device=self._device)
        dist.broadcast(width, last_rank, self._pipeline)
        x = x if self._stage.has_head else x.new_empty(len(images), int(width))
        dist.broadcast(x, last_rank, self._pipeline)
        return x

    def gather(self, rank_state: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        parts = self._ranks.gather(super().gather(rank_state))[: self._stage_count]
        if not parts:
            return {}
        state = dict(parts[0])
        for key in BY_PARAMETER:
            state[key] = {name: value for part in parts for name, value in part[key].items()}
        return state
