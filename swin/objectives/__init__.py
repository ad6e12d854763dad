"""The tasks. Each has five parts: its targets, head, loss, evaluator and predictor."""

from __future__ import annotations

import importlib
from typing import Any

DEFAULT_TASK = "classification"

# MODEL.TASK -> its subclass of `base.Objective`. A task is imported only when it is used.
OBJECTIVES = {
    "classification": "swin.objectives.classification.Classification",
    "detection": "swin.objectives.detection.Detection",
    "multilabel": "swin.objectives.multilabel.Multilabel",
    "regression": "swin.objectives.regression.Regression",
    "segmentation": "swin.objectives.segmentation.Segmentation",
    "simmim": "swin.objectives.simmim.SimMIM",
}


def objective_class(task: str) -> Any:
    """Import and return the `Objective` subclass that implements a task, given its MODEL.TASK."""
    module, _, name = OBJECTIVES[task].rpartition(".")
    return getattr(importlib.import_module(module), name)
