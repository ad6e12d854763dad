"""Reads raw labels as tags: columns of flags, vectors, names in a cell, or a row for each tag."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Sequence

import numpy as np

from swin.data import cells
from swin.data.cells import Column
from swin.data.spec import DataSpec
from swin.data.split import Split, class_name, distinct_names
from swin.data.targets.raw import RawLabels, flag_vectors, separator_keys, several_labels
from swin.errors import InputError, Unlabelled, opts

_MEANINGS = {"missing": math.nan, "absent": 0.0, "present": 1.0}


def tag_split(raw: RawLabels, spec: DataSpec) -> Split:
    """Return a split whose labels are [images, tags]: 1 if present, 0 if absent, or else NaN."""
    if len(raw.columns) == 1:
        spread = None if raw.are_names or raw.presence else _as_flag_columns(raw, spec)
        if spread is None:
            return _listed(raw, spec)
        raw = spread
    flags = column_flags(raw, raw.columns)
    found = np.concatenate(flags)
    if np.isnan(found).all() or (found == -1).all():
        raise Unlabelled(f"{raw.source} has no labels: its tags are empty or -1 throughout")
    blank, uncertain = _meanings(raw, spec, found)
    for column, values in zip(raw.columns, flags):
        is_one_or_blank = np.isnan(values).any() and set(values[~np.isnan(values)]) == {1}
        if is_one_or_blank and math.isnan(blank) and not (spec.blank_label or spec.known_classes):
            what = f"the tag {column.title!r} is 1 or blank, and never 0"
            raise InputError(f"{raw.source} has no negatives: {what}. {_blank_readings('a blank')}")
    return raw.column_split([_meant(values, blank, uncertain) for values in flags])


def _as_flag_columns(raw: RawLabels, spec: DataSpec) -> RawLabels | None:
    """Return the one column as flags, spreading any vectors. Return None if it lists tags."""
    column = raw.columns[0]
    separator = spec.label_separator
    bits = [None if value in cells.NULLS else value for value in column.values]
    if not (separator or raw.lists_are_vectors) and _are_bits(bits):
        return raw.as_columns(bits)

    lists = [cells.list_items(value) for value in column.values]
    single = [v if i is None or len(i) != 1 else i[0] for v, i in zip(column.values, lists)]
    is_divided = separator and any(separator in value for value in single)  # `1,0` is then not 1.0
    if not is_divided and (all(map(cells.is_flag, single)) or _are_measurements(single)):
        are_indices = all(cells.is_index(cells.whole(v)) for v in single if v not in cells.NULLS)
        lists_indices = are_indices and (separator or len(raw.class_names()) > 1)
        return None if lists_indices else raw.with_column(column.replaced(single))
    vectors = flag_vectors(raw, separator)
    return raw.as_columns(vectors) if vectors else None


def _are_bits(values: Sequence[str | None]) -> bool:
    """Recognize vectors such as `0110`, even if a spreadsheet has dropped their leading zeros."""
    given = list(filter(None, values))
    return all(re.fullmatch("[01]+", v) for v in given) and any(len(v) > 1 for v in given)


def _are_measurements(values: Sequence[str]) -> bool:
    has_fraction = any("." in value and cells.is_fraction(value) for value in values)
    return has_fraction and all(map(cells.is_number, values))


def column_flags(raw: RawLabels, columns: Sequence[Column]) -> list[np.ndarray]:
    """Return 1, 0, -1 or NaN (blank) for each distinct cell of each column, and refuse any other.

    `_meanings` decides later what -1 and a blank stand for.
    """
    for column in columns:
        if stray := next((value for value in column.values if not cells.is_flag(value)), None):
            why = "; a tag must be 0, 1 or NaN (empty)."
            if column is raw.presence:
                why += f" To count every row's tag as present, pass {opts(*raw.keys)}."
            elif cells.is_number(stray):
                why += f" To predict numbers, pass {opts('MODEL.TASK', 'regression', *raw.keys)}."
            raise raw.refusal(column, stray, why)
    return [np.array(list(map(cells.flag, column.values)), np.float32) for column in columns]


def _meanings(raw: RawLabels, spec: DataSpec, found: np.ndarray) -> tuple[float, float]:
    """Return the targets for a blank and for -1, given all the flags that occur.

    Beside 0 and 1, a blank is missing. Beside 1 alone, -1 is absent. All else needs a key.
    """
    has_zero = (found == 0).any()
    has_minus = (found == -1).any()
    has_blank = np.isnan(found).any()
    blank = spec.blank_label or ("missing" if has_zero else "")
    uncertain = spec.uncertain_label or ("" if has_zero or has_blank else "absent")
    if has_minus and not uncertain:
        beside = "1 and 0" if has_zero else "1 and blanks"
        blanks = has_blank and not spec.blank_label
        as_uncertain = ["DATA.UNCERTAIN_LABEL", "missing", *["DATA.BLANK_LABEL", "absent"] * blanks]
        as_absent = ["DATA.UNCERTAIN_LABEL", "absent", *["DATA.BLANK_LABEL", "missing"] * blanks]
        raise InputError(
            f"{raw.source} has tags of -1 beside {beside}. If -1 is uncertain"
            f"{' and a blank is absent' * blanks}, as in CheXpert, pass {opts(*as_uncertain)}. If "
            f"-1 is absent{' and a blank is unknown' * blanks}, pass {opts(*as_absent)}. Each key "
            "may be missing (left out of the loss), absent or present."
        )
    if has_blank and not blank and not (has_minus and uncertain == "absent"):
        what = "no row denies a tag" if raw.presence else "its tags are 1 or blank, and never 0"
        raise InputError(f"{raw.source} has no negatives: {what}. {_blank_readings('a blank')}")
    return _MEANINGS[blank or "missing"], _MEANINGS[uncertain or "absent"]


def _blank_readings(what: str) -> str:
    return (
        f"If {what} means absent, pass {opts('DATA.BLANK_LABEL', 'absent')}. If it means unknown, "
        f"pass {opts('DATA.BLANK_LABEL', 'missing')}."
    )


def _meant(flags: np.ndarray, blank: float, uncertain: float) -> np.ndarray:
    return np.select([np.isnan(flags), flags == -1], [blank, uncertain], flags).astype(np.float32)


def _listed(raw: RawLabels, spec: DataSpec) -> Split:
    """Read cells that list tags by name or number. An image may have a row for each tag."""
    column = raw.columns[0]
    has_several_rows = raw.first_rows is not None and bool(
        (column.codes != column.codes[raw.first_rows]).any()
    )
    lists = _tags_in_cells(raw, spec, has_several_rows or raw.presence is not None)
    split, index_of = _vocabulary(raw, {tag for tags in lists for tag in tags or ()})
    raw.check_spelled_once([] if raw.are_names else list(index_of), spec.known_classes)

    rows = images = np.arange(len(column))
    is_single = all(len(tags or ()) < 2 for tags in lists)
    if raw.first_rows is not None and (raw.presence or (has_several_rows and is_single)):
        rows, images = np.unique(raw.first_rows, return_inverse=True)
        split = replace(split, rows=rows)
    labels = raw.new_labels(len(rows), len(split.classes))

    # Each pair of a row and one of its tags is an entry.
    lengths = np.array([len(tags or ()) for tags in lists])
    flat = np.array([index_of[tag] for tags in lists for tag in tags or ()], np.int64)
    counts = lengths[column.codes]
    entry_rows = np.repeat(np.arange(len(column)), counts)
    shifts = lengths.cumsum()[column.codes] - counts.cumsum()
    entries = images[entry_rows], flat[np.arange(len(entry_rows)) + shifts[entry_rows]]
    if raw.presence:
        unlisted = _fill_verified(raw, spec, raw.presence, labels, entries, entry_rows)
        return replace(split, labels=labels, unnamed=unlisted)
    labels[entries] = 1
    is_blank = np.array([tags is None for tags in lists])[column.codes]
    labels[np.setdiff1d(images[is_blank], images[~is_blank])] = _MEANINGS[
        spec.blank_label or "absent"
    ]
    return replace(split, labels=labels, unnamed=0)


def _tags_in_cells(raw: RawLabels, spec: DataSpec, one_a_row: bool) -> list[list[str] | None]:
    """Return the tags in each distinct cell, or None for a blank."""
    column = raw.columns[0]
    if raw.are_names:
        return [[class_name(value)] for value in column.values]
    names = {*spec.known_classes, *raw.class_names()}
    blanks = {value for value in column.values if value in cells.NULLS and value not in names}
    lists = {value: cells.list_items(value, spec.label_separator) for value in column.values}
    plain = [value for value, items in lists.items() if items is None and value not in blanks]
    if not spec.label_separator:
        unquoted = [v for v, items in lists.items() if items and v == f"[{items[0]}]"]
        unknown = [value for value in plain + unquoted if class_name(value) not in names]
        _check_single_tags(raw, unknown, one_a_row)
    for value in plain:
        separator = spec.label_separator
        lists[value] = cells.split_items(value, separator) if separator else [value]
    found = {v: _tag_names(items) for v, items in lists.items() if items is not None}
    if found:
        # An empty cell among names has no tags. `NA`, or a null among lists, may be unknown.
        _check_nulls(raw, spec, found, blanks - {""} if plain else blanks, cells.NULLS - names)
    return list(map(found.get, column.values))


def _tag_names(items: Sequence[str]) -> list[str]:
    return [cells.whole(class_name(item)) for item in items if item]


def _check_nulls(
    raw: RawLabels,
    spec: DataSpec,
    lists: dict[str, list[str]],
    doubtful_cells: set[str],
    nulls: frozenset[str],
) -> None:
    column = raw.columns[0]
    if doubtful_cells and not spec.blank_label:
        raise raw.refusal(column, min(doubtful_cells), f". {_blank_readings('that')}")
    for value, tags in lists.items():
        if not nulls.isdisjoint(tags):
            why = ", which lists a null. Remove it, or if it is a tag, name it in classes.txt."
            raise raw.refusal(column, value, why)


def _check_single_tags(raw: RawLabels, values: Sequence[str], spaces_are_names: bool) -> None:
    """Refuse a cell that could be several tags, as DATA.LABEL_SEPARATOR is not set."""
    several = several_labels(values, "")
    if not (several or spaces_are_names):
        several = next(((mark, v) for mark in ", " for v in values if mark in v), None)
    if several:
        other = next(mark for mark in "|;\t" if mark != several[0])
        raise raw.refusal(
            raw.columns[0],
            several[1],
            f". If that is several tags, pass {opts(*separator_keys(several[0]))}. If it is one, "
            f"name a separator that no cell has, such as with {opts(*separator_keys(other))}.",
        )


def _vocabulary(raw: RawLabels, tags: set[str]) -> tuple[Split, dict[str, int]]:
    """Return a split that has classes but no labels yet, and each tag's output."""
    if not tags:
        raise Unlabelled(f"{raw.source} has no labels: no image has a tag")
    numbered = not raw.are_names and all(map(cells.is_index, tags))
    names = distinct_names(raw.class_names()) if numbered else []
    classes = sorted(tags, key=int) if numbered else sorted(tags)
    if names and int(classes[-1]) >= len(names):
        raise InputError(
            f"{raw.source} has tags up to {classes[-1]}, but {len(names)} names, which number "
            "from 0. Give each tag a name."
        )
    split = Split(raw.source, raw.store, np.empty(0), names or classes, numbered)
    if names:
        return split, {tag: int(tag) for tag in tags}
    return replace(split, nameless=numbered), {tag: index for index, tag in enumerate(classes)}


def _fill_verified(
    raw: RawLabels,
    spec: DataSpec,
    presence: Column,
    labels: np.ndarray,
    entries: tuple[np.ndarray, np.ndarray],
    entry_rows: np.ndarray,
) -> float:
    """Fill `labels` from rows that affirm or deny a tag. Return the target of an unlisted tag."""
    flags = column_flags(raw, [presence])[0]
    labels[:] = math.nan
    labels[entries] = 0
    has_unlisted = bool(np.isnan(labels).any())
    blank, uncertain = _meanings(raw, spec, np.append(flags, [math.nan] * has_unlisted))
    values = _meant(flags, blank, uncertain)[presence.codes[entry_rows]]
    labels[:] = blank
    labels[entries] = values
    agrees = np.isclose(labels[entries], values, equal_nan=True)
    if not agrees.all():
        row = int(entry_rows[agrees.argmin()])
        raise InputError(
            f"{raw.where(row)}: another row gives this tag of {raw.store.location(row)} another "
            f"{presence.title!r}. Keep one of them."
        )
    return blank
