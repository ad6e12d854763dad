"""Opens a sample of a split's images, to measure them and to refuse those that cannot be read."""

from __future__ import annotations

import contextlib
import math
import re
from collections import defaultdict
from typing import Iterator

import numpy as np

from swin.data.images.decode import MODES, LazyImage, WrongBands, opaque
from swin.data.images.rasters import Unsupported
from swin.data.split import Split
from swin.data.transforms.preprocess import Preprocessing
from swin.errors import InputError, Unreadable
from swin.utils.text import printable

_NAMES = 4096  # are drawn from a split
_EXTENSIONS = 8  # the commonest among those names
_IMAGES = 64  # are opened for each extension
_EXTENSION = re.compile(r"\.[a-z]\w{1,4}$")
# Rasters mark missing pixels by one of these, or by a float of a magnitude above _HUGE.
_NO_DATA = (-99999, -32768, -32767, -9999, 65535, -(2**31), 2**31 - 1, 2**32 - 1)
_HUGE = 1e29


def _sample(split: Split) -> list[tuple[float, list[int]]]:
    """Return, for each common extension, its fraction of the split and some of its images."""
    drawn = np.random.default_rng(0).choice(len(split), min(len(split), _NAMES), replace=False)
    groups: dict[str, list[int]] = {}
    for index in drawn.tolist():
        extension = _EXTENSION.search(split.location(index).lower())
        groups.setdefault(extension[0] if extension else "", []).append(index)
    commonest = sorted(groups.values(), key=len, reverse=True)[:_EXTENSIONS]
    return [(len(group) / len(drawn), group[:_IMAGES]) for group in commonest]


def _opened(split: Split, preprocessing: Preprocessing) -> Iterator[tuple[float, LazyImage]]:
    """Yield each sampled image that opens, after the fraction of the split that it stands for."""
    for fraction, indices in _sample(split):
        for index in indices:
            with contextlib.suppress(Unreadable):
                image = preprocessing.open(split.store, split.row(index))
                yield fraction / len(indices), image.overview()


def is_mostly_cropped(split: Split, preprocessing: Preprocessing) -> bool:
    """Return whether the centre crop hides more than half of most of the split's images."""
    hidden = (
        fraction
        for fraction, image in _opened(split, preprocessing)
        if preprocessing.seen_fraction(image.height, image.width) < 0.5
    )
    return preprocessing.resize == "crop" and sum(hidden) > 0.5


def common_bands(split: Split, preprocessing: Preprocessing) -> int:
    """Return the number of bands that most images have, or 0 if they are grey or RGB pictures."""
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


def deep_range(split: Split, preprocessing: Preprocessing) -> tuple[float, float] | None:
    """Return the least and the greatest value in the sampled deep images, apart from no-data marks.

    Return None if there are none, or if they are a minority that `preprocessing` can round.
    """
    extremes: list[float] = []
    deep_fraction = 0.0
    needs_range = False
    for fraction, image in _opened(split, preprocessing):
        if image.is_plain:
            continue
        with contextlib.suppress(Unreadable):
            values = _measurements(image, preprocessing)
            if values.dtype != np.uint8 and values.size:
                extremes += [float(values.min()), float(values.max())]
                deep_fraction += fraction
                needs_range = needs_range or not _decodes(image, preprocessing)
    return (min(extremes), max(extremes)) if needs_range or deep_fraction >= 0.5 else None


def _measurements(image: LazyImage, preprocessing: Preprocessing) -> np.ndarray:
    """Return the stored values that reach the model, without NaN, no-data marks and alpha."""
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


def _decodes(image: LazyImage, preprocessing: Preprocessing) -> bool:
    try:
        preprocessing.decode(image)
    except Unreadable:
        return False
    return True


def with_margin(least: float, most: float) -> list[float]:
    """Widen a range by a tenth and round it outwards, as a sample has not seen every value."""
    margin = (most - least) / 10 or 1
    step = 10.0 ** math.floor(math.log10(margin))
    low, high = math.floor((least - margin) / step) * step, math.ceil((most + margin) / step) * step
    if least >= 0:
        low = max(low, 0)
    if most >= 1 and most == int(most):  # a sensor of n bits gives at most 2**n - 1
        high = min(high, 2 ** int(most).bit_length() - 1)
    return [float(f"{low:.10g}"), float(f"{high:.10g}")]


def check_readable(split: Split, preprocessing: Preprocessing, key: str, allowed: float) -> None:
    """Refuse a split if more than the fraction `allowed` of it is in an unsupported form.

    `key` is the config key of the model's channels.
    """
    for fraction, indices in _sample(split):
        failures: list[tuple[int, int, Unsupported]] = []
        for index in indices:
            bands = 0
            try:
                image = preprocessing.open(split.store, split.row(index)).overview()
                bands = image.bands
                if not image.is_plain or preprocessing.bands or preprocessing.channels not in MODES:
                    preprocessing.decode(image)
            except Unsupported as error:
                failures.append((index, bands, error))
            except Unreadable:
                continue  # the loader names and counts damaged files
        failing = len(failures) / len(indices)
        count = fraction * failing * len(split)
        # A few failures in a sample say little about their number, which the loader will count.
        if failing < 0.25 or count <= allowed * split.whole_size:
            continue
        index, bands, reason = failures[0]
        message = printable(
            f"About {max(1, round(count)):,} of the {len(split):,} images "
            f"in {split.source} cannot be read, such as {split.location(index)}: {reason}."
        )
        if isinstance(reason, WrongBands):
            message += f" Set {key} {bands}, or choose bands with DATA.BANDS."
            if bands in MODES and preprocessing.channels not in MODES:
                message += " Only a TIFF has more than 1 to 4 bands."
        raise InputError(message)
