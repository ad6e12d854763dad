"""Runs loading jobs in order, here or in worker processes."""

from __future__ import annotations

import signal
from typing import Any, Callable, Generator, Generic, Iterable, TypeVar

from torch.utils.data import DataLoader, Dataset

from swin import host
from swin.errors import WorkerDied

Job = TypeVar("Job")
Result = TypeVar("Result")

# A scheduler sends these to every process of a job. Only the trainer may act on them.
_SAVE_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}


class _Jobs(Dataset, Generic[Job, Result]):
    def __init__(self, load: Callable[[Job], Result]) -> None:
        self.load = load

    def __getitem__(self, job: Job) -> Result:
        return self.load(job)


def _unchanged(result: Any) -> Any:
    return result


def _start_worker(number: int) -> None:
    host.die_with_parent()


def in_order(
    load: Callable[[Job], Result], jobs: Iterable[Job], workers: int, ahead: int = 0
) -> Generator[Result, None, None]:
    """`ahead` is the number of results that workers should have ready."""
    if not workers:
        yield from map(load, jobs)
        return
    loader = DataLoader(
        _Jobs(load),
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        collate_fn=_unchanged,
        worker_init_fn=_start_worker,
        prefetch_factor=max(2, -(-ahead // workers)),
    )
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _SAVE_SIGNALS)
    try:
        results = iter(loader)  # the workers inherit the blocked signals
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    try:
        yield from results
    except (EOFError, ConnectionError, FileNotFoundError):  # it died while handing a batch over
        raise WorkerDied from None
    finally:
        results._shutdown_workers()  # type: ignore[attr-defined]
