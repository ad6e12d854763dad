"""The one step that settles a config, from the weights, the data and the device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, NamedTuple

from yacs.config import CfgNode

from swin.architecture.shape import ceil_div
from swin.builders import loaders, models
from swin.config import with_overrides
from swin.config.load import is_set_later
from swin.config.read import architecture
from swin.config.validate import allows_int16
from swin.data.split import Split
from swin.devices.base import Device
from swin.devices.capabilities import FLOAT, INT16, Precision
from swin.errors import InputError
from swin.parallel.ranks import Ranks
from swin.resolve import pixels
from swin.resolve.layout import Layout, build_layout, configured_precision, sets_own_accumulation


class Origin(NamedTuple):
    """The weights that a run starts from, as far as they decide its config."""

    name: str
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Setup:
    cfg: CfgNode
    device: Device
    ranks: Ranks
    layout: Layout
    precision: Precision
    workers: int

    def as_config(self) -> CfgNode:
        """As `--cfg`, it repeats this run."""
        values = {
            "MODEL.DEVICE": self.device.name,
            "MODEL.RESUME": "",
            "PRECISION": list(self.precision),
            "DATA.NUM_WORKERS": self.workers,
        }
        if sets_own_accumulation(self.cfg) and not self.device.capabilities.compiles_ahead:
            values["IPU.NUM_LOCALREPLICA"] = 1
        return with_overrides(self.cfg, values, "this run")


def resolve(
    cfg: CfgNode,
    device: Device,
    ranks: Ranks,
    *,
    origin: Origin | None = None,
    split: Split | None = None,
    pipeline: bool = False,
    training: bool = True,
) -> Setup:
    if origin:
        cfg = models.with_weights_settings(cfg, origin.settings, origin.name)
    if split is not None and cfg.TRAIN.PROBE == "only":  # whose batches are only for inference
        size = max(1, min(cfg.DATA.BATCH_SIZE, len(split) // ranks.world_size))
        cfg = with_overrides(cfg, {"DATA.BATCH_SIZE": size}, "the data")
    layout = build_layout(cfg, device.name, ranks.world_size, pipeline, training)
    precision, workers = choose_precision(cfg, device), 0
    if split is not None:
        pixels.check_channels(cfg, split, training)
        workers = loaders.worker_count(cfg, device, split, ranks)
        if training:
            cfg = _fitted_to_size(cfg, len(split) // layout.global_batch)
    return Setup(cfg, device, ranks, layout, precision, workers)


def _fitted_to_size(cfg: CfgNode, steps_per_epoch: int) -> CfgNode:
    epochs = ceil_div(cfg.TRAIN.MIN_STEPS, max(1, steps_per_epoch))
    if epochs <= cfg.TRAIN.EPOCHS or is_set_later(cfg, "TRAIN.EPOCHS", "TRAIN.MIN_STEPS"):
        return cfg
    return with_overrides(cfg, {"TRAIN.EPOCHS": epochs}, "the data")


def allows(cfg: CfgNode, precision: Precision) -> bool:
    return precision != INT16 or allows_int16(cfg)


def choose_precision(cfg: CfgNode, device: Device) -> Precision:
    precision = configured_precision(cfg)
    if not precision:
        precision = device.default_precision(architecture(cfg).embed_dim)
        precision = precision if allows(cfg, precision) else FLOAT
    if reason := device.lacks(precision):
        offered = [str(p) for p in device.capabilities.precisions if not device.lacks(p)]
        raise InputError(f"PRECISION is {precision}, but {reason}; use {' or '.join(offered)}.")
    return precision
