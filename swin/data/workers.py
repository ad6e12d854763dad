"""Runs data loading jobs in order, in this process or in worker processes.

torch's DataLoader waits for ever when /dev/shm or the file descriptors run out. Here pixels come
back through anonymous shared memory, which needs neither, and a dead worker closes its pipe.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import gc
import itertools
import mmap
import multiprocessing
import os
import signal
import threading
import traceback
from concurrent.futures import CancelledError
from typing import Any, Callable, Collection, Generator, Iterable, Iterator

import torch

from swin.data.batch import Loaded
from swin.errors import InputError, RunError
from swin.utils import host

# A scheduler sends these to every process of a job. Only the trainer may act on them.
_SAVE_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
_MAX_QUEUED = 16  # jobs for each worker; so few always fit its pipe
_POLL_SECONDS = 0.1
_give_up = contextvars.ContextVar("give_up", default=threading.Event())  # noqa: B039 (never set)


def give_up_when(event: threading.Event) -> None:
    """Make this thread's waits for loader workers raise CancelledError once `event` is set.

    This is for background threads, which signals such as Ctrl-C cannot interrupt.
    """
    _give_up.set(event)


def in_order(
    load: Callable[[Any], Loaded],
    jobs: Iterable[Any],
    workers: int,
    job_bytes: int,
    ahead: int = 0,
    cpus: Collection[int] = (),
) -> Generator[Loaded, None, None]:
    """Yield `load(job)` for each job, in order, from `workers` processes (0: this process).

    A job's images take at most `job_bytes`. The workers prefetch about `ahead` results, and are
    pinned to `cpus` unless that is empty.
    """
    if not workers:
        for job in jobs:  # `map` would take a Dataset's StopIteration for the end of the jobs
            yield load(job)
        return
    depth = min(_MAX_QUEUED, max(2, -(-ahead // workers)))
    jobs = iter(jobs)
    first = list(itertools.islice(jobs, workers * depth))
    with contextlib.ExitStack() as stack:
        pool = []
        for _ in range(min(workers, len(first))):
            pool.append(_Worker(load, depth, job_bytes, cpus))
            stack.callback(pool[-1].close)
        busy = collections.deque(
            worker.give(job) for worker, job in zip(itertools.cycle(pool), first)
        )
        while busy:
            worker = busy.popleft()
            result = worker.take()
            busy.extend(worker.give(job) for job in itertools.islice(jobs, 1))
            yield result


class _Worker:
    """A forked loader process that runs jobs in order, and returns images in shared memory.

    `depth` is the number of jobs in flight, each of which has a buffer of `job_bytes`.
    """

    def __init__(
        self, load: Callable[[Any], Loaded], depth: int, job_bytes: int, cpus: Collection[int]
    ) -> None:
        size = -(-job_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = torch.frombuffer(mmap.mmap(-1, depth * size), dtype=torch.uint8)
        self._slots: Iterator[torch.Tensor] = itertools.cycle(memory.split(size))
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=self._serve, args=(load, theirs, cpus), daemon=True)
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _SAVE_SIGNALS)
        collects = gc.isenabled()
        gc.disable()  # until the worker has frozen what it inherits
        try:
            self._process.start()  # it inherits the blocked signals
        finally:
            if collects:
                gc.enable()
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            theirs.close()

    def give(self, job: Any) -> _Worker:
        with contextlib.suppress(OSError):  # `take` reports a death
            self._pipe.send(job)
        return self

    def take(self) -> Loaded:
        try:
            while not self._pipe.poll(_POLL_SECONDS):
                if _give_up.get().is_set():
                    raise CancelledError
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise RunError(
                "A loader worker died, most often because the system ran out of memory. Lower "
                "DATA.NUM_WORKERS; with 0, the cause shows directly. What was saved before is "
                "intact."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        shape, dtype, arrays, problems = answer
        images = self._next_slot(shape, dtype).clone()
        return Loaded(arrays.map(torch.from_numpy)._replace(images=images), problems)

    def close(self) -> None:
        self._process.kill()
        self._process.join(1)  # one that is stuck on a disk cannot even die
        self._pipe.close()

    def _next_slot(self, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        return next(self._slots).view(dtype)[: shape.numel()].view(shape)

    def _serve(self, load: Callable[[Any], Loaded], pipe: Any, cpus: Collection[int]) -> None:
        gc.freeze()  # freeing an inherited pinned buffer would call CUDA, which aborts after a fork
        gc.enable()
        host.die_with_parent()
        self._pipe.close()
        torch.set_num_threads(1)
        if cpus and hasattr(os, "sched_setaffinity"):  # torch_npu pins the thread that forked us
            os.sched_setaffinity(0, cpus)
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                pipe.send(self._answer(load, pipe.recv()))

    def _answer(self, load: Callable[[Any], Loaded], job: Any) -> Any:
        try:
            batch, problems = load(job)
            images = batch.images
            self._next_slot(images.shape, images.dtype).copy_(images)
            # Arrays go through the pipe, whereas torch would put tensors into /dev/shm.
            arrays = batch._replace(images=torch.empty(0)).map(torch.Tensor.numpy)
            return images.shape, images.dtype, arrays, problems
        except (InputError, RunError, MemoryError, OSError) as error:
            return error
        except Exception:  # which may not survive pickling
            return RuntimeError(f"A loader worker failed:\n{traceback.format_exc()}")
