"""Shrinks a config to a few cheap updates, for the rehearsal and for `swin check`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from yacs.config import CfgNode

from swin.builders.objectives import target_kind
from swin.config import with_overrides
from swin.config.load import COMMAND_LINE
from swin.config.read import backbone
from swin.data.split import Split
from swin.data.target_kind import TargetKind
from swin.engine.devices.capabilities import CAPABILITIES, Precision
from swin.resolve.layout import build_layout, fewest_micro_batches

UPDATES = 3
_LARGEST_MICRO_BATCH = 4
# With its usual epsilon, Adam turns the rounding of a gradient near zero into a whole step.
_EPS = 1e-2
_LOSS_SCALE = 128  # low enough that no update is lost to the scaler's search


def shrunk(cfg: CfgNode, device: str, pipelined: bool = False) -> CfgNode:
    """Return the same model and pipeline split, with the smallest global batch that will do."""
    stages = len(build_layout(unsharded(cfg), device, training=False).stages)
    has_pipeline = pipelined or CAPABILITIES[device].compiles_ahead
    values = {
        "DATA.BATCH_SIZE": min(cfg.DATA.BATCH_SIZE, _LARGEST_MICRO_BATCH),
        "IPU.NUM_LOCALREPLICA": 1,
        "IPU.DEVICE_ITERATIONS": 1,
        "TRAIN.ACCUMULATION_STEPS": fewest_micro_batches(device, stages) if has_pipeline else 1,
        "TRAIN.PROBE": "none",
        "TRAIN.BALANCE": "none",
    }
    experts = backbone(cfg).experts
    if experts and experts.group_size > 1:
        values["DATA.BATCH_SIZE"] = experts.group_size
    return with_overrides(cfg, values, COMMAND_LINE)


def unsharded(cfg: CfgNode) -> CfgNode:
    return with_overrides(cfg, {"TRAIN.SHARD_SIZE": 0}, COMMAND_LINE)


def on_the_cpu(cfg: CfgNode) -> CfgNode:
    return with_overrides(cfg, {"MODEL.DEVICE": "cpu", "PRECISION": "float"}, "the rehearsal")


def comparable_pair(cfg: CfgNode, device: str, precision: Precision) -> tuple[CfgNode, CfgNode]:
    """Return a shrunk config without device-specific randomness, and its float32 reference."""
    cfg = unsharded(cfg)  # one process runs both
    comparable = {
        "MODEL.DROP_RATE": 0,  # each device has its own random numbers
        "TRAIN.EMA_DECAY": 0,
        "MODEL.HEAD.SAMPLED_CLASSES": 0,  # its outputs are ranks, which rounding may swap
        "TRAIN.OPTIMIZER.EPS": _EPS,
        "TRAIN.LOSS_SCALING": _LOSS_SCALE if precision.compute == "half" else None,
        "IPU.STOCHASTIC_ROUNDING": False,
    }
    if backbone(cfg).experts:  # each unit is compared on its own, without seeds or whole groups
        quiet = {
            "GATE_NOISE": 0,
            "IS_GSHARD_LOSS": True,
            "MOE_DROP": 0,
            "CAPACITY_FACTOR": 0,
            "GROUP_SIZE": 1,
        }
        comparable.update({f"MODEL.SWIN_MOE.{key}": value for key, value in quiet.items()})
    cfg = with_overrides(shrunk(cfg, device), comparable, COMMAND_LINE)
    plain = {"MODEL.KERNELS": "plain", "PRECISION": "float", "TRAIN.COMPILE": False}
    return cfg, with_overrides(cfg, plain, COMMAND_LINE)


def with_made_up_targets(cfg: CfgNode, split: Split) -> Split:
    """Turn the split's classes into targets of the kind and the number that the config needs."""
    labels = split.labels % cfg.MODEL.NUM_CLASSES
    if target_kind(cfg) in (TargetKind.TAGS, TargetKind.NUMBERS):
        labels = (labels[:, None] == np.arange(cfg.MODEL.NUM_CLASSES)).astype(np.float32)
    return replace(split, labels=labels)
