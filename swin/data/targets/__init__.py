"""Converts raw label text into each image's target: a class, multi-label tags or numbers.

Ambiguous labels raise InputError, whose message gives the config settings for each interpretation.
"""

from __future__ import annotations

import logging
import re
from dataclasses import replace
from typing import Sequence

import numpy as np

from swin.data import cells
from swin.data.cells import Column
from swin.data.spec import DataSpec, TargetKind
from swin.data.split import Split, class_name, distinct_names
from swin.data.targets.raw import (
    RawLabels,
    check_size,
    flag_vectors,
    separator_keys,
    several_labels,
)
from swin.data.targets.tags import tag_split
from swin.errors import InputError, Unlabelled, counted, opts, some_of

log = logging.getLogger(__name__)

_MAX_INDEX = 2**20  # numbers that reach beyond it are names, such as product codes
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")
_THOUSANDS = re.compile(r"[-+−]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_NO_LABEL = ("None", "?", "-", "-1")
_AS_NAMES = "If these are the names of classes, list them in classes.txt, one to a line."
_PLAIN_NUMBERS = "Write numbers such as 1234.5, without units or thousands separators."


def make_split(raw: RawLabels, spec: DataSpec) -> Split:
    """Parse raw label text into a data split with the kind of target that `spec.targets` names.

    If several table rows describe one image and are merged, the result's `rows` has the first of
    each.
    """
    if not raw.are_names:
        _check_flat(raw)
    readers = {TargetKind.TAGS: tag_split, TargetKind.NUMBERS: _number_split}
    split = readers.get(spec.targets, _class_split)(raw, spec)
    if raw.first_rows is not None and split.rows is None:
        _check_repeats_agree(raw, split, raw.first_rows)
    return split


def _check_flat(raw: RawLabels) -> None:
    for column in raw.columns:
        if nested := next(filter(cells.is_nested, column.values), None):
            raise raw.refusal(column, nested, ". It must be a name, a number or a flat list.")
        if cut := next((v for v in column.values if v.startswith("[") and "]" not in v), None):
            raise raw.refusal(column, cut, ", the start of a list. Put each list in quotes.")


def _check_repeats_agree(raw: RawLabels, split: Split, first_rows: np.ndarray) -> None:
    """Raise InputError if a label table lists an image twice with different targets.

    `first_rows` gives, for each table row, the index of the first row that lists the same image.
    """
    for row in np.flatnonzero(first_rows != np.arange(len(split))).tolist():
        first, again = split.labels[first_rows[row]], split.labels[row]
        if first.tobytes() == again.tobytes():
            continue
        listed = f"{raw.where(row)}: {raw.store.location(row)} is listed"
        if split.labels.ndim > 1:
            raise InputError(f"{listed} again, with other labels. Give each image one row.")
        raise InputError(
            f"{listed} as {split.classes[first]!r} and as {split.classes[again]!r}. An image has "
            f"one class; keep one row. {raw.offer_tags()}"
        )


def with_outputs(train: Split, wanted: int | None) -> Split:
    """Return the training split with its numeric labels assigned to the head's output indices.

    Label n is output n if the labels have names or include 0; otherwise the labels that occur
    become outputs 0, 1, ... in ascending order. `wanted` is the user's MODEL.NUM_CLASSES, or None;
    if it equals the number of outputs under the other rule, that rule is used.
    """
    if not train.nameless:
        has_numbers = train.numbered and train.labels.ndim == 1
        return _with_named_outputs(train, wanted) if has_numbers else train
    used = len(train.classes)
    count = int(train.classes[-1]) + 1
    by_index = train.classes[0] == "0" and 1 < used != wanted and count <= _MAX_INDEX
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
    """Check a split whose numeric labels index class names, and return it with its final classes.

    `wanted` is the user's MODEL.NUM_CLASSES. If it is None, labels that seem to count from 1 raise
    InputError. If it is the number of labels in use, unused classes without names are dropped.
    """
    counts = np.bincount(train.labels, minlength=len(train.classes))
    if not (counts[0] or wanted or train.classes[0].lower() in ("0", "none", "background")):
        raise InputError(
            f"{train.source} has no label 0, so its numbers may count the names "
            f"{some_of(train.classes, 3)} from 1. If so, begin the names with `none`. If 0 is "
            f"{train.classes[0]!r}, pass {opts('MODEL.NUM_CLASSES', len(counts))}."
        )
    kept = [name for n, name in enumerate(train.classes) if counts[n] or name != str(n)]
    if wanted == len(kept) == np.count_nonzero(counts) < len(counts):
        return replace(train.matched_to(kept, "the head"), numbered=False)
    return train


def _class_split(raw: RawLabels, spec: DataSpec) -> Split:
    """Return a single-label data split from class names, class indices or one-hot vectors."""
    if len(raw.columns) > 1:
        return _one_hot(raw)
    column = raw.columns[0]
    if raw.are_names:
        return _named(raw, column)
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
    return _named(raw, column)


def _interpreted(raw: RawLabels, column: Column, spec: DataSpec) -> Split:
    """Return a single-label data split from a label column that may not hold plain class names.

    One-hot vectors and one-item lists are converted. Missing or multiple labels raise InputError.
    """
    vectors = flag_vectors(raw, spec.label_separator)
    if vectors and all(cells.is_flag(item) for vector in vectors for item in vector or ()):
        return _one_hot(raw.as_columns(vectors))
    column = _single_labels(raw, column, spec)
    _check_none_is_missing(raw, column)
    raw.check_spelled_once(list(map(class_name, column.values)), spec.known_classes)
    are_numbers = all(map(cells.is_index, column.values))
    return _numbered(raw, column) if are_numbers else _named(raw, column)


def _single_labels(raw: RawLabels, column: Column, spec: DataSpec) -> Column:
    """Return the label column with one-item lists unwrapped, so that `[cat]` becomes `cat`.

    Raise InputError if an entry holds several labels, or looks like a regression target.
    """
    lists = {value: cells.list_items(value) for value in column.values}
    for value, items in lists.items():
        if items and len(items) > 1:
            offer = raw.offer_numbers() if any(map(cells.is_fraction, items)) else raw.offer_tags()
            raise raw.refusal(column, value, f", which is not one class. {offer} {_AS_NAMES}")
    plain = [value for value, items in lists.items() if items is None]
    if cells.NULLS.issuperset(plain):  # or else `[other]` is a name among names
        column = column.replaced(
            value if items is None else cells.whole("".join(items))
            for value, items in lists.items()
        )

    offers = []
    fractions = list(filter(cells.is_fraction, column.values))
    if fractions and all(map(cells.is_number, column.values)):
        offers.append(raw.offer_numbers())
    if several := several_labels(plain, spec.label_separator):
        offers.append(raw.offer_tags(*separator_keys(several[0])))
    if offers:
        why = f", which is not one class. {' '.join(offers)} {_AS_NAMES}"
        raise raw.refusal(column, several[1] if several else fractions[0], why)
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
    is_set = np.stack([(raw.flags(column) == 1)[column.codes] for column in raw.columns], axis=1)
    counts = is_set.sum(axis=1)
    if not counts.any():
        raise Unlabelled(f"{raw.source} has no labels: no row has a 1")
    if (counts != 1).any():
        row = int((counts != 1).argmax())
        raise InputError(
            f"{raw.where(row)}: {raw.store.location(row)} has a 1 in {counts[row]} columns; "
            f"one-hot classes need exactly one. {raw.offer_tags()}"
        )
    names = raw.column_names()
    if raw.positional:
        return _numbered(raw, Column(map(str, is_set.argmax(axis=1))))
    return _named(raw, Column(names[index] for index in is_set.argmax(axis=1)))


def _named(raw: RawLabels, column: Column) -> Split:
    """Return a data split whose classes are the names in `column`, sorted as in torchvision."""
    names = np.array(list(map(class_name, column.values)), object)
    classes, indices = np.unique(names, return_inverse=True)
    return Split(raw.source, raw.store, indices.astype(np.int32)[column.codes], classes.tolist())


def _numbered(raw: RawLabels, column: Column) -> Split:
    """Return a single-label data split from a column of integer labels.

    The integers index the class names, if any are known. Otherwise each distinct one is a class.
    """
    numbers = np.array([int(value) for value in column.values])
    names = raw.class_names()
    if names and numbers.max() >= len(names):
        why = f"; with {len(names):,} class names, it must be from 0 to {len(names) - 1:,}."
        why += " For numbers that start at 1, begin the names with one such as `none`."
        raise raw.refusal(column, column.values[numbers.argmax()], why)
    if not names and raw.named_by_folder and numbers.max() < _MAX_INDEX:
        names = _folder_names(raw, numbers[column.codes])
    if names:
        labels = numbers.astype(np.int32)[column.codes]
        return Split(raw.source, raw.store, labels, distinct_names(names), numbered=True)
    used, indices = np.unique(numbers, return_inverse=True)
    labels = indices.astype(np.int32)[column.codes]
    return Split(raw.source, raw.store, labels, list(map(str, used)), numbered=True, nameless=True)


def _folder_names(raw: RawLabels, labels: np.ndarray) -> Sequence[str]:
    """Return a class name for each integer label, taken from the folder that holds its images.

    The result is empty unless labels and folders correspond one to one.
    """
    folders: dict[int, str] = {}
    for name, label in zip(raw.store.names, labels.data):
        folder = name.rpartition("/")[0].rpartition("/")[2]
        if not folder or folder.isdecimal() or folders.setdefault(label, folder) != folder:
            return []
    if not len(set(map(class_name, folders.values()))) == len(folders) > 1:
        return []
    return [folders.get(number, str(number)) for number in range(max(folders) + 1)]


def _number_split(raw: RawLabels, spec: DataSpec) -> Split:
    """Return a data split of regression targets, from numeric columns or one column of vectors.

    A missing target becomes NaN.
    """
    if len(raw.columns) == 1:
        vectors = [_vector(value, spec.label_separator) for value in raw.columns[0].values]
        if any(vector is not None and len(vector) != 1 for vector in vectors):
            raw = raw.as_columns(vectors)
        else:  # Lists of one number keep their column's title.
            raw = raw.with_values([vector[0] if vector else "" for vector in vectors])
    values = [_numbers(raw, column) for column in raw.columns]
    if np.isnan(np.concatenate(values)).all():
        titles = some_of(dict.fromkeys(column.title or "label" for column in raw.columns))
        raise Unlabelled(f"{raw.source} has no labels: there is no number in {titles}")
    return raw.column_split(values)


def _vector(cell: str, separator: str) -> list[str] | None:
    """Split a table cell of regression targets into each number's text; a blank gives None."""
    items = cells.list_items(cell, separator)
    if items is not None or cell in cells.NULLS:
        return items
    return [item.strip() for item in cell.split(separator.strip() or None)] if separator else [cell]


def _numbers(raw: RawLabels, column: Column) -> np.ndarray:
    """Parse a column's distinct texts as float32; raise InputError if one is bad or ambiguous."""
    values = column.values
    for value in values:
        if not cells.is_number(value):
            why = f", which is not a number. {_PLAIN_NUMBERS}{_offer_separator(value)}"
            raise raw.refusal(column, value, why)
    commas, points = ([value for value in values if mark in value] for mark in ",.")
    doubtful = commas or (points if raw.point_may_group else [])
    if (commas and points) or (doubtful and all(map(_THOUSANDS.fullmatch, doubtful))):
        why = f", whose mark could separate decimals or thousands. {_PLAIN_NUMBERS}"
        raise raw.refusal(column, doubtful[0], why)
    numbers = np.array(list(map(cells.number, values)))
    if (too_large := np.abs(numbers) > np.finfo(np.float32).max).any():
        raise raw.refusal(column, values[too_large.argmax()], ", which is too large.")
    return numbers.astype(np.float32)


def _offer_separator(cell: str) -> str:
    """Return a sentence for an error message that suggests a DATA.LABEL_SEPARATOR, or else "".

    The suggested separator is one that splits the table cell's text into several numbers.
    """
    has_points = all("." in item for item in cell.split(","))  # or else a comma is in a number
    for mark in ";| " + "," * has_points:
        items = cells.split_items(cell, mark)
        if len(items) > 1 and all(map(cells.is_number, items)):
            return f" If it is several numbers, pass {opts(*separator_keys(mark))}."
    return ""
