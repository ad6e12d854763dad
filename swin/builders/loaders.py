"""Config -> loaders."""

from __future__ import annotations

import logging

from yacs.config import CfgNode

from swin.backends.base import Backend
from swin.builders.objectives import build_objective
from swin.builders.pixels import build_augmentation, build_preprocessing
from swin.config import origin_of
from swin.config.read import architecture, drop_schedule
from swin.data.loader import EvaluationLoader, Shard, TrainingLoader
from swin.data.split import Split
from swin.devices.base import Device
from swin.errors import counted
from swin.objectives.base import Objective
from swin.parallel.ranks import Ranks

log = logging.getLogger(__name__)

_CORES_PER_CPU_WORKER, _MOST_WORKERS = 4, 32
_CROWDED = 3  # processes for each core


def worker_count(cfg: CfgNode, device: Device, split: Split, ranks: Ranks) -> int:
    cores = max(1, len(ranks.cpus) // ranks.local_world_size)
    if origin_of(cfg, "DATA.NUM_WORKERS"):
        workers = cfg.DATA.NUM_WORKERS
    elif not device.runs_on_host:
        workers = min(_MOST_WORKERS, max(1, cores - 1))
    elif split.store.decodes:
        # Here a worker takes a core from the model, whose threads then all wait for that one.
        workers = min(cfg.DATA.NUM_WORKERS, (cores - 1) // _CORES_PER_CPU_WORKER)
    else:
        workers = 0
    processes = ranks.local_world_size * (1 + workers)
    if processes > _CROWDED * len(ranks.cpus):
        log.warning(
            f"{processes} processes ({counted(ranks.local_world_size, 'rank')}, each with "
            f"{counted(workers, 'loader worker')}) share {counted(len(ranks.cpus), 'core')}. Ask "
            "for more cores (Slurm: --cpus-per-task), or lower DATA.NUM_WORKERS."
        )
    return workers


def shard_of(backend: Backend, workers: int) -> Shard:
    reads = backend.reads_images
    return Shard(
        backend.dp_rank, backend.dp_size, reads, workers if reads else 0, backend.ranks.cpus
    )


def evaluation_loader(
    cfg: CfgNode, split: Split, shard: Shard, objective: Objective
) -> EvaluationLoader:
    return EvaluationLoader(split, build_preprocessing(cfg), shard, objective.prepare)


def training_loader(
    cfg: CfgNode, split: Split, shard: Shard, global_batch: int, objective: Objective | None = None
) -> TrainingLoader:
    objective = objective or build_objective(cfg)
    return TrainingLoader(
        split,
        build_preprocessing(cfg),
        shard,
        augmentation=build_augmentation(cfg),
        mixing=objective.mixing,
        drop=drop_schedule(cfg),
        depth=architecture(cfg).depth,
        global_batch=global_batch,
        seed=cfg.SEED,
        prepare=objective.prepare,
        sample_weights=objective.sample_weights(split.labels)
        if cfg.TRAIN.BALANCE == "sampler"
        else None,
    )
