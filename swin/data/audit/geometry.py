"""Warns when evaluation would see little of an image."""

from __future__ import annotations

import contextlib
import logging

import numpy as np

from swin.data.errors import Unreadable
from swin.data.split import Split
from swin.data.transforms.preprocess import Preprocessing

log = logging.getLogger(__name__)

_IMAGES = 33
_LEAST_SEEN = 0.5


def check_crop(split: Split, preprocessing: Preprocessing) -> None:
    """Read the sizes of a few evenly spaced images, and warn if the median one is mostly unseen."""
    if preprocessing.resize != "crop" or split.store.is_synthetic:
        return
    sizes = []
    for index in np.linspace(0, len(split) - 1, min(len(split), _IMAGES), dtype=int):
        with contextlib.suppress(Unreadable):
            image = preprocessing.open(split.store, split.row(index))
            sizes.append((image.height, image.width))
    if not sizes:
        return
    sizes.sort(key=lambda size: preprocessing.seen_fraction(*size))
    height, width = sizes[len(sizes) // 2]
    if (seen := preprocessing.seen_fraction(height, width)) < _LEAST_SEEN:
        log.warning(
            f"Evaluation and `predict` see only the central {seen:.0%} of a typical image of "
            f"{split.source} ({width} wide, {height} high). If its edges matter, set DATA.RESIZE "
            "to pad or squash."
        )
