"""The backend for CPU, CUDA and NPU."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import TYPE_CHECKING, Any, Callable, Generator, Hashable, Iterable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from swin.data.batch import Batch, Loaded
from swin.engine.base import (
    Backend,
    Infer,
    OptimOptions,
    Outcome,
    RuntimeOptions,
    Update,
    UpdateHook,
)
from swin.engine.devices.accelerators import prefetched
from swin.engine.devices.base import FLOAT, MIXED_HALF, Device
from swin.engine.optim import EMA, NamedOptimizer
from swin.engine.parallel.pipeline import Pipeline
from swin.engine.parallel.ranks import Ranks
from swin.engine.parallel.strategy import Sharded, Strategy
from swin.engine.stage import Buffers, LossState, StageModule, compiling
from swin.kernels.cpu.state import constant_weights
from swin.model import NpuDropPath, SwinTransformer
from swin.model.resolution import SmallerWindows
from swin.utils import compat, host

if TYPE_CHECKING:
    from swin.objectives.base import Objective
_FIRST_SCALE = 65536.0


class EagerBackend(Backend):
    """Trains and predicts with eager torch, under any parallel strategy."""

    def __init__(
        self,
        model: SwinTransformer,
        objective: Objective,
        device: Device,
        ranks: Ranks,
        runtime: RuntimeOptions,
        optim: OptimOptions | None = None,
    ) -> None:
        self.model = model
        self.objective = objective
        self.device = device
        self.ranks = ranks
        self.runtime = runtime
        self.eval_batch_size = runtime.micro_batch
        self._stage = stage = StageModule(model, objective, runtime, device, ranks.rank)
        kind = Sharded if runtime.shard_size else Pipeline if len(runtime.stages) > 1 else Strategy
        self.strategy = strategy = kind(stage, ranks, runtime, device.torch_device)
        self.dp_rank, self.dp_size = strategy.dp_rank, strategy.dp_size
        self.reads_images = stage.has_stem
        self._masks_on_device = any(isinstance(module, NpuDropPath) for module in model.modules())
        self._cleanup = contextlib.ExitStack()
        if runtime.shard_size and device.runs_on_host:
            self._cleanup.enter_context(host.returning_freed_memory())
        if runtime.compile:
            names = set(model.arch.unit_names) - stage.units_elsewhere
            self._cleanup.enter_context(compiling(model, names, 1 + len(runtime.smaller_sizes)))

        self._loss = LossState(objective.task.loss)
        loss = self._loss.module
        if tensors := [*loss.parameters(), *loss.buffers()]:
            self._cleanup.callback(loss.to, tensors[0].device)
            # Each rank has built the loss itself, perhaps from another seed.
            self._loss.load(ranks.broadcast(self._loss.state))

        self._buffers = Buffers(model, stage.units_elsewhere)
        self._parameters = strategy.place()
        self._smaller = {size: SmallerWindows(model, size) for size in runtime.smaller_sizes}
        self._derived: dict[Hashable, Any] = {}  # the kernels' cache of packed weights
        self._hook = UpdateHook()
        if optim:
            head = model.head if stage.has_head else None
            self._hook = objective.update_hook(head, optim.optimizer, bool(optim.ema_decay))
        self._ema = EMA(self._parameters, optim.ema_decay if optim else 0)
        self._trains = optim is not None
        if optim:
            self._prepare_updates(optim)

    def _prepare_updates(self, optim: OptimOptions) -> None:
        device, strategy, precision = self.device, self.strategy, self.runtime.precision
        self._max_grad_norm = optim.max_grad_norm
        self._is_scaled = scaled = precision == MIXED_HALF
        first_scale = optim.loss_scale or _FIRST_SCALE
        # In other precisions a disabled scaler stands in, which scales by 1.
        self._scaler = device.scaler(first_scale) if scaled else compat.grad_scaler("cpu", None)
        trained = {name: p for name, p in self._parameters.items() if p.requires_grad}
        self._optimizer = NamedOptimizer(
            optim.optimizer,
            {**trained, **(self._loss.parameters if self._stage.has_head else {})},
            device.adamw_options(scaled),
            fast_bfloat16=precision != FLOAT and device.has_fast_bfloat16(),
            shards=strategy.shards,
        )
        optimizers = self._optimizer.torch, self._hook.optimizer
        self._optimizers = [o for o in optimizers if o and o.param_groups[0]["params"]]
        needs_host = scaled or self.objective.needs_host or bool(self._buffers)  # in every update
        self._can_queue = bool(device.streams) and compat.QUEUED_UPDATES and not needs_host
        self._queued: Tensor | None = None  # the loss and gradient norm of an unchecked update
        self._undo: Callable[[], None] | None = None  # takes that update back

        self._trained = strategy.trained()
        self._keeps_gradients = strategy.chunk < self.runtime.micro_batch and not strategy.shards
        if self._keeps_gradients:
            # Gradients allocated during backward would fragment the memory that activations free.
            for parameter in self._trained:
                parameter.grad = torch.zeros_like(parameter)
        self.model.train()
        arch = self.model.arch
        pixels = self.runtime.pixels
        blank = self.objective.blank(strategy.chunk, arch.input_shape, 2 * arch.depth, pixels)
        buffers = self._buffers.copies()
        strategy.connect(self._scaler.scale, self._move(blank))
        self._buffers.load(buffers)
        self._stage.zero_grad(set_to_none=not self._keeps_gradients)

    def step(self, batch: Batch, lr: float) -> list[Update]:
        if self.queue(batch, lr):
            return [self.collect()]
        batch = self._hook.before_update(batch, lr, self.ranks)
        buffers = self._buffers.copies()
        grads, sums = self._backward(batch)
        self.strategy.share_buffers(self._buffers.tensors().values())
        loss, weight, norm = torch.stack(sums).cpu().tolist()
        totals = torch.tensor(
            self.ranks.sum([loss, weight, norm**2]), dtype=torch.float64, device="cpu"
        )
        values, factor = self._averaged(totals, batch)
        loss, norm = values.tolist()

        self._optimizer.set_learning_rate(lr)
        outcome = self._apply(grads, float(factor), loss, norm)
        if outcome is Outcome.APPLIED:
            self._hook.after_update(self._ema.update())
        else:
            self._buffers.load(buffers)
        self._zero_grad()
        return [Update(loss, norm, outcome)]

    def _backward(self, batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
        """Run forward and backward, and return the gradients and a list of three scalars.

        The scalars are this rank's summed loss, the sum of its samples' loss weights, and its
        contribution to the gradient norm.
        """
        if not self.model.training:
            self.model.train()
        batch = self._move(batch)
        if self.model.arch.experts:
            self.model.take_expert_counts()
        with self._fitted_to(batch):
            loss_sum = self.strategy.accumulate(batch)
        grads = [p.grad for p in self._trained if p.grad is not None]
        weight = batch.weights.sum() if self.reads_images else torch.zeros_like(loss_sum)
        return grads, [loss_sum, weight, self.strategy.grad_norm(grads)]

    def _averaged(self, totals: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the tensor [mean loss, gradient norm], and a factor to multiply gradients by.

        `totals` holds the loss, the per-sample loss weights and the squared gradient norm, each
        summed over all ranks. The factor turns the plain mean over samples into a weighted mean,
        and applies gradient clipping.
        """
        loss, weight, square = totals.unbind()
        weight = torch.where(weight > 0, weight, 1)
        factor = len(batch.weights) * self.dp_size / weight
        norm = square.sqrt() * factor / self._scaler.get_scale()
        if self._max_grad_norm:
            factor = factor * (self._max_grad_norm / (norm + 1e-6)).clamp(max=1)
        return torch.stack([loss / weight, norm]), factor

    def _apply(self, grads: list[Tensor], factor: float, loss: float, norm: float) -> Outcome:
        """Scale the gradients by `factor`, step the optimizers, and return the update's outcome.

        The update is skipped if `loss` or the gradient norm `norm` is not finite.
        """
        finite = math.isfinite(loss) and math.isfinite(norm)
        if not finite:
            if not self._is_scaled:
                return Outcome.NOT_FINITE
            # The overflow may be on another stage, where this rank's scaler cannot see it.
            for grad in (grads[0], grads[-1]):  # one for each optimizer
                grad.fill_(math.inf)
        elif factor != 1 and grads:
            torch._foreach_mul_(grads, factor)
        scale = self._scaler.get_scale()
        for optimizer in self._optimizers:
            self._scaler.step(optimizer)
        self._scaler.update()
        if finite and self._scaler.get_scale() >= scale:
            return Outcome.APPLIED
        return Outcome.OVERFLOWED if math.isfinite(loss) and scale > 1 else Outcome.NOT_FINITE

    def _zero_grad(self) -> None:
        for optimizer in self._optimizers:
            optimizer.zero_grad(set_to_none=not self._keeps_gradients)

    def queue(self, batch: Batch, lr: float) -> bool:
        """Start an optimizer update on a GPU or NPU, without waiting to check its loss for NaN.

        The next call checks the loss after launching its own passes, so the device never idles.
        Return False, and start no update, if queuing is unsupported or the previous update was not
        finite. `collect` undoes an update that was not finite.
        """
        if not self._can_queue:
            return False
        copied = None if self._queued is None else self._copy_to_host(self._queued)
        grads, (loss, weight, norm) = self._backward(batch)
        if copied is not None:
            copied.synchronize()  # which does not wait for the passes that were queued after it
            if not all(map(math.isfinite, self._pinned.tolist())):
                self._zero_grad()
                return False
            self._ema.update()
            self._undo = None  # which frees its snapshot

        totals = torch.stack([loss, weight, norm**2])
        if self.ranks.world_size > 1:
            dist.all_reduce(totals)
        self._queued, factor = self._averaged(totals, batch)
        self.device.multiply_all(grads, factor)
        self._optimizer.set_learning_rate(lr)
        if self.device.fused_adamw_can_skip and self._optimizer.is_fused:
            self._optimizer.step_unless(~self._queued.isfinite().all())
        else:
            self._undo = self._optimizer.snapshot()
            self._optimizer.torch.step()
        self._zero_grad()
        return True

    @functools.cached_property
    def _pinned(self) -> Tensor:
        return torch.empty(2).pin_memory()

    def _copy_to_host(self, values: Tensor) -> Any:
        """Start copying `values` to the host buffer `_pinned`, and return an event to wait on."""
        self._pinned.copy_(values, non_blocking=True)
        copied = self.device.streams.Event()
        copied.record()
        return copied

    def collect(self) -> Update:
        assert self._queued is not None
        loss, norm = self._queued.cpu().tolist()
        finite = math.isfinite(loss) and math.isfinite(norm)
        if finite:
            self._ema.update()
        elif self._undo:
            self._undo()
        self._queued = self._undo = None
        return Update(loss, norm, Outcome.APPLIED if finite else Outcome.NOT_FINITE)

    @contextlib.contextmanager
    def _fitted_to(self, batch: Batch) -> Iterator[None]:
        """Temporarily fit the attention windows and the samples per pass to the batch's images.

        This has an effect only for the reduced image sizes of progressive resizing.
        """
        size = batch.images.shape[-2], batch.images.shape[-1]
        with contextlib.ExitStack() as stack:
            if size in self._smaller:
                chunk = self.runtime.smaller_sizes[size] or self.runtime.micro_batch
                stack.enter_context(self._smaller[size].in_use())
                stack.enter_context(host.setting(self.strategy, "chunk", chunk))
            yield

    def _move(self, batch: Batch) -> Batch:
        """Return the batch on the device. `LayerDropout`'s mask, `batch.keep`, stays on the CPU."""
        stays = None if self._masks_on_device else batch.keep
        return batch.map(lambda tensor: tensor if tensor is stays else self._to_device(tensor))

    def _to_device(self, tensor: Tensor) -> Tensor:
        if self.device.streams and self.runtime.pin_memory and tensor.is_cpu:
            return tensor.contiguous().pin_memory().to(self.device.torch_device, non_blocking=True)
        return tensor.to(self.device.torch_device)

    def prefetch(
        self, items: Iterable[Loaded], in_background: bool = False
    ) -> Generator[Loaded, None, None]:
        if self.device.streams:
            items = prefetched(items, self._move, self.device, self.ranks.cpus, in_background)
        yield from items

    @contextlib.contextmanager
    def predicting(self) -> Iterator[Infer]:
        self.model.eval()
        try:
            with torch.no_grad(), self._ema.swapped_in(), self._hook.evaluating():
                yield self._predict
        finally:
            if self._trains:
                self._derived.clear()

    def _predict(self, images: Tensor, targets: dict[str, Tensor] | None = None) -> Tensor:
        samples = size = len(images)
        if self.device.capabilities.static_shapes or self.runtime.compile:
            size = max(size, self.eval_batch_size)
        batch = Batch.blank(size, ())._replace(images=_padded(images, size))
        if self.objective.needs_targets:
            if targets is None:
                targets = self.objective.blank(samples, (), 0, images.dtype).targets
            given = {name: _padded(values, size) for name, values in targets.items()}
            batch = self.strategy.broadcast_batch(self._move(batch._replace(targets=given)))
        else:
            batch = batch._replace(images=self._to_device(batch.images))
        parts = batch.split(self.strategy.chunk)
        self._match_passes(len(parts))
        # Packed weights are not sharded, so a rank that cached them would hold the whole model.
        with contextlib.nullcontext() if self.strategy.shards else constant_weights(self._derived):
            outputs = [self._infer(part) for part in parts]
        return torch.cat(outputs).cpu()[:samples]

    def _infer(self, part: Batch) -> Tensor:
        run = functools.partial(self._stage.infer, batch=part)
        return self.strategy.forward_eval(part.images, run)

    def predict_nothing(self) -> None:
        self._match_passes(0)

    def _match_passes(self, passes: int) -> None:
        for _ in range(self.strategy.passes_to_match(passes)):
            blank = self.objective.blank(1, self.model.arch.input_shape, 0, self.runtime.pixels)
            self._infer(self._move(blank))

    def expert_shares(self) -> dict[str, list[float]]:
        if not self.model.arch.experts:
            return {}
        totals: dict[str, Tensor] = {}
        local = {name: counts.cpu() for name, counts in self.model.take_expert_counts().items()}
        for of_rank in self.ranks.all_gather(local):
            for name, counts in of_rank.items():
                totals[name] = totals.get(name, 0) + counts.double()
        return {
            name: [round(share, 4) for share in (counts[:-1] / counts.sum()).tolist()]
            for name, counts in totals.items()
        }

    def is_finite_on(self, batch: Batch) -> bool:
        self.model.eval()
        return self.first_non_finite_unit(batch) is None

    @torch.no_grad()
    def first_non_finite_unit(self, batch: Batch) -> str | None:
        non_finite: set[str] = set()
        units = self.model.units()[self._stage.units.start : self._stage.units.stop]

        def watch(x: Tensor, part: Batch) -> Tensor:
            x = self._stage.enter(x, part)
            with self._stage.autocast():
                for unit in units:
                    with self.strategy.running(unit.name):
                        x = unit.run(x, part.keep)
                    if not (x[-1] if isinstance(x, list) else x).isfinite().all():
                        non_finite.add(unit.name)
            return x.float().flatten(1) if self._stage.has_head else x.float()

        with self._fitted_to(batch):
            for part in self._move(batch).split(self.strategy.chunk):
                self.strategy.forward_eval(part.images, functools.partial(watch, part=part))
        non_finite = set().union(*self.ranks.all_gather(non_finite))
        return next((name for name in self.model.arch.unit_names if name in non_finite), None)

    def state(self) -> dict[str, Any]:
        return self.strategy.gather(self._rank_state)

    def _rank_state(self) -> dict[str, Any]:
        weights = {name: parameter.detach().cpu() for name, parameter in self._parameters.items()}
        state = {
            **self._ema.state(weights),
            "optimizer": self._optimizer.state(),
            "scaler": self._scaler.state_dict(),
            "loss": self._loss.state() if self._stage.has_head else {},
        }
        self._buffers.add_to(state["model"])
        self._hook.add_state(state)
        return state

    @torch.no_grad()
    def load(self, state: Mapping[str, Any]) -> None:
        self._derived.clear()
        state = self.strategy.local_state(state)
        weights = self._ema.load(state)
        for name, parameter in self._parameters.items():
            parameter.copy_(weights[name])
        self._buffers.load(weights)
        new_to_loss = self._loss.load(state.get("loss", {}))
        if "optimizer" in state:
            self._optimizer.load({**state["optimizer"], **dict.fromkeys(new_to_loss, {})})
        self._hook.load(state)
        if state.get("scaler"):
            # The NPU's scaler has a key more than torch's.
            self._scaler.load_state_dict({**self._scaler.state_dict(), **state["scaler"]})

    def close(self) -> None:
        self._cleanup.close()


def _padded(values: Tensor, size: int) -> Tensor:
    """Pad a batch to `size` by repeating its last sample."""
    return torch.cat([values, values[-1:].expand(size - len(values), *values.shape[1:])])
