"""Finds a table's header, and the columns that give the images, the splits and the groups."""

from __future__ import annotations

import functools
import itertools
import os
import re
import unicodedata
from typing import Callable, Iterator, NamedTuple, Sequence

import numpy as np
import pyarrow as pa

from swin.data import cells
from swin.data.cells import Column, is_flag
from swin.data.io.filenames import ANY_SPLIT, TEST, TRAIN, VAL, has_image_name, matches, tidy
from swin.data.io.paths import describe
from swin.data.io.stores import Names
from swin.data.spec import DataSpec
from swin.data.split import LEFT_OUT, TRAINS, VALIDATES
from swin.data.tables.files import LOOK_AHEAD, Table
from swin.errors import InputError, opts, some_of

# These are patterns for titles as `plain` gives them.
LABEL = "labels?"
OTHER_LABEL = "class|classname|labelname|category|target|classes|tags?|targets"
FOLD = "k?fold(id)?"
_IMAGE = "(image|img|file|photo|picture)?s?(id|idcode|name|path|filename)?"
SPLIT = "split|set|subset|partition|usage|datasets|phase|stage|traintest"
_SPLIT_FLAGS = {"is(val|valid|validation)": "train val", "istest": "train test"}
_SPLIT_FLAGS["is(train|training)"] = "val train"  # what 0 and 1 mean
GROUP = (
    "(patient|subject|participant|slide|lesion|study|case|scene|video|group)(u?id|no|num|number)?"
    "|(person|specimen|animal|donor|wsi|exam|series|sequence)(u?id|no|num|number)"
)


def plain(title: str) -> str:
    """Return a title in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", title).lower())


class NoImages(InputError):
    """A table names no images, so it may be about something else."""


class _Header(NamedTuple):
    titles: list[str]  # one for each column; empty where it has none
    start: int  # the index of the first row of data
    width: int  # of the header itself, which the rows may exceed; 0 without one
    images: list[int]  # the columns that could name the images


def _find_header(table: Table, is_id: Callable[[str], bool]) -> _Header:
    """Find the first row that names an image, by its extension or else by `is_id`."""
    if table.embedded:
        return _Header(table.titles or [], 0, len(table.arrays), list(table.embedded))
    head = [[] if _is_comment(row) else row for row in table.head]
    for is_image in (lambda cell: has_image_name(cell) and "://" not in cell, is_id):
        hits = [{n for n, cell in enumerate(row) if cell and is_image(cell)} for row in head]
        if any(hits):
            break
    else:
        raise NoImages(
            f"{table.path}: none of its first {LOOK_AHEAD} lines names an image that is there. "
            "A row should read like `photos/1.jpg,cat`. If it gives ids, name their folders "
            "with DATA.IMAGE_DIRS."
        )
    first = next(number for number, columns in enumerate(hits) if columns)
    titles, start = (table.titles, 0) if table.titles else _titles_above(table.head, first)
    rows = [row for row, columns in zip(head, hits) if columns]
    titled = list(filter(None, titles))
    # CelebA has a title for each column of flags, and none for the images.
    are_flags = all(len(row) > len(titled) and all(map(is_flag, row[1:])) for row in rows)
    if are_flags and titled and not matches(_IMAGE, plain(titles[0])):
        titles = ["", *titled] if any(row[len(titled)] for row in rows) else titles
    # In a list such as `a.jpg 3 7`, the first image may have no tags.
    width = max(map(len, rows)) if table.separator == " " else len(rows[0])
    padded = [*titles, *[""] * (width - len(titles))][: len(table.arrays)]
    counts = [len({row[n] for row, at in zip(head, hits) if n in at}) for n in range(len(padded))]
    least = max(counts) if is_image is is_id else 1
    return _Header(padded, start, len(titles), [n for n, c in enumerate(counts) if c >= least])


def _titles_above(head: Sequence[list[str]], first: int) -> tuple[list[str], int]:
    """Return the header, if any, and the start. Rows of missing images may lie between them."""
    least = min(2, len(head[first]))
    above = [(n, row) for n, row in enumerate(head[:first]) if sum(map(bool, row)) >= least]
    for number, row in reversed(above):
        if any(t and matches(f"{_IMAGE}|{LABEL}|{OTHER_LABEL}", t) for t in map(plain, row)):
            return row, first if has_image_name(head[first][0]) else number + 1
    return next((row for _, row in reversed(above) if not _is_comment(row)), []), first


def _is_comment(row: Sequence[str]) -> bool:
    return bool(row) and row[0].startswith("#") and row[0] != "#" and not has_image_name(row[0])


class Columns:
    """The rows of one or more tables. Without a header, the titles are 1, 2, 3 and so on."""

    def __init__(self, tables: Sequence[Table], spec: DataSpec, is_id: Callable[[str], bool]):
        """`is_id` recognizes a cell that leads to an image although it has no extension."""
        self.tables = tables
        self.table = tables[0]
        self.spec = spec
        self.source = describe([table.path for table in tables])
        self._headers = [_find_header(table, is_id) for table in tables]
        header = self._headers[0]
        self.has_header = any(header.titles)
        self.titles = [title or str(number) for number, title in enumerate(header.titles, 1)]
        for table, other in zip(tables, self._headers):
            is_alike = sorted(other.titles) == sorted(header.titles)
            if not is_alike or table.class_names != self.table.class_names:
                raise InputError(
                    f"{table.path} has other columns or class names than {self.table.path}."
                )
        given = self.named("image_column", spec.image_column)
        self.image = self._image_column(header.images) if given is None else given
        self._read: dict[int, Column] = {}

    def named(self, key: str, title: str) -> int | None:
        """Return the column that a config key names. An inherited key need not fit."""
        if not title or (title == "none" and key in ("split_column", "group_column")):
            return None
        for form in (str, plain):
            fitting = [n for n, other in enumerate(self.titles) if form(other) == form(title)]
            if len(fitting) == 1:
                return fitting[0]
        if key in self.spec.inherited:
            return None
        raise InputError(
            f"DATA.{key.upper()} names {title!r}, but {self.source} has {len(fitting) or 'no'} "
            f"columns of that name. It has {some_of(self.titles, 20)}."
        )

    def titled(self, pattern: str) -> list[int]:
        titles = map(plain, self.titles)
        return [n for n, title in enumerate(titles) if title and matches(pattern, title)]

    def _image_column(self, candidates: Sequence[int]) -> int:
        usual = [n for n in self.titled(_IMAGE) if n in candidates]
        if len(candidates) == 1 or len(usual) == 1 or self._has_file_names(candidates[0]):
            return (usual if len(usual) == 1 else candidates)[0]
        titles = [self.titles[n] for n in usual or candidates]
        raise InputError(
            f"{self.source}: the images could be in {some_of(titles)}. Name the column with "
            "DATA.IMAGE_COLUMN."
        )

    def first_cells(self, column: int) -> list[str]:
        """Return a column's cells in the rows that were read ahead, which costs nothing."""
        rows = self.table.head[self._headers[0].start :]
        return [row[column] for row in rows if len(row) > column and not _is_comment(row)]

    def _has_file_names(self, column: int) -> bool:
        return any(map(has_image_name, self.first_cells(column)))

    def holds_images(self, column: int) -> bool:
        return column in self.table.embedded or self._has_file_names(column)

    def _place(self, header: _Header, column: int) -> int:
        """Return where a column is in a table that may order its columns differently."""
        titles = self._headers[0].titles
        return column if header.titles == titles else header.titles.index(titles[column])

    @functools.cached_property
    def _skipped(self) -> list[list[int]]:
        """Each table's rows that are blank, comments or headers, counted from its first of data."""
        return [list(self._other_rows(*pair)) for pair in zip(self.tables, self._headers)]

    @property
    def length(self) -> int:
        """The number of images. It raises InputError for a row that is not an image's."""
        rows = (len(t.arrays[0]) - header.start for t, header in zip(self.tables, self._headers))
        return sum(rows) - sum(map(len, self._skipped))

    def _other_rows(self, table: Table, header: _Header) -> Iterator[int]:
        if self.image in self.table.embedded:
            return
        above = table.head[: header.start]
        for number, row in enumerate(above):
            words = re.split(r'[\s;,|"]+', " ".join(row))
            if row and not row[0].startswith("#") and any(map(has_image_name, words)):
                raise self._bad_row(table, number)
        image, width = self._place(header, self.image), len(self.titles)
        has_ids = not self._has_file_names(self.image)
        places = [image, *range(width, len(table.arrays))]
        columns = (itertools.chain.from_iterable(table.blocks(n, header.start)) for n in places)
        for index, (name, *surplus) in enumerate(zip(*columns)):
            is_id = has_ids and name and name[0] != "#" and name != header.titles[image]
            if (is_id or has_image_name(name)) and not any(surplus):
                continue
            row = table.row(header.start + index)
            is_file = name and (table.path / "..").has_file(tidy(name))
            if not is_file and (not any(row) or _is_comment(row) or row[:width] == header.titles):
                yield index
            elif any(surplus) or not is_file:
                raise self._bad_row(table, header.start + index)

    def _bad_row(self, table: Table, number: int) -> InputError:
        text = table.separator.join(table.row(number))[:120]
        return InputError(
            f"{table.path}, {table.unit} {number + 1}: found {text!r}; expected an image and its "
            f"label, in {len(self.titles)} cells separated by {table.separator!r}. Quote a value "
            "that contains the separator."
        )

    def _blocks(self, column: int) -> Iterator[tuple[Table, list[str]]]:
        for table, header, skipped in zip(self.tables, self._headers, map(set, self._skipped)):
            rows = itertools.count()
            for block in table.blocks(self._place(header, column), header.start):
                yield table, [c for c in block if next(rows) not in skipped] if skipped else block

    def __getitem__(self, column: int) -> Column:
        if column not in self._read:
            texts = itertools.chain.from_iterable(block for _, block in self._blocks(column))
            self._read[column] = Column(texts, self.titles[column])
        return self._read[column]

    def paths(self, column: int) -> Names:
        """Return a column of images. Where tables lie apart, paths start at the first table."""
        names, first = Names(), self.table.path.path.parent
        for table, block in self._blocks(column):
            folder = table.path / ".."
            if folder.path != first and block and folder.has_file(tidy(block[0])):
                block = [os.path.relpath(folder.path / tidy(name), first) for name in block]
            names.extend(list(map(tidy, block)))
        return names

    def release(self, *columns: int) -> None:
        """Free the text of some columns. Their codes stay, except for those of the images."""
        self._read.update({n: self[n] for n in columns if n != self.image})
        for table, header in zip(self.tables, self._headers):
            for place in (self._place(header, column) for column in columns):
                table.arrays[place] = pa.nulls(len(table.arrays[place]))
        pa.default_memory_pool().release_unused()

    def position(self, index: int) -> str:
        """Say where the image at `index` is, such as `train.csv, line 7`."""
        for table, header, skipped in zip(self.tables, self._headers, self._skipped):
            rows = np.delete(np.arange(header.start, len(table.arrays[0])), skipped)
            if index < len(rows):
                break
            index -= len(rows)
        return f"{table.path}, {table.unit} {rows[index] + 1}"

    def where_all(self, columns: Sequence[int], test: Callable[[str], bool]) -> list[int]:
        """Return the columns in which every cell passes a test. The first row settles most."""
        likely = [n for n in columns if all(map(test, self.first_cells(n)[:1]))]
        return [n for n in likely if all(map(test, self[n].values))]

    def has_repeats(self, column: int) -> bool:
        return len(self[column].values) < len(self[column])

    @functools.cached_property
    def split(self) -> int | None:
        """The column of DATA.SPLIT_COLUMN, or one of `train` and `val`, or one like `is_valid`."""
        given = self.named("split_column", self.spec.split_column)
        if given is not None or self.spec.split_column == "none":
            return given
        taken = {self.image, *self.table.embedded, *self.titled(f"{LABEL}|{OTHER_LABEL}")}
        free = range(len(self.titles)) if len(self.titles) > 2 else self.titled("split|is.*")
        free = [n for n in free if n not in taken and self.titles[n] not in self.spec.label_columns]
        flags = [n for n in self.titled("|".join(_SPLIT_FLAGS)) if n in free]
        # A column with a stray value counts by its title, and the value is refused later.
        titled = [n for n in self.titled(SPLIT) if n in free]
        titled = [n for n in titled if any(map(_is_split, self[n].values))]
        columns = self.where_all(flags, is_flag) + self.where_all(free, _is_split)
        return min(columns or titled, default=None)

    def roles(self, column: Column) -> np.ndarray:
        """Return TRAINS, VALIDATES or LEFT_OUT (for a test) for each cell of the split column."""
        spec = self.spec
        values = [cells.whole(value).lower() for value in column.values]
        wanted = cells.whole(spec.val_value).lower()
        flags = list(map(cells.flag, values))
        meanings = [m for key, m in _SPLIT_FLAGS.items() if matches(key, plain(column.title))]
        held = f"the column {column.title!r} of {self.source} holds {some_of(column.values, 10)}"
        if wanted and wanted in values:
            others = ("test" if matches(f".*{TEST}", value) else "train" for value in values)
            values = ["val" if value == wanted else role for value, role in zip(values, others)]
        elif wanted and "val_value" not in spec.inherited:
            raise InputError(f"DATA.VAL_VALUE is {spec.val_value!r}, but {held}.")
        elif meanings and set(flags) <= {0, 1}:
            values = [meanings[0].split()[flag == 1] for flag in flags]
        elif not all(matches(f"{TRAIN}|{VAL}|dev|.*{TEST}", value) for value in values):
            likely = max(reversed(column.values), key=lambda v: (matches(VAL, v), bool(v)))
            keys = opts("DATA.SPLIT_COLUMN", column.title, "DATA.VAL_VALUE", likely)
            raise InputError(f"Say which rows validate, such as with {keys}: {held}.")
        kinds = [[matches(pattern, v) for v in values] for pattern in (TRAIN, f"{VAL}|dev")]
        return np.select(kinds, [TRAINS, VALIDATES], LEFT_OUT).astype(np.int8)[column.codes]

    def fold_refusal(self) -> InputError | None:
        """Return the refusal of a random hold-out, if the table assigns its images to folds."""
        spec, titled = self.spec, self.titled(f"{FOLD}|split|partition")
        if not titled or self.split is not None or spec.split_column or spec.group_column:
            return None
        column = self[titled[0]]
        keys = opts("DATA.SPLIT_COLUMN", column.title, "DATA.VAL_VALUE", max(column.values))
        return InputError(
            f"{self.source} has the column {column.title!r}, with {some_of(column.values)}. "
            f"Say which rows validate, such as with {keys}. To ignore the column, pass "
            f"{opts('DATA.SPLIT_COLUMN', 'none')}."
        )

    def group_candidates(self, labels: Sequence[int] = ()) -> list[int]:
        """Return the column of DATA.GROUP_COLUMN, or those that name patients and the like."""
        if self.spec.group_column:
            given = self.named("group_column", self.spec.group_column)
            return [] if given is None else [given]
        titled = [n for n in self.titled(GROUP) if n not in (self.image, self.split, *labels)]
        titled = [n for n in titled if len(self[n].values) > 1]
        return list(filter(self.has_repeats, titled)) or titled[:1]

    @functools.cached_property
    def _free(self) -> list[int]:
        group = self.named("group_column", self.spec.group_column)
        taken = {self.image, *self.table.embedded, self.split, group, *self.titled(FOLD)}
        return [n for n in range(len(self.titles)) if n not in taken]

    def _is_index(self, column: int) -> bool:
        """Recognize the title under which pandas saves its index, or none."""
        pattern = r"(unnamed: \d+|#|__index_level_\d+__)?"
        return self.has_header and matches(pattern, self._headers[0].titles[column])

    @functools.cached_property
    def empty(self) -> list[int]:
        """The titled columns that have no value in any row."""
        blank = self.where_all(self._free, lambda cell: not cell)
        return [n for n in blank if self.has_header and not self._is_index(n)]

    def is_beyond_header(self, column: int) -> bool:
        """Return whether a column has values although the header ends before it."""
        is_beyond = self.has_header and column >= self._headers[0].width
        return is_beyond and column in self._free and any(self[column].values)

    def others(self) -> list[int]:
        """Return the columns that could hold labels."""
        blank = self.where_all(self._free, lambda cell: not cell)
        filled = [n for n in self._free if n not in blank]
        return [n for n in filled if not self._is_index(n)] or filled


def _is_split(cell: str) -> bool:
    return matches(f"{ANY_SPLIT}|dev", cell)
