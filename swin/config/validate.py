"""Rules that span several keys. Those that depend on the device are in `swin.resolve.layout`."""

from __future__ import annotations

import functools
from typing import Any, Iterator, Mapping, Tuple

from yacs.config import CfgNode

from swin.architecture.drop import select_blocks
from swin.config.defaults import KEYS
from swin.config.read import architecture, shape_section

# The key at fault, the rest of the sentence, and the other keys that the rule read.
Conflict = Tuple[str, str, Tuple[str, ...]]

_ONLY_FOR = {
    "MODEL.HEAD.SAMPLED_CLASSES": ("classification",),
    "TRAIN.DISTILL.TEACHER": ("classification",),
    "TRAIN.BALANCE": ("classification", "multilabel"),
    "TRAIN.PROBE": ("classification", "multilabel", "regression"),
}


def conflicts(cfg: CfgNode, origins: Mapping[str, str]) -> Iterator[Conflict]:
    section = shape_section(cfg)
    shape_keys = ("MODEL.TYPE", *(key for key in KEYS if key.startswith(f"{section}.")))
    for key, problem in _model(cfg, section, origins):
        yield key, problem, shape_keys
    yield from _training(cfg)
    for key, problem in _task(cfg):
        yield key, problem, ("MODEL.TASK",)


def _model(cfg: CfgNode, section: str, origins: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    arch = architecture(cfg)
    stages = len(arch.depths)
    if not 1 <= stages <= 8:
        yield f"{section}.DEPTHS", f"has {stages} stages; it must have 1 to 8."
        return
    per_stage = f"but DEPTHS has {stages} stages; give one entry for each."
    if len(arch.num_heads) != stages:
        yield f"{section}.NUM_HEADS", f"is {list(arch.num_heads)}, {per_stage}"
    for index, stage in enumerate(arch.stages):
        if stage.dim % stage.heads:
            yield (
                f"{section}.NUM_HEADS",
                (
                    f"gives stage {index} {stage.heads} heads; "
                    f"they must divide its width, {stage.dim}."
                ),
            )
            break
    if arch.hidden_dim(arch.embed_dim) < 1:
        yield f"{section}.MLP_RATIO", f"is {arch.mlp_ratio}, which leaves the MLP no width."
    windows = arch.pretrained_window_sizes
    if any(windows) and len(windows) != stages:
        yield f"{section}.PRETRAINED_WINDOW_SIZES", f"is {list(windows)}, {per_stage}"
    if arch.patch_size > min(arch.img_size):
        yield "DATA.IMG_SIZE", f"is {cfg.DATA.IMG_SIZE}, less than one patch of {arch.patch_size}."
    if stages < cfg.MODEL.FREEZE_STAGES:
        yield "MODEL.FREEZE_STAGES", f"is {cfg.MODEL.FREEZE_STAGES}; the model has {stages} stages."
    try:
        select_blocks(cfg.MODEL.DROP.LAYERS, arch.depth)
    except ValueError as expected:
        yield "MODEL.DROP.LAYERS", f"is {cfg.MODEL.DROP.LAYERS!r}; it must be {expected}."
    for name in ("MEAN", "STD"):
        values = cfg.DATA[name]
        if len(values) not in (1, arch.in_chans) and values != KEYS[f"DATA.{name}"].default:
            yield (
                f"DATA.{name}",
                (f"has {len(values)} values; give one, or one per channel ({arch.in_chans})."),
            )

    # The other version's keys may come from a BASE file, but a later source means them to count.
    other = "SWIN" if arch.version == 2 else "SWINV2"
    order = list(dict.fromkeys(origins.values()))
    type_set_at = order.index(origins["MODEL.TYPE"]) if "MODEL.TYPE" in origins else 0
    for name, value in cfg.MODEL[other].items():
        key = f"MODEL.{other}.{name}"
        if value != KEYS[key].default and order.index(origins[key]) >= type_set_at:
            yield key, f"has no effect, as MODEL.TYPE is {cfg.MODEL.TYPE}; set {section}.{name}."


def _task(cfg: CfgNode) -> Iterator[tuple[str, str]]:
    task, train, values = cfg.MODEL.TASK, cfg.TRAIN, _chosen(cfg)
    for key, tasks in _ONLY_FOR.items():
        if values[key] != KEYS[key].default and task not in tasks:
            yield (
                key,
                f"is {values[key]!r}, but MODEL.TASK is {task}; it is for {' and '.join(tasks)}.",
            )
    if cfg.MODEL.HEAD.SAMPLED_CLASSES:
        for key in ("TRAIN.PROBE", "TRAIN.DISTILL.TEACHER"):
            if values[key] != KEYS[key].default:
                yield (
                    key,
                    f"cannot go with MODEL.HEAD.SAMPLED_CLASSES; make it {KEYS[key].default!r}.",
                )
        if train.OPTIMIZER.NAME not in ("adamw", "sgd"):
            yield (
                "TRAIN.OPTIMIZER.NAME",
                f"is {train.OPTIMIZER.NAME}; MODEL.HEAD.SAMPLED_CLASSES needs adamw or sgd.",
            )
    if train.PROBE == "only" and train.DISTILL.TEACHER:
        yield (
            "TRAIN.DISTILL.TEACHER",
            "has no effect, as TRAIN.PROBE only makes no updates; keep one.",
        )
    patch = architecture(cfg).patch_size
    if task == "simmim" and cfg.DATA.MASK_PATCH_SIZE % patch:
        yield (
            "DATA.MASK_PATCH_SIZE",
            f"is {cfg.DATA.MASK_PATCH_SIZE}; it must be a multiple of a patch, {patch}.",
        )


def _chosen(cfg: CfgNode) -> dict[str, Any]:
    return {key: functools.reduce(getattr, key.split("."), cfg) for key in _ONLY_FOR}


def _training(cfg: CfgNode) -> Iterator[Conflict]:
    scheduler = cfg.TRAIN.LR_SCHEDULER
    if scheduler.NAME == "multistep" and not scheduler.MULTISTEPS:
        problem = "is empty; the multistep schedule needs epochs, such as [30, 60]."
        yield "TRAIN.LR_SCHEDULER.MULTISTEPS", problem, ()
    if not cfg.AMP_ENABLE and cfg.PRECISION not in ([], ["float", "float"]):
        yield "AMP_ENABLE", f"is False, but PRECISION is {cfg.PRECISION}; keep one.", ()
    if "int16" in cfg.PRECISION and not allows_int16(cfg):
        problem = "is int16, which needs MODEL.KERNELS auto and TRAIN.COMPILE False."
        yield "PRECISION", problem, ("MODEL.KERNELS", "TRAIN.COMPILE")

    split, devices = cfg.IPU.LAYERS_PER_IPU, cfg.IPU.IPUS
    if split == "auto" and not devices:
        yield "IPU.IPUS", "must give the number of devices when LAYERS_PER_IPU is auto.", ()
    if split != "auto" and devices not in (0, len(split) or 1):
        problem = (
            f"is {devices}, but LAYERS_PER_IPU is {split}; make that auto, or make them agree."
        )
        yield "IPU.IPUS", problem, ("IPU.LAYERS_PER_IPU",)


def allows_int16(cfg: CfgNode) -> bool:
    return bool(cfg.MODEL.KERNELS == "auto" and not cfg.TRAIN.COMPILE)
