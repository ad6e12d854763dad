"""Builds the loaders for training and evaluation."""

from __future__ import annotations

from yacs.config import CfgNode

from swin.builders.objectives import build_objective
from swin.builders.pixels import build_augmentation, build_preprocessing
from swin.config.read import architecture, curriculum, drop_schedule
from swin.data.loader import EvaluationLoader, Shard, TrainingLoader
from swin.data.split import Split
from swin.data.transforms.augment import Augmentation
from swin.engine.base import Backend
from swin.objectives.base import Objective


def shard_of(backend: Backend, workers: int) -> Shard:
    """Return the part of each global batch that this rank loads."""
    reads = backend.reads_images
    return Shard(
        backend.dp_rank, backend.dp_size, reads, workers if reads else 0, backend.ranks.cpus
    )


def evaluation_loader(
    cfg: CfgNode, split: Split, shard: Shard, objective: Objective
) -> EvaluationLoader:
    return EvaluationLoader(split, build_preprocessing(cfg), shard, objective.prepare)


def training_loader(
    cfg: CfgNode,
    split: Split,
    shard: Shard,
    global_batch: int,
    objective: Objective | None = None,
    augmentation: Augmentation | None = None,
) -> TrainingLoader:
    objective = objective or build_objective(cfg)
    balances = cfg.TRAIN.BALANCE == "sampler"
    return TrainingLoader(
        split,
        build_preprocessing(cfg),
        shard,
        augmentation=augmentation or build_augmentation(cfg),
        mixing=objective.mixing,
        drop=drop_schedule(cfg),
        depth=architecture(cfg).depth,
        global_batch=global_batch,
        seed=cfg.SEED,
        prepare=objective.prepare,
        sample_weights=objective.sample_weights(split.labels) if balances else None,
        curriculum=curriculum(cfg, cfg.TRAIN.EPOCHS * (len(split) // global_batch)),
    )
