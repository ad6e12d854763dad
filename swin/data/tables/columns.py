"""Reads a table by columns, and finds those that give the images, the splits and the groups."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from typing import Any, Callable, Iterator, Sequence

from swin.data.cells import is_flag
from swin.data.errors import NeedsSetting, opts
from swin.data.io.filenames import ANY_SPLIT, has_image_name, matches
from swin.data.spec import DataSpec
from swin.data.tables.header import IMAGE, LABEL, OTHER_LABEL, Header, IsImage, find_header, plain
from swin.data.tables.text import BLOCK, Table
from swin.errors import InputError, some_of

IS_VALIDATION = "is(val|valid|validation|test)"
IS_TRAINING = "is(train|training)"
GROUP = "(patient|subject|lesion|study|case|scene|video|group)(id)?"

_FOLD = "k?fold(id)?"
_SPLIT = "split|set|subset|partition|usage|datasets|phase|stage|traintest"


class Columns:
    """A table's columns and their roles. Without a header, their titles are 1, 2, 3 and so on."""

    def __init__(self, table: Table, spec: DataSpec, is_id: IsImage, is_file: IsImage) -> None:
        """`is_id` recognizes a cell that leads to an image, and `is_file` one that is its path."""
        self.table = table
        self.spec = spec
        self.path = table.path
        self._is_file = is_file
        if table.embedded:
            header = Header(table.titles or [], 0, len(table.titles or ()), table.embedded)
        else:
            header = find_header(table, [_is_local_image, is_id])
        self._header = header
        self.has_header = any(header.titles)
        self.titles = [title or str(number) for number, title in enumerate(header.titles, 1)]
        given = self.named("image_column", spec.image_column)
        self.image = self._image_column(header.images) if given is None else given
        self.images = {self.image, *table.embedded}
        self.group = self.named("group_column", spec.group_column)

    def named(self, key: str, title: str) -> int | None:
        """Return the column that a config key names. An inherited key need not fit."""
        if not title:
            return None
        for form in (str, plain):
            found = [n for n, own in enumerate(self.titles) if form(own) == form(title)]
            if len(found) == 1:
                return found[0]
        if key in self.spec.inherited:
            return None
        raise InputError(
            f"DATA.{key.upper()} names {title!r}, but {self.path} has {len(found) or 'no'} "
            f"columns of that name. It has {some_of(self.titles, 20)}."
        )

    def titled(self, pattern: str) -> list[int]:
        titles = map(plain, self.titles)
        return [n for n, title in enumerate(titles) if title and matches(pattern, title)]

    def _image_column(self, candidates: Sequence[int]) -> int:
        usual = [n for n in self.titled(IMAGE) if n in candidates]
        if len(candidates) == 1 or len(usual) == 1:
            return (usual or candidates)[0]
        if self._has_file_names(candidates[0]):
            return candidates[0]
        titles = [self.titles[n] for n in usual or candidates]
        raise NeedsSetting(
            f"{self.path}: the images could be in {some_of(titles)}. Name the column, such as "
            f"with {opts('DATA.IMAGE_COLUMN', titles[0])}."
        )

    def holds_images(self, column: int) -> bool:
        return column in self.table.embedded or self._has_file_names(column)

    def _has_file_names(self, column: int) -> bool:
        head = self.table.head[self._header.start :]
        return any(has_image_name(cell) for row in head for cell in row[column : column + 1])

    def blocks(self, columns: Sequence[int], size: int = BLOCK) -> Iterator[list[Sequence[str]]]:
        """Yield the cells of these columns, for `size` images at a time."""
        rows = self._rows()
        if self.spec.peeking:
            rows = _until_refused(rows)
        if self.table.is_columnar:
            blocks = self.table.blocks(columns, size)
            yield from _until_refused(blocks) if self.spec.peeking else blocks
            return
        while block := list(itertools.islice(rows, size)):
            yield [[row[n] for _, row in block] for n in columns]

    def position(self, index: int) -> str:
        """Say where the image at `index` is in the file, reading it again if need be."""
        if self.table.is_columnar:
            return f"row {index + 1}"
        return f"line {next(itertools.islice(self._rows(), index, None))[0]}"

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each image's line number and cells, refusing a line that is something else."""
        start = self._header.start
        above = self.table.head[:start]
        for number, row in enumerate(above, 1):
            words = re.split(r'[\s;,|"]+', " ".join(row))
            if row and not row[0].startswith("#") and any(map(has_image_name, words)):
                raise self._bad_row(number, row)
        image = self.image
        width = len(self.titles)
        has_ids = not self._has_file_names(image)
        for number, row in enumerate(itertools.islice(self.table.rows(), start, None), start + 1):
            if not (len(row) == width and has_image_name(row[image])):
                if not any(row) or row in above:
                    continue
                cells = row + [""] * (width - len(row))
                is_image = has_image_name(cells[image]) or self._is_file(cells[image])
                if row[0].startswith("#") and not is_image:
                    continue
                if any(row[width:]) or not (is_image or (cells[image] and has_ids)):
                    raise self._bad_row(number, row)
                row = cells
            yield number, row

    def _bad_row(self, number: int, row: Sequence[str]) -> InputError:
        separator = self.table.separator
        return InputError(
            f"{self.path}, line {number}: found {separator.join(row)[:120]!r}; expected an image "
            f"and its label, in {len(self.titles)} cells separated by {separator!r}. Quote a value "
            "that contains the separator."
        )

    def distinct(
        self, columns: Sequence[int], is_enough: Callable[[set[str]], bool]
    ) -> dict[int, set[str]]:
        """Collect each column's distinct cells from every row, or until they are enough."""
        found: dict[int, set[str]] = {n: set() for n in columns}
        # The first row settles most columns, so the rest of a large one is never decoded.
        for read in (lambda some: itertools.islice(self.blocks(some, 1), 1), self.blocks):
            columns = [n for n in columns if not is_enough(found[n])]
            unsettled = set(columns)
            for block in read(columns) if columns else ():
                for n, cells in zip(columns, block):
                    if n in unsettled:
                        found[n].update(cells)
                unsettled = {n for n in unsettled if not is_enough(found[n])}
                if not unsettled:
                    break
        return found

    def where_all(self, columns: Sequence[int], test: Callable[[str], bool]) -> list[int]:
        """Return those of the columns in which every cell passes a test."""
        found = self.distinct(columns, lambda cells: not all(map(test, cells)))
        return [n for n in columns if all(map(test, found[n]))]

    @functools.cached_property
    def split(self) -> int | None:
        """The column of DATA.SPLIT_COLUMN, or one of `train` and `val`, or one like `is_valid`."""
        given = self.named("split_column", self.spec.split_column)
        if given is not None:
            return given
        taken = {*self.images, *self.titled(f"{LABEL}|{OTHER_LABEL}")}
        free = range(len(self.titles)) if len(self.titles) > 2 else self.titled("split")
        free = [n for n in free if n not in taken and self.titles[n] not in self.spec.label_columns]
        flags = [n for n in self.titled(f"{IS_VALIDATION}|{IS_TRAINING}") if n in free]
        found = self.where_all(flags, is_flag) + self.where_all(free, _is_split)
        if not found:  # A stray value is refused later, by name.
            titled = [n for n in self.titled(_SPLIT) if n in free]
            found = sorted({*titled} - {*self.where_all(titled, lambda cell: not _is_split(cell))})
        return min(found, default=None)

    def unused_split_columns(self) -> list[int]:
        """Return the columns that look as if they should decide the validation split."""
        if self.split is not None or self.group is not None:
            return []
        found = self.titled(f"{_SPLIT}|{_FOLD}") + list(
            filter(self.has_repeats, self.titled(GROUP))
        )
        return [n for n in found if n != self.image]

    def has_repeats(self, column: int) -> bool:
        seen: set[str] = set()
        count = 0
        for (cells,) in self.blocks([column]):
            seen.update(cells)
            count += len(cells)
            if len(seen) < count:
                return True
        return False

    @functools.cached_property
    def empty(self) -> list[int]:
        """The titled columns that have no value in any row."""
        return [n for n in self._blank if self._header.titles[n] and not self._is_index(n)]

    @functools.cached_property
    def _blank(self) -> list[int]:
        return self.where_all(self._free, lambda cell: not cell)

    @functools.cached_property
    def _free(self) -> list[int]:
        taken = {*self.images, self.split, self.group, *self.titled(_FOLD)}
        return [n for n in range(len(self.titles)) if n not in taken]

    def _is_index(self, column: int) -> bool:
        """Recognize the title under which pandas saves its index, or none."""
        pattern = r"(unnamed: \d+|#|__index_level_\d+__)?"
        return self.has_header and matches(pattern, self._header.titles[column])

    def beyond_header(self) -> list[int]:
        """Return the columns that have values although the header ends before them."""
        beyond = range(self._header.width, len(self.titles)) if self.has_header else ()
        return [n for n in beyond if n in self._free and n not in self._blank]

    def others(self) -> list[int]:
        """Return the columns that could hold labels."""
        blank = set(self._blank)
        found = [n for n in self._free if n not in blank]
        return [n for n in found if not self._is_index(n)] or found


def _until_refused(items: Iterator[Any]) -> Iterator[Any]:
    with contextlib.suppress(InputError):
        yield from items


def _is_local_image(cell: str) -> bool:
    return has_image_name(cell) and "://" not in cell


def _is_split(cell: str) -> bool:
    return matches(f"{ANY_SPLIT}|dev", cell)
