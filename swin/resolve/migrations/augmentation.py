"""Keeps a run of 0.2.0 or earlier on the crops and flips with which it began."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping

from yacs.config import CfgNode

from swin.config import origin_of, with_overrides
from swin.config.defaults import KEYS
from swin.config.read import image_size
from swin.data.transforms.augment import USUAL_RATIO, Augmentation

# Under the first rules, AUG.CROP_RATIO was relative to DATA.IMG_SIZE, and every task flipped.
_FIRST, _CURRENT = 1, 2
_FIRST_DEFAULTS = {"AUG.CROP_RATIO": list(USUAL_RATIO), "AUG.HFLIP": KEYS["AUG.HFLIP"].default}


def augmentation_rules(stored: Mapping[str, Any] | None) -> int:
    """Return the version of the augmentation rules that a run follows and stores."""
    return stored["run"].get("augmentation_rules", _FIRST) if stored else _CURRENT


def with_stored_defaults(cfg: CfgNode, stored: Mapping[str, Any] | None) -> CfgNode:
    """Give the keys that nothing sets the defaults that they had when the run began."""
    if augmentation_rules(stored) != _FIRST:
        return cfg
    unset = {key: value for key, value in _FIRST_DEFAULTS.items() if not origin_of(cfg, key)}
    return with_overrides(cfg, unset, "the checkpoint")


def as_begun(recipe: Augmentation, cfg: CfgNode, stored: Mapping[str, Any] | None) -> Augmentation:
    """Return the recipe with the range of crop ratios that the stored run's key meant."""
    if augmentation_rules(stored) != _FIRST or not recipe.crop_ratio:
        return recipe
    height, width = image_size(cfg)
    return replace(recipe, crop_ratio=[bound * width / height for bound in recipe.crop_ratio])
