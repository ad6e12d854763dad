"""Fits a config to a device and its ranks: the layout, the precision and the loader workers."""

from __future__ import annotations

import logging
import multiprocessing

from yacs.config import CfgNode

from swin.builders.setup import Setup
from swin.config import origin_of, with_overrides
from swin.config.load import is_set_later
from swin.config.read import backbone
from swin.config.validate import allows_int16
from swin.data.split import Split
from swin.engine.devices.base import Device
from swin.engine.devices.capabilities import FLOAT, INT16, Precision
from swin.engine.parallel.ranks import Ranks
from swin.errors import InputError, counted
from swin.model.geometry import ceil_div
from swin.resolve.layout import build_layout, configured_precision
from swin.resolve.pixels import check_channels

log = logging.getLogger(__name__)

_CORES_PER_CPU_WORKER = 4
_MOST_WORKERS = 32
_CROWDED = 3  # processes for each core


def resolve(
    cfg: CfgNode,
    device: Device,
    ranks: Ranks,
    *,
    split: Split | None = None,
    pipeline: bool = False,
    training: bool = True,
) -> Setup:
    """Return the setup in which to train or infer, on that split if one is given."""
    if split is not None and cfg.TRAIN.PROBE == "only":  # whose batches are only for inference
        size = max(1, min(cfg.DATA.BATCH_SIZE, len(split) // ranks.world_size))
        cfg = with_overrides(cfg, {"DATA.BATCH_SIZE": size}, "the data")
    layout = build_layout(cfg, device.name, ranks.world_size, pipeline, training)
    precision = choose_precision(cfg, device)
    if split is None:
        return Setup(cfg, device, ranks, layout, precision, workers=0)
    check_channels(cfg, split, training)
    epochs = ceil_div(cfg.TRAIN.MIN_STEPS, max(1, len(split) // layout.global_batch))
    may_add_epochs = training and not is_set_later(cfg, "TRAIN.EPOCHS", "TRAIN.MIN_STEPS")
    if may_add_epochs and epochs > cfg.TRAIN.EPOCHS:
        cfg = with_overrides(cfg, {"TRAIN.EPOCHS": epochs}, "the data")
    return Setup(cfg, device, ranks, layout, precision, _worker_count(cfg, device, split, ranks))


def allows(cfg: CfgNode, precision: Precision) -> bool:
    """Return whether the config's kernels and compilation can run in that precision."""
    return precision != INT16 or allows_int16(cfg)


def choose_precision(cfg: CfgNode, device: Device) -> Precision:
    """Return the configured precision, or else the device's default for this model."""
    precision = configured_precision(cfg)
    if not precision:
        precision = device.default_precision(backbone(cfg).embed_dim)
        precision = precision if allows(cfg, precision) else FLOAT
    if reason := device.lacks(precision):
        offered = [str(p) for p in device.capabilities.precisions if not device.lacks(p)]
        raise InputError(f"PRECISION is {precision}, but {reason}; use {' or '.join(offered)}.")
    return precision


def _worker_count(cfg: CfgNode, device: Device, split: Split, ranks: Ranks) -> int:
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
    if workers and multiprocessing.current_process().daemon:
        log.warning(
            f"Images are loaded without the {counted(workers, 'worker')} of DATA.NUM_WORKERS, as a "
            "daemonic process, such as a worker of multiprocessing.Pool, may start none."
        )
        workers = 0
    processes = ranks.local_world_size * (1 + workers)
    if processes > _CROWDED * len(ranks.cpus):
        log.warning(
            f"{processes} processes ({counted(ranks.local_world_size, 'rank')}, each with "
            f"{counted(workers, 'loader worker')}) share {counted(len(ranks.cpus), 'core')}. Ask "
            "for more cores (Slurm: --cpus-per-task), or lower DATA.NUM_WORKERS."
        )
    return workers
