"""Reads a table's split column, which says whether each row trains, validates or is left out."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from swin.data import cells
from swin.data.cells import Column
from swin.data.errors import opts
from swin.data.io.filenames import TEST, TRAIN, VAL, matches
from swin.data.spec import DataSpec, Diagnostics
from swin.data.split import LEFT_OUT, TRAINS, VALIDATES
from swin.data.tables.columns import GROUP, IS_TRAINING, IS_VALIDATION, Columns
from swin.data.tables.header import plain
from swin.errors import InputError, some_of


def row_roles(
    source: str, column: Column, labels: Sequence[Column], spec: DataSpec, diagnostics: Diagnostics
) -> np.ndarray:
    """Return TRAINS, VALIDATES or LEFT_OUT for each row."""
    values = [cells.whole(value).lower() for value in column.values]
    validates = _validates(source, column, values, spec)
    is_test = [matches(f".*{TEST}", value) for value in values]
    if spec.scores_test_rows or not any(validates):
        validates = [
            test and _has_labels(labels, column.codes == code) for code, test in enumerate(is_test)
        ]
        if any(validates) and not all(validates) and not spec.scores_test_rows:
            diagnostics.warn(f"{source} has no validation rows, so its test rows serve as those.")
    table = np.select([np.array(validates), np.array(is_test)], [VALIDATES, LEFT_OUT], TRAINS)
    roles = table.astype(np.int8)[column.codes]
    if count := np.count_nonzero(roles == LEFT_OUT):
        diagnostics.ignore(f"{source}: test rows", "kept for a test", int(count))
    return roles


def _validates(source: str, column: Column, values: list[str], spec: DataSpec) -> list[bool]:
    wanted = cells.whole(spec.val_value).lower()
    if wanted and wanted in values:
        return [value == wanted for value in values]
    if wanted and "val_value" not in spec.inherited:
        raise InputError(
            f"DATA.VAL_VALUE is {spec.val_value!r}, but the column {column.title!r} of {source} "
            f"holds {some_of(column.values, 10)}."
        )
    title = plain(column.title)
    flags = list(map(cells.flag, values))
    if matches(f"{IS_VALIDATION}|{IS_TRAINING}", title) and set(flags) <= {0, 1}:
        return [flag == matches(IS_VALIDATION, title) for flag in flags]
    if all(matches(f"{TRAIN}|{VAL}|dev|.*{TEST}", value) for value in values):
        return [matches(f"{VAL}|dev", value) for value in values]
    likely = max(reversed(column.values), key=lambda value: (matches(VAL, value), bool(value)))
    keys = opts("DATA.SPLIT_COLUMN", column.title, "DATA.VAL_VALUE", likely)
    raise InputError(
        f"{source}: the column {column.title!r} holds {some_of(column.values, 10)}. Say which rows "
        f"validate, such as with {keys}."
    )


def _has_labels(labels: Sequence[Column], rows: np.ndarray) -> bool:
    found = {value for column in labels for value in column.only(rows).values}
    return not labels or not found <= {*cells.NULLS, "-1", "[]"}


def hold_out_warning(source: str, columns: Columns) -> str:
    """Return what to say if images are held out at random although a column suggests otherwise."""
    for column in columns.unused_split_columns():
        title = columns.titles[column]
        keys = ["DATA.GROUP_COLUMN", title]
        if not matches(GROUP, plain(title)):
            value = max(columns.distinct([column], any)[column], default="")
            keys = ["DATA.SPLIT_COLUMN", title, "DATA.VAL_VALUE", value]
        return (
            f"{source}: the column {title!r} is ignored, and images are held out at random. To go "
            f"by it, pass {opts(*keys)}."
        )
    return ""
