"""A file for each task: its head, targets, loss, metrics, predictions and report section."""

from __future__ import annotations

import importlib
from typing import Any

DEFAULT_TASK = "classification"

# MODEL.TASK -> its subclass of `base.Objective`. Named, so that checking a config needs no torch.
OBJECTIVES = {
    "classification": "swin.objectives.classification.Classification",
    "multilabel": "swin.objectives.multilabel.Multilabel",
    "regression": "swin.objectives.regression.Regression",
    "segmentation": "swin.objectives.segmentation.Segmentation",
    "simmim": "swin.objectives.simmim.SimMIM",
}


def objective_class(task: str) -> Any:
    """Import and return the task's objective. This imports torch."""
    module, _, name = OBJECTIVES[task].rpartition(".")
    return getattr(importlib.import_module(module), name)
