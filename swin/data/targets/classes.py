"""Reads raw labels as one class for each image: a name, a number or a one-hot row."""

from __future__ import annotations

import re
from typing import Sequence

import numpy as np

from swin.data import cells
from swin.data.cells import Column
from swin.data.spec import DataSpec
from swin.data.split import Split, class_name, distinct_names, named_split
from swin.data.targets.raw import MAX_INDEX, RawLabels, flag_vectors, separator_keys, several_labels
from swin.data.targets.tags import column_flags
from swin.errors import InputError, Unlabelled, counted, opts

_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")
_NO_LABEL = ("None", "?", "-", "-1")
_AS_NAMES = "If these are the names of classes, list them in classes.txt, one to a line."


def class_split(raw: RawLabels, spec: DataSpec) -> Split:
    if len(raw.columns) > 1:
        return _one_hot(raw)
    column = raw.columns[0]
    if raw.are_names:
        return named_split(raw.source, raw.store, column.values, column.codes)
    column = column.replaced(map(cells.whole, column.values))
    if all(value in cells.NULLS or cells.number(value) == -1 for value in column.values):
        title = repr(column.title or "label")
        raise Unlabelled(f"{raw.source} has no labels: {title} is empty or -1 throughout")
    if all(map(cells.is_index, column.values)):
        return _numbered(raw, column)
    names = set(map(class_name, column.values))
    try:
        if not names <= spec.known_classes:
            return _interpreted(raw, column, spec)
    except InputError:
        if not names <= set(raw.class_names()):
            raise
    return named_split(raw.source, raw.store, column.values, column.codes)


def _interpreted(raw: RawLabels, column: Column, spec: DataSpec) -> Split:
    """Read cells that are not known to be names, and so may be vectors, lists or missing."""
    vectors = flag_vectors(raw, spec.label_separator)
    if vectors and all(cells.is_flag(item) for vector in vectors for item in vector or ()):
        return _one_hot(raw.as_columns(vectors))
    column = _single_labels(raw, column, spec)
    _check_none_is_missing(raw, column)
    raw.check_spelled_once(list(map(class_name, column.values)), spec.known_classes)
    if all(map(cells.is_index, column.values)):
        return _numbered(raw, column)
    return named_split(raw.source, raw.store, column.values, column.codes)


def _single_labels(raw: RawLabels, column: Column, spec: DataSpec) -> Column:
    """Unwrap lists of one label, and refuse a cell that is several labels or a measurement."""
    as_tags = ["MODEL.TASK", "multilabel", *raw.keys]
    as_numbers = f"To predict numbers, pass {opts('MODEL.TASK', 'regression', *raw.keys)}."
    lists = [cells.list_items(value) for value in column.values]
    for value, items in zip(column.values, lists):
        if items is not None and len(items) > 1:
            offer = f"For several labels, pass {opts(*as_tags)}."
            offer = as_numbers if any(map(cells.is_fraction, items)) else offer
            raise raw.refusal(column, value, f", which is not one class. {offer} {_AS_NAMES}")
    pairs = list(zip(column.values, lists))
    plain = [value for value, items in pairs if items is None]
    if all(value in cells.NULLS for value in plain):  # or else `[other]` is a name among names
        column = column.replaced(v if i is None else cells.whole("".join(i)) for v, i in pairs)

    offers = []
    reals = [value for value in column.values if cells.is_fraction(value)]
    if reals and all(map(cells.is_number, column.values)):
        offers.append(as_numbers)
    if several := several_labels(plain, spec.label_separator):
        offers.append(f"For several labels, pass {opts(*as_tags, *separator_keys(several[0]))}.")
    if offers:
        why = f", which is not one class. {' '.join(offers)} {_AS_NAMES}"
        raise raw.refusal(column, several[1] if several else reals[0], why)
    return column


def _check_none_is_missing(raw: RawLabels, column: Column) -> None:
    names = [value for value in column.values if not cells.is_index(value)]
    missing = [name for name in names if name in cells.NULLS or _SPREADSHEET_ERROR.fullmatch(name)]
    # One other value among numbers, such as `?` or -1, marks rows without a label.
    is_sign = set(column.values) == {"-1", "1"} and not raw.class_names()
    if len(names) == 1 and not is_sign and len(column.values) > 1 + (names[0] not in _NO_LABEL):
        missing = names
    if missing:
        count = int((column.codes == column.values.index(missing[0])).sum())
        why = f", so it has no class. Give it one, or remove it ({counted(count, 'row')} in all)."
        raise raw.refusal(column, missing[0], f"{why} {_AS_NAMES}" if missing[0] else why)


def _one_hot(raw: RawLabels) -> Split:
    pairs = zip(raw.columns, column_flags(raw, raw.columns))
    is_set = np.stack([(flags == 1)[column.codes] for column, flags in pairs], axis=1)
    counts = is_set.sum(axis=1)
    if not counts.any():
        raise Unlabelled(f"{raw.source} has no labels: no row has a 1")
    if (counts != 1).any():
        row = int((counts != 1).argmax())
        raise InputError(
            f"{raw.where(row)}: {raw.store.location(row)} has a 1 in {counts[row]} columns; "
            "one-hot classes need exactly one. For several labels or none, pass "
            f"{opts('MODEL.TASK', 'multilabel', *raw.keys)}."
        )
    names = raw.column_names()
    if raw.positional:
        return _numbered(raw, Column(map(str, is_set.argmax(axis=1))))
    used, codes = np.unique(is_set.argmax(axis=1), return_inverse=True)
    return named_split(raw.source, raw.store, [names[index] for index in used], codes)


def _numbered(raw: RawLabels, column: Column) -> Split:
    """Read numbers as indices into the class names. Without names, each number is a class."""
    numbers = np.array([int(value) for value in column.values])
    names = raw.class_names()
    if names and numbers.max() >= len(names):
        why = f"; with {len(names):,} class names, it must be from 0 to {len(names) - 1:,}."
        if numbers.min() == 1 and numbers.max() == len(names):
            why += " For numbers that start at 1, begin the names with one such as `none`."
        raise raw.refusal(column, column.values[numbers.argmax()], why)
    if not names and raw.named_by_folder and numbers.max() < MAX_INDEX:
        names = _folder_names(raw, numbers[column.codes])
    if names:
        labels = numbers.astype(np.int32)[column.codes]
        return Split(raw.source, raw.store, labels, distinct_names(names), numbered=True)
    used, indices = np.unique(numbers, return_inverse=True)
    labels = indices.astype(np.int32)[column.codes]
    return Split(raw.source, raw.store, labels, list(map(str, used)), numbered=True, nameless=True)


def _folder_names(raw: RawLabels, labels: np.ndarray) -> Sequence[str]:
    """Name each number after its images' folder, if each has a folder of its own."""
    found: dict[int, str] = {}
    for name, label in zip(raw.store.names, labels.data):
        folder = name.rpartition("/")[0].rpartition("/")[2]
        if not folder or folder.isdecimal() or found.setdefault(label, folder) != folder:
            return []
    if not len(set(map(class_name, found.values()))) == len(found) > 1:
        return []
    return [found.get(number, str(number)) for number in range(max(found) + 1)]
