"""Shows a run to its user: an opening summary, its progress, a profile and a closing message."""

from __future__ import annotations

import contextlib
import datetime
import logging
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from signal import Signals
from typing import Any, Callable, Iterator, Mapping

import numpy as np
import torch

from swin import kernels
from swin.data.spec import TargetKind
from swin.data.split import Split
from swin.errors import InputError, counted, some_of
from swin.formats import checkpoint
from swin.model import SwinTransformer
from swin.objectives import DEFAULT_TASK
from swin.run.folder import Progress, RunFolder
from swin.run.resolve import user_model
from swin.run.resolve.pixels import describe_export_limits
from swin.run.resolve.plan import RunPlan
from swin.run.resolve.setup import Setup
from swin.utils.console import open_bar

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 0.2
# The run warns once if it waits for data more than this fraction of the time.
_STARVED_FRACTION = 0.25
_STARVED_AFTER_SECONDS = 20
_WARM_UP_CALLS = 2
_TRACED_CALLS = 3
_IMBALANCED = 5  # images of the commonest class for each one of the rarest


@dataclass
class _Stopwatch:
    """The throughput of training steps, and the fraction of their time spent waiting for data."""

    images: int = 0
    work: float = 0.0
    seconds: float = 0.0
    waiting: float = 0.0

    @property
    def images_per_s(self) -> float:
        return self.images / max(self.seconds, 1e-9)

    @property
    def data_wait(self) -> float:
        return self.waiting / max(self.seconds, 1e-9)


class Monitor:
    """Displays a run's loss, speed and remaining time, with a progress bar if `shows` is set."""

    def __init__(
        self,
        steps: int,
        epochs: int,
        global_batch: int,
        workers: int,
        shows: bool,
        work: Callable[[int], float] = float,
    ) -> None:
        """`work(n)` returns the relative cost of the first n steps, to estimate the time left."""
        self._work = work
        self._steps = steps
        self._epochs = epochs
        self._global_batch = global_batch
        self._workers = workers
        self._overall = _Stopwatch()
        self._recent = _Stopwatch()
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
        """Record that `updates` more optimizer steps have finished, and redraw the progress bar.

        `waiting` and `working` are the seconds spent waiting for data and computing. `loss` is None
        if the device has not returned it yet.
        """
        if loss is not None:
            self._loss = f"loss {loss:.3f}  "
        if self._calls == 1:  # the first call also started workers and compiled
            self._overall = _Stopwatch()
        self._calls += 1
        for watch in (self._recent, self._overall):
            watch.images += updates * self._global_batch
            watch.work += self._work(step) - self._work(step - updates)
            watch.seconds += waiting + working
            watch.waiting += waiting
        is_due = time.monotonic() - self._drawn_at > _REFRESH_SECONDS or step >= self._steps
        if self._bar and is_due:
            self._drawn_at = time.monotonic()
            speed = f"{self._overall.images_per_s:,.1f} images/s  {self._time_left(step)}"
            self._bar.update(f"epoch {epoch}/{self._epochs}", step, self._loss + speed)
        starved = self._overall.data_wait > _STARVED_FRACTION and self._calls > 1
        if starved and self._overall.seconds > _STARVED_AFTER_SECONDS and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{self._overall.data_wait:.0%} of the time goes to waiting for data. If there are "
                f"idle cores, raise DATA.NUM_WORKERS from {self._workers}. Otherwise store smaller "
                "copies of the images on a local disk, or set AUG.AUTO_AUGMENT none."
            )

    def take_speed(self) -> dict[str, float]:
        """Return the images per second and the share of time waiting for data since last called."""
        recent = self._recent
        self._recent = _Stopwatch()
        return {"images_per_s": recent.images_per_s, "data_wait": recent.data_wait}

    def report(self, record: Mapping[str, Any]) -> None:
        """Log one line with a training step's loss, learning rate, gradient norm and speed."""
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
        seconds = round(self._overall.seconds * left / self._overall.work)
        return f"{datetime.timedelta(seconds=seconds)} left"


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


def opening_summary(plan: RunPlan, model: SwinTransformer, more: Mapping[str, str]) -> str:
    """Return the text table of model, device, data and schedule that is logged as a run starts.

    `more` holds extra rows of the table, as a mapping from title to text.
    """
    setup = plan.setup
    data = plan.data
    cfg = setup.cfg
    schedule = plan.schedule
    classes = data.train.classes
    height, width = model.arch.img_size
    kind = cfg.model.type if model.arch.custom_block else f"Swin V{model.arch.version}"
    facts = {
        "model": f"{cfg.model.name} ({kind}, {height} x {width} px)",
        "parameters": f"{sum(parameter.numel() for parameter in model.parameters()):,}",
        "device": _describe_devices(setup),
        "precision": str(setup.precision),
        "kernels": kernels.describe(model.kernels, setup.device.torch_device),
        "data": f"{data.train.source}: {len(data.train):,} training and {len(data.val):,} "
        "validation images",
        "images": cfg.preprocessing.describe(),
        "classes": f"{len(classes):,}: {some_of(classes, 4)}",
        "global batch": setup.layout.describe_batch(),
        "learning rate": f"{schedule.peak:.3g} at its peak ({cfg.train.optimizer.name}, "
        f"{schedule.name}, {counted(cfg.train.epochs, 'epoch')}, "
        f"{counted(schedule.steps, 'update')})",
    }
    if plan.args.model is not None:
        facts["model"] += f", {user_model.described(plan.metadata['run']['model'])}"
        facts["weights"] = f"the model's, from {plan.args.model.origin.weights or 'no file'}"
    if frozen := sum(p.numel() for p in model.parameters() if not p.requires_grad):
        facts["parameters"] += f", of which {frozen:,} frozen"
    if not len(data.val):
        facts["data"] += ", so best.pth is the newest, and nothing is calibrated"
    if not cfg.fixed_precision:
        facts["precision"] += ", chosen for the device"
    if schedule.warmup_steps >= schedule.steps:
        facts["learning rate"] += ", all within the warm-up"
    if cfg.train.probe == "only":
        del facts["global batch"], facts["learning rate"]
    elif crops := plan.objective.describe_crops(plan.augmentation, plan.epoch):
        facts["images"] += f"; {crops}"
    if schedule.curriculum:
        sizes = ", ".join("{} x {}".format(*size) for size in schedule.curriculum.sizes)
        share = schedule.work(schedule.steps) / schedule.steps
        facts["sizes"] = f"{sizes} px in turn, with {share:.0%} of the full size's FLOPs"
    if "transform" in plan.metadata["run"]:
        facts["transform"] = plan.metadata["run"]["transform"]
    if cfg.model.task != DEFAULT_TASK:
        facts["task"] = cfg.model.task
    if not classes:
        del facts["classes"]
    if model.arch.sampled_classes:
        facts["classes"] += f"; {model.arch.sampled_classes:,} in each update"
    if plan.objective.targets == TargetKind.CLASS and cfg.train.balance == "none" and classes:
        facts.update(_imbalance(data.train))
    if cfg.train.distill.teacher:
        facts["teacher"] = f"{cfg.train.distill.teacher}, with weight {cfg.train.distill.weight:g}"
        if cfg.train.distill.weight == 1:
            facts["teacher"] += ", so no label, class weight or `loss` enters the training loss"
    if plan.args.loss is not None:
        facts["loss"] = f"{plan.metadata['run']['loss']}, without MODEL.LABEL_SMOOTHING"
    if limits := describe_export_limits(cfg):
        facts["exports"] = limits
    if data.example:
        facts["example"] = data.example
    facts.update(data.notes, **more)
    return "\n".join(f"{title:<14} {line}" for title, line in facts.items())


def _describe_devices(setup: Setup) -> str:
    layout = setup.layout
    parts = [setup.device.describe()]
    if setup.ranks.world_size > 1:
        parts.append(f"{setup.ranks.world_size} ranks")
    if layout.is_sharded:
        parts.append(f"sharded over {layout.shard_size}")
    elif setup.cfg.train.shard_size:
        parts.append("not sharded, as that takes two ranks")
    if layout.pipelined or setup.device.capabilities.compiles_ahead:
        parts.append(f"blocks per stage {layout.layers}")
    return ", ".join(parts)


def _imbalance(train: Split) -> dict[str, str]:
    """Return {"imbalance": message} for the start-up log if class sizes differ much, else {}."""
    counts = np.bincount(train.labels)
    most, fewest = counts.argmax(), np.where(counts, counts, counts.max()).argmin()
    line = (
        f"{train.classes[most]!r} has {counts[most]:,} images, and {train.classes[fewest]!r} "
        f"{counts[fewest]:,}; TRAIN.BALANCE loss would weigh the classes alike"
    )
    return {"imbalance": line} if counts[most] >= _IMBALANCED * counts[fewest] else {}


def closing_message(
    plan: RunPlan, folder: RunFolder, progress: Progress, signal: int = 0, trained: bool = True
) -> str:
    """Return the final log message, which says why training ended and gives the best score.

    `signal` is the number of the OS signal that stopped the run, or 0. `trained` is False if the
    run had already finished before this command.
    """
    train = plan.setup.cfg.train
    at = f"step {progress.step:,} of {plan.schedule.steps:,}"
    if signal:
        saved = f" and saved {folder.last}" if progress.step else ""
        return f"Stopped by {Signals(signal).name} at {at}{saved}. The same command resumes."
    state = "Stopped" if trained else "The run is already"
    is_early = progress.step < plan.schedule.steps
    if is_early and plan.is_out_of_patience(progress):
        patience = counted(train.patience, "evaluation")
        lines = [f"{state} at {at}, after {patience} without a gain (TRAIN.PATIENCE)."]
    elif is_early:
        lines = [f"{state} at {at}. Without that limit, the same command resumes."]
    elif trained:
        lines = ["Finished." if train.probe == "only" else f"Finished at {at}."]
    else:
        lines = [
            f"This run is already finished, at {at}; nothing was changed. To train longer, add "
            f"--resume {folder.last} and raise TRAIN.EPOCHS. To restart, pass another --tag."
        ]
    if progress.skipped:
        lines.append(f"{progress.skipped:,} updates were skipped as not finite.")
    if progress.best_step and plan.setup.ranks.is_main:
        lines.append(_describe_best(plan, folder, progress))
    return "\n".join(lines)


def _describe_best(plan: RunPlan, folder: RunFolder, progress: Progress) -> str:
    best = {}
    with contextlib.suppress(InputError):  # the score is still known if best.pth is lost
        best = checkpoint.read(folder.best, is_ours=True)
    name = plan.setup.cfg.train.best_metric or next(iter(plan.objective.metrics))
    metric = plan.objective.metrics[name]
    score = metric.show(progress.best_score)
    line = f"The best {metric.title} was {score}, at step {progress.best_step:,}."
    if interval := best.get("intervals", {}).get(name):
        line += " Its 95% interval is {} to {}.".format(*map(metric.show, interval))
    if absent := best.get("absent"):
        line += f" No validation image has {some_of(absent)}."
    return line
