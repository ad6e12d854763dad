"""Runs `swin data`, which shows what training would read."""

from __future__ import annotations

import contextlib
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import torch
from yacs.config import CfgNode

from swin.builders.objectives import training_target_kind
from swin.builders.pixels import build_augmentation, build_preprocessing
from swin.config import with_overrides
from swin.data.audit.geometry import check_crop
from swin.data.audit.labels import pixel_shares
from swin.data.audit.survey import Survey, duplicates, survey
from swin.data.errors import Unreadable
from swin.data.sources.builtin import idx_folder
from swin.data.split import Split
from swin.data.target_kind import TargetKind
from swin.data.transforms.augment import Draws
from swin.data.transforms.paired import PairAugmenter, colours_of, overlaid
from swin.errors import counted, some_of
from swin.reports import pages
from swin.resolve.data import Data, training_data
from swin.resolve.pixels import check_channels, with_whole_images
from swin.utils.outputs import Outputs
from swin.utils.seeding import keeping_random_state
from swin.utils.text import printable

log = logging.getLogger(__name__)

_PAGE = "data.html"
_SHOWN_CLASSES, _SHOWN_IMAGES = 100, 4
_HARMFUL_COPIES = {
    "across_splits": "in both splits, so accuracy will look better than it is",
    "under_two_labels": "under two labels",
}


def inspect_data(cfg: CfgNode, report: Path | None, overwrite: bool = False) -> dict[str, Any]:
    """Return what `swin data --json` prints, and write a page into the folder `report`."""
    targets = training_target_kind(cfg)
    path = Path(os.path.expanduser(cfg.DATA.DATA_PATH))
    if cfg.DATA.DATASET == "fashion_mnist" and cfg.DATA.DATA_PATH and not idx_folder(path):
        cfg = with_overrides(cfg, {"DATA.DATASET": "imagenet"}, "the data")  # as with no --cfg
    outputs = Outputs([cfg.DATA.DATA_PATH], overwrite)
    if report:
        outputs.check(report / _PAGE, "report")
    with _collected_warnings() as warnings:
        cfg, data = training_data(with_whole_images(cfg), targets=targets)
        check_channels(cfg, data.train, training=report is not None)
        splits = {"train": data.train, "val": data.val}
        preprocessing = replace(build_preprocessing(cfg), whole="")
        check_crop(data.train, preprocessing)
        log.info(f"Reading {len(data.train) + len(data.val):,} images.")
        surveys = {name: survey(split, preprocessing) for name, split in splits.items()}
        copies = duplicates(list(splits.values()), list(surveys.values()))
        unreadable = {**surveys["train"].unreadable, **surveys["val"].unreadable}
        if unreadable:
            example = printable(": ".join(next(iter(unreadable.items()))))
            log.warning(f"{counted(len(unreadable), 'image')} unreadable, such as {example}.")
        for kind, harm in _HARMFUL_COPIES.items():
            if copies[kind]:
                example = some_of(copies[kind][0], 3)
                log.warning(f"{counted(len(copies[kind]), 'image')} {harm}, such as {example}.")

    mean, std = surveys["train"].mean_and_std()
    found = {
        "splits": {name: _about(split, surveys[name]) for name, split in splits.items()},
        "classes": data.train.classes or data.val.classes,
        "counts": {name: _counts(split, targets) for name, split in splits.items()},
        "example": data.example,
        "ignored": data.ignored,
        "warnings": warnings,
        "encoding": data.notes.get("encoding"),
        "unreadable": unreadable,
        "duplicates": copies,
        "mean": mean,
        "std": std,
    }
    if data.train.masks:
        found["pixel_shares"] = {name: pixel_shares(split) for name, split in splits.items()}
        found["legend"] = {key: cfg.DATA.SEG[key] for key in ("CLASSES", "IGNORE")}
    if report:
        with keeping_random_state():
            outputs.write_text(report / _PAGE, "report", _page(cfg, data, found))
        log.info(f"Wrote {report / _PAGE}.")
    return found


@contextlib.contextmanager
def _collected_warnings() -> Iterator[list[str]]:
    messages: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            messages.append(record.getMessage())

    handler = Collector(logging.WARNING)
    logging.getLogger("swin").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("swin").removeHandler(handler)


def _about(split: Split, found: Survey) -> dict[str, Any]:
    sizes = sorted(found.sizes.elements(), key=lambda size: size[0] * size[1])
    indices = {"smallest": 0, "median": len(sizes) // 2, "largest": -1} if sizes else {}
    return {
        "images": len(split),
        "source": split.source,
        "sizes": {name: list(sizes[index]) for name, index in indices.items()},
    }


def _counts(split: Split, targets: TargetKind) -> dict[str, int]:
    """Count the images of each class or tag, or those that have each number."""
    if split.labels.ndim == 1:
        counts = np.bincount(split.labels, minlength=len(split.classes))
    elif split.masks:
        counts = np.count_nonzero(split.labels, axis=0)
    else:
        are_tags = targets is TargetKind.TAGS
        counts = (split.labels == 1 if are_tags else ~np.isnan(split.labels)).sum(axis=0)
    return dict(zip(split.classes, counts.tolist()))


def _examples(split: Split, targets: TargetKind) -> Iterator[tuple[str, list[int]]]:
    """Yield each class's name with a few evenly spaced images of it."""
    has_classes = split.classes and targets is not TargetKind.NUMBERS
    for label, name in enumerate(split.classes[:_SHOWN_CLASSES] if has_classes else ["Images"]):
        indices = np.arange(len(split))
        if split.masks:
            indices = indices[split.labels[:, label] > 0]
        elif has_classes:
            is_tags = split.labels.ndim > 1
            indices = indices[split.labels[:, label] == 1 if is_tags else split.labels == label]
        count = min(len(indices), _SHOWN_IMAGES if has_classes else 4 * _SHOWN_IMAGES)
        yield name, indices[np.linspace(0, len(indices) - 1, count).astype(int)].tolist()


def _page(cfg: CfgNode, data: Data, found: dict[str, Any]) -> str:
    split = data.train
    preprocessing = build_preprocessing(cfg)
    augmenter = PairAugmenter(build_augmentation(cfg), preprocessing, split)

    def thumbnails(index: int) -> Iterator[tuple[str, str, str]]:
        with contextlib.suppress(Unreadable):
            before = after = preprocessing.load(split.store, split.row(index))
            draws = Draws(cfg.SEED, index, range(1))
            if split.masks:
                before = overlaid(before, torch.from_numpy(split.masks.read(split.row(index))[1]))
                after = overlaid(*augmenter.pair(split.row(index), draws, 0))
            elif not split.store.is_synthetic:
                image = preprocessing.open(split.store, split.row(index))
                after = augmenter.finish(augmenter.one(image, draws, 0)[None], draws)[0]
            yield split.location(index), pages.thumbnail(before), pages.thumbnail(after)

    examples = [
        (name, [thumbnail for index in indices for thumbnail in thumbnails(index)])
        for name, indices in _examples(split, training_target_kind(cfg))
    ]
    figures = {
        "training images": f"{len(data.train):,}",
        "validation images": f"{len(data.val):,}",
        "classes": f"{len(found['classes']):,}",
        "unreadable": f"{len(found['unreadable']):,}",
    }
    colours = (
        dict(zip(split.classes, colours_of(len(split.classes)).tolist())) if split.masks else {}
    )
    values = {"found": found, "examples": examples, "colours": colours}
    return pages.render("data.html", "Data", split.source, figures, **values)
