"""The backend for CPU, CUDA and NPU: a whole model on each rank."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from swin.backends.averaging import MovingAverage
from swin.backends.base import Backend, Execution, Learning, Outcome, Predictor, Update
from swin.backends.devices import Device
from swin.backends.objective import Normalise, weighted_losses
from swin.backends.optimizers import NamedOptimizer
from swin.backends.prefetch import one_ahead
from swin.backends.ranks import Ranks
from swin.data.batch import Batch
from swin.data.loader import Loaded
from swin.model import NpuDropPath, SwinTransformer
from swin.model.layers import Block
from swin.spec.devices import CAPABILITIES, FLOAT, MIXED_HALF

Watcher = Callable[[str, Tensor], None]  # sees each unit's name and output

_FIRST_SCALE = 65536.0
_COMPILED_VARIANTS = 64  # every stage, shift and mode is one; torch's own limit is 8


class EagerBackend(Backend):
    def __init__(
        self,
        model: SwinTransformer,
        device: Device,
        ranks: Ranks,
        execution: Execution,
        learning: Learning | None = None,
    ) -> None:
        self.model, self.device, self.ranks, self.execution = model, device, ranks, execution
        self.evaluation_rows = execution.micro_batch
        self._static_shapes = CAPABILITIES[device.name].static_shapes
        self._multiplies = any(isinstance(module, NpuDropPath) for module in model.modules())
        self._chunk = execution.chunk or execution.micro_batch
        self._units = model.units()
        self._take_place()
        self._keeps_gradients = self._chunk < execution.micro_batch
        if execution.compile:
            _compile_layers(model)
        model.to(device.place)
        self._normalise = Normalise(execution.mean, execution.std).to(device.place)
        self._parameters = {name: p for name, p in model.named_parameters() if p.numel()}
        self._average = MovingAverage(self._parameters, learning.ema_decay if learning else 0)
        if learning:
            self._learning = learning
            scaled = execution.precision == MIXED_HALF
            self._scaler = device.scaler(learning.loss_scale or _FIRST_SCALE) if scaled else None
            self._optimizer = NamedOptimizer(
                learning.optimizer,
                self._parameters,
                device.adamw_options(scaled),
                execution.precision != FLOAT and device.has_fast_bfloat16(),
            )
            self._connect()

    def _take_place(self) -> None:
        """Decides which part of the model and of the data belongs to this rank."""
        self.copy, self.copies = self.ranks.rank, self.ranks.count

    def _connect(self) -> None:
        """Gets ready for backward passes, and joins the other ranks."""
        self._runner: nn.Module = self.model
        if self._keeps_gradients:
            # Made during backward, they would lie among the freed activations and split that space.
            for parameter in self._parameters.values():
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        if self.copies == 1:
            return
        self._runner = DistributedDataParallel(
            self.model, broadcast_buffers=False, gradient_as_bucket_view=True
        )
        # DDP regroups its buckets after its first backward pass, which changes the order of its
        # sums. Getting that over with makes the step after a resume like any other.
        arch = self.model.arch
        blank = Batch.blank(self._chunk, arch.boundary_shapes[0], 2 * arch.depth)
        self.model.train()
        self._accumulate(self._move(blank))
        self.model.zero_grad(set_to_none=not self._keeps_gradients)

    def step(self, batch: Batch, lr: float) -> list[Update]:
        if not self.model.training:
            self.model.train()
        batch = self._move(batch)
        loss_sum = self._accumulate(batch)
        grads = [p.grad for p in self._parameters.values() if p.grad is not None]
        norm = torch.stack(torch._foreach_norm(grads)).norm()
        # The step's one wait for the device.
        local_loss, local_weight, local_norm = (
            torch.stack([loss_sum, batch.weights.sum(), norm]).cpu().tolist()
        )
        loss, weight, square = self.ranks.sum(
            [local_loss, local_weight * self.reads_images, local_norm**2 if self.copy == 0 else 0]
        )
        # The gradients are a mean over rows, and should be one over weight.
        to_mean = len(batch.weights) * self.copies / max(weight, 1)
        scale = self._scaler.get_scale() if self._scaler else 1.0
        loss, grad_norm = loss / max(weight, 1), math.sqrt(square) * to_mean / scale

        self._optimizer.set_learning_rate(lr)
        outcome = self._apply(grads, to_mean, loss, grad_norm)
        if outcome is Outcome.APPLIED:
            self._average.update()
        self._optimizer.torch.zero_grad(set_to_none=not self._keeps_gradients)
        return [Update(loss, grad_norm, outcome)]

    def _accumulate(self, batch: Batch) -> Tensor:
        """Leaves the gradients of the mean loss over all rows. Returns this rank's summed loss."""
        parts, total = batch.split(self._chunk), batch.weights.new_zeros(())
        for part in parts:
            waits = isinstance(self._runner, DistributedDataParallel) and part is not parts[-1]
            with self._runner.no_sync() if waits else contextlib.nullcontext():  # type: ignore
                with self.device.autocast(self.execution.precision):
                    logits = self._runner(self._normalise(part.images), part.keep)
                loss = self._summed_loss(logits, part)
                self._scaled(loss / len(batch.weights)).backward()
            total += loss.detach()
        return total

    def _summed_loss(self, logits: Tensor, part: Batch) -> Tensor:
        smoothing = self._learning.label_smoothing
        return weighted_losses(logits, part.labels, part.share, part.weights, smoothing).sum()

    def _scaled(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss) if self._scaler else loss

    def _apply(self, grads: list[Tensor], factor: float, loss: float, norm: float) -> Outcome:
        finite, limit = math.isfinite(loss) and math.isfinite(norm), self._learning.largest_norm
        if finite and limit:
            factor *= min(1.0, limit / (norm + 1e-6))
        if finite and factor != 1:
            torch._foreach_mul_(grads, factor)
        if not self._scaler:
            if finite:
                self._optimizer.torch.step()
            return Outcome.APPLIED if finite else Outcome.NOT_FINITE

        if not finite:  # perhaps on another stage, where this rank's scaler cannot see it
            grads[0].fill_(math.inf)
        scale = self._scaler.get_scale()
        self._scaler.step(self._optimizer.torch)
        self._scaler.update()
        if finite and self._scaler.get_scale() >= scale:
            return Outcome.APPLIED
        return Outcome.OVERFLOWED if math.isfinite(loss) and scale > 1 else Outcome.NOT_FINITE

    def _move(self, batch: Batch) -> Batch:
        """`LayerDropout` picks the kept samples on the host, so its mask stays there."""
        keep = self._to_device(batch.keep) if self._multiplies else batch.keep
        return Batch._make([*map(self._to_device, batch[:-1]), keep])

    def _to_device(self, tensor: Tensor) -> Tensor:
        if self.device.streams and self.execution.pin_memory and tensor.is_cpu:
            return tensor.contiguous().pin_memory().to(self.device.place, non_blocking=True)
        return tensor.to(self.device.place)

    def prefetch(self, items: Iterable[Loaded]) -> Iterator[Loaded]:
        streams = self.device.streams
        return one_ahead(items, self._move, streams) if streams else iter(items)

    @contextlib.contextmanager
    def predicting(self) -> Iterator[Predictor]:
        self.model.eval()
        with torch.no_grad(), self._average.in_place_of_weights():
            yield self._predict

    def _predict(self, images: Tensor) -> Tensor:
        rows = len(images)
        if self._static_shapes and rows < self.evaluation_rows:
            padding = images.new_zeros(self.evaluation_rows - rows, *images.shape[1:])
            images = torch.cat([images, padding])
        parts = self._to_device(images).split(self._chunk)
        return torch.cat([self._forward(part) for part in parts]).cpu()[:rows]

    def _forward(
        self, images: Tensor, keep: Tensor | None = None, watch: Watcher | None = None
    ) -> Tensor:
        """The whole model, without gradients."""
        return self._run_units(self._normalise(images), keep, watch)

    def _run_units(self, x: Tensor, keep: Tensor | None, watch: Watcher | None = None) -> Tensor:
        with self.device.autocast(self.execution.precision):
            for unit in self._units:
                x = unit.run(x, keep)
                if watch:
                    watch(unit.name, x)
        return x.float()

    @torch.no_grad()
    def first_non_finite_unit(self, batch: Batch) -> str | None:
        found: set[str] = set()

        def watch(name: str, output: Tensor) -> None:
            if not output.isfinite().all():
                found.add(name)

        for part in self._move(batch).split(self._chunk):
            self._forward(part.images, part.keep, watch)
        found = set().union(*self.ranks.exchange(found))
        return next((name for name in self.model.arch.unit_names if name in found), None)

    def state(self) -> dict[str, Any]:
        if self.copy > 0:
            return {}
        weights = {name: parameter.detach().cpu() for name, parameter in self._parameters.items()}
        return {
            **self._average.state(weights),
            "optimizer": self._optimizer.state(),
            "scaler": self._scaler.state_dict() if self._scaler else {},
        }

    @torch.no_grad()
    def load(self, state: Mapping[str, Any]) -> None:
        weights = self._average.load(state)
        for name, parameter in self._parameters.items():
            parameter.copy_(weights[name])
        if "optimizer" in state:
            self._optimizer.load(state["optimizer"])
        if self._scaler and state.get("scaler"):
            # The NPU's scaler has a key more than torch's.
            self._scaler.load_state_dict({**self._scaler.state_dict(), **state["scaler"]})


def _compile_layers(model: SwinTransformer) -> None:
    """Layer by layer, so that blocks of one shape share their code and names stay as they are."""
    import torch._dynamo

    torch._dynamo.config.cache_size_limit = _COMPILED_VARIANTS
    for block in model.modules():
        if isinstance(block, Block):
            block.attn.compile()
            block.mlp.compile()
