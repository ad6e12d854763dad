"""Opens a sample of a split's images, to warn before training of bands or depth being lost."""

from __future__ import annotations

import logging
import math
import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from swin.data.errors import Unreadable
from swin.data.images.decode import MODES, LazyImage, NoScale, WrongBands, default_range, opaque
from swin.data.images.floats import scaled
from swin.data.images.rasters import Unsupported
from swin.data.split import Split
from swin.data.transforms.preprocess import NEARLY_BLACK, Preprocessing, as_tensor
from swin.errors import InputError
from swin.utils.text import printable

log = logging.getLogger(__name__)

_NAMES = 4096  # are drawn from a split
_EXTENSIONS = 8  # the commonest among those names
_IMAGES = 32  # are opened for each extension
_VALUES = 4096  # are drawn from each deep image
_EXTENSION = re.compile(r"\.[a-z]\w{1,4}$")
_FLAT_BYTES = 3  # a standard deviation, of 255, below which 8 bits show nothing
_FLAT_FLOATS = 0.1
_MAX_CLIPPED = 0.01


@dataclass
class _Seen:
    """The bands and values of the sampled images."""

    bands: Counter[int] = field(default_factory=Counter)  # of the images that the model can take
    hidden: int = 0  # the most bands of an image that is cut down to RGB
    alpha_is_data: int = 0  # the bands of an image whose alpha looks like a measurement
    stored: list[np.ndarray] = field(default_factory=list)  # [bands, values] of each deep image
    levels: list[np.ndarray] = field(default_factory=list)  # the same, from 0 to 255


def check_pixels(split: Split, preprocessing: Preprocessing, key: str, allowed: float) -> None:
    """Check formats, bands and range. `key` is the config key of the model's channels."""
    seen = check_readable(split, preprocessing, key, allowed)
    _check_bands(seen, split.source, preprocessing.channels, key)
    _check_range(seen, split.source, preprocessing)


def check_readable(split: Split, preprocessing: Preprocessing, key: str, allowed: float) -> _Seen:
    """Refuse a split if more than the fraction `allowed` of it is in an unsupported form."""
    seen = _Seen()
    for fraction, indices in _by_extension(split):
        failures: list[tuple[int, int, Unsupported]] = []
        for index in indices:
            bands = 0
            try:
                lazy = preprocessing.open(split.store, split.row(index))
                bands = lazy.bands
                _look(lazy, preprocessing, seen)
            except Unsupported as error:
                failures.append((index, bands, error))
            except Unreadable:
                continue  # the loader names and counts damaged files
        if not failures:
            continue
        index, bands, reason = failures[0]
        failing = len(failures) / len(indices)
        count = fraction * failing * len(split)
        message = printable(
            f"About {max(1, round(count)):,} of the {len(split):,} images "
            f"in {split.source} cannot be read, such as {split.location(index)}: {reason}."
        )
        if isinstance(reason, WrongBands):
            message += f" Set {key} {bands}."
            if bands in MODES and preprocessing.channels not in MODES:
                message += " Only a TIFF has more than 1 to 4 bands."
        elif isinstance(reason, NoScale) and seen.stored:
            message += f" {_advice(seen.stored)}"
        # A few failures in a sample say little about their number, which the loader will count.
        if failing >= 0.25 and count > allowed * split.whole_size:
            raise InputError(message)
        log.warning(message)
    return seen


def _by_extension(split: Split) -> list[tuple[float, list[int]]]:
    """Return, for each common extension, its fraction of the split and some of its images."""
    drawn = np.random.default_rng(0).choice(len(split), min(len(split), _NAMES), replace=False)
    groups: dict[str, list[int]] = {}
    for index in drawn.tolist():
        extension = _EXTENSION.search(split.location(index).lower())
        groups.setdefault(extension[0] if extension else "", []).append(index)
    commonest = sorted(groups.values(), key=len, reverse=True)[:_EXTENSIONS]
    return [(len(group) / len(drawn), group[:_IMAGES]) for group in commonest]


def _look(lazy: LazyImage, preprocessing: Preprocessing, seen: _Seen) -> None:
    """Record an image, raising what the loader would. An ordinary image is not decoded."""
    flattened = lazy.has_doubtful_alpha and preprocessing.channels in (1, 3)
    if lazy.is_plain and preprocessing.channels in MODES and not flattened:
        seen.bands[lazy.bands] += 1
        return
    try:
        decoded = preprocessing.decode(lazy)
    except NoScale:
        seen.stored.append(_some(lazy.stored()))
        raise
    seen.bands[lazy.bands] += 1
    if lazy.has_bands_after_rgb and lazy.bands > preprocessing.channels:
        seen.hidden = max(seen.hidden, lazy.bands)
    try:
        stored = _some(lazy.stored())
    except Unsupported:  # without the extra, Pillow still gives the upper byte of 16-bit colour
        if seen.hidden:
            return
        stored, flattened = _some(as_tensor(decoded).numpy()).astype(np.uint16) * 257, False
    if flattened:
        stored, alpha = stored[:-1], stored[-1]
        if np.mean((alpha > 0) & (alpha < opaque(alpha))) > 0.5:
            seen.alpha_is_data = lazy.bands
    if stored.dtype != np.uint8:
        seen.stored.append(stored)
        seen.levels.append(scaled(stored, *(preprocessing.pixel_range or default_range(stored))))


def _some(values: np.ndarray) -> np.ndarray:
    _, height, width = values.shape
    rng = np.random.default_rng(0)
    return values[:, rng.integers(height, size=_VALUES), rng.integers(width, size=_VALUES)]


def _check_bands(seen: _Seen, source: str, channels: int, key: str) -> None:
    if seen.hidden:
        log.warning(
            f"Images in {source} have {seen.hidden} bands, and those after the third are left "
            f"out. Set {key} {seen.hidden} to use them."
        )
    elif seen.alpha_is_data:
        log.warning(
            f"The last band of images in {source} is marked as alpha, so it fades the others to "
            f"white. If it is a measurement, such as near infrared, set {key} {seen.alpha_is_data}."
        )
    elif channels in (2, 4) and seen.stored and not seen.bands.keys() & {2, 4}:
        bands = max(seen.bands, default=1)
        log.warning(
            f"{key} is {channels}, but the images in {source} have {bands} band(s), so the last "
            f"channel is constant. Set {key} {bands}."
        )


def _check_range(seen: _Seen, source: str, preprocessing: Preprocessing) -> None:
    given = preprocessing.pixel_range
    if not seen.levels:
        if given and given != (0, 255) and seen.bands:
            log.warning(f"DATA.PIXEL_RANGE has no effect on {source}, which is read in 8 bits.")
        return
    stored = _finite(seen.stored)
    levels = _finite(seen.levels)
    if not stored.size:
        log.warning(f"The images in {source} hold only NaN or infinity.")
        return
    # Bands may differ in their means while each is constant.
    bands = range(min(len(image) for image in seen.levels))
    deviation = max(_finite([image[band] for image in seen.levels]).std() for band in bands)
    flat = deviation < (_FLAT_FLOATS if given else _FLAT_BYTES)
    clipped = np.mean((stored < given[0]) | (stored > given[1])) if given else 0
    found = f"The values in {source} run from about {stored.min():g} to {stored.max():g}"
    if clipped > _MAX_CLIPPED:
        log.warning(
            f"{found}, and {clipped:.0%} of them lie outside DATA.PIXEL_RANGE and are clipped. "
            f"Is that meant? If not: {_advice(seen.stored)}"
        )
    elif flat or np.quantile(levels, 0.99) < NEARLY_BLACK:
        log.warning(f"{found}, so the images come out nearly constant. {_advice(seen.stored)}")
    elif not preprocessing.full_depth:
        log.info(f"The images in {source} are rounded to 8 bits; DATA.PIXEL_RANGE keeps more.")


def _finite(images: list[np.ndarray]) -> np.ndarray:
    values = np.concatenate([image.ravel() for image in images]).astype(np.float64)
    return values[np.isfinite(values)]


def _advice(images: list[np.ndarray]) -> str:
    """Suggest a DATA.PIXEL_RANGE with a margin, as the sample has not seen every value."""
    values = _finite(images)
    # A no-data mark, such as -9999, lies far from all else.
    inner = values[(values > values.min(initial=0)) & (values < values.max(initial=0))]
    if inner.size and np.ptp(inner) > 0:
        values = values[np.abs(values - np.median(inner)) <= 2 * np.ptp(inner)]
    least, most = np.quantile(values, [0.0005, 0.9995]) if values.size else (0, 1)
    margin = (most - least) / 10 or 1
    step = 10.0 ** math.floor(math.log10(margin))
    low, high = math.floor((least - margin) / step) * step, math.ceil((most + margin) / step) * step
    if least >= 0:
        low = max(low, 0)
    if most >= 1 and all(image.dtype.kind != "f" for image in images):
        high = min(high, 2 ** math.ceil(most).bit_length() - 1)
    return f"Set DATA.PIXEL_RANGE [{low:.10g},{high:.10g}], or the range of your sensor."
