"""What a run says of itself, before and after."""

from __future__ import annotations

from signal import Signals
from typing import Mapping

from swin.builders.data import Data
from swin.builders.layout import configured_precision
from swin.builders.resolve import Setup
from swin.errors import some_of
from swin.model import SwinTransformer, kernels
from swin.objectives.base import Objective
from swin.optim.schedule import Schedule
from swin.training.folder import RunFolder
from swin.training.progress import Progress


def aligned(facts: Mapping[str, str]) -> str:
    return "\n".join(f"{name:<14} {value}" for name, value in facts.items())


def opening(setup: Setup, model: SwinTransformer, data: Data, schedule: Schedule) -> dict[str, str]:
    cfg, layout, classes = setup.cfg, setup.layout, data.train.classes
    height, width = model.arch.img_size
    facts = {
        "model": f"{cfg.MODEL.NAME} (Swin V{model.arch.version}, {height} x {width} px)",
        "parameters": f"{sum(parameter.numel() for parameter in model.parameters()):,}",
        "device": setup.device.describe(),
        "precision": str(setup.precision),
        "kernels": kernels.describe(model.kernels, setup.device.torch_device),
        "data": f"{data.train.source}: {len(data.train):,} training and {len(data.val):,} "
        "validation images",
        "classes": f"{len(classes):,}: {some_of(classes, 4)}",
        "global batch": layout.describe_batch(),
        "learning rate": f"{schedule.peak:.3g} at its peak ({cfg.TRAIN.OPTIMIZER.NAME}, "
        f"{schedule.name}, {cfg.TRAIN.EPOCHS} epochs, {schedule.steps:,} updates)",
    }
    if frozen := sum(p.numel() for p in model.parameters() if not p.requires_grad):
        facts["parameters"] += f", of which {frozen:,} frozen"
    if setup.ranks.world_size > 1:
        facts["device"] += f", {setup.ranks.world_size} ranks"
    if layout.pipelined or setup.device.capabilities.whole_programs:
        facts["device"] += f", blocks per stage {layout.layers}"
    if not configured_precision(cfg):
        facts["precision"] += ", chosen for the device"
    if cfg.DATA.DATA_PATH and cfg.DATA.DATASET.startswith("imagenet") and cfg.DATA.REDUCED_DECODE:
        facts["data"] += ", large JPEGs decoded at reduced scale"
    if schedule.warmup_steps >= schedule.steps:
        facts["learning rate"] += ", all within the warm-up"
    return facts


def closing(
    folder: RunFolder,
    progress: Progress,
    steps: int,
    objective: Objective,
    signal: int = 0,
    trained: bool = True,
) -> str:
    at = f"step {progress.step:,} of {steps:,}"
    if signal:
        saved = f" and saved {folder.last}" if progress.step else ""
        return f"Stopped by {Signals(signal).name} at {at}{saved}. The same command resumes."
    if progress.step < steps:
        state = "Stopped" if trained else "The run is already"
        lines = [f"{state} at {at}. Without that limit, the same command resumes."]
    elif trained:
        lines = [f"Finished at {at}."]
    else:
        lines = [
            f"This run is already finished, at {at}; nothing was changed. To train longer, add "
            f"--resume {folder.last} and raise TRAIN.EPOCHS. To restart, pass another --tag."
        ]
    if progress.skipped:
        lines.append(f"{progress.skipped:,} updates were skipped as not finite.")
    if progress.best_step:
        metric = next(iter(objective.metrics.values()))
        score = metric.form.format(progress.best_score)
        lines.append(f"The best {metric.title} was {score}, at step {progress.best_step:,}.")
    return "\n".join(lines)
