"""The backend for CPU, CUDA and NPU."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any, Generator, Hashable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from swin.architecture.shape import unit_of
from swin.backends.base import Backend, Infer, OptimOptions, Outcome, RuntimeOptions, Update
from swin.backends.compiling import compiling
from swin.backends.prefetch import prefetched
from swin.backends.queued import UpdateQueue
from swin.backends.stage import StageModule
from swin.data.batch import Batch, Loaded
from swin.data.transforms.normalize import Normalize
from swin.devices.base import Device
from swin.devices.capabilities import FLOAT, MIXED_HALF
from swin.model import NpuDropPath, SwinTransformer
from swin.model.kernels.cpu.constants import constant_weights
from swin.objectives.base import Objective
from swin.objectives.many_classes import SampledSoftmax
from swin.optim.ema import EMA
from swin.optim.optimizers import NamedOptimizer
from swin.optim.rows import RowOptimizer
from swin.parallel.data_parallel import DataParallel
from swin.parallel.pipeline import Pipeline
from swin.parallel.ranks import Ranks
from swin.utils import compat

_FIRST_SCALE = 65536.0


class EagerBackend(Backend):
    def __init__(
        self,
        model: SwinTransformer,
        objective: Objective,
        device: Device,
        ranks: Ranks,
        runtime: RuntimeOptions,
        optim: OptimOptions | None = None,
    ) -> None:
        self.model, self.objective = model, objective
        self.device, self.ranks, self.runtime = device, ranks, runtime
        self.parallel = parallel = self._choose_parallelism()
        self.dp_rank, self.dp_size = parallel.dp_rank, parallel.dp_size
        self.reads_images, self.eval_batch_size = parallel.reads_images, runtime.micro_batch
        self._multiplies = any(isinstance(module, NpuDropPath) for module in model.modules())
        self._keeps_gradients = parallel.chunk < runtime.micro_batch
        self._cleanup = contextlib.ExitStack()
        own = {model.arch.units[index].name for index in parallel.units}
        if runtime.compile:
            self._cleanup.enter_context(compiling(model, own))

        for name, parameter in model.named_parameters():
            if unit_of(name) not in own:
                parameter.requires_grad_(False).data = parameter.new_empty(0)
        normalize = Normalize(runtime.mean, runtime.std)
        autocast = functools.partial(device.autocast, runtime.precision)
        self._section = StageModule(model, objective, normalize, parallel.units, autocast)
        self._section.to(device.torch_device)
        self._parameters = {name: p for name, p in model.named_parameters() if p.numel()}
        self._rows: RowOptimizer | None = None
        if optim and isinstance(objective, SampledSoftmax) and self._section.has_head:
            model.head.requires_grad_(False)
            self._rows = RowOptimizer(
                optim.optimizer, model.head, objective.rows, bool(optim.ema_decay)
            )
        self._ema = EMA(self._parameters, optim.ema_decay if optim else 0)
        self._queue: UpdateQueue | None = None
        self._trains = optim is not None
        self._derived: dict[Hashable, Any] = {}  # from the weights, for as long as they stay
        if optim:
            self._prepare_updates(optim)

    def _choose_parallelism(self) -> DataParallel | Pipeline:
        runtime, arch = self.runtime, self.model.arch
        if len(runtime.stages) > 1:
            sizes = runtime.micro_batch, runtime.accumulation
            return Pipeline(
                self.ranks,
                arch,
                runtime.stages,
                *sizes,
                self.device.torch_device,
                self.objective.needs_images,
            )
        return DataParallel(
            self.ranks, range(len(arch.units)), runtime.chunk or runtime.micro_batch
        )

    def _prepare_updates(self, optim: OptimOptions) -> None:
        device, precision, arch = self.device, self.runtime.precision, self.model.arch
        scaled = precision == MIXED_HALF
        self._optim = optim
        self._scaler = device.scaler(optim.loss_scale or _FIRST_SCALE) if scaled else None
        self._optimizer = NamedOptimizer(
            optim.optimizer,
            {name: p for name, p in self._parameters.items() if p.requires_grad},
            device.adamw_options(scaled),
            fast_bfloat16=precision != FLOAT and device.has_fast_bfloat16(),
        )
        self._optimizers = [
            o for o in (self._optimizer.torch, self._rows) if o and o.param_groups[0]["params"]
        ]
        needs_host = scaled or isinstance(self.objective, SampledSoftmax)  # in every update
        if device.streams and compat.QUEUED_UPDATES and not needs_host:
            self._queue = UpdateQueue(
                self._optimizer, self._ema, device, self.ranks.world_size, optim.max_grad_norm
            )
        self._trained = [p for p in self._section.parameters() if p.requires_grad]
        if self._keeps_gradients:
            # Made during backward, they would lie among the freed activations and split that space.
            for parameter in self._trained:
                parameter.grad = torch.zeros_like(parameter)
        self.model.train()
        blank = self.objective.blank(
            self.parallel.chunk, arch.input_shape, 2 * arch.depth, self.runtime.pixels
        )
        self.parallel.connect(self._section, self._scaled, self._move(blank))
        self._section.zero_grad(set_to_none=not self._keeps_gradients)

    def step(self, batch: Batch, lr: float) -> list[Update]:
        if self.queue(batch, lr):
            return [self.collect()]
        if isinstance(self.objective, SampledSoftmax):
            ids, batch = self.objective.choose_rows(batch, self.ranks)
            if self._rows:
                self._rows.choose(ids)
                self._rows.param_groups[0]["lr"] = lr
        grads, sums = self._backward(batch)
        local_loss, local_weight, local_norm = torch.stack(sums).cpu().tolist()
        loss, weight, square = self.ranks.sum(
            [
                local_loss,
                local_weight if self.reads_images else 0,
                local_norm**2 if self.dp_rank == 0 else 0,
            ]
        )
        # The gradients are a mean over samples, and should be one over weight.
        to_mean = len(batch.weights) * self.dp_size / max(weight, 1)
        scale = self._scaler.get_scale() if self._scaler else 1.0
        loss, grad_norm = loss / max(weight, 1), math.sqrt(square) * to_mean / scale

        self._optimizer.set_learning_rate(lr)
        outcome = self._apply(grads, to_mean, loss, grad_norm)
        if outcome is Outcome.APPLIED:
            kept = self._ema.update()
            if self._rows:
                self._rows.write_back(kept)
        self._zero_grad()
        return [Update(loss, grad_norm, outcome)]

    def queue(self, batch: Batch, lr: float) -> bool:
        if self._queue is None:
            return False
        read_earlier = self._queue.read_later()
        grads, (loss, weight, norm) = self._backward(batch)
        if is_free := read_earlier():
            zero = torch.zeros_like(loss)
            own = [loss, weight if self.reads_images else zero, zero if self.dp_rank else norm**2]
            self._queue.start(grads, torch.stack(own), len(batch.weights) * self.dp_size, lr)
        self._zero_grad()
        return is_free

    def collect(self) -> Update:
        assert self._queue is not None
        return self._queue.collect()

    def _backward(self, batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
        """The gradients; and this rank's sum of losses, sum of weights and gradient norm."""
        if not self.model.training:
            self.model.train()
        batch = self._move(batch)
        loss_sum = self._accumulate(batch)
        grads = [p.grad for p in self._trained if p.grad is not None]
        norm = torch.stack(torch._foreach_norm(grads)).norm()
        return grads, [loss_sum, batch.weights.sum(), norm]

    def _zero_grad(self) -> None:
        for optimizer in self._optimizers:
            optimizer.zero_grad(set_to_none=not self._keeps_gradients)

    def _accumulate(self, batch: Batch) -> Tensor:
        return self.parallel.accumulate(batch)

    def _scaled(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss) if self._scaler else loss

    def _apply(self, grads: list[Tensor], factor: float, loss: float, norm: float) -> Outcome:
        finite, limit = math.isfinite(loss) and math.isfinite(norm), self._optim.max_grad_norm
        if finite and limit:
            factor *= min(1.0, limit / (norm + 1e-6))
        if finite and factor != 1:
            torch._foreach_mul_(grads, factor)
        if not self._scaler:
            for optimizer in self._optimizers if finite else ():
                optimizer.step()
            return Outcome.APPLIED if finite else Outcome.NOT_FINITE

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
        """`LayerDropout` picks the kept samples on the host, so its mask stays there."""
        keep = self._to_device(batch.keep) if self._multiplies else batch.keep
        return Batch._make([*map(self._to_device, batch[:-1]), keep])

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
        rows = self._rows.ema_swapped_in() if self._rows else contextlib.nullcontext()
        try:
            with torch.no_grad(), self._ema.swapped_in(), rows:
                yield self._predict
        finally:
            if self._trains:
                self._derived.clear()

    def _predict(self, images: Tensor, targets: Tensor | None = None) -> Tensor:
        samples = size = len(images)
        if self.device.capabilities.static_shapes or self.runtime.compile:
            size = max(size, self.eval_batch_size)
        batch = Batch.blank(size, ())._replace(images=_padded(images, size))
        if self.objective.needs_targets:
            if targets is None:
                targets = self.objective.blank(samples, (), 0, images.dtype).targets
            given = _padded(targets, size)
            batch = self.parallel.share(self._move(batch._replace(targets=given)))
        else:
            batch = batch._replace(images=self._to_device(batch.images))
        with constant_weights(self._derived):
            outputs = [
                self.parallel.relay(part.images, functools.partial(self._section.infer, batch=part))
                for part in batch.split(self.parallel.chunk)
            ]
        return torch.cat(outputs).cpu()[:samples]

    def is_finite_on(self, batch: Batch) -> bool:
        self.model.eval()
        return self.first_non_finite_unit(batch) is None

    @torch.no_grad()
    def first_non_finite_unit(self, batch: Batch) -> str | None:
        found: set[str] = set()
        units = self.model.units()

        def watch(x: Tensor, part: Batch) -> Tensor:
            x = self._section.enter(x, part)
            with self._section.autocast():
                for index in self.parallel.units:
                    x = units[index].run(x, part.keep)
                    if not x.isfinite().all():
                        found.add(units[index].name)
            return x.float().flatten(1) if self._section.has_head else x.float()

        for part in self._move(batch).split(self.parallel.chunk):
            self.parallel.relay(part.images, functools.partial(watch, part=part))
        found = set().union(*self.ranks.all_gather(found))
        return next((name for name in self.model.arch.unit_names if name in found), None)

    def state(self) -> dict[str, Any]:
        return self.parallel.gather(self._own_state() if self.dp_rank == 0 else {})

    def _own_state(self) -> dict[str, Any]:
        weights = {name: parameter.detach().cpu() for name, parameter in self._parameters.items()}
        state = {
            **self._ema.state(weights),
            "optimizer": self._optimizer.state(),
            "scaler": self._scaler.state_dict() if self._scaler else {},
        }
        if self._rows:
            self._rows.add_state(state)
        return state

    @torch.no_grad()
    def load(self, state: Mapping[str, Any]) -> None:
        self._derived.clear()
        weights = self._ema.load(state)
        for name, parameter in self._parameters.items():
            parameter.copy_(weights[name])
        if "optimizer" in state:
            self._optimizer.load(state["optimizer"])
        if self._rows:
            self._rows.load(state)
        if self._scaler and state.get("scaler"):
            # The NPU's scaler has a key more than torch's.
            self._scaler.load_state_dict({**self._scaler.state_dict(), **state["scaler"]})

    def close(self) -> None:
        self._cleanup.close()


def _padded(values: Tensor, size: int) -> Tensor:
    """With copies of the last one."""
    return torch.cat([values, values[-1:].expand(size - len(values), *values.shape[1:])])
