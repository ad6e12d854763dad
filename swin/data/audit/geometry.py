"""Warns when evaluation would see augmented images."""

from __future__ import annotations

import logging

import numpy as np

from swin.data.io.stores import DatasetStore
from swin.data.split import Split
from swin.utils.seeding import keeping_random_state, seed_libraries

log = logging.getLogger(__name__)

_READ_TWICE = 16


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
