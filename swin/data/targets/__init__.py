"""The one gate through which every source's raw labels become typed targets.

A source yields `RawLabels`, and `make_split` reads every row of them as a class, tags or numbers.
Where two readings are possible, it refuses, and gives the config keys for each.
"""

from __future__ import annotations

import numpy as np

from swin.data import cells
from swin.data.errors import opts
from swin.data.spec import DataSpec, Diagnostics, TargetKind
from swin.data.split import Split
from swin.data.targets.classes import class_split
from swin.data.targets.numbers import number_split
from swin.data.targets.outputs import numbered_outputs
from swin.data.targets.raw import RawLabels
from swin.data.targets.tags import tag_split
from swin.errors import InputError, counted

__all__ = ["RawLabels", "make_split", "with_outputs"]

MAX_TARGETS = 2**30  # images x labels, at four bytes each


def make_split(raw: RawLabels, spec: DataSpec, diagnostics: Diagnostics) -> Split:
    """Type the labels as `spec.targets` asks. `rows` is set where an image's rows were merged."""
    if not raw.are_names:
        _check_flat(raw)
    if spec.targets is TargetKind.TAGS:
        split = tag_split(raw, spec, MAX_TARGETS)
    elif spec.targets is TargetKind.NUMBERS:
        split = number_split(raw, spec, MAX_TARGETS)
    else:
        split = class_split(raw, spec, diagnostics)
    if raw.first_rows is not None and split.rows is None:
        _check_repeats(raw, split, raw.first_rows, diagnostics)
    return split


def with_outputs(train: Split, wanted: int | None) -> Split:
    """Give a training split's numbers their outputs. `wanted` is a user's MODEL.NUM_CLASSES."""
    return numbered_outputs(train, wanted, MAX_TARGETS)


def _check_flat(raw: RawLabels) -> None:
    for column in raw.columns:
        if nested := next(filter(cells.is_nested, column.values), None):
            raise raw.refusal(column, nested, ". It must be a name, a number or a flat list.")
        if cut := next((v for v in column.values if v.startswith("[") and "]" not in v), None):
            raise raw.refusal(column, cut, ", the start of a list. Put each list in quotes.")


def _check_repeats(
    raw: RawLabels, split: Split, first_rows: np.ndarray, diagnostics: Diagnostics
) -> None:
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
    diagnostics.warn(
        f"{raw.source} repeats {counted(len(repeats), 'row')}, such as "
        f"{raw.store.names[repeats[0]]!r}. Each repeat counts as an image."
    )
