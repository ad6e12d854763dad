"""Builds the learning-rate schedule and the trainer."""

from __future__ import annotations

from typing import Any, Mapping

from yacs.config import CfgNode

from swin.builders import loaders
from swin.builders.setup import Setup
from swin.config import flatten
from swin.config.read import curriculum
from swin.data.split import Split
from swin.data.transforms.augment import Augmentation
from swin.engine.base import Backend
from swin.engine.optim.schedule import Schedule
from swin.engine.parallel.layout import Layout
from swin.training.folder import RunFolder
from swin.training.progress import Progress
from swin.training.trackers import Tracking
from swin.training.trainer import Trainer, TrainerOptions


def build_schedule(cfg: CfgNode, layout: Layout, per_epoch: int) -> Schedule:
    train = cfg.TRAIN
    scheduler = train.LR_SCHEDULER
    scale = layout.lr_scale(train.LR_REFERENCE_BATCH)
    return Schedule(
        name=scheduler.NAME,
        steps=train.EPOCHS * per_epoch,
        peak=train.BASE_LR * scale,
        warmup_steps=int(train.WARMUP_EPOCHS * per_epoch),
        first=train.WARMUP_LR * scale,
        last=train.MIN_LR * scale,
        cosine_after_warmup=scheduler.WARMUP_PREFIX,
        decay_steps=max(1, int(scheduler.DECAY_EPOCHS * per_epoch)),
        milestones=[int(epoch * per_epoch) for epoch in scheduler.MULTISTEPS],
        decay=scheduler.GAMMA if scheduler.NAME == "multistep" else scheduler.DECAY_RATE,
        curriculum=curriculum(cfg, train.EPOCHS * per_epoch),
    )


def build_trainer(
    setup: Setup,
    train: Split,
    val: Split,
    backend: Backend,
    schedule: Schedule,
    folder: RunFolder,
    progress: Progress,
    metadata: Mapping[str, Any],
    augmentation: Augmentation | None = None,
    **options: Any,
) -> Trainer:
    """Build the trainer. `options` are the fields of `TrainerOptions` that are not config keys."""
    cfg = setup.cfg
    objective = backend.objective
    shard = loaders.shard_of(backend, setup.workers)
    return Trainer(
        backend,
        loaders.training_loader(
            cfg, train, shard, setup.layout.global_batch, objective, augmentation
        ),
        loaders.evaluation_loader(cfg, val, shard, objective),
        schedule,
        folder,
        TrainerOptions(
            print_steps=cfg.PRINT_FREQ,
            save_epochs=cfg.SAVE_FREQ,
            save_steps=cfg.TRAIN.SAVE_STEPS,
            save_minutes=cfg.TRAIN.SAVE_MINUTES,
            skips_in_a_row=cfg.TRAIN.MAX_SKIPPED_STEPS,
            max_unreadable=cfg.DATA.MAX_UNREADABLE,
            best_metric=cfg.TRAIN.BEST_METRIC,
            patience=cfg.TRAIN.PATIENCE,
            tracking=Tracking(cfg.TRACKERS, cfg.MODEL.NAME, cfg.TAG, flatten(metadata["config"])),
            **options,
        ),
        progress,
        metadata,
    )
