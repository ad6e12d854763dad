"""Warns when evaluation would see little of an image, or an augmented one."""

from __future__ import annotations

import contextlib
import logging

import numpy as np

from swin.data.errors import Unreadable
from swin.data.io.stores import DatasetStore
from swin.data.split import Split
from swin.data.transforms.preprocess import Preprocessing
from swin.utils.seeding import keeping_random_state, seed_libraries

log = logging.getLogger(__name__)

_IMAGES = 33
_READ_TWICE = 16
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


def check_repeatable(held: Split) -> None:
    """Warn if a Dataset's held-out items differ between two reads, as under a random transform."""
    store = held.store
    if not isinstance(store, DatasetStore):
        return
    with keeping_random_state():
        seed_libraries(0)
        for index in np.linspace(0, len(held) - 1, _READ_TWICE, dtype=int):
            row = held.row(index)
            first, second = (np.array(store.item(row)[0]).tobytes() for _ in range(2))
            if first != second:
                log.warning(
                    f"{held.location(index)} differs between two reads, so the held-out images are "
                    "augmented too, and their scores are noisy. Pass the augmentation to "
                    "`swin.train` as `transform`, or give `val_data`."
                )
                return
