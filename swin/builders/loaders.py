"""Config -> preprocessing, augmentation and loaders."""

from __future__ import annotations

from yacs.config import CfgNode

from swin import host
from swin.backends.base import Backend
from swin.builders.objectives import build_objective
from swin.config import origin_of
from swin.config.read import architecture, drop_schedule, image_size, shape_section
from swin.data.augment import Augmentation
from swin.data.decode import MODES
from swin.data.loader import EvaluationLoader, Shard, TrainingLoader
from swin.data.preprocess import LARGEST_UNCROPPED, Preprocessing
from swin.data.split import Split
from swin.data.stores import Encoded, Items, Noise
from swin.devices.base import Device
from swin.errors import InputError
from swin.objectives.base import Objective

_CORES_PER_CPU_WORKER = 4


def build_preprocessing(cfg: CfgNode) -> Preprocessing:
    size, channels = image_size(cfg), architecture(cfg).in_chans

    def per_channel(values: list[float]) -> tuple[float, ...]:
        return tuple(values) if len(values) == channels else (sum(values) / len(values),) * channels

    crops = cfg.TEST.CROP and max(size) > LARGEST_UNCROPPED
    return Preprocessing(
        size,
        channels,
        mean=per_channel(cfg.DATA.MEAN),
        std=per_channel(cfg.DATA.STD),
        interpolation=cfg.DATA.INTERPOLATION,
        crop_pct=cfg.TEST.CROP_PCT if crops else None,
        exif_rotate=cfg.DATA.EXIF_ROTATE,
        max_pixels=cfg.DATA.MAX_PIXELS,
    )


def check_channels(cfg: CfgNode, split: Split | None = None, training: bool = False) -> None:
    channels, key = architecture(cfg).in_chans, f"{shape_section(cfg)}.IN_CHANS"
    if split is not None and isinstance(split.store, Noise):
        return
    if channels not in MODES:
        raise InputError(f"{key} is {channels}, but image files have 1 to 4 channels.")
    if training and channels in (2, 4) and _augmentation(cfg).recolours:
        raise InputError(
            f"{key} is {channels}, but colour augmentation needs 1 or 3 channels. "
            "Set AUG.AUTO_AUGMENT none and AUG.COLOR_JITTER 0."
        )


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
        augmentation=_augmentation(cfg),
        mixing=objective.mixing,
        drop=drop_schedule(cfg),
        depth=architecture(cfg).depth,
        global_batch=global_batch,
        seed=cfg.SEED,
        prepare=objective.prepare,
    )


def _augmentation(cfg: CfgNode) -> Augmentation:
    return Augmentation(
        crop_scale=cfg.AUG.CROP_SCALE,
        crop_ratio=cfg.AUG.CROP_RATIO,
        shift=cfg.AUG.SHIFT,
        hflip=cfg.AUG.HFLIP,
        policy=cfg.AUG.AUTO_AUGMENT,
        colour_jitter=cfg.AUG.COLOR_JITTER,
        erase_chance=cfg.AUG.REPROB,
        erase_mode=cfg.AUG.REMODE,
        erase_count=cfg.AUG.RECOUNT,
        reduced_decode=cfg.DATA.REDUCED_DECODE,
    )
