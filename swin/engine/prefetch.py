"""Copy the next batch to a GPU or NPU on a side stream while the device computes on this one."""

from __future__ import annotations

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Collection, Generator, Iterable

from swin.data import workers
from swin.data.batch import Batch, Loaded
from swin.engine.devices.base import Device


def prefetched(
    items: Iterable[Loaded],
    move: Callable[[Batch], Batch],
    device: Device,
    cpus: Collection[int],
    in_background: bool,
) -> Generator[Loaded, None, None]:
    """Yield `items` with their batches on the device, fetching one batch ahead.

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
                for tensor in ready.batch:
                    if not tensor.is_cpu:
                        tensor.record_stream(main)  # or the side stream could reuse it too soon
                take_next = thread.submit(fetch).result if in_background else fetch
                yield ready
                ready = take_next()
        finally:
            closed.set()
