"""Runs `swin data`, which shows what training would read."""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
import logging.handlers
import math
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from swin.config import Config
from swin.data.copies import find_copies
from swin.data.sources.builtin import idx_folder
from swin.data.spec import TargetKind
from swin.data.split import Split
from swin.data.transforms.augment import Draws
from swin.data.transforms.preprocess import Preprocessing
from swin.errors import Unreadable, counted, some_of
from swin.inference.report import render, thumbnail
from swin.objectives.base import Objective
from swin.run import build
from swin.run.resolve.data import Data, training_data
from swin.run.resolve.pixels import check_channels, with_pixel_format, with_whole_images
from swin.run.resolve.pretrained import with_reachable_weights
from swin.utils.outputs import Outputs
from swin.utils.seeding import keeping_random_state
from swin.utils.text import printable

log = logging.getLogger(__name__)

_PAGE = "data.html"
_SHOWN_CLASSES, _SHOWN_IMAGES = 100, 4
_HARMFUL_COPIES = {"across_splits": "in both splits", "under_two_labels": "under two labels"}


def inspect_data(cfg: Config, report: Path | None, overwrite: bool = False) -> dict[str, Any]:
    """Read the training and validation images, and return class counts, statistics and problems.

    The result is what `swin data --json` prints. `report` is a folder for an HTML page of examples.
    """
    targets = cfg.target_kind
    path = Path(os.path.expanduser(cfg.data.data_path))
    if cfg.data.dataset == "fashion_mnist" and cfg.data.data_path and not idx_folder(path):
        cfg = cfg.with_values({"DATA.DATASET": "imagenet"}, "the data")  # as with no --cfg
    outputs = Outputs([cfg.data.data_path], overwrite)
    if report:
        outputs.check(report / _PAGE, "report")
    cfg, pretrained = with_reachable_weights(with_whole_images(cfg))
    with _collected_warnings() as warnings:
        cfg, data = training_data(cfg, targets=targets, pretrained=pretrained)
        cfg = with_pixel_format(cfg, data.train)
        check_channels(cfg, data.train, training=report is not None)
        splits = {"train": data.train, "val": data.val}
        preprocessing = replace(cfg.preprocessing, whole="")
        images = len(data.train) + len(data.val)
        log.info(f"Reading {images:,} images, which are {cfg.preprocessing.describe()}.")
        train, val = (_survey(split, preprocessing) for split in splits.values())
        copies = _duplicates(list(splits.values()))
        if unreadable := {**train.unreadable, **val.unreadable}:
            example = printable(": ".join(next(iter(unreadable.items()))))
            log.warning(f"{counted(len(unreadable), 'image')} unreadable, such as {example}.")
        for kind, harm in _HARMFUL_COPIES.items():
            if copies[kind]:
                example = some_of(copies[kind][0], 3)
                log.warning(f"{counted(len(copies[kind]), 'image')} {harm}, such as {example}.")

    objective = build.build_objective(cfg, data.train.classes)
    result = {
        "splits": {"train": train.about, "val": val.about},
        "classes": data.train.classes or data.val.classes,
        "counts": {name: _counts(split, objective) for name, split in splits.items()},
        "example": data.example,
        "ignored": data.ignored,
        "warnings": [record.getMessage() for record in warnings],
        "encoding": data.notes.get("encoding"),
        "unreadable": unreadable,
        "duplicates": copies,
        "mean": train.mean.round(4).tolist(),
        "std": train.std.round(4).tolist(),
        **objective.describe_data(splits),
    }
    if report:
        with keeping_random_state():
            outputs.write_text(report / _PAGE, "report", _page(cfg, data, objective, result))
        log.info(f"Wrote {report / _PAGE}.")
    return result


@contextlib.contextmanager
def _collected_warnings() -> Iterator[list[logging.LogRecord]]:
    handler = logging.handlers.BufferingHandler(sys.maxsize)
    handler.setLevel(logging.WARNING)
    logging.getLogger("swin").addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logging.getLogger("swin").removeHandler(handler)


def _counts(split: Split, objective: Objective) -> dict[str, int]:
    """Return the number of images that have each class, multi-label tag or regression target."""
    if split.labels.ndim == 1:
        counts = np.bincount(split.labels, minlength=len(split.classes))
    else:
        counts = objective.is_labelled(split.labels).sum(axis=0)
    return dict(zip(split.classes, counts.tolist()))


def _examples(split: Split, objective: Objective) -> Iterator[tuple[str, list[int]]]:
    """Yield (class name, indices of a few of its images) for the report's gallery of examples.

    Regression data, or data without classes, gives a single group called "Images".
    """
    has_classes = split.classes and objective.targets != TargetKind.NUMBERS
    for label, name in enumerate(split.classes[:_SHOWN_CLASSES] if has_classes else ["Images"]):
        indices = np.arange(len(split))
        if has_classes and split.labels.ndim == 1:
            indices = indices[split.labels == label]
        elif has_classes:
            indices = indices[objective.is_labelled(split.labels[:, label])]
        count = min(len(indices), _SHOWN_IMAGES if has_classes else 4 * _SHOWN_IMAGES)
        yield name, indices[np.linspace(0, len(indices) - 1, count).astype(int)].tolist()


def _page(cfg: Config, data: Data, objective: Objective, result: dict[str, Any]) -> str:
    split = data.train
    examples = []
    for name, indices in _examples(split, objective):
        pictures = []
        for index in indices:
            with contextlib.suppress(Unreadable):
                draws = Draws(cfg.seed, index, range(1))
                before, after = objective.preview(split, index, cfg.augmentation, draws)
                pictures.append((split.location(index), thumbnail(before), thumbnail(after)))
        examples.append((name, pictures))
    figures = {
        "training images": f"{len(data.train):,}",
        "validation images": f"{len(data.val):,}",
        "classes": f"{len(result['classes']):,}",
        "unreadable": f"{len(result['unreadable']):,}",
    }
    values = {"found": result, "examples": examples, "colours": objective.class_colours()}
    return render("data.html", "Data", split.source, figures, **values)


class _Survey(NamedTuple):
    """The image sizes, unreadable files and pixel statistics of the training or validation set."""

    about: dict[str, Any]  # its entry under `splits` in the JSON
    unreadable: dict[str, str]  # image -> why
    mean: np.ndarray  # by channel, from 0 to 1, of the pixels that evaluation gives the model
    std: np.ndarray


def _survey(split: Split, preprocessing: Preprocessing) -> _Survey:
    moments = np.zeros((2, preprocessing.channels))  # the sums of each image's mean and mean square
    counts: collections.Counter[tuple[int, int]] = collections.Counter()
    unreadable = {}
    for index in range(len(split)):
        try:
            if split.store.is_synthetic:
                height, width = preprocessing.size
                pixels = preprocessing.load(split.store, split.row(index))
            else:
                image = preprocessing.open(split.store, split.row(index))
                height, width = image.height, image.width
                pixels = preprocessing.pixels(image.overview())
        except Unreadable as reason:
            unreadable[split.location(index)] = str(reason)
            continue
        values = pixels.numpy().reshape(len(pixels), -1).astype(np.float64) / 255
        moments += values.mean(axis=1), np.square(values).mean(axis=1)
        counts[width, height] += 1

    sizes = sorted(counts.elements(), key=math.prod)
    places = {"smallest": 0, "median": len(sizes) // 2, "largest": -1} if sizes else {}
    shown = {name: list(sizes[place]) for name, place in places.items()}
    about = {"images": len(split), "source": split.source, "sizes": shown}
    mean, square = moments / max(1, len(sizes))
    return _Survey(about, unreadable, mean, np.sqrt(np.maximum(square - mean**2, 0)))


def _duplicates(splits: Sequence[Split]) -> dict[str, list[list[str]]]:
    """Return groups of duplicate images' paths, under `across_splits`, `under_two_labels`, `other`.

    `splits` are the training and validation sets, so the first kind of duplicate is a data leak.
    """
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
