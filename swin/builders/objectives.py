"""Config -> objective."""

from __future__ import annotations

import importlib
from dataclasses import replace
from typing import Sequence

from yacs.config import CfgNode

from swin.builders.pixels import build_preprocessing
from swin.config.read import architecture
from swin.data.split import Split
from swin.data.target_kind import TargetKind
from swin.data.transforms.mixing import Mixing
from swin.errors import InputError
from swin.objectives import OBJECTIVES
from swin.objectives.base import Loss, Masking, Objective, Task
from swin.objectives.many_classes import ChunkedSoftmax, SampledSoftmax

_MOST_CLASSES_AT_ONCE = 50_000


def objective_class(task: str) -> type[Objective]:
    module, _, name = OBJECTIVES[task].rpartition(".")
    return getattr(importlib.import_module(module), name)


def targets_of(cfg: CfgNode) -> str:
    """What the data must give."""
    if cfg.TRAIN.DISTILL.TEACHER and cfg.TRAIN.DISTILL.WEIGHT == 1:
        return "class or none"
    return objective_class(cfg.MODEL.TASK).targets


def build_task(
    cfg: CfgNode, classes: Sequence[str] | None = None, loss: Loss | None = None
) -> Task:
    arch, preprocessing = architecture(cfg), build_preprocessing(cfg)
    target = cfg.MODEL.SIMMIM.NORM_TARGET
    return Task(
        classes=classes or [str(number) for number in range(cfg.MODEL.NUM_CLASSES)],
        mixing=Mixing(
            mixup=cfg.AUG.MIXUP,
            cutmix=cfg.AUG.CUTMIX,
            cutmix_sides=cfg.AUG.CUTMIX_MINMAX,
            chance=cfg.AUG.MIXUP_PROB,
            cutmix_chance=cfg.AUG.MIXUP_SWITCH_PROB,
            mode=cfg.AUG.MIXUP_MODE,
        ),
        label_smoothing=cfg.MODEL.LABEL_SMOOTHING,
        loss=loss,
        balances_loss=cfg.TRAIN.BALANCE == "loss",
        mean=preprocessing.mean,
        std=preprocessing.std,
        masking=Masking(
            size=arch.img_size,
            patch=arch.patch_size,
            cell=cfg.DATA.MASK_PATCH_SIZE,
            ratio=cfg.DATA.MASK_RATIO,
            norm_box=target.PATCH_SIZE if target.ENABLE else 0,
        ),
    )


def build_objective(
    cfg: CfgNode, classes: Sequence[str] | None = None, loss: Loss | None = None
) -> Objective:
    """For training."""
    task, arch = build_task(cfg, classes, loss), architecture(cfg)
    if loss is not None and (arch.sampled_classes or arch.reconstructs):
        why = (
            "MODEL.TASK simmim has no targets"
            if arch.reconstructs
            else "MODEL.HEAD.SAMPLED_CLASSES gives only some logits"
        )
        raise InputError(f"`loss` cannot be used, as {why}. Leave one of them out.")
    objective = objective_class(cfg.MODEL.TASK)(task)
    if arch.sampled_classes:
        objective = SampledSoftmax(task, arch.sampled_classes, arch.stages[-1].dim)
    if cfg.TRAIN.BEST_METRIC not in ("", *objective.metrics):
        raise InputError(
            f"TRAIN.BEST_METRIC is {cfg.TRAIN.BEST_METRIC!r}; for this task it must be one of "
            f"{', '.join(objective.metrics)}."
        )
    return objective


def inference_objective(cfg: CfgNode, classes: Sequence[str], can_stream: bool) -> Objective:
    task = build_task(cfg, classes)
    is_large = cfg.MODEL.HEAD.SAMPLED_CLASSES or len(classes) > _MOST_CLASSES_AT_ONCE
    if can_stream and is_large and cfg.MODEL.TASK == "classification":
        return ChunkedSoftmax(task)
    return objective_class(cfg.MODEL.TASK)(task)


def probe_objective(cfg: CfgNode, split: Split, loss: Loss | None = None) -> Objective:
    """The task's plain loss. A probe has no sampler, so it balances the loss in its place."""
    task = build_task(cfg, split.classes, loss)
    task = replace(task, label_smoothing=0.0, balances_loss=cfg.TRAIN.BALANCE != "none")
    objective = objective_class(cfg.MODEL.TASK)(task)
    objective.study(split.labels)
    return objective


def target_kind(cfg: CfgNode) -> TargetKind:
    """Return the kind of target that the task asks of the data."""
    return TargetKind(objective_class(cfg.MODEL.TASK).targets)
