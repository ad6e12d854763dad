"""Config -> objective."""

from __future__ import annotations

import importlib
from typing import Sequence

from yacs.config import CfgNode

from swin.data.mixing import Mixing
from swin.objectives import OBJECTIVES
from swin.objectives.base import Loss, Objective, Task


def objective_class(task: str) -> type[Objective]:
    module, _, name = OBJECTIVES[task].rpartition(".")
    return getattr(importlib.import_module(module), name)


def build_objective(
    cfg: CfgNode, classes: Sequence[str] | None = None, loss: Loss | None = None
) -> Objective:
    mixing = Mixing(
        mixup=cfg.AUG.MIXUP,
        cutmix=cfg.AUG.CUTMIX,
        cutmix_sides=cfg.AUG.CUTMIX_MINMAX,
        chance=cfg.AUG.MIXUP_PROB,
        cutmix_chance=cfg.AUG.MIXUP_SWITCH_PROB,
        mode=cfg.AUG.MIXUP_MODE,
    )
    classes = classes or [str(number) for number in range(cfg.MODEL.NUM_CLASSES)]
    return objective_class(cfg.MODEL.TASK)(Task(classes, mixing, cfg.MODEL.LABEL_SMOOTHING, loss))
