"""Collects what a checkpoint records of its data, scores and recipe, for a model card.

A model may be published, so this module also removes local paths from the config that goes with it.
"""

from __future__ import annotations

import os
import re
from pathlib import PurePath
from typing import Any, Mapping

from swin.config import stored_values
from swin.config.keys import KEYS, Scope
from swin.errors import some_of
from swin.formats.base import History
from swin.formats.files import FILE_ENDINGS, without_secrets
from swin.objectives.base import Objective

_ALSO_RECIPE = ("MODEL.NUM_CLASSES", "DATA.BATCH_SIZE", "PRECISION", "TRAIN.DISTILL.TEACHER")
_WEIGHTS = ("MODEL.PRETRAINED", "TRAIN.DISTILL.TEACHER")
_PLACES = (*_WEIGHTS, "MODEL.RESUME", "DATA.DATA_PATH", "OUTPUT", "TAG", "IPU.EXECUTABLE_CACHE")
_WITHIN_THE_DATA = ("DATA.TRAIN", "DATA.VAL", "DATA.IMAGE_DIRS", "DATA.SEG.MASKS")


def without_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    """Reset every key that names a place on this machine. Paths relative to the data stay."""
    private = list(_PLACES)
    for key in _WITHIN_THE_DATA:
        paths = [values[key]] if isinstance(values[key], str) else values[key]
        if any(path.startswith(("/", "~", "..")) for path in paths):
            private.append(key)
    return {**values, **{key: KEYS[key].default for key in private}}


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
        name: _public_name(config[name]) if name in _WEIGHTS else config[name]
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


def _public_name(weights: str) -> str:
    """Return a hub name as it is, and only the last part of a path or a URL."""
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.@-]+", weights) and not os.path.exists(weights)
    is_file = weights.endswith(FILE_ENDINGS)
    return weights if is_hub_name and not is_file else PurePath(without_secrets(weights)).name
