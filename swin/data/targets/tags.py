"""Parses multi-label targets (tags) from 0/1 columns, vectors, lists or a table row per tag."""

from __future__ import annotations

import itertools
import math
import re
from dataclasses import replace
from typing import Sequence

import numpy as np

from swin.data import cells
from swin.data.spec import DataSpec
from swin.data.split import Split, class_name, distinct_names
from swin.data.targets.raw import (
    RawLabels,
    check_size,
    flag_vectors,
    separator_keys,
    several_labels,
)
from swin.errors import InputError, Unlabelled, opts

_MEANINGS = {"missing": math.nan, "absent": 0.0, "present": 1.0}
_BLANK_READINGS = (
    f"If a blank or a null means absent, pass {opts('DATA.BLANK_LABEL', 'absent')}. If it means "
    f"unknown, pass {opts('DATA.BLANK_LABEL', 'missing')}."
)


def tag_split(raw: RawLabels, spec: DataSpec) -> Split:
    """Return a multi-label data split. Its labels, [images, tags], are 1, 0 or NaN (unknown)."""
    if len(raw.columns) == 1:
        spread = None if raw.are_names or raw.presence else _as_flag_columns(raw, spec)
        if spread is None:
            return _listed(raw, spec)
        raw = spread
    flags = list(map(raw.flags, raw.columns))
    occurring = np.concatenate(flags)
    if np.isnan(occurring).all() or (occurring == -1).all():
        raise Unlabelled(f"{raw.source} has no labels: its tags are empty or -1 throughout")
    blank, uncertain = _meanings(raw, spec, occurring)
    for column, values in zip(raw.columns, flags):
        is_one_or_blank = np.isnan(values).any() and set(values[~np.isnan(values)]) == {1}
        if is_one_or_blank and math.isnan(blank) and not (spec.blank_label or spec.known_classes):
            what = f"the tag {column.title!r} is 1 or blank, and never 0"
            raise InputError(f"{raw.source} has no negatives: {what}. {_BLANK_READINGS}")
    return raw.column_split([_targets(values, blank, uncertain) for values in flags])


def _as_flag_columns(raw: RawLabels, spec: DataSpec) -> RawLabels | None:
    """Return the only label column as one 0/1 column per tag, expanding multi-hot vectors.

    Return None if the column lists tags by name or index instead.
    """
    values = raw.columns[0].values
    separator = spec.label_separator
    given = [value for value in values if value not in cells.NULLS]
    # Vectors such as `0110` count even if a spreadsheet has dropped their leading zeros.
    are_bits = re.fullmatch("[01]+", "".join(given)) and max(map(len, given)) > 1
    if are_bits and not (separator or raw.lists_are_vectors):
        return raw.as_columns([None if value in cells.NULLS else value for value in values])

    lists = map(cells.list_items, values)
    single = [items[0] if items and len(items) == 1 else cell for cell, items in zip(values, lists)]
    is_divided = separator and any(separator in value for value in single)  # `1,0` is then not 1.0
    has_fraction = any("." in value and cells.is_fraction(value) for value in single)
    if not is_divided and all(map(cells.is_number if has_fraction else cells.is_flag, single)):
        are_indices = all(cells.is_index(cells.whole(v)) for v in single if v not in cells.NULLS)
        lists_indices = are_indices and (separator or len(raw.class_names()) > 1)
        return None if lists_indices else raw.with_values(single)
    vectors = flag_vectors(raw, separator)
    return raw.as_columns(vectors) if vectors else None


def _meanings(raw: RawLabels, spec: DataSpec, flags: np.ndarray) -> tuple[float, float]:
    """Return the multi-label targets (0, 1, or NaN for unknown) for a blank label and for -1.

    `flags` are all label values that occur. By default, a blank is unknown if 0 occurs, and -1 is
    absent if only 1 and -1 occur. Other cases raise InputError unless the config decides them.
    """
    has_zero = (flags == 0).any()
    has_minus = (flags == -1).any()
    has_blank = np.isnan(flags).any()
    blank = spec.blank_label or ("missing" if has_zero else "")
    uncertain = spec.uncertain_label or ("" if has_zero or has_blank else "absent")
    if has_minus and not uncertain:
        beside = "1 and 0" if has_zero else "1 and blanks"
        blanks = bool(has_blank and not spec.blank_label)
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
        raise InputError(f"{raw.source} has no negatives: {what}. {_BLANK_READINGS}")
    return _MEANINGS[blank or "missing"], _MEANINGS[uncertain or "absent"]


def _targets(flags: np.ndarray, blank: float, uncertain: float) -> np.ndarray:
    return np.select([np.isnan(flags), flags == -1], [blank, uncertain], flags).astype(np.float32)


def _listed(raw: RawLabels, spec: DataSpec) -> Split:
    """Return a multi-label data split from a column that lists tags by name or by index.

    An image's tags may be in one table cell, or spread over several table rows, which are merged.
    """
    codes = raw.columns[0].codes
    has_several_rows = raw.first_rows is not None and bool((codes != codes[raw.first_rows]).any())
    tags_of = _tags_in_cells(raw, spec, has_several_rows or raw.presence is not None)
    split, index_of = _vocabulary(raw, set().union(*tags_of.values()))
    raw.check_spelled_once([] if raw.are_names else list(index_of), spec.known_classes)
    values = raw.columns[0].values
    outputs = [[index_of[tag] for tag in tags_of.get(value, ())] for value in values]
    lengths = np.array(list(map(len, outputs)))

    rows = images = np.arange(len(codes))
    if raw.first_rows is not None and (raw.presence or (has_several_rows and lengths.max() < 2)):
        rows, images = np.unique(raw.first_rows, return_inverse=True)
        split = replace(split, rows=rows)
    check_size(raw.source, len(rows), len(split.classes))
    labels = np.zeros((len(rows), len(split.classes)), np.float32)

    # Each pair of a row and one of its tags is an entry.
    entry_rows = np.repeat(np.arange(len(codes)), lengths[codes])
    entry_outputs = itertools.chain.from_iterable(map(outputs.__getitem__, codes.data))
    entries = images[entry_rows], np.fromiter(entry_outputs, np.int64)
    labels[entries] = 1
    if not raw.presence:
        is_blank = np.array([value not in tags_of for value in values])[codes]
        blank = _MEANINGS[spec.blank_label or "absent"]
        labels[np.setdiff1d(images[is_blank], images[~is_blank])] = blank
        return replace(split, labels=labels, unnamed=0)

    # Each row affirms or denies its tag, and a tag that no row lists counts as a blank.
    flags = raw.flags(raw.presence)
    blank, uncertain = _meanings(raw, spec, flags if labels.all() else np.append(flags, math.nan))
    targets = _targets(flags, blank, uncertain)[raw.presence.codes[entry_rows]]
    labels[:] = blank
    labels[entries] = targets
    if (disagrees := ~np.isclose(labels[entries], targets, equal_nan=True)).any():
        row = int(entry_rows[disagrees.argmax()])
        raise InputError(
            f"{raw.where(row)}: another row gives this tag of {raw.store.location(row)} another "
            f"{raw.presence.title!r}. Keep one of them."
        )
    return replace(split, labels=labels, unnamed=blank)


def _tags_in_cells(raw: RawLabels, spec: DataSpec, one_a_row: bool) -> dict[str, list[str]]:
    """Return a dict from each distinct, non-blank text of the label column to the tags it lists.

    `one_a_row` says that the table has a row for each tag, so spaces may be part of a tag's name.
    """
    column = raw.columns[0]
    separator = spec.label_separator
    if raw.are_names:
        return {value: [class_name(value)] for value in column.values}
    names = {*spec.known_classes, *raw.class_names()}
    nulls = cells.NULLS - names
    lists = {v: cells.list_items(v, separator) for v in column.values if v not in nulls}
    plain = [value for value, items in lists.items() if items is None]
    if not separator:
        unquoted = [value for value, items in lists.items() if items and value == f"[{items[0]}]"]
        unknown = [value for value in plain + unquoted if class_name(value) not in names]
        _check_single_tags(raw, unknown, one_a_row)

    # An empty cell among names has no tags. `NA`, or a null among lists, may be unknown.
    doubtful = nulls.intersection(column.values) - ({""} if plain else set())
    if lists and doubtful and not spec.blank_label:
        raise raw.refusal(column, min(doubtful), f". {_BLANK_READINGS}")
    tags_of = {}
    for value, items in lists.items():
        if items is None:
            items = cells.split_items(value, separator) if separator else [value]
        tags_of[value] = [cells.whole(class_name(item)) for item in items if item]
        if not nulls.isdisjoint(tags_of[value]):
            why = ", which lists a null. Remove it, or if it is a tag, name it in classes.txt."
            raise raw.refusal(column, value, why)
    return tags_of


def _check_single_tags(raw: RawLabels, values: Sequence[str], spaces_are_names: bool) -> None:
    """Raise InputError if a label text may be several tags, as DATA.LABEL_SEPARATOR is not set.

    With `spaces_are_names`, a space or a comma is not by itself a sign of several tags.
    """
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
    """Return a data split with classes for `tags` but no labels, and each tag's output index."""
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
