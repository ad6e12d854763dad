"""Builds the objective for training, inference or a probe."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from yacs.config import CfgNode

from swin.builders.pixels import build_preprocessing
from swin.config.read import architecture, value_of
from swin.data.split import Split
from swin.data.target_kind import TargetKind
from swin.data.transforms.mixing import Mixing
from swin.objectives import DEFAULT_TASK, objective_class
from swin.objectives.base import Loss, Objective, Task
from swin.objectives.many_classes import ChunkedSoftmax, SampledSoftmax

_MOST_CLASSES_AT_ONCE = 50_000


def training_target_kind(cfg: CfgNode) -> TargetKind:
    """Return what training needs of the data. A teacher that has all the weight needs no labels."""
    if cfg.TRAIN.DISTILL.TEACHER and cfg.TRAIN.DISTILL.WEIGHT == 1:
        return TargetKind.OPTIONAL_CLASS
    return target_kind(cfg)


def build_task(
    cfg: CfgNode, classes: Sequence[str] | None = None, loss: Loss | None = None
) -> Task:
    preprocessing = build_preprocessing(cfg)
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
        arch=architecture(cfg),
        settings={key: value_of(cfg, key) for key in objective_class(cfg.MODEL.TASK).config_keys},
        calibrates=cfg.TEST.CALIBRATE,
    )


def build_objective(
    cfg: CfgNode, classes: Sequence[str] | None = None, loss: Loss | None = None
) -> Objective:
    """Build the objective to train with."""
    task = build_task(cfg, classes, loss)
    if task.arch.sampled_classes:
        return SampledSoftmax(task, task.arch.sampled_classes, task.arch.stages[-1].dim)
    return objective_class(cfg.MODEL.TASK)(task)


def inference_objective(cfg: CfgNode, classes: Sequence[str], can_chunk: bool) -> Objective:
    """Build the objective to evaluate and predict with."""
    objective = objective_class(cfg.MODEL.TASK)
    is_large = cfg.MODEL.HEAD.SAMPLED_CLASSES or len(classes) > _MOST_CLASSES_AT_ONCE
    if can_chunk and is_large and cfg.MODEL.TASK == DEFAULT_TASK:
        objective = ChunkedSoftmax
    return objective(build_task(cfg, classes))


def probe_objective(cfg: CfgNode, split: Split, loss: Loss | None = None) -> Objective:
    """Build the task's unsmoothed loss. A probe has no sampler, so it balances the loss instead."""
    task = build_task(cfg, split.classes, loss)
    task = replace(task, label_smoothing=0.0, balances_loss=cfg.TRAIN.BALANCE != "none")
    objective = objective_class(cfg.MODEL.TASK)(task)
    objective.fit_targets(split.labels)
    return objective


def target_kind(cfg: CfgNode) -> TargetKind:
    """Return the kind of target that the task asks of the data."""
    return TargetKind(objective_class(cfg.MODEL.TASK).targets)
