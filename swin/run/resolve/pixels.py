"""Decides how images reach the configured model, and checks that the data's can."""

from __future__ import annotations

import contextlib
import logging
from typing import Any, Mapping

from swin.config import Config
from swin.data.audit.pixels import check_pixels, check_readable
from swin.data.errors import Unreadable
from swin.data.split import Split
from swin.data.transforms.own import Transform, transformed
from swin.errors import InputError

log = logging.getLogger(__name__)


def with_whole_images(cfg: Config, stored: Mapping[str, Any] | None = None) -> Config:
    """Turn the centre crop off where AUG.CROP_SCALE turns cropping off, unless it is asked for.

    A run that resumes from the checkpoint `stored` keeps the choice with which it began.
    """
    is_asked = cfg.data.resize or not cfg.is_set_later("AUG.CROP_SCALE", "TEST.CROP")
    if is_asked or cfg.augmentation.crops or "image_augmentation" not in cfg.objective_class.offers:
        return cfg
    crops = stored["config"]["TEST"]["CROP"] if stored else False
    return cfg.with_values({"TEST.CROP": crops}, "AUG.CROP_SCALE")


def with_pixel_format(cfg: Config, train: Split, stored: Mapping[str, Any] | None = None) -> Config:
    """Return the config with the range and the bands that the training images need."""
    return cfg


def check_transform(cfg: Config, split: Split, transform: Transform) -> None:
    """Try the user's transform on one image, so that it is refused before the run starts."""
    preprocessing = cfg.preprocessing
    if preprocessing.full_depth:
        raise InputError(
            "`transform` takes 8-bit PIL images, and this model reads its images at full depth "
            "(DATA.PIXEL_RANGE, or more than four channels). Use the AUG keys instead."
        )
    if cfg.train.probe == "only" or split.store.is_synthetic:
        log.warning("`transform` has no effect, as TRAIN.PROBE only and synthetic data skip it.")
        return
    with contextlib.suppress(Unreadable):
        image = preprocessing.decode(preprocessing.open(split.store, split.row(0)))
        transformed(transform, image, cfg.seed)


def check_channels(cfg: Config, split: Split | None = None, training: bool = False) -> None:
    """Check on a sample that the split's images reach the model without loss."""
    if split is None or split.store.is_synthetic:
        return
    preprocessing = cfg.preprocessing
    key = f"{cfg.shape_section}.IN_CHANS"
    channels = preprocessing.channels
    in_bytes = not preprocessing.full_depth
    if training and in_bytes and channels in (2, 4) and cfg.augmentation.recolours:
        raise InputError(
            f"{key} is {channels}, but colour augmentation needs 1 or 3 channels. "
            "Set AUG.AUTO_AUGMENT none and AUG.COLOR_JITTER 0; or, if every channel is a band, "
            "DATA.PIXEL_RANGE ([0,255] for 8-bit images)."
        )
    check_pixels(split, preprocessing, key, cfg.data.max_unreadable)


def check_validation(cfg: Config, split: Split) -> None:
    """Check formats and bands now, as they would stop the run after its first epoch."""
    if not split.store.is_synthetic:
        key = f"{cfg.shape_section}.IN_CHANS"
        check_readable(split, cfg.preprocessing, key, cfg.data.max_unreadable)
