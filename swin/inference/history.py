"""Collects what a checkpoint records of its data, scores and recipe, for a model card."""

from __future__ import annotations

import os
from pathlib import PurePath
from typing import Any, Mapping

from swin.config import stored_values
from swin.config.keys import KEYS, Scope
from swin.errors import some_of
from swin.formats.base import History
from swin.objectives.base import Objective

_ALSO_RECIPE = ("MODEL.NUM_CLASSES", "DATA.BATCH_SIZE", "PRECISION", "TRAIN.DISTILL.TEACHER")


def history_of(checkpoint: Mapping[str, Any] | None, objective: Objective) -> History:
    """Return the history. Of a path it keeps only the last name, as a card may be published."""
    if not checkpoint:
        return History()
    config = stored_values(checkpoint)
    run = checkpoint.get("run", {})
    data = {}
    if "data" in run:
        path = config["DATA.DATA_PATH"] or config["DATA.DATASET"].replace("imagenet", "a Dataset")
        data = {"Source": PurePath(path).name, "Fingerprint": run["data"]}
        data.update(zip(("Training images", "Validation images"), run.get("images", ())))
    recipe = {
        name: _without_folders(config[name])
        for name, key in KEYS.items()
        if (Scope.FREE not in key.scope or name in _ALSO_RECIPE) and config[name] != key.default
    }
    recipe.update(
        {name: run[name] for name in ("global_batch", "loss", "transform") if name in run}
    )
    scores = checkpoint.get("scores", {})
    shown = {
        metric.title: metric.show(scores[name], checkpoint.get("intervals", {}).get(name))
        for name, metric in objective.metrics.items()
        if name in scores
    }
    if absent := checkpoint.get("absent"):
        shown["Classes without a validation image"] = some_of(absent)
    return History(config["MODEL.NAME"], data, shown, recipe)


def _without_folders(value: Any) -> Any:
    is_path = isinstance(value, str) and (
        os.path.isabs(value) or value.startswith("~") or "://" in value
    )
    return PurePath(value.partition("?")[0]).name if is_path else value
