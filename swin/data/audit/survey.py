"""Reads every image once, for its size, its channels' moments, duplicates and damage."""

from __future__ import annotations

import collections
import hashlib
from dataclasses import dataclass, field
from typing import Sequence

import numpy as np

from swin.data.errors import Unreadable
from swin.data.split import Split
from swin.data.transforms.preprocess import Preprocessing


@dataclass
class Survey:
    """What reading every image of a split has shown."""

    hashes: np.ndarray  # uint64 [images]; 0 for an unreadable image
    moments: np.ndarray  # [2, channels]: the sums of each image's mean and mean square, from 0 to 1
    unreadable: dict[str, str] = field(default_factory=dict)  # image -> why
    sizes: collections.Counter[tuple[int, int]] = field(default_factory=collections.Counter)

    def mean_and_std(self) -> tuple[list[float], list[float]]:
        mean, square = self.moments / max(1, len(self.hashes) - len(self.unreadable))
        std = np.sqrt(np.maximum(square - mean**2, 0))
        return mean.round(4).tolist(), std.round(4).tolist()


def survey(split: Split, preprocessing: Preprocessing) -> Survey:
    """Read every image. The moments are of the pixels that evaluation would give the model."""
    found = Survey(np.zeros(len(split), np.uint64), np.zeros((2, preprocessing.channels)))
    store = split.store
    for index in range(len(split)):
        row = split.row(index)
        try:
            content = store.read(row)
            if store.is_synthetic:
                size = preprocessing.size[::-1]
                pixels = preprocessing.load(store, row)
            else:
                image = preprocessing.open(store, row)
                size = image.width, image.height
                pixels = preprocessing.pixels(image)
        except Unreadable as reason:
            found.unreadable[split.location(index)] = str(reason)
            continue
        values = pixels.numpy().reshape(len(pixels), -1).astype(np.float64) / 255
        found.moments += values.mean(axis=1), np.square(values).mean(axis=1)
        found.sizes[size[0], size[1]] += 1
        found.hashes[index] = int.from_bytes(hashlib.sha256(content).digest()[:8], "little")
    return found


def duplicates(splits: Sequence[Split], surveys: Sequence[Survey]) -> dict[str, list[list[str]]]:
    """Return the sets of files that have the same bytes, grouped by the harm that they do."""
    hashes = np.concatenate([found.hashes for found in surveys])
    values, counts = np.unique(hashes[hashes != 0], return_counts=True)
    copies: dict[int, list[tuple[Split, int]]] = {}
    for split, found in zip(splits, surveys):
        for index in np.flatnonzero(np.isin(found.hashes, values[counts > 1])).tolist():
            copies.setdefault(int(found.hashes[index]), []).append((split, index))
    kinds: dict[str, list[list[str]]] = {"across_splits": [], "under_two_labels": [], "other": []}
    for files in copies.values():
        paths = [split.location(index) for split, index in files]
        is_across = len({id(split) for split, _ in files}) > 1
        labels = {split.labels[index].tobytes() for split, index in files if split.classes}
        if is_across:
            kinds["across_splits"].append(paths)
        if len(labels) > 1:
            kinds["under_two_labels"].append(paths)
        elif not is_across:
            kinds["other"].append(paths)
    return kinds
