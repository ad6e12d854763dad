"""Decides how images reach the configured model, and checks that the data's can."""

from __future__ import annotations

import contextlib
from typing import Any, Mapping

from swin.config import Config, Layer, Level, stored_values
from swin.config.keys import DEFAULTS
from swin.config.layers import USER_MODEL
from swin.data.audit import pixels
from swin.data.split import Split
from swin.data.transforms.augment import Transform, transformed
from swin.errors import InputError, Unreadable
from swin.formats import FORMATS

_FLAT = 0.1  # of 255: images whose values span less look constant to the model


def with_whole_images(cfg: Config, stored: Mapping[str, Any] | None = None) -> Config:
    """Turn the centre crop off where AUG.CROP_SCALE turns cropping off, unless it is asked for.

    A run that resumes from the checkpoint `stored` keeps the choice with which it began.
    """
    is_set = cfg.origin("TEST.CROP") and not cfg.is_set_later("AUG.CROP_SCALE", "TEST.CROP")
    is_asked = cfg.data.resize or is_set
    if is_asked or cfg.augmentation.crops or "image_augmentation" not in cfg.objective_class.offers:
        return cfg
    crops = stored["config"]["TEST"]["CROP"] if stored else False
    return cfg.with_values({"TEST.CROP": crops}, "AUG.CROP_SCALE")


def with_pixel_format(cfg: Config, train: Split, stored: Mapping[str, Any] | None = None) -> Config:
    """Return the config with the resizing, the bands and the range that the training images need.

    A run that resumes from the checkpoint `stored` measures nothing, and keeps what it stored.
    """
    # The default config is for Fashion-MNIST, and what suits clothes may not suit other data.
    datasets = {layer.values.get("DATA.DATASET") for layer in cfg.layers} - {cfg.data.dataset}
    if "fashion_mnist" in datasets and cfg.level("AUG.HFLIP") == Level.SHIPPED:
        flips = stored_values(stored)["AUG.HFLIP"] if stored else 0
        cfg = cfg.with_values({"AUG.HFLIP": flips}, "the data")
    if stored:
        return _with_stored_format(cfg, stored_values(stored))
    if train.store.is_synthetic:
        return cfg
    crop_keys = ("TEST.CROP", "TEST.CROP_PCT")
    asks_for_crop = cfg.data.resize or any(cfg.level(key) >= Level.SHIPPED for key in crop_keys)
    if not asks_for_crop and pixels.is_mostly_cropped(train, cfg.preprocessing):
        cfg = cfg.with_values({"DATA.RESIZE": "squash"}, "the data")
    return _with_range(_with_bands(cfg, train), train)


def _channels_key(cfg: Config) -> str:
    return f"{cfg.shape_section}.IN_CHANS"


def _with_stored_format(cfg: Config, stored: Mapping[str, Any]) -> Config:
    """Restore what a run measured when it began, for each key that no config file or flag sets."""
    keys = ["DATA.BANDS", "DATA.PIXEL_RANGE", _channels_key(cfg)]
    if cfg.level("TEST.CROP") < Level.USER:  # or DATA.RESIZE would overrule the user
        keys.append("DATA.RESIZE")
    unset = [key for key in keys if cfg.level(key) < Level.SHIPPED]
    return cfg.with_values({key: stored[key] for key in unset}, "the stored run")


def _with_bands(cfg: Config, train: Split) -> Config:
    """Give the model a channel for each band of DATA.BANDS, or else of the training images."""
    key = _channels_key(cfg)
    channels = cfg.backbone.in_chans
    bands = len(cfg.data.bands)
    if not bands and not cfg.data.round_to_8_bits:
        bands = pixels.common_bands(train, cfg.preprocessing)
    if bands in (0, channels) or (bands, channels) == (1, 3):
        return cfg
    if cfg.level(key) >= Level.SHIPPED or cfg.origin(key) == USER_MODEL:
        source = "DATA.BANDS names" if cfg.data.bands else f"the images in {train.source} have"
        raise InputError(
            f"{key} is {channels} in {cfg.origin(key)}, but {source} {bands} band(s). Set {key} "
            f"{bands}, or choose {channels} with DATA.BANDS, as in {[*range(1, channels + 1)]}."
        )
    values: dict[str, Any] = {key: bands}
    if bands in (2, 4) and not cfg.data.bands:
        # Without the list, a later image that lacks the last band would get an opaque alpha.
        values["DATA.BANDS"] = [*range(1, bands + 1)]
    for name in ("DATA.MEAN", "DATA.STD"):
        if cfg.level(name) == Level.WEIGHTS:  # whose values are for other channels
            values[name] = DEFAULTS[name]
    return cfg.with_layers(Layer("the data", Level.RESOLVED, values))


def _with_range(cfg: Config, train: Split) -> Config:
    """Set DATA.PIXEL_RANGE from the training images, unless the config or the weights give it."""
    key = "DATA.PIXEL_RANGE"
    given = cfg.data.pixel_range
    if cfg.data.round_to_8_bits or (given and cfg.level(key) > Level.WEIGHTS):
        return cfg
    measured = pixels.deep_range(train, cfg.preprocessing)
    if measured and given:
        low, high = pixels.with_margin(*given)
        if measured[0] < low or measured[1] > high:
            raise InputError(
                f"{cfg.origin(key)} was trained with {key} {given}, which would clip the images in "
                f"{train.source}. Set {key} to that range to keep it, or to "
                f"{pixels.with_margin(*measured)} to cover these images."
            )
    elif measured:
        return cfg.with_values({key: pixels.with_margin(*measured)}, "the data")
    elif not given and cfg.data.bands and cfg.backbone.in_chans in (2, 4):
        # Colour augmentation takes such bands only as floats.
        return cfg.with_values({key: [0, 255]}, "the data")
    return cfg


def describe_export_limits(cfg: Config) -> str:
    """Return the summary's line on the libraries that cannot take this model's input, if any."""
    limits = []
    libraries = [FORMATS[name] for name in ("timm", "hf") if cfg.model.type in ("swin", "swinv2")]
    if names := [each.library for each in libraries if any(each.differences(cfg.arch))]:
        size = "{} x {} px".format(*cfg.arch.img_size)
        limits.append(f"{' and '.join(names)} cannot run this model at {size}")
    if cfg.data.pixel_range or cfg.data.bands:
        limits.append("a timm or transformers folder cannot carry DATA.PIXEL_RANGE or DATA.BANDS")
    return "; ".join([*limits, "onnx has no such limit"]) if limits else ""


def check_transform(cfg: Config, split: Split, transform: Transform) -> None:
    """Try the user's transform on one image, so that it is refused before the run starts."""
    preprocessing = cfg.preprocessing
    if preprocessing.full_depth or preprocessing.bands:
        raise InputError(
            "`transform` takes 8-bit PIL images, and this model reads deep or many-band images. "
            "Use the AUG keys instead, or set DATA.ROUND_TO_8_BITS True, without DATA.PIXEL_RANGE "
            "and DATA.BANDS."
        )
    if cfg.train.probe == "only":
        raise InputError("TRAIN.PROBE only augments no image, so leave out `transform`.")
    if split.store.is_synthetic:
        return
    with contextlib.suppress(Unreadable):
        image = preprocessing.decode(preprocessing.open(split.store, split.row(0)))
        transformed(transform, image, cfg.seed)


def check_channels(cfg: Config, split: Split | None = None, training: bool = False) -> None:
    """Check on a sample that the split's images reach the model without loss."""
    if split is None or split.store.is_synthetic:
        return
    preprocessing = cfg.preprocessing
    key = _channels_key(cfg)
    channels = preprocessing.channels
    in_bytes = not preprocessing.full_depth
    if training and in_bytes and channels in (2, 4) and cfg.augmentation.recolours:
        raise InputError(
            f"{key} is {channels}, but colour augmentation needs 1 or 3 channels. "
            "Set AUG.AUTO_AUGMENT none and AUG.COLOR_JITTER 0; or, if every channel is a band, "
            "DATA.PIXEL_RANGE ([0,255] for 8-bit images)."
        )
    pixels.check_readable(split, preprocessing, key, cfg.data.max_unreadable)
    given = preprocessing.pixel_range
    if given and (measured := pixels.deep_range(split, preprocessing)):
        least, most = measured
        span = min(most, given[1]) - max(least, given[0])
        if least < most and 255 * span / (given[1] - given[0]) < _FLAT:
            raise InputError(
                f"The values in {split.source} run from {least:g} to {most:g}, so DATA.PIXEL_RANGE "
                f"{list(given)} leaves them constant. Set it to {pixels.with_margin(least, most)}."
            )


def check_validation(cfg: Config, split: Split) -> None:
    """Check formats and bands now, as they would stop the run after its first epoch."""
    if not split.store.is_synthetic:
        pixels.check_readable(split, cfg.preprocessing, _channels_key(cfg), cfg.data.max_unreadable)
