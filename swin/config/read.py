"""Reads the architecture and the drop schedule out of a config."""

from __future__ import annotations

import functools
from dataclasses import fields, replace
from typing import Any

from yacs.config import CfgNode

from swin.config.defaults import KEYS
from swin.model.architecture import BLOCKS, Architecture, BlockSpec, BlockSpecV2, Experts
from swin.model.drop import DropSchedule
from swin.model.geometry import Size
from swin.model.resolution import Curriculum
from swin.objectives import DEFAULT_TASK, objective_class


def value_of(cfg: CfgNode, key: str) -> Any:
    return functools.reduce(getattr, key.split("."), cfg)


def shape_section(cfg: CfgNode) -> str:
    """Return the section whose keys size the model."""
    return BLOCKS[cfg.MODEL.TYPE].section


def image_size(cfg: CfgNode) -> Size:
    return _height_and_width(cfg.DATA.IMG_SIZE)


def training_sizes(cfg: CfgNode) -> list[Size]:
    """Return TRAIN.IMG_SIZES, which is empty for a run at one size."""
    return [_height_and_width(size) for size in cfg.TRAIN.IMG_SIZES]


def _height_and_width(size: Any) -> Size:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def curriculum(cfg: CfgNode, steps: int) -> Curriculum | None:
    sizes = training_sizes(cfg)
    return Curriculum.of(backbone(cfg), sizes, steps) if sizes else None


def backbone(cfg: CfgNode) -> Architecture:
    """Return the architecture with a linear head, whatever the task."""
    block = BLOCKS[cfg.MODEL.TYPE]
    shape = {key.lower(): _frozen(value) for key, value in value_of(cfg, block.section).items()}
    experts = {
        field.name: shape.pop(field.name) for field in fields(Experts) if field.name in shape
    }
    return Architecture(
        block.version,
        image_size(cfg),
        num_classes=cfg.MODEL.NUM_CLASSES,
        sampled_classes=min(cfg.MODEL.HEAD.SAMPLED_CLASSES, cfg.MODEL.NUM_CLASSES),
        custom_block=None if block in (BlockSpec, BlockSpecV2) else block,
        experts=Experts(**experts),
        stem=cfg.MODEL.STEM,
        always_shift=cfg.MODEL.ALWAYS_SHIFT,
        head_channels=cfg.MODEL.SEG.CHANNELS,
        auxiliary_channels=cfg.MODEL.SEG.AUX_CHANNELS,
        head_norm=cfg.MODEL.SEG.NORM,
        **shape,
    )


def shape_keys(arch: Architecture) -> dict[str, Any]:
    """Return the keys of the architecture's section, from which `backbone` would build it."""
    prefix = f"{arch.block.section}."
    values = {**vars(arch), **vars(arch.experts)}
    found = {key: values[key[len(prefix) :].lower()] for key in KEYS if key.startswith(prefix)}
    return {key: _thawed(value) for key, value in found.items() if value != ()}


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _thawed(value: Any) -> Any:
    return list(map(_thawed, value)) if isinstance(value, tuple) else value


def architecture(cfg: CfgNode) -> Architecture:
    """Return the architecture with the task's head. The default task needs no torch for this."""
    if cfg.MODEL.TASK == DEFAULT_TASK:
        return backbone(cfg)
    return replace(backbone(cfg), head=objective_class(cfg.MODEL.TASK).head)


def drop_schedule(cfg: CfgNode) -> DropSchedule:
    drop = cfg.MODEL.DROP
    return DropSchedule(
        cfg.MODEL.DROP_PATH_RATE,
        drop.SCALE,
        drop.LAYERS,
        drop.UNIT == "block",
        drop.RESCALE,
        with_seeds=bool(backbone(cfg).experts),
    )
