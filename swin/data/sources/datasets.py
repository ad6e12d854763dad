"""Reads a user's map-style Dataset as a split."""

from __future__ import annotations

from typing import Any

import numpy as np

from swin.data.images.decode import LazyImage
from swin.data.io.stores import DatasetStore
from swin.data.split import Column, Split, named_split, unlabelled_split
from swin.data.target_kind import TargetKind
from swin.data.targets import MAX_CLASSES
from swin.errors import InputError, counted

_CHECKED_ITEMS = 32


def read_dataset(dataset: Any, targets: TargetKind = TargetKind.CLASS) -> Split:
    """A target is a class's name or its number in `dataset.classes`, a vector, or absent."""
    source, store = f"the {type(dataset).__name__}", DatasetStore(dataset)
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
        raise InputError(
            f"The data is a {type(dataset).__name__} without items to index. Give a path, or a "
            "map-style Dataset of (image, target) that is not empty."
        )
    may_lack_labels = targets in (TargetKind.NONE, TargetKind.OPTIONAL_CLASS)
    if may_lack_labels and not isinstance(dataset[0], (tuple, list)):
        store = DatasetStore(_WithoutTargets(dataset), type(dataset).__name__)
    if may_lack_labels and (_target(store, 0) is None or targets == TargetKind.NONE):
        return unlabelled_split(source, store, len(dataset))
    found = _targets(store)
    while not hasattr(dataset, "classes") and hasattr(dataset, "dataset"):  # a Subset
        dataset = dataset.dataset
    names = [str(name) for name in getattr(dataset, "classes", ())]
    if targets in (TargetKind.TAGS, TargetKind.NUMBERS):
        return _vectors(source, store, found, names, targets)
    if all(isinstance(target, str) for target in found):
        column = Column(found)
        return named_split(source, store, column.values, column.codes)
    limit = len(names) or MAX_CLASSES
    for row, target in enumerate(found):
        is_whole = _as_array(target).dtype.kind in "iub" and np.ndim(target) == 0
        if not (is_whole and 0 <= target < limit):
            raise InputError(
                f"{source}: the class of {store.location(row)!r} is {target!r}; it must be a "
                f"number from 0 to {limit - 1:,}. For a vector of 0 and 1, set MODEL.TASK "
                "multilabel; for real numbers, MODEL.TASK regression."
            )
    labels = np.array([int(target) for target in found], np.int32)
    return Split(source, store, labels, names or list(map(str, range(labels.max() + 1))), True)


class _WithoutTargets:
    def __init__(self, images: Any) -> None:
        self.images = images

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, row: int) -> tuple[Any, None]:
        return self.images[row], None


def _as_array(target: Any) -> np.ndarray:
    try:
        return np.asarray(target)
    except ValueError:  # a ragged list
        return np.asarray(None)


def _vectors(
    source: str, store: DatasetStore, found: list[Any], names: list[str], targets: TargetKind
) -> Split:
    width = len(names) or _as_array(found[0]).size
    labels = np.empty((len(found), width), np.float32)
    for row, target in enumerate(found):
        values = _as_array(target)
        fits = values.dtype.kind in "iubf" and values.ndim < 2 and values.size == width > 0
        if fits:
            labels[row] = values
            known = labels[row][~np.isnan(labels[row])]
            fits = all(np.isin(known, (0, 1)) if targets == TargetKind.TAGS else np.isfinite(known))
        if not fits:
            each = "0, 1 or NaN" if targets == TargetKind.TAGS else "finite or NaN"
            raise InputError(
                f"{source}: the target of {store.location(row)} is {target!r}; it must be "
                f"{counted(width, 'number')}, one for each of `dataset.classes`, each {each}."
            )
    return Split(source, store, labels, names or list(map(str, range(width))), not names)


def _targets(store: DatasetStore) -> list[Any]:
    """Take `dataset.targets` where a sample of the items bears it out, as that reads no image."""
    rows = range(len(store.dataset))
    listed: Any = getattr(store.dataset, "targets", ())
    if len(listed) == len(rows) and getattr(store.dataset, "target_transform", None) is None:
        sample = rows[:: max(1, len(rows) // _CHECKED_ITEMS)]
        if all(np.array_equal(_target(store, row), listed[row]) for row in sample):
            return list(listed)
    return [_target(store, row) for row in rows]


def _target(store: DatasetStore, row: int) -> Any:
    item = store.dataset[row]
    if not (isinstance(item, (tuple, list)) and len(item) == 2):
        raise InputError(
            f"{store.location(row)} is a {type(item).__name__}; it must be (image, target)."
        )
    LazyImage.of(item[0], False, store.location(row))
    return item[1]
