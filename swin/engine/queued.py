"""Updates that a GPU or NPU makes before the host knows whether they are finite.

The host looks once the next update's forward and backward are queued, so the device never idles.
An update that was not finite is then taken back.
"""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from swin.engine.base import Outcome, Update
from swin.engine.devices.base import Device
from swin.engine.optim.ema import EMA
from swin.engine.optim.optimizers import NamedOptimizer


class _Unread(NamedTuple):
    values: Tensor  # the loss and the gradient's norm, on the device
    undo: Callable[[], None]


class UpdateQueue:
    """Holds at most one update that the device has started and the host has not yet checked."""

    def __init__(
        self,
        optimizer: NamedOptimizer,
        ema: EMA,
        device: Device,
        world_size: int,
        max_grad_norm: float | None,
    ) -> None:
        self._optimizer = optimizer
        self._ema = ema
        self._device = device
        self._world_size = world_size
        self._max_grad_norm = max_grad_norm
        self._unread: _Unread | None = None
        self._pinned: Tensor | None = None

    def start(self, grads: list[Tensor], sums: Tensor, samples: int, lr: float) -> None:
        """Clip and update. `sums` is this rank's part of the loss, weight and squared norm."""
        assert self._unread is None, "collect the queued update first"
        if self._world_size > 1:
            dist.all_reduce(sums)
        loss, weight, square = sums.unbind()
        weight = weight.clamp(min=1)
        factor = samples / weight  # the gradients are a mean over samples, not yet over weight
        norm = square.sqrt() * factor
        values = torch.stack([loss / weight, norm])
        if self._max_grad_norm:
            factor = factor * (self._max_grad_norm / (norm + 1e-6)).clamp(max=1)
        self._device.multiply_all(grads, factor)

        self._optimizer.set_learning_rate(lr)
        if self._device.fused_adamw_can_skip and self._optimizer.is_fused:
            self._optimizer.step_unless(~values.isfinite().all())
            self._unread = _Unread(values, lambda: None)
        else:
            self._unread = _Unread(values, self._optimizer.snapshot())
            self._optimizer.torch.step()

    def read_later(self) -> Callable[[], bool]:
        """Return a function that waits for the work queued so far, and for none that follows.

        That function says whether the queue is empty. A non-finite update stays, for `collect`.
        """
        if self._unread is None:
            return lambda: True
        if self._pinned is None:
            self._pinned = torch.empty(2).pin_memory()
        streams: Any = self._device.streams
        pinned = self._pinned.copy_(self._unread.values, non_blocking=True)
        copied = streams.Event()
        copied.record()

        def read() -> bool:
            copied.synchronize()
            if all(map(math.isfinite, pinned.tolist())):
                self._keep()
            return self._unread is None

        return read

    def collect(self) -> Update:
        """Wait for the queued update, and undo it if it is not finite."""
        assert self._unread is not None
        loss, norm = self._unread.values.cpu().tolist()
        if math.isfinite(loss) and math.isfinite(norm):
            self._keep()
            return Update(loss, norm, Outcome.APPLIED)
        self._unread.undo()
        self._unread = None
        return Update(loss, norm, Outcome.NOT_FINITE)

    def _keep(self) -> None:
        self._ema.update()
        self._unread = None
