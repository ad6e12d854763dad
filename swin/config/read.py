"""The torch-free values that a config describes: the architecture and the drop schedule."""

from __future__ import annotations

from typing import Any

from yacs.config import CfgNode

from swin.architecture.drop import DropSchedule
from swin.architecture.shape import Architecture, Size


def shape_section(cfg: CfgNode) -> str:
    return f"MODEL.{cfg.MODEL.TYPE.upper()}"


def image_size(cfg: CfgNode) -> Size:
    size = cfg.DATA.IMG_SIZE
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def architecture(cfg: CfgNode) -> Architecture:
    shape: dict[str, Any] = {
        key.lower(): tuple(value) if isinstance(value, list) else value
        for key, value in cfg.MODEL[cfg.MODEL.TYPE.upper()].items()
    }
    version = 2 if cfg.MODEL.TYPE == "swinv2" else 1
    return Architecture(
        version,
        image_size(cfg),
        num_classes=cfg.MODEL.NUM_CLASSES,
        sampled_classes=min(cfg.MODEL.HEAD.SAMPLED_CLASSES, cfg.MODEL.NUM_CLASSES),
        reconstructs=cfg.MODEL.TASK == "simmim",
        **shape,
    )


def drop_schedule(cfg: CfgNode) -> DropSchedule:
    drop = cfg.MODEL.DROP
    return DropSchedule(
        cfg.MODEL.DROP_PATH_RATE, drop.SCALE, drop.LAYERS, drop.UNIT == "block", drop.RESCALE
    )
