"""Config -> schedule and trainer."""

from __future__ import annotations

from typing import Any, Mapping

from yacs.config import CfgNode

from swin.architecture.shape import ceil_div
from swin.backends.base import Backend
from swin.builders import loaders
from swin.data.split import Split
from swin.errors import InputError
from swin.optim.schedule import Schedule
from swin.resolve.data import Data
from swin.resolve.layout import Layout, lr_scale
from swin.resolve.setup import Setup
from swin.training.folder import RunFolder
from swin.training.progress import Progress
from swin.training.trainer import Trainer, TrainerOptions


def steps_per_epoch(train: Split, layout: Layout) -> int:
    if len(train) < layout.global_batch:
        size = max(1, min(layout.micro_batch, len(train) // layout.dp_size))
        raise InputError(
            f"{train.source} has {len(train):,} training images, fewer than one global batch of "
            f"{layout.describe_batch()}. Try --batch-size {size} --accumulation-steps 1."
        )
    return len(train) // layout.global_batch


def evaluation_epochs(cfg: CfgNode, data: Data) -> int:
    """An image costs a third as much to evaluate as to learn, so 0 gives at most a sixth more."""
    return cfg.TRAIN.EVAL_FREQ or ceil_div(2 * len(data.val), len(data.train))


def build_schedule(cfg: CfgNode, layout: Layout, per_epoch: int) -> Schedule:
    train, scheduler, scale = cfg.TRAIN, cfg.TRAIN.LR_SCHEDULER, lr_scale(cfg, layout)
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
    )


def build_trainer(
    setup: Setup,
    data: Data,
    backend: Backend,
    schedule: Schedule,
    folder: RunFolder,
    progress: Progress,
    metadata: Mapping[str, Any],
    **options: Any,
) -> Trainer:
    """`options` are those of `TrainerOptions` that are no config keys."""
    cfg, objective = setup.cfg, backend.objective
    shard = loaders.shard_of(backend, setup.workers)
    return Trainer(
        backend,
        loaders.training_loader(cfg, data.train, shard, setup.layout.global_batch, objective),
        loaders.evaluation_loader(cfg, data.val, shard, objective),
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
            eval_epochs=evaluation_epochs(cfg, data),
            **options,
        ),
        progress,
        metadata,
    )
