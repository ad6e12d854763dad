"""The training loop. It names no device, and every rank runs all of it."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from dataclasses import asdict, dataclass
from typing import Any, Callable, Dict, Mapping, Sequence

import torch

from swin.backends.base import Backend, Outcome, Update
from swin.data.batch import Batch
from swin.data.loader import EvaluationLoader, Problems, TrainingLoader, UnreadableImages
from swin.errors import RunError, StopTraining
from swin.inference.evaluation import evaluate
from swin.optim.schedule import Schedule
from swin.seeding import Stream, derived_seed
from swin.training.folder import RunFolder
from swin.training.monitor import Monitor, timed
from swin.training.profiling import profiling
from swin.training.progress import Progress
from swin.training.records import Records
from swin.training.signals import Signals
from swin.weights.checkpoint import first_non_finite

log = logging.getLogger(__name__)

Callback = Callable[[Dict[str, Any]], object]

_ADVICE = (
    "Try a lower TRAIN.BASE_LR, a longer TRAIN.WARMUP_EPOCHS, a lower TRAIN.CLIP_GRAD, "
    "or PRECISION [float, float]. The checkpoints on disk are valid."
)


@dataclass(frozen=True)
class TrainerOptions:
    """When to log, save and give up. None of it changes the weights."""

    print_steps: int = 10
    save_epochs: int = 1
    save_steps: int = 0
    save_minutes: float = 0
    skips_in_a_row: int = 5
    max_unreadable: float = 0.05
    max_steps: int | None = None
    profile: bool = False
    callbacks: Sequence[Callback] = ()  # called on the main rank


@dataclass
class Trainer:
    backend: Backend
    training: TrainingLoader
    validation: EvaluationLoader
    schedule: Schedule
    folder: RunFolder
    options: TrainerOptions
    progress: Progress
    metadata: Mapping[str, Any]  # what every checkpoint of this run says about it

    def run(self) -> int:
        """Returns the number of the signal that stopped it early, or 0."""
        options, progress, ranks = self.options, self.progress, self.backend.ranks
        end = min(self.schedule.steps, options.max_steps or self.schedule.steps)
        per_call = self.backend.updates_per_call
        calls = max(0, -(-(end - progress.step) // per_call))
        self._unreadable = UnreadableImages(self.training.split, options.max_unreadable)
        self._unreadable_val = UnreadableImages(self.validation.split, options.max_unreadable)
        self._signals, self._stop = Signals(), 0
        self._callback_stops = False
        self._saved, self._saved_at = asdict(progress), time.monotonic()
        epochs = self.schedule.steps // self.training.steps_per_epoch

        with contextlib.ExitStack() as stack:
            stack.enter_context(self._signals.listening())
            self._records = Records(self.folder, progress) if ranks.is_main else None
            if self._records:
                stack.callback(self._records.close)
            self._monitor = Monitor(
                end, epochs, self.training.global_batch, self.training.shard.workers, ranks.is_main
            )
            stack.callback(self._monitor.close)
            trace = self.folder.path / "trace.json" if options.profile and ranks.is_main else None
            profiled = stack.enter_context(profiling(trace, calls))

            self._end_epoch()  # a stop may have come between an epoch and its evaluation
            steps = range(progress.step, progress.step + calls * per_call)
            batches = self.training.batches(steps, per_call)
            stack.callback(batches.close)
            for (batch, problems), waited in timed(self.backend.prefetch(batches)):
                if self._should_end():
                    break
                if self._records and progress.step == steps.start:
                    self._records.add_images(progress.step, batch.images)
                before = progress.step
                self._step(batch, waited)
                del batch
                profiled()
                save_asked = self._sync_flags(problems)
                self._end_epoch()
                if save_asked or _crosses(before, progress.step, options.save_steps):
                    self._save_last()
                if self._should_end():
                    break
            self._save_last(even_in_a_streak=True)
        return self._stop

    def _should_end(self) -> bool:
        if self.options.callbacks:
            self._callback_stops = bool(self.backend.ranks.max([self._callback_stops])[0])
        return bool(self._stop) or self._callback_stops

    def _epoch_of(self, step: int) -> int:
        """Counted from 1, for the update that brought the count to `step`."""
        return (min(step, self.schedule.steps) - 1) // self.training.steps_per_epoch + 1

    def _step(self, batch: Batch, waited: float) -> None:
        progress, rank = self.progress, self.backend.ranks.rank
        start, lr = time.perf_counter(), self.schedule(progress.step)
        torch.manual_seed(derived_seed(self.training.seed, Stream.DROPOUT, progress.step, rank))
        updates = self.backend.step(batch, lr)
        after, working = progress.step + len(updates), time.perf_counter() - start
        self._monitor.advance(
            after, self._epoch_of(after), updates[-1].loss, len(updates), waited, working
        )
        speed = None
        for update in updates:
            progress.step += 1
            if progress.step % self.options.print_steps == 0:
                speed = speed or self._monitor.take_speed()
                values = {"loss": update.loss, "lr": lr, "grad_norm": update.grad_norm}
                self._monitor.report(self._record("train", **values, **speed))
            self._check_update(update, batch)

    def _record(self, split: str, **values: Any) -> dict[str, Any]:
        step = self.progress.step
        record = {"split": split, "step": step, "epoch": self._epoch_of(step), **values}
        if self._records:
            line = self._records.add(record)
            for callback in self.options.callbacks:
                try:
                    callback(dict(line))
                except StopTraining:
                    self._callback_stops = True
        return record

    def _check_update(self, update: Update, batch: Batch) -> None:
        progress = self.progress
        if update.outcome is Outcome.APPLIED:
            progress.skipped_in_a_row = 0
            return
        progress.skipped += 1
        if update.outcome is Outcome.OVERFLOWED:
            log.info(
                f"Update {progress.step} overflowed, so it is skipped and the loss scale lowered."
            )
            return
        progress.skipped_in_a_row += 1
        what = "gradient" if math.isfinite(update.loss) else "loss"
        if (
            update.outcome is Outcome.NOT_FINITE
            and progress.skipped_in_a_row < self.options.skips_in_a_row
        ):
            log.warning(
                f"The {what} of update {progress.step} is not finite, so it is skipped "
                f"({progress.skipped} so far)."
            )
            return
        unit = self.backend.first_non_finite_unit(batch)
        where = (
            f"The first unit whose output is not finite is {unit}."
            if unit
            else "Every unit's output is finite, so the fault is in the loss or the backward pass."
        )
        times = progress.skipped_in_a_row
        streak = f", {times} times in a row" if times > 1 else ""
        raise RunError(
            f"Training diverged at update {progress.step}: the {what} is not finite{streak}. "
            f"{where} {_ADVICE}"
        )

    def _sync_flags(self, problems: Problems) -> bool:
        """The ranks agree on stopping and on unreadable images. Returns whether to save now."""
        ranks, minutes = self.backend.ranks, self.options.save_minutes
        overdue = bool(minutes) and time.monotonic() - self._saved_at >= 60 * minutes
        stop, save, any_problem = ranks.max(
            [self._signals.stop, self._signals.save or overdue, bool(problems)]
        )
        self._stop = int(stop)
        if any_problem:
            for found in ranks.all_gather(problems):
                self._unreadable.note(found)
        return bool(save)

    def _should_stop(self) -> bool:
        self._stop = int(self.backend.ranks.max([self._signals.stop])[0])
        return bool(self._stop)

    def _end_epoch(self) -> None:
        """Evaluates and saves, if an epoch has ended since the last evaluation."""
        progress, per_epoch = self.progress, self.training.steps_per_epoch
        before = progress.evaluated_step
        if not _crosses(before, progress.step, per_epoch):
            return
        scores = evaluate(self.backend, self.validation, self._unreadable_val, self._should_stop)
        if scores is None:
            return
        progress.evaluated_step = progress.step
        self._record("val", **scores.values, images=scores.images)
        name, metric = next(iter(scores.metrics.items()))
        score, is_finite = scores.values[name], math.isfinite(scores.values["loss"])
        gain = (
            score - progress.best_score if metric.higher_is_better else progress.best_score - score
        )
        is_best = is_finite and (gain > 0 or not progress.best_step)
        mark = "  (best)" if is_best else ""
        log.info(f"epoch {self._epoch_of(progress.step)}  validation: {scores}{mark}")
        if is_best:
            progress.best_step, progress.best_score = progress.step, score
            if content := self._checkpoint():
                self.folder.save_best(content)
        if is_finite and _crosses(before, progress.step, per_epoch * self.options.save_epochs):
            self._save_last()

    def _save_last(self, even_in_a_streak: bool = False) -> None:
        """During a streak of skips, saving would push out the checkpoints from before it."""
        if self.progress.skipped_in_a_row and not even_in_a_streak:
            return
        self._signals.save = False
        if asdict(self.progress) != self._saved:
            if content := self._checkpoint():
                self.folder.save_last(content)
                log.debug(f"Saved {self.folder.last} at step {self.progress.step}.")
            self._saved, self._saved_at = asdict(self.progress), time.monotonic()

    def _checkpoint(self) -> dict[str, Any] | None:
        """None on all ranks but the main one."""
        state = self.backend.state()
        if not self._records:
            return None
        if spoiled := first_non_finite(state):
            raise RunError(
                f"Training diverged by update {self.progress.step}: {spoiled} is not finite. "
                + _ADVICE
            )
        self._records.sync()
        return {
            **self.metadata,
            "step": self.progress.step,
            "model": state.pop("model"),
            "progress": self.progress.stored(),
            "backend": state,
        }


def _crosses(before: int, after: int, period: int) -> bool:
    return period > 0 and after // period > before // period
