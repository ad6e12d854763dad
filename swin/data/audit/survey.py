"""Reads every image once, for its size, its channels' moments, duplicates and damage."""

from __future__ import annotations

import collections
import itertools
from dataclasses import dataclass, field
from typing import Sequence

import numpy as np

from swin.data.copies import find_copies
from swin.data.errors import Unreadable
from swin.data.split import Split
from swin.data.transforms.preprocess import Preprocessing


@dataclass
class Survey:
    """What reading every image of a split has shown."""

    moments: np.ndarray  # [2, channels]: the sums of each image's mean and mean square, from 0 to 1
    unreadable: dict[str, str] = field(default_factory=dict)  # image -> why
    sizes: collections.Counter[tuple[int, int]] = field(default_factory=collections.Counter)

    def mean_and_std(self) -> tuple[list[float], list[float]]:
        mean, square = self.moments / max(1, sum(self.sizes.values()))
        std = np.sqrt(np.maximum(square - mean**2, 0))
        return mean.round(4).tolist(), std.round(4).tolist()


def survey(split: Split, preprocessing: Preprocessing) -> Survey:
    """Read every image. The moments are of the pixels that evaluation would give the model."""
    surveyed = Survey(np.zeros((2, preprocessing.channels)))
    store = split.store
    for index in range(len(split)):
        row = split.row(index)
        try:
            if store.is_synthetic:
                size = preprocessing.size[::-1]
                pixels = preprocessing.load(store, row)
            else:
                image = preprocessing.open(store, row)
                size = image.width, image.height
                pixels = preprocessing.pixels(image)
        except Unreadable as reason:
            surveyed.unreadable[split.location(index)] = str(reason)
            continue
        values = pixels.numpy().reshape(len(pixels), -1).astype(np.float64) / 255
        surveyed.moments += values.mean(axis=1), np.square(values).mean(axis=1)
        surveyed.sizes[size[0], size[1]] += 1
    return surveyed


def duplicates(splits: Sequence[Split]) -> dict[str, list[list[str]]]:
    """Return the sets of images that are copies of each other, grouped by the harm that they do."""
    originals = find_copies(*splits).originals
    is_repeated = np.bincount(originals)[originals] > 1
    images = ((split, index) for split in splits for index in range(len(split)))
    copies: dict[int, list[tuple[Split, int]]] = {}
    for original, image in itertools.compress(zip(originals, images), is_repeated):
        copies.setdefault(original, []).append(image)
    kinds: dict[str, list[list[str]]] = {"across_splits": [], "under_two_labels": [], "other": []}
    kinds["across_splits"] += [list(pair) for split in splits for pair in split.left_out]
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
