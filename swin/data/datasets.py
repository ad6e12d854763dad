"""A user's map-style Dataset as a split."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from swin.data.decode import Photo
from swin.data.split import NamedLabels, NumberedLabels, Split
from swin.data.stores import Items
from swin.errors import InputError

_CHECKED_ITEMS = 32


def read_dataset(dataset: Any) -> Split:
    """A target is a class's name, or its number in `dataset.classes`."""
    source, store = f"the {type(dataset).__name__}", Items(dataset)
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
        raise InputError(
            f"The data is a {type(dataset).__name__} without items to index. Give a path, or a "
            "map-style Dataset of (image, target) that is not empty."
        )
    targets = _targets(store)
    if all(isinstance(target, str) for target in targets):
        named = NamedLabels()
        for target in targets:
            named.append(target)
        return named.split(source, store)
    while not hasattr(dataset, "classes") and hasattr(dataset, "dataset"):  # a Subset
        dataset = dataset.dataset
    numbered = NumberedLabels([str(name) for name in getattr(dataset, "classes", ())])
    for row, target in enumerate(targets):
        number = (
            operator.index(target)
            if np.asarray(target).dtype.kind in "iub" and np.ndim(target) == 0
            else repr(target)
        )
        numbered.append(number, store.location(row), source)
    return numbered.split(source, store)


def _targets(store: Items) -> list[Any]:
    """From `dataset.targets` where a sample of the items bears it out, as that reads no image."""
    rows = range(len(store.dataset))
    listed: Any = getattr(store.dataset, "targets", ())
    if len(listed) == len(rows) and getattr(store.dataset, "target_transform", None) is None:
        sample = rows[:: max(1, len(rows) // _CHECKED_ITEMS)]
        if all(np.array_equal(_target(store, row), listed[row]) for row in sample):
            return list(listed)
    return [_target(store, row) for row in rows]


def _target(store: Items, row: int) -> Any:
    item = store.dataset[row]
    if not (isinstance(item, (tuple, list)) and len(item) == 2):
        raise InputError(
            f"{store.location(row)} is a {type(item).__name__}; it must be (image, target)."
        )
    Photo.of(item[0], False, store.location(row))
    return item[1]
