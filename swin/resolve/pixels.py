"""Checks that the data's images can reach the configured model."""

from __future__ import annotations

from yacs.config import CfgNode

from swin.builders.pixels import build_augmentation, build_preprocessing
from swin.config.read import shape_section
from swin.data.audit.pixels import check_pixels, check_readable
from swin.data.split import Split
from swin.errors import InputError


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
