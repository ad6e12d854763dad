"""Decides how images reach the configured model, and checks that the data's can."""

from __future__ import annotations

import contextlib
import logging
from typing import Any, Mapping

from yacs.config import CfgNode

from swin.builders.pixels import build_augmentation, build_preprocessing
from swin.config import with_overrides
from swin.config.load import is_set_later
from swin.config.read import architecture, shape_section
from swin.data.audit.pixels import check_pixels, check_readable
from swin.data.errors import Unreadable
from swin.data.split import Split
from swin.data.transforms.own import Transform, transformed
from swin.errors import InputError

log = logging.getLogger(__name__)


def with_whole_images(cfg: CfgNode, stored: Mapping[str, Any] | None = None) -> CfgNode:
    """Turn the centre crop off where AUG.CROP_SCALE turns cropping off, unless it is asked for."""
    is_asked = cfg.DATA.RESIZE or not is_set_later(cfg, "AUG.CROP_SCALE", "TEST.CROP")
    if is_asked or architecture(cfg).head.per_pixel or build_augmentation(cfg).crops:
        return cfg
    crops = stored["config"]["TEST"]["CROP"] if stored else False  # 0.2.0 left it on
    return with_overrides(cfg, {"TEST.CROP": crops}, "AUG.CROP_SCALE")


def check_transform(cfg: CfgNode, split: Split, transform: Transform) -> None:
    """Try the user's transform on one image, so that it is refused before the run starts."""
    preprocessing = build_preprocessing(cfg)
    if preprocessing.whole:
        raise InputError(
            f"`transform` would not move the masks of MODEL.TASK {cfg.MODEL.TASK} with their "
            "images. Use the AUG keys, or a Dataset of (image, mask) that augments both."
        )
    if preprocessing.full_depth:
        raise InputError(
            "`transform` takes 8-bit PIL images, and this model reads its images at full depth "
            "(DATA.PIXEL_RANGE, or more than four channels). Use the AUG keys instead."
        )
    if cfg.TRAIN.PROBE == "only" or split.store.is_synthetic:
        log.warning("`transform` has no effect, as TRAIN.PROBE only and synthetic data skip it.")
        return
    with contextlib.suppress(Unreadable):
        image = preprocessing.decode(preprocessing.open(split.store, split.row(0)))
        transformed(transform, image, cfg.SEED)


def check_channels(cfg: CfgNode, split: Split | None = None, training: bool = False) -> None:
    """Check on a sample that the split's images reach the model without loss."""
    if split is None or split.store.is_synthetic:
        return
    preprocessing = build_preprocessing(cfg)
    key = f"{shape_section(cfg)}.IN_CHANS"
    channels = preprocessing.channels
    in_bytes = not preprocessing.full_depth
    if training and in_bytes and channels in (2, 4) and build_augmentation(cfg).recolours:
        raise InputError(
            f"{key} is {channels}, but colour augmentation needs 1 or 3 channels. "
            "Set AUG.AUTO_AUGMENT none and AUG.COLOR_JITTER 0; or, if every channel is a band, "
            "DATA.PIXEL_RANGE ([0,255] for 8-bit images)."
        )
    check_pixels(split, preprocessing, key, cfg.DATA.MAX_UNREADABLE)


def check_validation(cfg: CfgNode, split: Split) -> None:
    """Check formats and bands now, as they would stop the run after its first epoch."""
    if not split.store.is_synthetic:
        key = f"{shape_section(cfg)}.IN_CHANS"
        check_readable(split, build_preprocessing(cfg), key, cfg.DATA.MAX_UNREADABLE)
