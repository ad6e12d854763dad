"""Config -> a trainer that is ready to run, in a locked run folder."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator

import torch
from yacs.config import CfgNode

from swin import __version__, disk, host
from swin.backends.devices import Device
from swin.backends.ranks import Ranks
from swin.build import backends, data, models, resume
from swin.build.layout import (
    Layout,
    build_layout,
    configured_precision,
    lr_scale,
    sets_own_accumulation,
)
from swin.config import amended, as_plain, dump
from swin.errors import InputError, some_of
from swin.model import SwinTransformer
from swin.spec.devices import Precision
from swin.training.folder import Found, RunFolder
from swin.training.logfile import LogFile
from swin.training.progress import Progress
from swin.training.schedule import Schedule
from swin.training.trainer import Habits, Trainer
from swin.weights.fitting import load_adapted
from swin.weights.opened import open_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Flags:
    """What the command line asks for that is no config key."""

    pipeline: bool = False
    max_steps: int | None = None
    profile: bool = False


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    progress: Progress
    steps: int
    trainer: Trainer | None  # None when there is nothing left to do


def build_schedule(cfg: CfgNode, layout: Layout, steps_per_epoch: int) -> Schedule:
    train, scheduler, scale = cfg.TRAIN, cfg.TRAIN.LR_SCHEDULER, lr_scale(cfg, layout)
    return Schedule(
        scheduler.NAME,
        train.EPOCHS * steps_per_epoch,
        train.BASE_LR * scale,
        int(train.WARMUP_EPOCHS * steps_per_epoch),
        train.WARMUP_LR * scale,
        train.MIN_LR * scale,
        scheduler.WARMUP_PREFIX,
        max(1, int(scheduler.DECAY_EPOCHS * steps_per_epoch)),
        [int(epoch * steps_per_epoch) for epoch in scheduler.MULTISTEPS],
        scheduler.GAMMA if scheduler.NAME == "multistep" else scheduler.DECAY_RATE,
    )


@contextlib.contextmanager
def open_run(cfg: CfgNode, flags: Flags) -> Iterator[Run]:
    """Every refusal comes before the first change to the run folder."""
    ranks = Ranks.from_environment()
    if cfg.MODEL.DEVICE != "auto":
        build_layout(cfg, cfg.MODEL.DEVICE, ranks.count, flags.pipeline)
    device = backends.open_device(cfg.MODEL.DEVICE, ranks)
    build_layout(cfg, device.name, ranks.count, flags.pipeline)
    backends.choose_precision(cfg, device)
    with contextlib.ExitStack() as stack:
        log_file = stack.enter_context(LogFile().listening()) if ranks.leads else None
        stack.enter_context(ranks.joined(device.collectives))
        run = _prepare(cfg, flags, device, ranks, log_file, stack)
        host.release_freed_memory()  # of the checkpoint that was read
        yield run


def _prepare(
    cfg: CfgNode,
    flags: Flags,
    device: Device,
    ranks: Ranks,
    log_file: LogFile | None,
    stack: contextlib.ExitStack,
) -> Run:
    cfg, splits = data.training_data(cfg)
    path = Path(cfg.OUTPUT).expanduser() / cfg.MODEL.NAME / cfg.TAG
    folder = RunFolder(path, cfg.TRAIN.KEEP_CHECKPOINTS)
    ranks.from_leader(lambda: stack.enter_context(folder.locked()))
    found = ranks.from_leader(lambda: resume.find_checkpoint(cfg, folder))

    pretrained = open_weights(cfg.MODEL.PRETRAINED) if cfg.MODEL.PRETRAINED and not found else None
    if pretrained:
        cfg = models.adopted(cfg, models.settings_of(pretrained), pretrained.name)
        data.check_unseen(splits.val, pretrained.checkpoint, pretrained.name)
    elif found and cfg.MODEL.PRETRAINED:
        cfg = models.adopted(
            cfg, models.stored_settings(found.checkpoint["config"]), str(found.path)
        )
    layout = build_layout(cfg, device.name, ranks.count, flags.pipeline)
    precision = backends.choose_precision(cfg, device)
    data.check_channels(cfg, splits.train, training=True)
    workers = data.worker_count(cfg, device.name, splits.train, ranks.local_count)
    resolved = _resolved(cfg, layout, precision, workers)
    about = {
        "config": as_plain(resolved),
        "classes": list(splits.train.classes),
        "run": {
            **splits.identity,
            "device": device.name,
            "global_batch": layout.global_batch,
            "swin_version": __version__,
        },
    }
    state = resume.state_to_resume(cfg, about, layout, found) if found else None
    per_epoch = _steps_per_epoch(splits, layout)
    schedule = build_schedule(cfg, layout, per_epoch)
    progress = Progress(**found.checkpoint["progress"]) if found else Progress()
    is_evaluated = progress.evaluated_step // per_epoch == progress.step // per_epoch
    has_arrived = progress.step >= min(schedule.steps, flags.max_steps or schedule.steps)
    if found and is_evaluated and has_arrived and not found.damaged:
        return Run(folder, progress, schedule.steps, None)

    torch.manual_seed(cfg.SEED)
    model = models.build_model(cfg, device.name)
    summary = _summary(cfg, model, device, ranks, layout, precision, splits, schedule)
    if pretrained:
        source = models.architecture_of(models.settings_of(pretrained), pretrained.name)
        changes = load_adapted(model, splits.train.classes, pretrained, source)
        summary["pretrained"] = f"{pretrained.name} ({pretrained.layout}): {'; '.join(changes)}"
    if found:
        summary["resuming"] = f"{found.path}, after step {progress.step}"
    size, is_deliberate = _checkpoint_bytes(cfg, model), bool(cfg.MODEL.RESUME)
    progress = ranks.from_leader(lambda: _move_in(folder, resolved, found, is_deliberate, size))
    if found and resume.validates_on_other_images(found.checkpoint, about):
        ranks.from_leader(folder.set_best_aside)
        progress.best_step, progress.best_top1 = 0, 0.0
    if log_file:
        log_file.open(folder.log)
    summary["run folder"] = str(folder.path)
    log.info("\n".join(f"{name:<14} {value}" for name, value in summary.items()))

    backend = backends.build_backend(cfg, model, device, ranks, layout, precision)
    stack.callback(backend.close)
    if state:
        backend.load(state)
    share = data.share_of(backend, workers)
    trainer = Trainer(
        backend,
        data.training_loader(cfg, splits.train, share, layout.global_batch),
        data.evaluation_loader(cfg, splits.val, share),
        schedule,
        folder,
        _habits(cfg, flags),
        progress,
        about,
    )
    return Run(folder, progress, schedule.steps, trainer)


def _resolved(cfg: CfgNode, layout: Layout, precision: Precision, workers: int) -> CfgNode:
    """As `--cfg`, it repeats this run."""
    values = {
        "MODEL.DEVICE": layout.device,
        "MODEL.RESUME": "",
        "PRECISION": list(precision),
        "DATA.NUM_WORKERS": workers,
    }
    if layout.device != "ipu" and sets_own_accumulation(cfg):
        values["IPU.NUM_LOCALREPLICA"] = 1
    return amended(cfg, values, "this run")


def _steps_per_epoch(splits: data.Data, layout: Layout) -> int:
    images = len(splits.train)
    if images < layout.global_batch:
        size = max(1, min(layout.micro_batch, images // layout.copies))
        raise InputError(
            f"{splits.train.source} has {images:,} training images, fewer than one global batch of "
            f"{layout.describe_batch()}. Try --batch-size {size} --accumulation-steps 1."
        )
    return images // layout.global_batch


def _checkpoint_bytes(cfg: CfgNode, model: SwinTransformer) -> int:
    slots = (1 if cfg.TRAIN.OPTIMIZER.NAME == "sgd" else 2) + bool(cfg.TRAIN.EMA_DECAY)
    return sum(4 * p.numel() * (1 + slots * p.requires_grad) for p in model.parameters())


def _move_in(
    folder: RunFolder, resolved: CfgNode, found: Found | None, is_deliberate: bool, size: int
) -> Progress:
    folder.tidy(found.damaged if found else ())
    folder.check_space(size)
    if found and is_deliberate:
        folder.take_over(found)
    elif found and not folder.last.exists():
        disk.copy(found.path, folder.last)
    disk.write_text(folder.config, dump(resolved))
    return Progress(**found.checkpoint["progress"]) if found else Progress()


def _habits(cfg: CfgNode, flags: Flags) -> Habits:
    return Habits(
        cfg.PRINT_FREQ,
        cfg.SAVE_FREQ,
        cfg.TRAIN.SAVE_STEPS,
        cfg.TRAIN.SAVE_MINUTES,
        cfg.TRAIN.MAX_SKIPPED_STEPS,
        cfg.DATA.MAX_UNREADABLE,
        flags.max_steps,
        flags.profile,
    )


def _summary(
    cfg: CfgNode,
    model: SwinTransformer,
    device: Device,
    ranks: Ranks,
    layout: Layout,
    precision: Precision,
    splits: data.Data,
    schedule: Schedule,
) -> dict[str, str]:
    total = sum(parameter.numel() for parameter in model.parameters())
    frozen = sum(p.numel() for p in model.parameters() if not p.requires_grad)
    height, width = model.arch.img_size
    place = device.describe() + f", {ranks.count} ranks" * (ranks.count > 1)
    if layout.pipelined or layout.device == "ipu":
        place += f", blocks per stage {layout.layers}"
    decodes = cfg.DATA.DATASET.startswith("imagenet") and cfg.DATA.REDUCED_DECODE
    classes = splits.train.classes
    return {
        "model": f"{cfg.MODEL.NAME} (Swin V{model.arch.version}, {height} x {width} px)",
        "parameters": f"{total:,}" + f", of which {frozen:,} frozen" * bool(frozen),
        "device": place,
        "precision": str(precision) + ", chosen for the device" * (not configured_precision(cfg)),
        "kernels": backends.describe_kernels(model),
        "data": f"{splits.train.source}: {len(splits.train):,} training and {len(splits.val):,} "
        f"validation images{', large JPEGs decoded at reduced scale' * decodes}",
        "classes": f"{len(classes):,}: {some_of(classes, 4)}",
        "global batch": layout.describe_batch(),
        "learning rate": f"{schedule.peak:.3g} at its peak ({cfg.TRAIN.OPTIMIZER.NAME}, "
        f"{schedule.name}, {cfg.TRAIN.EPOCHS} epochs, {schedule.steps:,} updates"
        + (", all within the warm-up)" if schedule.warmup_steps >= schedule.steps else ")"),
    }
