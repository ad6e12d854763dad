"""Builds the preprocessing and the augmentation."""

from __future__ import annotations

from yacs.config import CfgNode

from swin.config.read import architecture, backbone, image_size
from swin.data.transforms.augment import Augmentation
from swin.data.transforms.preprocess import LARGEST_UNCROPPED, Preprocessing


def build_preprocessing(cfg: CfgNode) -> Preprocessing:
    size = image_size(cfg)
    channels = backbone(cfg).in_chans

    def per_channel(values: list[float]) -> tuple[float, ...]:
        return tuple(values) if len(values) == channels else (sum(values) / len(values),) * channels

    crops = cfg.TEST.CROP and max(size) > LARGEST_UNCROPPED
    if cfg.DATA.RESIZE:
        crops = cfg.DATA.RESIZE == "crop"
    resize = "crop" if crops else cfg.DATA.RESIZE or "squash"
    whole = ""
    if architecture(cfg).head.per_pixel:
        whole = "windows" if cfg.TEST.SLIDING_WINDOW else resize
    return Preprocessing(
        size,
        channels,
        mean=per_channel(cfg.DATA.MEAN),
        std=per_channel(cfg.DATA.STD),
        interpolation=cfg.DATA.INTERPOLATION,
        crop_pct=cfg.TEST.CROP_PCT if crops and not whole else None,
        pads=resize == "pad" and not whole,
        whole=whole,
        zoom=cfg.DATA.ZOOM if whole else 1.0,
        exif_rotate=cfg.DATA.EXIF_ROTATE,
        max_pixels=cfg.DATA.MAX_PIXELS,
        pixel_range=tuple(cfg.DATA.PIXEL_RANGE) if cfg.DATA.PIXEL_RANGE else None,
        crop_squash=cfg.TEST.CROP_SQUASH,
        crop_rounding=cfg.TEST.CROP_ROUNDING,
    )


def build_augmentation(cfg: CfgNode) -> Augmentation:
    return Augmentation(
        crop_scale=cfg.AUG.CROP_SCALE,
        crop_ratio=cfg.AUG.CROP_RATIO,
        crops_follow_image=cfg.DATA.RESIZE in ("squash", "pad"),
        zoom=cfg.AUG.ZOOM,
        shift=cfg.AUG.SHIFT,
        hflip=cfg.AUG.HFLIP,
        vflip=cfg.AUG.VFLIP,
        rotation=cfg.AUG.ROTATE,
        quarter_turn=cfg.AUG.ROT90,
        policy=cfg.AUG.AUTO_AUGMENT,
        colour_jitter=cfg.AUG.COLOR_JITTER,
        erase_chance=cfg.AUG.REPROB,
        erase_mode=cfg.AUG.REMODE,
        erase_count=cfg.AUG.RECOUNT,
        reduced_decode=cfg.DATA.REDUCED_DECODE,
    )
