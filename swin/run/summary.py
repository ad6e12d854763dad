"""Writes the summary that a run logs as it starts, and the message with which it ends."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from signal import Signals
from typing import Mapping

import numpy as np

from swin import kernels
from swin.config import Config
from swin.data.spec import TargetKind
from swin.data.split import Split
from swin.engine.optim import Schedule
from swin.engine.parallel.ranks import Ranks
from swin.errors import InputError, counted, some_of
from swin.formats import checkpoint
from swin.model import SwinTransformer
from swin.objectives import DEFAULT_TASK
from swin.objectives.base import Objective
from swin.run.folder import Progress, RunFolder
from swin.run.resolve import user_model
from swin.run.resolve.pixels import describe_export_limits
from swin.run.resolve.plan import RunPlan

_IMBALANCED = 5  # images of the commonest class for each one of the rarest
_NAMES_TRIED = 1000


def aligned(facts: Mapping[str, str]) -> str:
    """Format the summary's titles and lines as two columns."""
    return "\n".join(f"{name:<14} {value}" for name, value in facts.items())


def opening(plan: RunPlan, model: SwinTransformer, schedule: Schedule) -> dict[str, str]:
    """Return the lines of the run's opening summary, by their titles."""
    setup = plan.setup
    data = plan.data
    cfg = setup.cfg
    layout = setup.layout
    classes = data.train.classes
    height, width = model.arch.img_size
    kind = cfg.model.type if model.arch.custom_block else f"Swin V{model.arch.version}"
    facts = {
        "model": f"{cfg.model.name} ({kind}, {height} x {width} px)",
        "parameters": f"{sum(parameter.numel() for parameter in model.parameters()):,}",
        "device": setup.device.describe(),
        "precision": str(setup.precision),
        "kernels": kernels.describe(model.kernels, setup.device.torch_device),
        "data": f"{data.train.source}: {len(data.train):,} training and {len(data.val):,} "
        "validation images",
        "images": cfg.preprocessing.describe(),
        "classes": f"{len(classes):,}: {some_of(classes, 4)}",
        "global batch": layout.describe_batch(),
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
    if setup.ranks.world_size > 1:
        facts["device"] += f", {setup.ranks.world_size} ranks"
    if layout.is_sharded:
        facts["device"] += f", sharded over {layout.shard_size}"
    elif cfg.train.shard_size:
        facts["device"] += ", not sharded, as that takes two ranks"
    if layout.pipelined or setup.device.capabilities.compiles_ahead:
        facts["device"] += f", blocks per stage {layout.layers}"
    if not cfg.fixed_precision:
        facts["precision"] += ", chosen for the device"
    if cfg.data.reduced_decode and plan.augmentation.crops and _has_jpegs(data.train):
        facts["data"] += ", large JPEGs decoded at reduced scale"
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
    if plan.args.loss is not None:
        facts["loss"] = f"{plan.metadata['run']['loss']}, without MODEL.LABEL_SMOOTHING"
    if limits := describe_export_limits(cfg):
        facts["exports"] = limits
    if data.example:
        facts["example"] = data.example
    return {**facts, **data.notes}


def _has_jpegs(split: Split) -> bool:
    indices = range(0, len(split), max(1, len(split) // _NAMES_TRIED))
    return any(split.location(index).lower().endswith((".jpg", ".jpeg")) for index in indices)


def _imbalance(train: Split) -> dict[str, str]:
    """Return the summary's line on the sizes of the classes, if they are far apart."""
    counts = np.bincount(train.labels)
    most, fewest = counts.argmax(), np.where(counts, counts, counts.max()).argmin()
    line = (
        f"{train.classes[most]!r} has {counts[most]:,} images, and {train.classes[fewest]!r} "
        f"{counts[fewest]:,}; TRAIN.BALANCE loss would weigh the classes alike"
    )
    return {"imbalance": line} if counts[most] >= _IMBALANCED * counts[fewest] else {}


@dataclass(frozen=True)
class Ending:
    """Knows when a run has nothing left to do, and what to tell its user then."""

    cfg: Config
    folder: RunFolder
    objective: Objective
    steps: int
    period: int  # updates between evaluations

    def leaves_nothing_to_do(self, progress: Progress, max_steps: int | None) -> bool:
        """Return whether the run has reached its end or its patience, and has been evaluated."""
        has_arrived = progress.step >= min(self.steps, max_steps or self.steps)
        is_evaluated = not progress.awaits_evaluation(self.period, self.steps)
        return is_evaluated and (has_arrived or self._is_stale(progress))

    def _is_stale(self, progress: Progress) -> bool:
        return 0 < self.cfg.train.patience <= progress.evaluations_without_gain(self.period)

    def final_message(self, progress: Progress, signal: int = 0, trained: bool = True) -> str:
        """Return why the run ended, and its best score. `trained` is False if it was over."""
        at = f"step {progress.step:,} of {self.steps:,}"
        last = self.folder.last
        if signal:
            saved = f" and saved {last}" if progress.step else ""
            return f"Stopped by {Signals(signal).name} at {at}{saved}. The same command resumes."
        state = "Stopped" if trained else "The run is already"
        if progress.step < self.steps and self._is_stale(progress):
            patience = counted(self.cfg.train.patience, "evaluation")
            lines = [f"{state} at {at}, after {patience} without a gain (TRAIN.PATIENCE)."]
        elif progress.step < self.steps:
            lines = [f"{state} at {at}. Without that limit, the same command resumes."]
        elif trained:
            lines = ["Finished." if self.cfg.train.probe == "only" else f"Finished at {at}."]
        else:
            lines = [
                f"This run is already finished, at {at}; nothing was changed. To train longer, add "
                f"--resume {last} and raise TRAIN.EPOCHS. To restart, pass another --tag."
            ]
        if progress.skipped:
            lines.append(f"{progress.skipped:,} updates were skipped as not finite.")
        if progress.best_step and Ranks.from_environment().is_main:
            lines.append(self._describe_best(progress))
        return "\n".join(lines)

    def _describe_best(self, progress: Progress) -> str:
        best = {}
        with contextlib.suppress(InputError):  # the score is still known if best.pth is lost
            best = checkpoint.read(self.folder.best, is_ours=True)
        name = self.cfg.train.best_metric or next(iter(self.objective.metrics))
        metric = self.objective.metrics[name]
        score = metric.show(progress.best_score)
        line = f"The best {metric.title} was {score}, at step {progress.best_step:,}."
        if interval := best.get("intervals", {}).get(name):
            line += " Its 95% interval is {} to {}.".format(*map(metric.show, interval))
        if absent := best.get("absent"):
            line += f" No validation image has {some_of(absent)}."
        return line
