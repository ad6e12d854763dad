"""Shows a run as it trains: a progress bar or plain lines, and a profiler trace on request."""

from __future__ import annotations

import contextlib
import datetime
import logging
import time
import warnings
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

import torch

from swin.utils.console import open_bar

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 0.2
# The run warns once if it waits for data more than this fraction of the time.
_STARVED_FRACTION = 0.25
_STARVED_AFTER_SECONDS = 20


class Stopwatch:
    """The throughput of training steps, and the fraction of their time spent waiting for data."""

    def __init__(self) -> None:
        self.images = 0
        self.seconds = 0.0
        self.waiting = 0.0

    def add(self, images: int, waiting: float, working: float) -> None:
        self.images += images
        self.waiting += waiting
        self.seconds += waiting + working

    @property
    def images_per_s(self) -> float:
        return self.images / max(self.seconds, 1e-9)

    @property
    def data_wait(self) -> float:
        return self.waiting / max(self.seconds, 1e-9)


class Monitor:
    """The display of a run's loss, speed and remaining time. Without `shows` it draws no bar."""

    def __init__(
        self,
        steps: int,
        epochs: int,
        global_batch: int,
        workers: int,
        shows: bool,
        work: Callable[[int], float] = float,
    ) -> None:
        """`work(n)` gives the FLOPs of the first n updates, from which the time left follows."""
        self._work = work
        self._work_timed = 0.0
        self._steps = steps
        self._epochs = epochs
        self._global_batch = global_batch
        self._workers = workers
        self._overall = Stopwatch()
        self._recent = Stopwatch()
        self._calls = 0
        self._has_warned = False
        self._drawn_at = 0.0
        self._loss = ""
        self._bar = open_bar(steps) if shows else None

    def advance(
        self,
        step: int,
        epoch: int,
        loss: float | None,
        updates: int,
        waiting: float,
        working: float,
    ) -> None:
        """Record finished updates and redraw. `loss` is None if the device has not yet given it."""
        if loss is not None:
            self._loss = f"loss {loss:.3f}  "
        self._recent.add(updates * self._global_batch, waiting, working)
        if self._calls == 1:  # the first call also started workers and compiled
            self._overall = Stopwatch()
            self._work_timed = 0.0
        self._calls += 1
        self._work_timed += self._work(step) - self._work(step - updates)
        self._overall.add(updates * self._global_batch, waiting, working)
        if self._bar and (
            time.monotonic() - self._drawn_at > _REFRESH_SECONDS or step >= self._steps
        ):
            self._drawn_at = time.monotonic()
            status = (
                f"{self._loss}{self._overall.images_per_s:,.1f} images/s  {self._time_left(step)}"
            )
            self._bar.update(f"epoch {epoch}/{self._epochs}", step, status)
        starved = self._overall.data_wait > _STARVED_FRACTION and self._calls > 1
        if starved and self._overall.seconds > _STARVED_AFTER_SECONDS and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{self._overall.data_wait:.0%} of the time goes to waiting for data. If there are "
                f"idle cores, raise DATA.NUM_WORKERS from {self._workers}. Otherwise store smaller "
                "copies of the images on a local disk, or set AUG.AUTO_AUGMENT none."
            )

    def take_speed(self) -> dict[str, float]:
        """Return the throughput and the data wait since the previous call."""
        recent = self._recent
        self._recent = Stopwatch()
        return {"images_per_s": recent.images_per_s, "data_wait": recent.data_wait}

    def report(self, record: Mapping[str, Any]) -> None:
        """Log one training record as a line."""
        norm = "" if record["grad_norm"] is None else f"  grad norm {record['grad_norm']:.3g}"
        log.log(
            logging.DEBUG if self._bar else logging.INFO,  # the log file records both levels
            f"epoch {record['epoch']}/{self._epochs}  step {record['step']}/{self._steps}  "
            f"loss {record['loss']:.4f}  lr {record['lr']:.2e}{norm}  "
            f"{record['images_per_s']:,.1f} images/s  data wait {record['data_wait']:.0%}  "
            f"{self._time_left(record['step'])}",
        )
        for block, shares in record.get("expert_shares", {}).items():
            each = " ".join(f"{share:.0%}" for share in shares)
            log.debug(f"  experts of {block}: {each}; overflow {max(0, 1 - sum(shares)):.0%}")

    def close(self) -> None:
        if self._bar:
            self._bar.close()

    def _time_left(self, step: int) -> str:
        left = max(0, self._work(self._steps) - self._work(step))
        seconds = round(self._overall.seconds * left / self._work_timed)
        return f"{datetime.timedelta(seconds=seconds)} left"


_WARM_UP_CALLS = 2
_TRACED_CALLS = 3


@contextlib.contextmanager
def profiling(trace: Path | None, calls: int) -> Iterator[Callable[[], None]]:
    """Profile the block into `trace`, if given. Call the yielded function after each step.

    `calls` is the number of steps to come, so that a short run still gets a trace.
    """
    if trace is None:
        yield lambda: None
        return

    def write(profiler: Any) -> None:
        profiler.export_chrome_trace(str(trace))
        log.info(f"Wrote a profiler trace to {trace}. Open it in Perfetto or chrome://tracing.")

    warmup = max(0, min(_WARM_UP_CALLS, calls - 1))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(warmup|clears events)")
        schedule = torch.profiler.schedule(wait=0, warmup=warmup, active=_TRACED_CALLS, repeat=1)
        with torch.profiler.profile(
            schedule=schedule, on_trace_ready=write, record_shapes=True
        ) as run:
            yield run.step
