"""Reads raw labels as numbers to predict: a column for each, or a vector in one cell."""

from __future__ import annotations

import re

import numpy as np

from swin.data import cells
from swin.data.cells import Column
from swin.data.spec import DataSpec
from swin.data.split import Split
from swin.data.targets.raw import RawLabels, separator_keys
from swin.errors import Unlabelled, opts, some_of

_THOUSANDS = re.compile(r"[-+−]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_PLAIN = ". Write numbers such as 1234.5, without units or thousands separators."


def number_split(raw: RawLabels, spec: DataSpec) -> Split:
    """Return float32 targets, with NaN for what is missing."""
    if len(raw.columns) == 1:
        raw = _spread(raw, spec.label_separator)
    values = [_numbers(raw, column) for column in raw.columns]
    if np.isnan(np.concatenate(values)).all():
        titles = some_of({column.title or "label": None for column in raw.columns})
        raise Unlabelled(f"{raw.source} has no labels: there is no number in {titles}")
    return raw.column_split(values)


def _spread(raw: RawLabels, separator: str) -> RawLabels:
    """Spread lists of numbers over columns. A list of one number keeps its column's title."""
    column = raw.columns[0]
    vectors = [_vector(value, separator) for value in column.values]
    if all(vector is None or len(vector) == 1 for vector in vectors):
        single = column.replaced(vector[0] if vector else "" for vector in vectors)
        return raw.with_column(single)
    return raw.as_columns(vectors)


def _vector(cell: str, separator: str) -> list[str] | None:
    items = cells.list_items(cell, separator)
    if items is not None or cell in cells.NULLS:
        return items
    if separator:
        return [item.strip() for item in cell.split(separator.strip() or None)]
    return [cell]


def _numbers(raw: RawLabels, column: Column) -> np.ndarray:
    """Return the number of each distinct cell, refusing any that could be misread."""
    values = column.values
    for value in values:
        if not cells.is_number(value):
            raise raw.refusal(column, value, f", which is not a number{_PLAIN}{_as_vector(value)}")
    commas, points = ([value for value in values if mark in value] for mark in ",.")
    doubtful = commas or (points if raw.point_may_group else [])
    if (commas and points) or (doubtful and all(map(_THOUSANDS.fullmatch, doubtful))):
        why = f", whose mark could separate decimals or thousands{_PLAIN}"
        raise raw.refusal(column, doubtful[0], why)
    numbers = np.array(list(map(cells.number, values)))
    if (too_large := np.abs(numbers) > np.finfo(np.float32).max).any():
        raise raw.refusal(column, values[too_large.argmax()], ", which is too large.")
    return numbers.astype(np.float32)


def _as_vector(cell: str) -> str:
    has_points = all("." in item for item in cell.split(","))  # or else a comma is in a number
    for mark in ";| " + "," * has_points:
        items = cells.split_items(cell, mark)
        if len(items) > 1 and all(map(cells.is_number, items)):
            return f" If it is several numbers, pass {opts(*separator_keys(mark))}."
    return ""
