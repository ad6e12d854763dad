"""Config -> loaders."""

from __future__ import annotations

from yacs.config import CfgNode

from swin import host
from swin.backends.base import Backend
from swin.builders.objectives import build_objective
from swin.builders.pixels import build_augmentation, build_preprocessing
from swin.config import origin_of
from swin.config.read import architecture, drop_schedule
from swin.data.loader import EvaluationLoader, Shard, TrainingLoader
from swin.data.split import Split
from swin.data.stores import Encoded, Items
from swin.devices.base import Device
from swin.objectives.base import Objective

_CORES_PER_CPU_WORKER = 4


def worker_count(cfg: CfgNode, device: Device, split: Split, ranks_on_node: int) -> int:
    if origin_of(cfg, "DATA.NUM_WORKERS"):
        return cfg.DATA.NUM_WORKERS
    cores = max(1, host.cores() // ranks_on_node)
    if not device.runs_on_host:
        return min(cfg.DATA.NUM_WORKERS, max(1, cores - 1))
    # Here a worker takes a core from the model, whose threads then all wait for that one.
    decodes = isinstance(split.store, (Encoded, Items))
    return min(cfg.DATA.NUM_WORKERS, (cores - 1) // _CORES_PER_CPU_WORKER) if decodes else 0


def shard_of(backend: Backend, workers: int) -> Shard:
    reads = backend.reads_images
    return Shard(backend.dp_rank, backend.dp_size, reads, workers if reads else 0)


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
    )
