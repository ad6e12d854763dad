"""What a person sees while a run trains: a bar, or in a pipe plain lines."""

from __future__ import annotations

import datetime
import logging
import time
from typing import Any, Mapping

from swin.training.bars import open_bar

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 0.2
_STARVED_FRACTION, _STARVED_AFTER_SECONDS = 0.25, 20


class Stopwatch:
    """Speed, and the fraction of it spent waiting for data. Evaluation and saving do not count."""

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
    def __init__(
        self, steps: int, epochs: int, global_batch: int, workers: int, shows: bool
    ) -> None:
        self._steps, self._epochs, self._global_batch = steps, epochs, global_batch
        self._workers = workers
        self._overall, self._lately = Stopwatch(), Stopwatch()
        self._calls = 0
        self._has_advised = False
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
        """The loss is None while the device is still at work on it."""
        if loss is not None:
            self._loss = f"loss {loss:.3f}  "
        self._lately.add(updates * self._global_batch, waiting, working)
        if self._calls == 1:  # the first call also started workers and compiled
            self._overall = Stopwatch()
        self._calls += 1
        self._overall.add(updates * self._global_batch, waiting, working)
        if self._bar and (
            time.monotonic() - self._drawn_at > _REFRESH_SECONDS or step >= self._steps
        ):
            self._drawn_at = time.monotonic()
            status = f"{self._loss}{self._overall.images_per_s:,.1f} images/s  {self._left(step)}"
            self._bar.update(f"epoch {epoch}/{self._epochs}", step, status)
        starved = self._overall.data_wait > _STARVED_FRACTION and self._calls > 1
        if starved and self._overall.seconds > _STARVED_AFTER_SECONDS and not self._has_advised:
            self._has_advised = True
            log.warning(
                f"{self._overall.data_wait:.0%} of the time goes to waiting for data. If there are "
                f"idle cores, raise DATA.NUM_WORKERS from {self._workers}. Otherwise store smaller "
                "copies of the images on a local disk, or set AUG.AUTO_AUGMENT none."
            )

    def take_speed(self) -> dict[str, float]:
        """Since this was last called."""
        lately, self._lately = self._lately, Stopwatch()
        return {"images_per_s": lately.images_per_s, "data_wait": lately.data_wait}

    def report(self, record: Mapping[str, Any]) -> None:
        norm = "" if record["grad_norm"] is None else f"  grad norm {record['grad_norm']:.3g}"
        log.log(
            logging.DEBUG if self._bar else logging.INFO,  # the log file takes both
            f"epoch {record['epoch']}/{self._epochs}  step {record['step']}/{self._steps}  "
            f"loss {record['loss']:.4f}  lr {record['lr']:.2e}{norm}  "
            f"{record['images_per_s']:,.1f} images/s  data wait {record['data_wait']:.0%}  "
            f"{self._left(record['step'])}",
        )

    def close(self) -> None:
        if self._bar:
            self._bar.close()

    def _left(self, step: int) -> str:
        images = max(0, self._steps - step) * self._global_batch
        return f"{datetime.timedelta(seconds=round(images / self._overall.images_per_s))} left"
