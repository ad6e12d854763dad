"""Chooses which columns of a CSV or other table hold the labels."""

from __future__ import annotations

from typing import Sequence

from swin.data.cells import flag, is_flag, is_number
from swin.data.errors import Unlabelled, label_column_keys, opts
from swin.data.spec import Diagnostics, TargetKind
from swin.data.tables.columns import Columns
from swin.data.tables.header import LABEL, OTHER_LABEL, plain
from swin.errors import InputError, some_of

_PRESENCE = "confidence|(is)?(present|positive)|presence|value"


def choose_label_columns(columns: Columns, diagnostics: Diagnostics) -> list[int]:
    """Return the indices of the label columns.

    They are those of DATA.LABEL_COLUMNS; or the one titled `label`; or all that remain, if that
    is one column or columns of 0 and 1; or the one with a title such as `class` or `target`.
    """
    spec = columns.spec
    expected = {plain(title) for title in spec.expected_columns}
    if expected and columns.has_header and not columns.titled("|".join([LABEL, *expected])):
        raise Unlabelled(f"{columns.path} has no column {some_of(spec.expected_columns)}")
    if given := given_label_columns(columns):
        return given
    chosen = _by_convention(columns, diagnostics)
    _check_is_whole(columns, chosen)
    return chosen


def _check_is_whole(columns: Columns, labels: Sequence[int]) -> None:
    """Refuse the chosen label columns if other columns may hold more labels."""
    titles = [columns.titles[n] for n in labels]
    alone = f"To read only {some_of(titles)}, pass {opts(*label_column_keys(titles))}."
    if labels[-1] + 1 in columns.beyond_header():
        raise InputError(
            f"{columns.path} has rows with more cells than its header. Give each column a title, "
            f"and quote a label that contains {columns.table.separator!r}. {alone}"
        )
    if columns.spec.targets is TargetKind.TAGS and len(labels) == 1 < len(columns.others()):
        flags = _flag_columns(columns, labels) and _flag_columns(columns, columns.others())
        if len(flags) > 1:
            every = label_column_keys([columns.titles[n] for n in flags])
            raise InputError(
                f"{columns.path} has other columns of 0 and 1 beside {titles[0]!r}. If each is a "
                f"tag, pass {opts(*every)}. {alone}"
            )


def _by_convention(columns: Columns, diagnostics: Diagnostics) -> list[int]:
    usual = [n for n in columns.titled(LABEL) if n not in columns.images]
    alike = _titled_like_labels(columns, usual)
    if len(usual) != 1:
        return _among_others(columns, usual, alike, diagnostics)
    if rivals := [columns.titles[n] for n in alike if not _agree(columns, n, usual[0])]:
        diagnostics.warn(
            f"{columns.path}: the labels are in {columns.titles[usual[0]]!r}, and "
            f"{some_of(rivals)} is ignored. DATA.LABEL_COLUMNS chooses."
        )
    return usual


def mask_column(columns: Columns) -> int | None:
    """Return the column of DATA.LABEL_COLUMNS, or else the first with a title such as `mask`."""
    titled = columns.titled("(masks?|seg|segmentation|annotation|label|gt)(map|path|file|name)*")
    found = given_label_columns(columns) or [n for n in titled if columns.holds_images(n)]
    return next((n for n in found if n != columns.image), None)


def given_label_columns(columns: Columns) -> list[int]:
    """Return the columns of DATA.LABEL_COLUMNS, or none if an inherited value does not fit."""
    given = [columns.named("label_columns", title) for title in columns.spec.label_columns]
    return [] if None in given else [n for n in given if n is not None]


def _titled_like_labels(columns: Columns, usual: Sequence[int]) -> list[int]:
    """Return the other columns with a title such as `class`, or with class names in the schema."""
    named = [n for n, title in enumerate(columns.titles) if title in columns.table.class_names]
    found = [n for n in dict.fromkeys(columns.titled(OTHER_LABEL) + named) if n not in usual]
    return [n for n in found if n in columns.others()]


def _among_others(
    columns: Columns, usual: list[int], alike: list[int], diagnostics: Diagnostics
) -> list[int]:
    spec = columns.spec
    others = columns.others()
    if not others:
        raise Unlabelled(f"{columns.path} names images, but has no labels for them")
    if columns.path.name == "val_annotations.txt" and not columns.has_header:  # Tiny ImageNet
        return others[:1]
    # `target` beside `is_smoker` is a class of 0 or 1, and not a column of a one-hot row.
    may_be_flags = not alike and spec.targets is not TargetKind.NUMBERS
    has_several = len(others) > 1 or (columns.empty and spec.targets is TargetKind.TAGS)
    if may_be_flags and has_several and _flag_columns(columns, others, strays=1) == others:
        if spec.targets is TargetKind.TAGS and spec.blank_label in ("absent", "present"):
            return sorted(others + columns.empty)
        if not columns.has_header:  # A column's position is its number, so none is left out.
            return list(range(others[0], others[-1] + 1))
    elif len(others) > 1:
        return _one_of_several(columns, usual, alike)
    if columns.empty:
        titles = some_of(columns.titles[n] for n in columns.empty)
        diagnostics.warn(f"{columns.path}: left out, as they are empty in every row: {titles}.")
    return others


def _one_of_several(columns: Columns, usual: list[int], alike: list[int]) -> list[int]:
    if alike and not usual and all(_agree(columns, n, alike[0]) for n in alike[1:]):
        return alike[:1]
    choices = usual or alike or columns.others()
    raise InputError(
        f"{columns.path}: {len(choices)} columns could hold the labels: "
        f"{some_of((columns.titles[n] for n in choices), 20)}. Choose, such as with "
        f"{opts(*label_column_keys(likely_labels(columns, choices)))}."
    )


def _flag_columns(columns: Columns, choices: Sequence[int], strays: int = 0) -> list[int]:
    """Return the columns of 0, 1, -1 and blanks. A stray value is refused later, by name."""

    def has_others(cells: set[str]) -> bool:
        return sum(not is_flag(cell) for cell in cells) > strays

    found = columns.distinct(choices, has_others)
    return [n for n in choices if not has_others(found[n]) and any(map(is_flag, found[n]))]


def _agree(columns: Columns, one: int, other: int) -> bool:
    """Return whether two columns divide the rows in the same way."""
    pairs: set[tuple[str, ...]] = set()
    for block in columns.blocks([one, other]):
        count = len(pairs)
        pairs.update(zip(*block))
        if len(pairs) > count and any(len(set(cells)) < len(pairs) for cells in zip(*pairs)):
            return False
    return True


def likely_labels(columns: Columns, choices: Sequence[int]) -> list[str]:
    """Return titles for a message to give as an example of DATA.LABEL_COLUMNS."""
    numbers = columns.where_all(choices, is_number)
    flags = _flag_columns(columns, choices)
    likely = [n for n in choices if n not in numbers][:1] or choices[:1]
    if columns.spec.targets is TargetKind.NUMBERS:
        likely = numbers or likely
    elif len(flags) > 1:
        likely = flags
    return [columns.titles[n] for n in likely]


def presence_column(columns: Columns, labels: Sequence[int]) -> int | None:
    """Find the column that affirms or denies each row's tag, as Open Images' `Confidence` does.

    It is known by its title, or as the second of two label columns where images have several rows.
    """
    titled = columns.titled(_PRESENCE)
    if len(labels) == 2:
        is_pair = _flag_columns(columns, labels, strays=1) == [labels[1]]
        is_long = is_pair and (labels[1] in titled or columns.has_repeats(columns.image))
        return labels[1] if is_long else None
    if len(labels) > 1:
        return None
    titled = [n for n in titled if n != labels[0] and n in columns.others()]
    if given_label_columns(columns):
        titled = _flag_columns(columns, titled)
    return titled[0] if titled and not _flag_columns(columns, labels) else None


def denying(columns: Columns, choices: Sequence[int]) -> list[int]:
    """Return those of the columns that hold flags, and among them a 0 or a -1."""
    flags = _flag_columns(columns, choices)
    never = columns.where_all(flags, lambda cell: flag(cell) not in (0, -1))
    return [n for n in flags if n not in never]
