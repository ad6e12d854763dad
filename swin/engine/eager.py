"""The backend for CPU, CUDA and NPU."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import TYPE_CHECKING, Any, Generator, Hashable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from swin.data.batch import Batch, Loaded
from swin.data.transforms.preprocess import Normalize
from swin.engine.base import (
    Backend,
    Infer,
    OptimOptions,
    Outcome,
    RuntimeOptions,
    Update,
    UpdateHook,
)
from swin.engine.devices.base import FLOAT, MIXED_HALF, Device
from swin.engine.optim import EMA, NamedOptimizer
from swin.engine.parallel.pipeline import Pipeline
from swin.engine.parallel.ranks import Ranks
from swin.engine.parallel.sharded import Sharded
from swin.engine.parallel.strategy import DataParallel, Strategy
from swin.engine.queued import UpdateQueue, loss_norm_and_factor, prefetched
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
        self.strategy = strategy = self._choose_strategy()
        self.dp_rank, self.dp_size = strategy.dp_rank, strategy.dp_size
        self.reads_images = strategy.reads_images
        self.eval_batch_size = runtime.micro_batch
        self._masks_on_device = any(isinstance(module, NpuDropPath) for module in model.modules())
        self._keeps_gradients = strategy.chunk < runtime.micro_batch and not strategy.shards
        self._cleanup = contextlib.ExitStack()
        if strategy.shards and device.runs_on_host:
            self._cleanup.enter_context(host.returning_freed_memory())
        if runtime.compile:
            names = {model.arch.units[index].name for index in strategy.units}
            self._cleanup.enter_context(compiling(model, names, 1 + len(runtime.smaller_sizes)))

        self._loss = LossState(objective.task.loss)
        loss = self._loss.module
        if tensors := [*loss.parameters(), *loss.buffers()]:
            self._cleanup.callback(loss.to, tensors[0].device)
            # Each rank has built the loss itself, perhaps from another seed.
            self._loss.load(ranks.broadcast(self._loss.state))

        strategy.place(model)
        normalize = Normalize(runtime.mean, runtime.std)
        autocast = functools.partial(device.autocast, runtime.precision)
        self._stage = StageModule(model, objective, normalize, strategy.units, autocast)
        self._buffers = Buffers(model, strategy.units_elsewhere(model))
        self._parameters = strategy.hold(self._stage, device.torch_device)
        self._smaller = {size: SmallerWindows(model, size) for size in runtime.smaller_sizes}
        self._hook = UpdateHook()
        if optim:
            head = model.head if self._stage.has_head else None
            self._hook = objective.update_hook(head, optim.optimizer, bool(optim.ema_decay))
        self._ema = EMA(self._parameters, optim.ema_decay if optim else 0)
        self._queue: UpdateQueue | None = None
        self._trains = optim is not None
        self._derived: dict[Hashable, Any] = {}  # the kernels' cache of packed weights
        if optim:
            self._prepare_updates(optim)

    def _choose_strategy(self) -> Strategy:
        runtime = self.runtime
        arch = self.model.arch
        units = range(len(arch.units))
        chunk = runtime.chunk or runtime.micro_batch
        if runtime.shard_size:
            return Sharded(self.ranks, units, chunk, runtime.shard_size, self.device.torch_device)
        if len(runtime.stages) <= 1:
            return DataParallel(self.ranks, units, chunk)
        return Pipeline(
            self.ranks,
            arch,
            runtime.stages,
            runtime.micro_batch,
            runtime.accumulation,
            self.device.torch_device,
            self.objective.needs_images,
        )

    def _prepare_updates(self, optim: OptimOptions) -> None:
        device = self.device
        precision = self.runtime.precision
        arch = self.model.arch
        scaled = precision == MIXED_HALF
        self._optim = optim
        self._scaler = device.scaler(optim.loss_scale or _FIRST_SCALE) if scaled else None
        trained = {name: p for name, p in self._parameters.items() if p.requires_grad}
        self._optimizer = NamedOptimizer(
            optim.optimizer,
            {**trained, **(self._loss.parameters if self._stage.has_head else {})},
            device.adamw_options(scaled),
            fast_bfloat16=precision != FLOAT and device.has_fast_bfloat16(),
            shards=self.strategy.shards,
        )
        optimizers = self._optimizer.torch, self._hook.optimizer
        self._optimizers = [o for o in optimizers if o and o.param_groups[0]["params"]]
        needs_host = scaled or self.objective.needs_host or bool(self._buffers)  # in every update
        if device.streams and compat.QUEUED_UPDATES and not needs_host:
            self._queue = UpdateQueue(
                self._optimizer, self._ema, device, self.ranks.world_size, optim.max_grad_norm
            )
        self._trained = self.strategy.trained(self._stage)
        if self._keeps_gradients:
            # Gradients allocated during backward would fragment the memory that activations free.
            for parameter in self._trained:
                parameter.grad = torch.zeros_like(parameter)
        self.model.train()
        blank = self.objective.blank(
            self.strategy.chunk, arch.input_shape, 2 * arch.depth, self.runtime.pixels
        )
        # A method of this backend would make a cycle, which keeps the model alive after a run.
        scale = self._scaler.scale if self._scaler else _unscaled
        restore_buffers = self._buffers.snapshot()
        self.strategy.connect(self._stage, scale, self._move(blank))
        restore_buffers()
        self._stage.zero_grad(set_to_none=not self._keeps_gradients)

    def step(self, batch: Batch, lr: float) -> list[Update]:
        if self.queue(batch, lr):
            return [self.collect()]
        batch = self._hook.before_update(batch, lr, self.ranks)
        restore_buffers = self._buffers.snapshot()
        grads, sums = self._backward(batch)
        self.strategy.share_buffers(self._buffers.tensors())
        loss, weight, norm = torch.stack(sums).cpu().tolist()
        totals = self.ranks.sum([loss, weight, norm**2])
        values, factor = loss_norm_and_factor(
            torch.tensor(totals, dtype=torch.float64, device="cpu"),
            len(batch.weights) * self.dp_size,
            self._optim.max_grad_norm,
            self._scaler.get_scale() if self._scaler else 1.0,
        )
        loss, grad_norm = values.tolist()

        self._optimizer.set_learning_rate(lr)
        outcome = self._apply(grads, float(factor), loss, grad_norm)
        if outcome is Outcome.APPLIED:
            self._hook.after_update(self._ema.update())
        else:
            restore_buffers()
        self._zero_grad()
        return [Update(loss, grad_norm, outcome)]

    def queue(self, batch: Batch, lr: float) -> bool:
        if self._queue is None:
            return False
        read_earlier = self._queue.read_later()
        grads, (loss, weight, norm) = self._backward(batch)
        if is_free := read_earlier():
            sums = torch.stack([loss, weight, norm**2])
            self._queue.start(grads, sums, len(batch.weights) * self.dp_size, lr)
        self._zero_grad()
        return is_free

    def collect(self) -> Update:
        assert self._queue is not None
        return self._queue.collect()

    def _backward(self, batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
        """Run forward and backward, and return the gradients and three scalars.

        Those are this rank's part of the summed loss, of the samples' weights and of the gradient
        norm.
        """
        if not self.model.training:
            self.model.train()
        batch = self._move(batch)
        if self.model.arch.experts:
            self.model.take_expert_counts()
        with self._fitted_to(batch):
            loss_sum = self._accumulate(batch)
        grads = [p.grad for p in self._trained if p.grad is not None]
        weight = batch.weights.sum() if self.reads_images else torch.zeros_like(loss_sum)
        return grads, [loss_sum, weight, self.strategy.grad_norm(grads)]

    @contextlib.contextmanager
    def _fitted_to(self, batch: Batch) -> Iterator[None]:
        """Switch to smaller windows, and their chunk size, if the batch has smaller images."""
        size = batch.images.shape[-2], batch.images.shape[-1]
        with contextlib.ExitStack() as stack:
            if size in self._smaller:
                chunk = self.runtime.smaller_sizes[size] or self.runtime.micro_batch
                stack.enter_context(self._smaller[size].in_use())
                stack.enter_context(host.setting(self.strategy, "chunk", chunk))
            yield

    def _zero_grad(self) -> None:
        for optimizer in self._optimizers:
            optimizer.zero_grad(set_to_none=not self._keeps_gradients)

    def _accumulate(self, batch: Batch) -> Tensor:
        return self.strategy.accumulate(batch)

    def _apply(self, grads: list[Tensor], factor: float, loss: float, norm: float) -> Outcome:
        """Multiply the gradients by `factor` and step the optimizers, if all is finite."""
        finite = math.isfinite(loss) and math.isfinite(norm)
        if finite and factor != 1 and grads:
            torch._foreach_mul_(grads, factor)
        if not self._scaler:
            if not finite:
                return Outcome.NOT_FINITE
            for optimizer in self._optimizers:
                optimizer.step()
            return Outcome.APPLIED

        if not finite:  # perhaps on another stage, where this rank's scaler cannot see it
            for grad in (grads[0], grads[-1]):  # one for each optimizer
                grad.fill_(math.inf)
        scale = self._scaler.get_scale()
        for optimizer in self._optimizers:
            self._scaler.step(optimizer)
        self._scaler.update()
        if finite and self._scaler.get_scale() >= scale:
            return Outcome.APPLIED
        return Outcome.OVERFLOWED if math.isfinite(loss) and scale > 1 else Outcome.NOT_FINITE

    def _move(self, batch: Batch) -> Batch:
        """Move a batch to the device. The drop mask stays on the host for `LayerDropout`."""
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
        self._make_blank_passes(self.strategy.passes_to_match(len(parts)))
        # Packed weights are not sharded, so a rank that cached them would hold the whole model.
        with contextlib.nullcontext() if self.strategy.shards else constant_weights(self._derived):
            outputs = [self._infer(part) for part in parts]
        return torch.cat(outputs).cpu()[:samples]

    def _infer(self, part: Batch) -> Tensor:
        run = functools.partial(self._stage.infer, batch=part)
        return self.strategy.forward_eval(part.images, run)

    def predict_nothing(self) -> None:
        self._make_blank_passes(self.strategy.passes_to_match(0))

    def _make_blank_passes(self, count: int) -> None:
        for _ in range(count):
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
        units = self.model.units()[self.strategy.units.start : self.strategy.units.stop]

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
            "scaler": self._scaler.state_dict() if self._scaler else {},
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
        if self._scaler and state.get("scaler"):
            # The NPU's scaler has a key more than torch's.
            self._scaler.load_state_dict({**self._scaler.state_dict(), **state["scaler"]})

    def close(self) -> None:
        self._cleanup.close()


def _unscaled(loss: Tensor) -> Tensor:
    return loss


def _padded(values: Tensor, size: int) -> Tensor:
    """Pad a batch to `size` by repeating its last sample."""
    return torch.cat([values, values[-1:].expand(size - len(values), *values.shape[1:])])
