"""Fits a config to a device and its ranks: the precision, the epochs and the loader workers."""

from __future__ import annotations

import logging
import multiprocessing
from dataclasses import dataclass
from typing import Sequence

from swin.config import Config, needs
from swin.data.split import Split
from swin.engine.devices.base import FLOAT, INT16, Device, Precision
from swin.engine.parallel import Layout
from swin.engine.parallel.ranks import Ranks
from swin.errors import InputError, counted
from swin.model.geometry import ceil_div
from swin.run.resolve.layout import build_layout
from swin.run.resolve.pixels import check_channels

log = logging.getLogger(__name__)

_CORES_PER_CPU_WORKER = 4
_MOST_WORKERS = 32
_MOST_PROCESSES_PER_CORE = 3


@dataclass(frozen=True)
class Setup:
    """A final config, with the device, parallel layout and precision chosen for it."""

    cfg: Config
    device: Device
    ranks: Ranks
    layout: Layout
    precision: Precision
    workers: int  # loader processes on each rank

    @property
    def holds_weights(self) -> bool:
        """Whether this rank loads the full weights. In sharded training, only rank 0 does."""
        return self.ranks.is_main or not self.layout.is_sharded


def resolve_setup(
    cfg: Config,
    device: Device,
    ranks: Ranks,
    *,
    split: Split | None = None,
    features: Sequence[needs.Feature] = (),
    training: bool = True,
) -> Setup:
    """Choose the parallel layout, precision and loader workers, and return them as a `Setup`.

    `split` is the data to run on, which can change the epochs and batch size. `features` are
    options that the command turns on outside the config, such as `needs.PIPELINE`.
    """
    if split is not None and cfg.train.probe == "only":  # whose batches are only for inference
        size = max(1, min(cfg.data.batch_size, len(split) // ranks.world_size))
        cfg = cfg.with_values({"DATA.BATCH_SIZE": size}, "the data")
    layout = build_layout(cfg, device.name, ranks.world_size, features, training)
    precision = choose_precision(cfg, device)
    if split is None:
        return Setup(cfg, device, ranks, layout, precision, workers=0)
    check_channels(cfg, split, training)
    epochs = ceil_div(cfg.train.min_steps, max(1, len(split) // layout.global_batch))
    may_add_epochs = training and not cfg.is_set_later("TRAIN.EPOCHS", "TRAIN.MIN_STEPS")
    if may_add_epochs and epochs > cfg.train.epochs:
        cfg = cfg.with_values({"TRAIN.EPOCHS": epochs}, "the data")
    return Setup(cfg, device, ranks, layout, precision, _worker_count(cfg, device, split, ranks))


def can_run(cfg: Config, device: Device, precision: Precision) -> bool:
    """Return whether the device, and the config's choice of kernels, can run in that precision."""
    has_kernels = not any("cpu_kernels" in feature.lacks for feature in needs.features_of(cfg))
    return not device.lacks(precision) and (precision != INT16 or has_kernels)


def choose_precision(cfg: Config, device: Device) -> Precision:
    """Return the configured precision, or else the device's default for this model."""
    precision = cfg.fixed_precision
    if not precision:
        precision = device.default_precision(cfg.backbone.embed_dim)
        precision = precision if can_run(cfg, device, precision) else FLOAT
    if reason := device.lacks(precision):
        offered = [str(p) for p in device.capabilities.precisions if not device.lacks(p)]
        raise InputError(f"PRECISION is {precision}, but {reason}; use {' or '.join(offered)}.")
    return precision


def _worker_count(cfg: Config, device: Device, split: Split, ranks: Ranks) -> int:
    cores = max(1, len(ranks.cpus) // ranks.local_world_size)
    if cfg.origin("DATA.NUM_WORKERS"):
        workers = cfg.data.num_workers
    elif not device.runs_on_host:
        workers = min(_MOST_WORKERS, max(1, cores - 1))
    elif split.store.decodes:
        # Here a worker takes a core from the model, whose threads then all wait for that one.
        workers = min(cfg.data.num_workers, (cores - 1) // _CORES_PER_CPU_WORKER)
    else:
        workers = 0
    if workers and multiprocessing.current_process().daemon:
        log.warning(
            f"Images are loaded without the {counted(workers, 'worker')} of DATA.NUM_WORKERS, as a "
            "daemonic process, such as a worker of multiprocessing.Pool, may start none."
        )
        workers = 0
    processes = ranks.local_world_size * (1 + workers)
    if processes > _MOST_PROCESSES_PER_CORE * len(ranks.cpus):
        log.warning(
            f"{processes} processes ({counted(ranks.local_world_size, 'rank')}, each with "
            f"{counted(workers, 'loader worker')}) share {counted(len(ranks.cpus), 'core')}. Ask "
            "for more cores (Slurm: --cpus-per-task), or lower DATA.NUM_WORKERS."
        )
    return workers
