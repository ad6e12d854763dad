"""The one gate through which every source's raw labels become typed targets.

A source yields `RawLabels`, and `make_split` reads every row of them as a class, tags or numbers.
Where two readings are possible, it refuses, and gives the config keys for each.
"""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np

from swin.data import cells
from swin.data.spec import DataSpec, TargetKind
from swin.data.split import Split
from swin.data.targets.classes import class_split
from swin.data.targets.numbers import number_split
from swin.data.targets.raw import MAX_INDEX, RawLabels, check_size
from swin.data.targets.tags import tag_split
from swin.errors import InputError, opts, some_of

__all__ = ["RawLabels", "make_split", "with_outputs"]

log = logging.getLogger(__name__)


def make_split(raw: RawLabels, spec: DataSpec) -> Split:
    """Type the labels as `spec.targets` asks. `rows` is set where an image's rows were merged."""
    if not raw.are_names:
        _check_flat(raw)
    if spec.targets is TargetKind.TAGS:
        split = tag_split(raw, spec)
    elif spec.targets is TargetKind.NUMBERS:
        split = number_split(raw, spec)
    else:
        split = class_split(raw, spec)
    if raw.first_rows is not None and split.rows is None:
        _check_repeats(raw, split, raw.first_rows)
    return split


def with_outputs(train: Split, wanted: int | None) -> Split:
    """Give a training split's numbered classes or tags their outputs.

    The number n is output n if the numbers have names or include 0. Otherwise the numbers that
    occur are the outputs, in ascending order. `wanted`, the MODEL.NUM_CLASSES that a user has set,
    may choose the other way.
    """
    if not train.nameless:
        return _with_named_outputs(train, wanted)
    used = len(train.classes)
    count = int(train.classes[-1]) + 1
    by_index = train.classes[0] == "0" and 1 < used != wanted and count <= MAX_INDEX
    if count == used:
        return train
    if not (by_index or wanted == count):
        log.info(f"{train.source}: its {used:,} numbers are taken as names, in ascending order.")
        return train
    if train.labels.ndim > 1:
        check_size(train.source, len(train), count)
    log.info(
        f"{train.source}: the number n is output n, so {count - used:,} outputs have no image. For "
        f"only the numbers that occur, pass {opts('MODEL.NUM_CLASSES', used)}."
    )
    return train.matched_to(list(map(str, range(count))), "the head")


def _with_named_outputs(train: Split, wanted: int | None) -> Split:
    if not (train.numbered and train.labels.ndim == 1):
        return train
    counts = np.bincount(train.labels, minlength=len(train.classes))
    unused = np.flatnonzero(counts == 0).tolist()
    if not (counts[0] or wanted or train.classes[0].lower() in ("0", "none", "background")):
        raise InputError(
            f"{train.source} has no label 0, so its numbers may count the names "
            f"{some_of(train.classes, 3)} from 1. If so, begin the names with `none`. If 0 is "
            f"{train.classes[0]!r}, pass {opts('MODEL.NUM_CLASSES', len(counts))}."
        )
    if (
        wanted == len(counts) - len(unused)
        and unused
        and all(train.classes[n] == str(n) for n in unused)
    ):
        kept = [train.classes[n] for n in np.flatnonzero(counts)]
        return replace(train.matched_to(kept, "the head"), numbered=False)
    return train


def _check_flat(raw: RawLabels) -> None:
    for column in raw.columns:
        if nested := next(filter(cells.is_nested, column.values), None):
            raise raw.refusal(column, nested, ". It must be a name, a number or a flat list.")
        if cut := next((v for v in column.values if v.startswith("[") and "]" not in v), None):
            raise raw.refusal(column, cut, ", the start of a list. Put each list in quotes.")


def _check_repeats(raw: RawLabels, split: Split, first_rows: np.ndarray) -> None:
    repeats = np.flatnonzero(first_rows != np.arange(len(split))).tolist()
    for row in repeats:
        first = first_rows[row]
        if split.labels[first].tobytes() == split.labels[row].tobytes():
            continue
        listed = f"{raw.where(row)}: {raw.store.location(row)} is listed"
        if split.labels.ndim > 1:
            raise InputError(f"{listed} again, with other labels. Give each image one row.")
        one, other = (split.classes[split.labels[index]] for index in (first, row))
        raise InputError(
            f"{listed} as {one!r} and as {other!r}. An image has one class; keep one row. If each "
            f"row gives one of several tags, pass {opts('MODEL.TASK', 'multilabel', *raw.keys)}."
        )
