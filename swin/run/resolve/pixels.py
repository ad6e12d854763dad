"""Chooses the resizing, channels and pixel range from a sample of the images, and checks them."""

from __future__ import annotations

import contextlib
import math
import re
from collections import defaultdict
from typing import Any, Iterator, Mapping

import numpy as np

from swin.config import Config, Layer, Level, stored_values
from swin.config.keys import DEFAULTS
from swin.config.layers import USER_MODEL
from swin.data.images.decode import MODES, LazyImage, opaque
from swin.data.images.rasters import Unsupported
from swin.data.split import Split
from swin.data.transforms.augment import Transform, transformed
from swin.data.transforms.preprocess import Preprocessing
from swin.errors import InputError, Unreadable
from swin.formats import FORMATS
from swin.utils.text import printable

_NAMES = 4096  # are drawn from a split
_EXTENSIONS = 8  # the commonest among those names
_IMAGES = 64  # are opened for each extension
_EXTENSION = re.compile(r"\.[a-z]\w{1,4}$")
# Rasters mark missing pixels by one of these, or by a float of a magnitude above _HUGE.
_NO_DATA = (-99999, -32768, -32767, -9999, 65535, -(2**31), 2**31 - 1, 2**32 - 1)
_HUGE = 1e29
_FLAT = 0.1  # of 255: images whose values span less look constant to the model


def with_whole_images(cfg: Config, stored: Mapping[str, Any] | None = None) -> Config:
    """Return the config without evaluation's centre crop if training does not crop either.

    An explicit TEST.CROP or DATA.RESIZE wins. A resume keeps the choice of the checkpoint `stored`.
    """
    is_set = cfg.origin("TEST.CROP") and not cfg.is_set_later("AUG.CROP_SCALE", "TEST.CROP")
    is_asked = cfg.data.resize or is_set
    if is_asked or cfg.augmentation.crops or "image_augmentation" not in cfg.objective_class.offers:
        return cfg
    crops = stored["config"]["TEST"]["CROP"] if stored else False
    return cfg.with_values({"TEST.CROP": crops}, "AUG.CROP_SCALE")


def with_pixel_format(cfg: Config, train: Split, stored: Mapping[str, Any] | None = None) -> Config:
    """Return the config with the resize mode, channels and pixel range that suit the images.

    When resuming, the values come from the checkpoint `stored` instead of the training images.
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
    if not asks_for_crop and _is_mostly_cropped(train, cfg.preprocessing):
        cfg = cfg.with_values({"DATA.RESIZE": "squash"}, "the data")
    return _with_range(_with_bands(cfg, train), train)


def _with_stored_format(cfg: Config, stored: Mapping[str, Any]) -> Config:
    """Return the config with unset channel, pixel range and resize settings taken from `stored`.

    `stored` is the flat config of the checkpoint being resumed.
    """
    keys = ["DATA.BANDS", "DATA.PIXEL_RANGE", f"{cfg.shape_section}.IN_CHANS"]
    if cfg.level("TEST.CROP") < Level.USER:  # or DATA.RESIZE would overrule the user
        keys.append("DATA.RESIZE")
    unset = [key for key in keys if cfg.level(key) < Level.SHIPPED]
    return cfg.with_values({key: stored[key] for key in unset}, "the stored run")


def _with_bands(cfg: Config, train: Split) -> Config:
    """Return the config with IN_CHANS set to the number of image bands (spectral channels).

    That number comes from DATA.BANDS, or else from a sample of the training images.
    """
    key = f"{cfg.shape_section}.IN_CHANS"
    channels = cfg.backbone.in_chans
    bands = len(cfg.data.bands)
    if not bands and not cfg.data.round_to_8_bits:
        bands = _common_bands(train, cfg.preprocessing)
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
    measured = _deep_range(train, cfg.preprocessing)
    if measured and given:
        low, high = _with_margin(*given)
        if measured[0] < low or measured[1] > high:
            raise InputError(
                f"{cfg.origin(key)} was trained with {key} {given}, which would clip the images in "
                f"{train.source}. Set {key} to that range to keep it, or to "
                f"{_with_margin(*measured)} to cover these images."
            )
    elif measured:
        return cfg.with_values({key: _with_margin(*measured)}, "the data")
    elif not given and cfg.data.bands and cfg.backbone.in_chans in (2, 4):
        # Colour augmentation takes such bands only as floats.
        return cfg.with_values({key: [0, 255]}, "the data")
    return cfg


def describe_export_limits(cfg: Config) -> str:
    """Return a log line on why timm or transformers could not run this model's export, or ""."""
    limits = []
    libraries = [FORMATS[name] for name in ("timm", "hf") if cfg.model.type in ("swin", "swinv2")]
    if names := [each.library for each in libraries if any(each.differences(cfg.arch))]:
        size = "{} x {} px".format(*cfg.arch.img_size)
        limits.append(f"{' and '.join(names)} cannot run this model at {size}")
    if cfg.data.pixel_range or cfg.data.bands:
        limits.append("a timm or transformers folder cannot carry DATA.PIXEL_RANGE or DATA.BANDS")
    return "; ".join([*limits, "onnx has no such limit"]) if limits else ""


def check_transform(cfg: Config, split: Split, transform: Transform) -> None:
    """Try the user's augmentation on one image, so that any error comes before training starts."""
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
    """Raise InputError if the channel or pixel range settings do not suit the sampled images."""
    if split is None or split.store.is_synthetic:
        return
    preprocessing = cfg.preprocessing
    channels = preprocessing.channels
    in_bytes = not preprocessing.full_depth
    if training and in_bytes and channels in (2, 4) and cfg.augmentation.recolours:
        raise InputError(
            f"{cfg.shape_section}.IN_CHANS is {channels}, but colour augmentation needs 1 or 3 "
            "channels. Set AUG.AUTO_AUGMENT none and AUG.COLOR_JITTER 0; or, if every channel is a "
            "band, DATA.PIXEL_RANGE ([0,255] for 8-bit images)."
        )
    check_readable(cfg, split)
    given = preprocessing.pixel_range
    if given and (measured := _deep_range(split, preprocessing)):
        least, most = measured
        span = min(most, given[1]) - max(least, given[0])
        if least < most and 255 * span / (given[1] - given[0]) < _FLAT:
            raise InputError(
                f"The values in {split.source} run from {least:g} to {most:g}, so DATA.PIXEL_RANGE "
                f"{list(given)} leaves them constant. Set it to {_with_margin(least, most)}."
            )


def check_readable(cfg: Config, split: Split) -> None:
    """Raise InputError if too many images need another setting or package to be decoded.

    Their share is estimated from a sample, and the limit is DATA.MAX_UNREADABLE.
    """
    if split.store.is_synthetic:
        return
    preprocessing = cfg.preprocessing
    for fraction, indices in _sample(split):
        failures = {}
        for index in indices:
            try:
                image = preprocessing.open(split.store, split.row(index)).overview()
                if not image.is_plain or preprocessing.bands or preprocessing.channels not in MODES:
                    preprocessing.decode(image)
            except Unsupported as reason:
                failures[index] = str(reason)
            except Unreadable:
                continue  # the loader names and counts damaged files
        failing = len(failures) / len(indices)
        count = fraction * failing * len(split)
        # A few failures in a sample say little about their number, which the loader will count.
        if failing >= 0.25 and count > cfg.data.max_unreadable * split.whole_size:
            index, why = next(iter(failures.items()))
            example = printable(f"{split.location(index)}: {why}")
            raise InputError(
                f"About {max(1, round(count)):,} of the {len(split):,} images in "
                f"{printable(split.source)} cannot be read, such as {example}."
            )


def _sample(split: Split) -> list[tuple[float, list[int]]]:
    """Sample images by file extension. Return (share of the data, image indices) per extension."""
    drawn = np.random.default_rng(0).choice(len(split), min(len(split), _NAMES), replace=False)
    groups: dict[str, list[int]] = {}
    for index in drawn.tolist():
        extension = _EXTENSION.search(split.location(index).lower())
        groups.setdefault(extension[0] if extension else "", []).append(index)
    commonest = sorted(groups.values(), key=len, reverse=True)[:_EXTENSIONS]
    return [(len(group) / len(drawn), group[:_IMAGES]) for group in commonest]


def _opened(split: Split, preprocessing: Preprocessing) -> Iterator[tuple[float, LazyImage]]:
    """Yield (share of the data set that it represents, image) for each readable sampled image."""
    for fraction, indices in _sample(split):
        for index in indices:
            with contextlib.suppress(Unreadable):
                image = preprocessing.open(split.store, split.row(index))
                yield fraction / len(indices), image.overview()


def _is_mostly_cropped(split: Split, preprocessing: Preprocessing) -> bool:
    """Return whether, for most images, the centre crop would cut off more than half the area."""
    seen = math.prod(preprocessing.size)
    hidden = (
        fraction
        for fraction, image in _opened(split, preprocessing)
        if math.prod(preprocessing.resized_size(image.height, image.width)) > 2 * seen
    )
    return preprocessing.resize == "crop" and sum(hidden) > 0.5


def _common_bands(split: Split, preprocessing: Preprocessing) -> int:
    """Return the commonest channel count among the images, where 0 stands for grey or RGB."""
    fractions: dict[int, float] = defaultdict(float)
    for fraction, image in _opened(split, preprocessing):
        has_more = image.has_bands_beyond_rgb
        if image.has_doubtful_alpha and not has_more:
            with contextlib.suppress(Unreadable):
                alpha = image.stored()[-1]
                # Real transparency is partial only along edges.
                has_more = bool(np.mean((alpha > 0) & (alpha < opaque(alpha))) > 0.5)
        fractions[image.bands if has_more else 0] += fraction
    return max(fractions, key=fractions.__getitem__, default=0)


def _deep_range(split: Split, preprocessing: Preprocessing) -> tuple[float, float] | None:
    """Return the minimum and maximum pixel value of the sampled images that are not 8-bit.

    No-data values are ignored. Return None if there are no such images, or if they are a minority
    that `preprocessing` can already decode.
    """
    extremes: list[float] = []
    deep_fraction = 0.0
    needs_range = False
    for fraction, image in _opened(split, preprocessing):
        if image.is_plain:
            continue
        with contextlib.suppress(Unreadable):
            values = _measurements(image, preprocessing)
            if values.dtype == np.uint8 or not values.size:
                continue
            extremes += [float(values.min()), float(values.max())]
            deep_fraction += fraction
            try:
                preprocessing.decode(image)
            except Unreadable:
                needs_range = True
    return (min(extremes), max(extremes)) if needs_range or deep_fraction >= 0.5 else None


def _measurements(image: LazyImage, preprocessing: Preprocessing) -> np.ndarray:
    """Return the raw values of the image's used channels, omitting NaN, no-data and alpha."""
    if preprocessing.bands:
        image = image.with_bands(preprocessing.bands)
    values = image.stored()
    if image.has_doubtful_alpha and preprocessing.channels in (1, 3):
        values = values[:-1]
    if image.no_data is not None:
        values = values[values != image.no_data]
    if values.dtype.kind == "f":
        values = values[np.abs(values) < np.float32(_HUGE)]
    measured = values[~np.isin(values, _NO_DATA)]
    # Beside one other value, a mark is more likely the white of a binary image.
    is_binary = measured.size and measured.min() == measured.max() and values.min() >= 0
    return values if is_binary else measured


def _with_margin(least: float, most: float) -> list[float]:
    """Return the pixel range [least, most] widened by about 10% each way, in round numbers.

    The margin allows for values that the sampled images did not contain.
    """
    margin = (most - least) / 10 or 1
    step = 10.0 ** math.floor(math.log10(margin))
    low, high = math.floor((least - margin) / step) * step, math.ceil((most + margin) / step) * step
    if least >= 0:
        low = max(low, 0)
    if most >= 1 and most == int(most):  # a sensor of n bits gives at most 2**n - 1
        high = min(high, 2 ** int(most).bit_length() - 1)
    return [float(f"{low:.10g}"), float(f"{high:.10g}")]
