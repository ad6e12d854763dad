"""Config -> preprocessing and augmentation."""

from __future__ import annotations

from yacs.config import CfgNode

from swin.config.read import architecture, image_size, shape_section
from swin.data.augment import Augmentation
from swin.data.decode import MODES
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
    )


def check_channels(cfg: CfgNode, split: Split | None = None, training: bool = False) -> None:
    channels, key = architecture(cfg).in_chans, f"{shape_section(cfg)}.IN_CHANS"
    if split is not None and isinstance(split.store, Noise):
        return
    if channels not in MODES:
        raise InputError(f"{key} is {channels}, but image files have 1 to 4 channels.")
    if training and channels in (2, 4) and build_augmentation(cfg).recolours:
        raise InputError(
            f"{key} is {channels}, but colour augmentation needs 1 or 3 channels. "
            "Set AUG.AUTO_AUGMENT none and AUG.COLOR_JITTER 0."
        )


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
