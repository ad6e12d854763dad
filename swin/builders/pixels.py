"""Config -> preprocessing and augmentation."""

from __future__ import annotations

from yacs.config import CfgNode

from swin.config.read import architecture, image_size, shape_section
from swin.data.augment import Augmentation
from swin.data.pixel_check import check_pixels, check_readable
from swin.data.preprocess import LARGEST_UNCROPPED, Preprocessing
from swin.data.split import Split
from swin.data.stores import Noise
from swin.errors import InputError


def build_preprocessing(cfg: CfgNode) -> Preprocessing:
    size, channels = image_size(cfg), architecture(cfg).in_chans

    def per_channel(values: list[float]) -> tuple[float, ...]:
        return tuple(values) if len(values) == channels else (sum(values) / len(values),) * channels

    crops = cfg.TEST.CROP and max(size) > LARGEST_UNCROPPED
    return Preprocessing(
        size,
        channels,
        mean=per_channel(cfg.DATA.MEAN),
        std=per_channel(cfg.DATA.STD),
        interpolation=cfg.DATA.INTERPOLATION,
        crop_pct=cfg.TEST.CROP_PCT if crops else None,
        exif_rotate=cfg.DATA.EXIF_ROTATE,
        max_pixels=cfg.DATA.MAX_PIXELS,
        pixel_range=tuple(cfg.DATA.PIXEL_RANGE) if cfg.DATA.PIXEL_RANGE else None,
    )


def check_channels(cfg: CfgNode, split: Split | None = None, training: bool = False) -> None:
    """Whether the split's images, going by a sample, reach the model as they should."""
    if split is None or isinstance(split.store, Noise):
        return
    preprocessing, key = build_preprocessing(cfg), f"{shape_section(cfg)}.IN_CHANS"
    channels, in_bytes = preprocessing.channels, not preprocessing.full_depth
    if training and in_bytes and channels in (2, 4) and build_augmentation(cfg).recolours:
        raise InputError(
            f"{key} is {channels}, but colour augmentation needs 1 or 3 channels. "
            "Set AUG.AUTO_AUGMENT none and AUG.COLOR_JITTER 0; or, if every channel is a band, "
            "DATA.PIXEL_RANGE ([0,255] for 8-bit images)."
        )
    check_pixels(split, preprocessing, key, cfg.DATA.MAX_UNREADABLE)


def check_validation(cfg: CfgNode, split: Split) -> None:
    """Formats and bands, which would otherwise stop the run after its first epoch."""
    if not isinstance(split.store, Noise):
        key = f"{shape_section(cfg)}.IN_CHANS"
        check_readable(split, build_preprocessing(cfg), key, cfg.DATA.MAX_UNREADABLE)


def build_augmentation(cfg: CfgNode) -> Augmentation:
    return Augmentation(
        crop_scale=cfg.AUG.CROP_SCALE,
        crop_ratio=cfg.AUG.CROP_RATIO,
        shift=cfg.AUG.SHIFT,
        hflip=cfg.AUG.HFLIP,
        policy=cfg.AUG.AUTO_AUGMENT,
        colour_jitter=cfg.AUG.COLOR_JITTER,
        erase_chance=cfg.AUG.REPROB,
        erase_mode=cfg.AUG.REMODE,
        erase_count=cfg.AUG.RECOUNT,
        reduced_decode=cfg.DATA.REDUCED_DECODE,
    )
