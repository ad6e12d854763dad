"""Defines RawLabels, the label text that a data source yields, and helpers that parse it."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass, replace
from typing import Callable, Collection, Sequence

import numpy as np

from swin.data import cells
from swin.data.cells import Column
from swin.data.io.stores import Store
from swin.data.split import Split, distinct_names
from swin.errors import InputError, counted, opts, some_of

ClassNames = Callable[[], Sequence[str]]  # called only where they matter, as it may read a file

MAX_TARGETS = 2**30  # images x labels, at four bytes each

_BETWEEN_NUMBERS = re.compile(r"\s*[,;|]\s*|\s+")


@dataclass(frozen=True)
class RawLabels:
    """Unparsed label text for the images in `store`, as table columns, with hints for parsing."""

    source: str  # for messages
    store: Store
    columns: Sequence[Column]
    class_names: ClassNames = list  # of the numbers 0, 1, 2, or of a vector's positions
    keys: Sequence[str] = ()  # the config keys and values that choose these columns
    positional: bool = False  # the columns have no titles, so their order numbers them
    are_names: bool = False  # as folders give them: never an index, a list or a missing value
    lists_are_vectors: bool = False  # lists of numbers of one length are never indices
    named_by_folder: bool = False  # a number's class may be named after its images' folder
    point_may_group: bool = False  # `1.234` may be a thousand and more, as beside semicolons
    presence: Column | None = None  # whether each row affirms or denies its tag
    first_rows: np.ndarray | None = None  # the first row of each row's image, if any repeats
    position: Callable[[int], str] | None = None  # such as `train.csv, line 7`, for a row

    def where(self, row: int) -> str:
        return self.position(row) if self.position else self.source

    def refusal(self, column: Column, value: str, why: str) -> InputError:
        """Build an InputError about a bad label, naming the first image whose label is `value`.

        `why` is the end of the message, which says what is wrong and how to fix it.
        """
        row = column.first_row(value)
        title = "label" if column.title.isdecimal() or not column.title else repr(column.title)
        shown = repr(value if len(value) <= 80 else f"{value[:77]}...") if value else "empty"
        image = self.store.location(row)
        return InputError(f"{self.where(row)}: the {title} of {image} is {shown}{why}")

    def offer_tags(self, *keys: str) -> str:
        """Return a sentence for an error message, with the settings for multi-label training.

        `keys` are further config keys and values, alternating, to add to the suggested `--opts`.
        """
        return f"For several labels, pass {opts('MODEL.TASK', 'multilabel', *self.keys, *keys)}."

    def offer_numbers(self) -> str:
        return f"To predict numbers, pass {opts('MODEL.TASK', 'regression', *self.keys)}."

    def only(self, rows: np.ndarray, store: Store) -> RawLabels:
        """Return the labels at the indices `rows`, paired with a `store` of just those images."""
        position = self.position
        return replace(
            self,
            store=store,
            columns=[column.only(rows) for column in self.columns],
            presence=self.presence and self.presence.only(rows),
            position=position and (lambda row: position(rows[row])),
        )

    def check_spelled_once(self, names: Sequence[str], known: Collection[str]) -> None:
        """Raise InputError if label names differ only in case or spacing, as `CAT` and `cat` do.

        Such names are allowed if they are all in `known` (a checkpoint's classes) or in
        classes.txt.
        """
        spellings: dict[str, list[str]] = {}
        for name in sorted(set(names)):
            plain = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".\0").split())
            spellings.setdefault(plain, []).append(name)
        twins = [name for alike in spellings.values() if len(alike) > 1 for name in alike]
        if twins and not set(twins) <= {*known, *self.class_names()}:
            raise InputError(
                f"{self.source} has the labels {some_of(twins)}, which differ only in letter case "
                "or spacing. Spell each in one way. If they do differ, list all labels in "
                "classes.txt, one to a line."
            )

    def flags(self, column: Column) -> np.ndarray:
        """Parse each distinct text of a multi-label column as 1, 0, -1 or NaN (blank).

        Any other text raises InputError.
        """
        if stray := next((value for value in column.values if not cells.is_flag(value)), None):
            why = "; a tag must be 0, 1 or NaN (empty)."
            if column is self.presence:
                why += f" To count every row's tag as present, pass {opts(*self.keys)}."
            elif cells.is_number(stray):
                why += f" {self.offer_numbers()}"
            raise self.refusal(column, stray, why)
        return np.array(list(map(cells.flag, column.values)), np.float32)

    def with_values(self, values: Sequence[str]) -> RawLabels:
        """Return a copy in which `values` replace the distinct texts of the only label column."""
        return replace(self, columns=[self.columns[0].replaced(values)])

    def as_columns(self, vectors: Sequence[Sequence[str] | None]) -> RawLabels:
        """Return a copy whose only label column is expanded into one column per vector element.

        `vectors` has the parsed vector for each distinct text of that column, or None for a blank.
        """
        column = self.columns[0]
        width = next(len(vector) for vector in vectors if vector is not None)
        for value, vector in zip(column.values, vectors):
            if vector is not None and not 0 < len(vector) == width:
                why = f", a vector of {counted(len(vector), 'value')}, where the first has {width}."
                raise self.refusal(column, value, f"{why} Give each a value for every position.")
        filled = [[""] * width if vector is None else vector for vector in vectors]
        return replace(self, columns=list(map(column.replaced, zip(*filled))), positional=True)

    def column_names(self) -> list[str]:
        """Return each label column's title, or for untitled columns the class names, if any."""
        if not self.positional:
            return distinct_names([column.title for column in self.columns])
        names = self.class_names()
        if names and len(names) != len(self.columns):
            raise InputError(
                f"{self.source} gives each image {counted(len(self.columns), 'value')}, but has "
                f"{counted(len(names), 'class name')}: {some_of(names)}. Give each value a name."
            )
        return distinct_names(names)

    def column_split(self, values: Sequence[np.ndarray]) -> Split:
        """Return a data split with float targets of [images, label columns].

        `values[i]` holds the parsed target for each distinct text in label column i.
        """
        check_size(self.source, len(self.columns[0]), len(self.columns))
        labels = np.zeros((len(self.columns[0]), len(self.columns)), np.float32)
        for index, column in enumerate(self.columns):
            labels[:, index] = values[index][column.codes]
        if names := self.column_names():
            return Split(self.source, self.store, labels, names)
        numbers = list(map(str, range(len(values))))
        return Split(self.source, self.store, labels, numbers, numbered=True, nameless=True)


def check_size(source: str, images: int, outputs: int) -> None:
    if images * outputs > MAX_TARGETS:
        raise InputError(
            f"{source} has {images:,} images and {outputs:,} labels; their product may be "
            f"{MAX_TARGETS:,}. Check DATA.LABEL_COLUMNS and DATA.LABEL_SEPARATOR."
        )


def flag_vectors(raw: RawLabels, separator: str) -> list[list[str] | None] | None:
    """Parse each distinct text of the only label column as a multi-hot vector (None if blank).

    Return None if the column holds something else, such as lists of tag indices, which vary in
    length and never repeat an item. Invalid elements are left for the caller to reject.
    """
    vectors = [_numbers_in(value, separator) for value in raw.columns[0].values]
    given = [vector for vector in vectors if vector is not None]
    widths = set(map(len, given))
    if max(widths, default=0) < 2:
        return None
    items = {item for vector in given for item in vector}
    flags = set(filter(cells.is_flag, items))
    repeats = any(sum(map(flags.__contains__, v)) > len(flags.intersection(v)) for v in given)
    if items == flags:
        are_indices = not repeats and all(cells.is_index(cells.whole(item)) for item in items)
        may_be_indices = are_indices and (len(widths) > 1 or len(raw.class_names()) > 2)
        return None if may_be_indices else vectors
    are_numbers = all(map(cells.is_number, items))
    never_indices = raw.lists_are_vectors or any(map(cells.is_fraction, items))
    return vectors if len(widths) == 1 and (repeats or (are_numbers and never_indices)) else None


def _numbers_in(cell: str, separator: str) -> list[str] | None:
    if cell in cells.NULLS:
        return None
    items = cells.list_items(cell, separator)
    if items is not None and (len(items) != 1 or " " not in items[0]):
        return items
    cell = items[0] if items else cell
    if separator.strip():
        return [item.strip() for item in cell.split(separator)]
    return _BETWEEN_NUMBERS.split(cell)


def several_labels(values: Sequence[str], given: str) -> tuple[str, str] | None:
    """Return (separator, text) for a text in `values` that holds several labels, or else None.

    `given` is the user's separator, or "". Other commas and spaces count only if the parts are
    integers or also occur alone, so `polar bear` and `tench, Tinca tinca` stay single names.
    """
    alone = set(values)
    for separator in filter(None, (given, "|", ";", ",", " ")):
        for value in values:
            items = cells.split_items(value, separator) if separator in value else []
            are_labels = alone.issuperset(items) or all(map(str.isdecimal, items))
            if len(items) > 1 and (are_labels or separator in (given, "|", ";")):
                return separator, value
    return None


def separator_keys(separator: str) -> list[str]:
    return ["DATA.LABEL_SEPARATOR", {" ": "space", "\t": "tab"}.get(separator, separator)]
