"""Chooses which columns of a table hold the labels, and hands their cells to the gate."""

from __future__ import annotations

import os
from typing import Sequence

import numpy as np

from swin.data.cells import Column, flag, is_flag, is_number
from swin.data.io.filenames import ANY_SPLIT, PART, matches
from swin.data.io.stores import EncodedStore
from swin.data.spec import TargetKind
from swin.data.tables.columns import LABEL, OTHER_LABEL, Columns, plain
from swin.data.targets.raw import ClassNames, RawLabels
from swin.errors import InputError, Unlabelled, label_column_keys, opts, some_of

_PRESENCE = "confidence|(is)?(present|positive)|presence|value"


def label_columns(columns: Columns) -> list[int]:
    """Return the indices of the label columns, or none if the table only names images.

    They are those of DATA.LABEL_COLUMNS; or the one titled `label`; or all that remain, if that
    is one column or columns of 0 and 1; or the one with a title such as `class` or `target`.
    """
    if columns.table.holds_predictions:
        raise InputError(
            f"{columns.source} holds swin's own predictions, which are not labels. If you have "
            "checked them, remove the column `probability`."
        )
    expected = columns.spec.expected_columns
    is_lacking = columns.has_header and not columns.titled("|".join([LABEL, *map(plain, expected)]))
    if expected and is_lacking:
        raise Unlabelled(f"{columns.source} has no column {some_of(expected)}")
    if given := given_label_columns(columns):
        return given
    if labels := _by_convention(columns):
        _check_no_more_labels(columns, labels)
    return labels


def given_label_columns(columns: Columns) -> list[int]:
    """Return the columns of DATA.LABEL_COLUMNS, or none if an inherited value does not fit."""
    given = [columns.named("label_columns", title) for title in columns.spec.label_columns]
    return [] if None in given else [n for n in given if n is not None]


def mask_column(columns: Columns) -> int | None:
    """Return the column of DATA.LABEL_COLUMNS, or else the first with a title such as `mask`."""
    titled = columns.titled("(masks?|seg|segmentation|annotation|label|gt)(map|path|file|name)*|2")
    choices = given_label_columns(columns) or [n for n in titled if columns.holds_images(n)]
    return next((n for n in choices if n != columns.image), None)


def _by_convention(columns: Columns) -> list[int]:
    spec, others = columns.spec, columns.others()
    usual = [n for n in columns.titled(LABEL) if n in others + columns.empty]
    in_schema = [n for n, title in enumerate(columns.titles) if title in columns.table.class_names]
    alike = [n for n in dict.fromkeys(columns.titled(OTHER_LABEL) + in_schema) if n in others]
    if titled := list(dict.fromkeys(usual + alike)):
        # A checkpoint's classes show whether `label` is the right column.
        is_settled = len(usual) == 1 and spec.known_classes
        if not (is_settled or all(_agree(columns, n, titled[0]) for n in titled[1:])):
            raise _choice_of_labels(columns, titled)
        return titled[:1]
    if columns.table.path.name == "val_annotations.txt" and not columns.has_header:  # Tiny ImageNet
        return others[:1]
    are_flags = spec.targets is not TargetKind.NUMBERS and _flags(columns, others, 1) == others
    has_blank_tags = spec.targets is TargetKind.TAGS and spec.blank_label in ("absent", "present")
    if others and are_flags and has_blank_tags:
        others = sorted(others + columns.empty)
    if len(others) > 1 and not are_flags:
        raise _choice_of_labels(columns, others)
    # Without titles, a column's position is its number, so none is left out.
    return others if columns.has_header or not others else list(range(others[0], others[-1] + 1))


def _choice_of_labels(columns: Columns, choices: Sequence[int]) -> InputError:
    """Return a refusal that shows the columns' values. It offers only columns of 0 and 1."""
    shown = "; ".join(
        f"{columns.titles[n]!r} ({some_of([cell[:30] for cell in columns[n].values], 3)})"
        for n in choices[:20]
    )
    flags = [columns.titles[n] for n in _flags(columns, choices)]
    offer = len(flags) > 1 and columns.spec.targets is TargetKind.TAGS
    return InputError(
        f"{columns.source}: {len(choices)} columns could hold the labels: {shown}. Name yours with "
        "DATA.LABEL_COLUMNS."
        + (f" For those of 0 and 1, pass {opts(*label_column_keys(flags))}." if offer else "")
    )


def _check_no_more_labels(columns: Columns, labels: Sequence[int]) -> None:
    """Refuse the chosen label columns if other columns may add to them or deny them."""
    spec, titles = columns.spec, [columns.titles[n] for n in labels]
    alone = f"To read only {some_of(titles)}, pass {opts(*label_column_keys(titles))}."
    if columns.is_beyond_header(labels[-1] + 1):
        raise InputError(
            f"{columns.source} has rows with more cells than its header. Give each column a title, "
            f"and quote a label that contains {columns.table.separator!r}. {alone}"
        )
    flags = _flags(columns, columns.others()) if len(labels) == 1 else []
    if spec.targets is TargetKind.TAGS and len(flags) > 1 and labels[0] in flags:
        every = label_column_keys([columns.titles[n] for n in flags])
        raise InputError(
            f"{columns.source} has other columns of 0 and 1 beside {titles[0]!r}. If each is a "
            f"tag, pass {opts(*every)}. {alone}"
        )
    for n in flags:
        if n == labels[0] or spec.known_classes or set(map(flag, columns[n].values)) == {1}:
            continue
        if spec.targets is TargetKind.TAGS and presence_column(columns, labels) is None:
            may_deny = columns.has_repeats(columns.image)
        else:
            may_deny = spec.targets is TargetKind.CLASS and n in columns.titled("confidence")
        if may_deny:
            keys = label_column_keys([titles[0], columns.titles[n]])
            raise InputError(
                f"{columns.source}: a {columns.titles[n]!r} of 0 may deny its row's label. If so, "
                f"remove those rows, or pass {opts('MODEL.TASK', 'multilabel', *keys)}. {alone}"
            )


def _flags(columns: Columns, choices: Sequence[int], strays: int = 0) -> list[int]:
    """Return the columns of 0, 1, -1 and blanks. A stray value is refused later, by name."""

    def count_strays(values: Sequence[str]) -> int:
        return sum(not is_flag(cell) for cell in set(values))

    likely = [n for n in choices if count_strays(columns.first_cells(n)) <= strays]
    return [
        n
        for n in likely
        if count_strays(columns[n].values) <= min(strays, len(columns[n].values) - 1)
    ]


def _agree(columns: Columns, one: int, other: int) -> bool:
    """Return whether two columns divide the rows in the same way."""
    return np.array_equal(columns[one].codes, columns[other].codes)


def presence_column(columns: Columns, labels: Sequence[int]) -> int | None:
    """Find the column that affirms or denies each row's tag, as Open Images' `Confidence` does.

    It is known by its title, or as the second of two label columns where images have several rows.
    """
    titled = columns.titled(_PRESENCE)
    if len(labels) == 2:
        is_pair = _flags(columns, labels, strays=1) == [labels[1]]
        is_long = is_pair and (labels[1] in titled or columns.has_repeats(columns.image))
        return labels[1] if is_long else None
    titled = [n for n in titled if n not in labels and n in columns.others()]
    if given_label_columns(columns):
        titled = _flags(columns, titled)
    return titled[0] if titled and len(labels) == 1 and not _flags(columns, labels) else None


def raw_labels(
    columns: Columns, labels: list[int], store: EncodedStore, listed_names: ClassNames
) -> RawLabels:
    """Return the cells of the label columns, with all that the table says about them."""
    table, targets = columns.table, columns.spec.targets
    if not labels:  # The images' folders are the classes, as in Food-101's `apple_pie/1005649`.
        folders = Column(name.rpartition("/")[0].rpartition("/")[2] for name in store.names)
        is_in_split = matches(ANY_SPLIT, os.path.basename(store.location(0).rsplit("/", 2)[0]))
        no_class = rf"|{PART}|{ANY_SPLIT}|images?[_-]?\d*" + ("" if is_in_split else r"|\d+")
        are_classes = len(folders.values) > 1 and targets is not TargetKind.NUMBERS
        if not are_classes or any(matches(no_class, name) for name in folders.values):
            raise Unlabelled(f"{columns.source} names images, but has no labels for them")
        return RawLabels(
            columns.source, store, [folders], are_names=True, position=columns.position
        )
    presence = presence_column(columns, labels) if targets is TargetKind.TAGS else None
    read = [columns[n] for n in labels if n != presence]
    if len(read) > 1 or targets is TargetKind.NUMBERS:
        read = [
            _by_schema(column, table.class_names.get(column.title, []), targets) for column in read
        ]
    is_map = "_map" in table.path.name  # Microsoft's lists

    def class_names() -> Sequence[str]:
        names = listed_names()  # A file of 1, 2 and 3 lists the labels, and does not name them.
        return names if is_map or not all(map(str.isdecimal, names)) else []

    titles = [column.title for column in read]
    positional = len(read) > 1 and not (columns.has_header or columns.spec.label_columns)
    return RawLabels(
        columns.source,
        store,
        read,
        table.class_names[titles[0]].copy if titles[0] in table.class_names else class_names,
        keys=() if positional or len(set(titles)) < len(titles) else label_column_keys(titles),
        positional=positional,
        named_by_folder=is_map or not columns.has_header,
        point_may_group=table.separator == ";",
        presence=None if presence is None else columns[presence],
        position=columns.position,
    )


def _by_schema(column: Column, names: Sequence[str], targets: TargetKind) -> Column:
    """Put a ClassLabel's names in the place of its indices, if they are flags or numbers."""
    is_value = is_number if targets is TargetKind.NUMBERS else is_flag
    if not (names and all(map(is_value, names))):
        return column
    name_of = {"-1": "", **{str(index): name for index, name in enumerate(names)}}
    return column.replaced(name_of.get(value, value) for value in column.values)
