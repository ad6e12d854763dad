"""The training loop, which is device-independent and runs on every rank."""

from __future__ import annotations

import contextlib
import logging
import math
import signal
import threading
import time
from dataclasses import asdict
from typing import Any, Callable, Iterator

import torch

from swin.data.batch import Batch, Loaded, Problems
from swin.data.loader import UnreadableImages
from swin.engine.base import Backend, Outcome, Update
from swin.errors import InputError, RunError, StopTraining
from swin.formats.checkpoint import first_non_finite
from swin.model.geometry import ceil_div
from swin.objectives.parts import Records
from swin.run import build
from swin.run.evaluation import Scores, evaluate, evaluation_loader, summarize
from swin.run.folder import Progress, RunFolder
from swin.run.monitor import Monitor, profiling
from swin.run.records import Recorder
from swin.run.resolve.plan import Callback, RunPlan
from swin.utils.seeding import Stream, derived_seed

log = logging.getLogger(__name__)

_FEW_IMAGES = 4  # so many of a small batch may be unreadable by chance
_ADVICE = (
    "Try a lower TRAIN.BASE_LR, a longer TRAIN.WARMUP_EPOCHS, a lower TRAIN.CLIP_GRAD, "
    "or PRECISION [float, float]. The checkpoints on disk are valid."
)


class _WaitInterrupted(BaseException):
    """Raised by the signal handler to abort a wait for a batch. It bypasses `except Exception`."""


class Signals:
    """Records OS signals: SIGUSR1 requests a checkpoint; SIGINT, SIGTERM and SIGHUP a stop."""

    def __init__(self) -> None:
        self.stop = 0  # the number of the signal that asked to stop, or 0
        self.save = False
        self._is_waiting = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Install the signal handlers for the block, if this is the main thread."""
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, it stays ignored.
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def next_unless_stopped(self, batches: Iterator[Loaded]) -> Loaded | None:
        """Return the next batch, or None at the end or once a stop signal interrupts the wait."""
        try:
            try:
                self._is_waiting = True
                return None if self.stop else next(batches, None)
            finally:
                self._is_waiting = False
        except _WaitInterrupted:
            return None

    def _handle(self, number: int, frame: Any) -> None:
        if number == signal.SIGUSR1:
            self.save = True
            return
        if number == signal.SIGINT and self.stop:
            raise KeyboardInterrupt
        self.stop = self.stop or number
        if self._is_waiting:
            self._is_waiting = False
            raise _WaitInterrupted


class Trainer:
    """The training loop: feeds batches to a backend, and periodically logs, evaluates and saves."""

    def __init__(
        self, plan: RunPlan, backend: Backend, folder: RunFolder, progress: Progress
    ) -> None:
        self.plan = plan
        self.cfg = cfg = plan.setup.cfg
        self.backend = backend
        self.folder = folder
        self.progress = progress
        shard = build.shard_of(backend, plan.setup.workers)
        batch = plan.setup.layout.global_batch
        self._training = build.training_loader(
            cfg, plan.epoch, shard, batch, plan.objective, plan.augmentation
        )
        self._validation = evaluation_loader(plan.setup, backend, plan.data.val)
        self._unreadable = UnreadableImages(plan.epoch, cfg.data.max_unreadable)
        self._unreadable_val = UnreadableImages(plan.data.val, cfg.data.max_unreadable)
        is_main = backend.ranks.is_main
        self._monitor = Monitor(
            plan.last_step, cfg.train.epochs, batch, shard.workers, is_main, plan.schedule.work
        )
        self._records: Recorder | None = None  # only the main rank has one
        self._signals = Signals()
        self._stop = 0  # the signal by which all ranks have agreed to stop
        self._scores: dict[int, Scores] = {}  # of the last evaluation, by its step
        self._callback_stops = False
        self._callback_error: Exception | None = None
        self._queued: Batch | None = None  # that of the last update, until its outcome is known
        self._saved, self._saved_at = asdict(progress), time.monotonic()

    def run(self) -> int:
        """Train to the end, and return the number of any signal that stopped it early, or 0."""
        plan = self.plan
        progress = self.progress
        ranks = self.backend.ranks
        per_call = self.backend.updates_per_call
        calls = max(0, ceil_div(plan.last_step - progress.step, per_call))
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._signals.listening())
            if ranks.is_main:
                self._records = stack.enter_context(Recorder(plan, self.folder, progress))
            stack.callback(self._monitor.close)
            trace = self.folder.path / "trace.json" if plan.args.profile and ranks.is_main else None
            profiled = stack.enter_context(profiling(trace, calls))

            self._evaluate_if_due()  # a stop may have come between an epoch and its evaluation
            steps = range(progress.step, progress.step + calls * per_call)
            batches = self._training.batches(steps, per_call)
            stack.callback(batches.close)
            # Without workers, loading seeds the global generators, which dropout draws from.
            ahead = self.backend.prefetch(batches, in_background=self._training.shard.workers > 0)
            self._loop(stack.enter_context(contextlib.closing(ahead)), profiled)
            self._save_last(even_in_a_streak=True)
            if self._records:
                self._records.is_interrupted = bool(self._stop)
            # This also keeps every rank listening for signals while the main one saves.
            (has_failed,) = ranks.max([self._callback_error is not None])
        if has_failed:
            raise self._callback_error or RunError("A callback failed on rank 0; the run is saved.")
        return self._stop

    def _loop(self, batches: Iterator[Loaded], profiled: Callable[[], None]) -> None:
        progress = self.progress
        sample = None
        periods = self.cfg.train.save_steps, self.cfg.save_freq * self.plan.steps_per_epoch
        while not (self._stop or self.plan.is_out_of_patience(progress)):
            start = time.perf_counter()
            loaded = self._signals.next_unless_stopped(batches)
            waited = time.perf_counter() - start
            if self._sync_flags(loaded.problems if loaded else {}):
                self._save_last()
            if loaded is None or self._stop or self._callback_stops:
                break
            if self._records and sample is None:
                self._records.add_images(progress.step, self.backend.objective.drawn(loaded.batch))
            before = progress.step
            sample = loaded.batch.take(slice(1)).map(torch.clone)
            self._step(loaded.batch, waited)
            del loaded
            profiled()
            self._evaluate_if_due()
            if any(period and before // period < progress.step // period for period in periods):
                self._save_last()
        self._collect()
        if sample is not None and not self._stop:
            self._check_result(sample)

    def _check_result(self, sample: Batch) -> None:
        """After training, raise RunError if every update was skipped or the outputs are NaN/inf.

        The outputs are tested on the batch `sample`, unless validation has just tested them.
        """
        progress = self.progress
        if progress.skipped == progress.step >= self.plan.schedule.steps:
            raise RunError(f"All {progress.step:,} updates were skipped as not finite. {_ADVICE}")
        is_evaluated = len(self.plan.data.val) and progress.evaluated_step == progress.step
        if not is_evaluated and not self.backend.is_finite_on(sample):
            raise self._diverged("the model's outputs are")

    def _diverged(self, what: str) -> RunError:
        return RunError(
            f"Training diverged by update {self.progress.step}: {what} not finite. {_ADVICE}"
        )

    def _epoch_of(self, step: int) -> int:
        """Return the 1-based epoch that contains the 1-based optimizer step `step`."""
        return (min(step, self.plan.schedule.steps) - 1) // self.plan.steps_per_epoch + 1

    def _step(self, batch: Batch, waited: float) -> None:
        progress = self.progress
        start = time.perf_counter()
        lr = self.plan.schedule(progress.step)
        updates = self._update(batch, lr)
        working = time.perf_counter() - start
        count = len(updates) or 1
        loss = updates[-1].loss if updates else None
        after = progress.step + count
        self._monitor.advance(after, self._epoch_of(after), loss, count, waited, working)
        if not updates:
            progress.step = after
            self._queued = batch
        speed = None
        for update in updates:
            progress.step += 1
            if progress.step % self.cfg.print_freq == 0:
                speed = speed or self._monitor.take_speed()
                line: dict[str, Any] = {"lr": lr, "grad_norm": update.grad_norm}
                if shares := self.backend.expert_shares():
                    line["expert_shares"] = shares
                self._monitor.report(self._record("train", loss=update.loss, **line, **speed))
            self._check_update(update, batch)

    def _update(self, batch: Batch, lr: float) -> list[Update]:
        """Run a training step on the batch, and return the outcome of each optimizer update.

        Return an empty list if the step was queued on the device and its loss is not needed yet.
        """
        progress = self.progress
        backend = self.backend
        seed = derived_seed(self.cfg.seed, Stream.DROPOUT, progress.step, backend.ranks.rank)
        torch.manual_seed(seed)
        if backend.queue(batch, lr):
            self._queued = None
            periods = self.cfg.print_freq, self.plan.steps_per_epoch
            is_due = any((progress.step + 1) % period == 0 for period in periods)
            return [backend.collect()] if is_due or progress.skipped_in_a_row else []
        if self._queued is not None:  # The queued update was not finite, so this one restarts.
            self._collect()
            torch.manual_seed(seed)
        return backend.step(batch, lr)

    def _collect(self) -> None:
        """Wait for the optimizer step that is still queued on the device, if any, and check it.

        Call this before reading the model's weights or the count of skipped updates.
        """
        if self._queued is not None:
            batch, self._queued = self._queued, None
            self._check_update(self.backend.collect(), batch)

    def _record(self, split: str, **values: Any) -> dict[str, Any]:
        step = self.progress.step
        record = {"split": split, "step": step, "epoch": self._epoch_of(step), **values}
        if self._records:
            self.folder.check_owned()
            line = self._records.add(record)
            for callback in self.plan.args.callbacks:
                self._call(callback, dict(line))
        return record

    def _call(self, callback: Callback, line: dict[str, Any]) -> None:
        """Pass logged metrics to a user's callback, deferring any error until the run is saved."""
        try:
            callback(line)
        except StopTraining:
            self._callback_stops = True
        except Exception as error:
            self._callback_stops = True
            self._callback_error = self._callback_error or error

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
        may_skip = progress.skipped_in_a_row < self.cfg.train.max_skipped_steps
        if update.outcome is Outcome.NOT_FINITE and may_skip:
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
        """Share stop and save requests among all ranks, and return whether to save a checkpoint.

        `problems` lists this rank's unreadable images in the batch. Too many of them raise an
        error.
        """
        ranks = self.backend.ranks
        minutes = self.cfg.train.save_minutes
        overdue = bool(minutes) and time.monotonic() - self._saved_at >= 60 * minutes
        flags = [self._signals.stop, self._callback_stops, self._signals.save or overdue]
        stop, callback_stops, save, any_problem = ranks.max([*flags, bool(problems)])
        self._stop = int(stop)
        self._callback_stops = bool(callback_stops)
        if any_problem and not (stop or callback_stops):
            parts = ranks.all_gather(problems)
            reasons = {index: why for part in parts for index, why in part.items()}
            self._unreadable.note(reasons)
            images = self._training.global_batch * self.backend.updates_per_call
            if len(reasons) > max(_FEW_IMAGES, images // 2):
                raise RunError(
                    f"{len(reasons):,} images of update {self.progress.step + 1} cannot be read, "
                    "which is most of them, so it was not made. Check their disk, and run the "
                    "same command again."
                )
        return bool(save)

    def _fetch_for_evaluation(self, batches: Iterator[Loaded]) -> tuple[Loaded | None, bool]:
        loaded = self._signals.next_unless_stopped(batches)
        self._stop = int(self.backend.ranks.max([self._signals.stop])[0])
        return loaded, bool(self._stop)

    def _evaluate_if_due(self) -> None:
        """Evaluate if it is due, and save a model that is the best so far."""
        progress = self.progress
        if not self.plan.awaits_evaluation(progress):
            return
        self._collect()
        if not len(self.plan.data.val):  # with nothing to choose by, the newest is the best
            progress.evaluated_step = progress.step
            if content := self._checkpoint():
                self.folder.save_best(content)
            return
        fetch = self._fetch_for_evaluation
        evaluation = evaluate(self.backend, self._validation, self._unreadable_val, fetch)
        if evaluation is None:
            return
        scores = self.backend.ranks.broadcast(lambda: self._calibrate_and_score(evaluation.records))
        self._record("val", **scores.values, **scores.details, images=scores.images)
        if self._records and evaluation.pictures is not None:
            tag, images, captions = evaluation.pictures
            self._records.add_images(progress.step, images, f"val/{tag}", 2 * len(captions))
        name = self.cfg.train.best_metric or next(iter(scores.metrics))
        loss = scores.values.get("loss", 0.0)  # which breaks ties, if the task has one
        if not scores.is_finite:
            raise self._diverged("the validation loss is" if loss else "a validation score is")
        if name not in scores.values:
            raise InputError(
                f"TRAIN.BEST_METRIC is {name}, which {self.plan.data.val.source} cannot give; "
                f"use one of {', '.join(scores.values)}."
            )
        progress.evaluated_step = progress.step
        self._scores = {progress.step: scores}
        score = scores.values[name]
        is_best = progress.is_beaten_by(score, loss, scores.metrics[name].higher_is_better)
        mark = "  (best)" if is_best else ""
        line = scores.line(with_intervals=False)
        log.info(f"epoch {self._epoch_of(progress.step)}  validation: {line}{mark}")
        if is_best:
            progress.best_step, progress.best_score, progress.best_loss = progress.step, score, loss
            if content := self._checkpoint():
                self.folder.save_best(content)

    def _calibrate_and_score(self, records: Records) -> Scores:
        objective = self.backend.objective
        objective.calibrate(records)
        objective.cross_fit(records)
        return summarize(objective, records, len(self.plan.data.val))

    def _save_last(self, even_in_a_streak: bool = False) -> None:
        """Save `last.pth`, unless the latest updates were skipped as not finite.

        Saving then would rotate out the good checkpoints. `even_in_a_streak` saves regardless.
        """
        self._collect()
        if self.progress.skipped_in_a_row and not even_in_a_streak:
            return
        self._signals.save = False
        if asdict(self.progress) != self._saved:
            if content := self._checkpoint():
                self.folder.save_last(content, self.cfg.train.keep_checkpoints)
                log.debug(f"Saved {self.folder.last} at step {self.progress.step}.")
            self._saved, self._saved_at = asdict(self.progress), time.monotonic()

    def _checkpoint(self) -> dict[str, Any] | None:
        """Return the checkpoint dict to save on rank 0, and None on the other ranks."""
        state = self.backend.state()
        if not self._records:
            return None
        if name := first_non_finite(state):
            raise self._diverged(f"{name} is")
        self._records.sync()
        scores = self._scores.get(self.progress.step, Scores(0, 0, {}, {}))
        return {
            **self.plan.metadata,
            "step": self.progress.step,
            "model": state.pop("model"),
            "progress": self.progress.stored(),
            "objective": self.backend.objective.state(),
            "scores": {key: float(value) for key, value in scores.values.items()},
            "intervals": scores.intervals,
            "absent": scores.absent,
            "backend": state,
        }
