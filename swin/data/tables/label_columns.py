"""Chooses which columns of a CSV or other table hold the labels."""

from __future__ import annotations

from typing import Sequence

from swin.data.errors import Unlabelled, opts
from swin.data.spec import Diagnostics
from swin.data.tables.columns import LABEL, OTHER_LABEL, Columns, plain
from swin.data.target_kind import TargetKind
from swin.data.targets import is_flag, is_number
from swin.errors import InputError, some_of


def choose_label_columns(columns: Columns, diagnostics: Diagnostics) -> list[int]:
    """Return the indices of the label columns.

    They are those of DATA.LABEL_COLUMNS; or the one titled `label`; or all that remain, if that
    is one column or columns of 0 and 1; or the one with a title such as `class` or `target`.
    """
    spec = columns.spec
    expected = {plain(title) for title in spec.expected_columns}
    if expected and columns.has_header and not columns.titled("|".join([LABEL, *expected])):
        raise Unlabelled(f"{columns.path} has no column {some_of(spec.expected_columns)}")
    given = [columns.named("label_columns", title) for title in spec.label_columns]
    if given and None not in given:
        return [n for n in given if n is not None]
    others = columns.others()
    usual = [n for n in columns.titled(LABEL) if n not in columns.images]
    alike = [n for n in columns.titled(OTHER_LABEL) if n in others]
    named = [n for n in others if columns.titles[n] in columns.table.class_names]
    alike += [n for n in named if n not in usual + alike]
    if spec.conventions.prefers_class_column:
        usual = columns.titled("class")[:1] or usual or alike[:1]
    if len(usual) != 1:
        return _among_others(columns, others, usual, alike)
    if rivals := [columns.titles[n] for n in alike if not _agree(columns, n, usual[0])]:
        diagnostics.warn(
            f"{columns.path}: the labels are in {columns.titles[usual[0]]!r}, and "
            f"{some_of(rivals)} is ignored. DATA.LABEL_COLUMNS chooses."
        )
    return usual


def _among_others(
    columns: Columns, others: list[int], usual: list[int], alike: list[int]
) -> list[int]:
    if not others:
        raise Unlabelled(f"{columns.path} names images, but has no labels for them")
    is_tiny_imagenet = columns.path.name == "val_annotations.txt" and not columns.has_header
    if len(others) == 1 or is_tiny_imagenet:
        return others[:1]
    # `target` beside `is_smoker` is a class of 0 or 1, and not a column of a one-hot row.
    may_be_flags = columns.has_header and not alike and columns.spec.targets != TargetKind.NUMBERS
    if may_be_flags and all(_holds_flags(columns, n) for n in others):
        return others
    if alike and not usual and all(_agree(columns, n, alike[0]) for n in alike):
        return alike[:1]
    choices = usual or alike or others
    raise InputError(
        f"{columns.path}: {len(choices)} columns could hold the labels: "
        f"{some_of((columns.titles[n] for n in choices), 20)}. Choose, such as with "
        f"{opts('DATA.LABEL_COLUMNS', ','.join(likely_labels(columns, choices)))}."
    )


def _holds_flags(columns: Columns, column: int) -> bool:
    """Allow for a stray cell, which is refused later, by name."""
    cells = columns.cells(column)
    return sum(not is_flag(cell) for cell in cells) <= min(1, len(cells) // 10)


def _agree(columns: Columns, one: int, other: int) -> bool:
    cells = columns.cells(one), columns.cells(other)
    return len(set(zip(*cells))) == len(set(cells[0])) == len(set(cells[1]))


def likely_labels(columns: Columns, choices: Sequence[int]) -> list[str]:
    """Return titles for a message to give as an example of DATA.LABEL_COLUMNS."""
    numbers = [n for n in choices if all(map(is_number, columns.cells(n)))]
    flags = [n for n in choices if _holds_flags(columns, n)]
    likely = [min(choices, key=lambda n: (n in numbers, len(set(columns.cells(n))) == 1))]
    if columns.spec.targets is TargetKind.NUMBERS:
        likely = numbers or likely
    elif len(flags) > 1:
        likely = flags
    return [columns.titles[n] for n in likely]
