"""Scales and clips an update, and keeps a GPU or NPU busy with queued updates and prefetching."""

from __future__ import annotations

import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Collection, Generator, Iterable, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from swin.data import workers
from swin.data.batch import Batch, Loaded
from swin.engine.base import Outcome, Update
from swin.engine.devices.base import Device
from swin.engine.optim import EMA, NamedOptimizer


def loss_norm_and_factor(
    sums: Tensor, samples: int, max_grad_norm: float | None, loss_scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Return an update's [mean loss, gradient norm], and the factor to multiply its gradients by.

    `sums` holds the loss, the samples' weights and the squared gradient norm, summed over all
    ranks. The factor turns a mean over `samples` into a mean over their weights, and clips it.
    """
    loss, weight, square = sums.unbind()
    weight = torch.where(weight > 0, weight, 1)
    factor = samples / weight
    norm = square.sqrt() * factor / loss_scale
    if max_grad_norm:
        factor = factor * (max_grad_norm / (norm + 1e-6)).clamp(max=1)
    return torch.stack([loss / weight, norm]), factor


class _Unread(NamedTuple):
    values: Tensor  # the loss and the gradient's norm, on the device
    undo: Callable[[], None]


class UpdateQueue:
    """Lets a GPU or NPU make an update before the host knows whether it is finite.

    The host checks once the next forward and backward passes are queued, so the device never idles.
    An update that was not finite is then undone. At most one update is unchecked.
    """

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
        """Clip the gradients and step the optimizer, without waiting for the device.

        `sums` is this rank's part of the loss, the samples' weights and the squared gradient norm.
        """
        assert self._unread is None, "collect the queued update first"
        if self._world_size > 1:
            dist.all_reduce(sums)
        values, factor = loss_norm_and_factor(sums, samples, self._max_grad_norm)
        self._device.multiply_all(grads, factor)

        self._optimizer.set_learning_rate(lr)
        if self._device.fused_adamw_can_skip and self._optimizer.is_fused:
            self._optimizer.step_unless(~values.isfinite().all())
            self._unread = _Unread(values, lambda: None)
        else:
            self._unread = _Unread(values, self._optimizer.snapshot())
            self._optimizer.torch.step()

    def read_later(self) -> Callable[[], bool]:
        """Return a function that waits for the unchecked update, but not for any later work.

        The function returns whether another update may start. If the update was not finite, it
        returns False and leaves that update for `collect`.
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


def prefetched(
    items: Iterable[Loaded],
    move: Callable[[Batch], Batch],
    device: Device,
    cpus: Collection[int],
    in_background: bool,
) -> Generator[Loaded, None, None]:
    """Yield `items` with their batches on the device, copying one ahead on a side stream.

    Close this generator before `items`, as its thread may still be reading from them.
    """
    streams: Any = device.streams
    side = streams.Stream()
    source = iter(items)
    closed = threading.Event()

    def start_thread() -> None:
        streams.set_device(device.torch_device.index)  # the current device is per thread
        if hasattr(os, "sched_setaffinity"):  # torch_npu pins the thread that started this one
            os.sched_setaffinity(0, cpus)
        workers.give_up_when(closed)

    def fetch() -> Loaded | None:
        item = next(source, None)
        with streams.stream(side):
            return item and item._replace(batch=move(item.batch))

    with ThreadPoolExecutor(1, "prefetch", start_thread) as thread:
        try:
            ready = fetch()  # not in the thread: workers die with the thread that forked them
            while ready is not None:
                main = streams.current_stream()
                main.wait_stream(side)
                for tensor in ready.batch.tensors():
                    if not tensor.is_cpu:
                        tensor.record_stream(main)  # or the side stream could reuse it too soon
                take_next = thread.submit(fetch).result if in_background else fetch
                yield ready
                ready = take_next()
        finally:
            closed.set()
