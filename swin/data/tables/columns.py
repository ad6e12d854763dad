"""Finds a table's header, and its columns of images, splits and groups."""

from __future__ import annotations

import re
from typing import Callable, Sequence

from swin.data.errors import NeedsSetting, opts
from swin.data.io.filenames import ANY_SPLIT, has_image_name, matches
from swin.data.spec import DataSpec
from swin.data.tables.text import LOOK_AHEAD, Table
from swin.data.targets import is_flag
from swin.errors import InputError, some_of

_IMAGE = "(image|img|file|photo|picture)?s?(id|idcode|name|path|filename)?"
LABEL = "labels?"
OTHER_LABEL = "class|classname|labelname|category|target|classes|tags|targets"
_SPLIT = "split|set|subset|partition|usage|dataset|datasets|phase|stage|traintest"
IS_VALIDATION = "is(val|valid|validation|test)"
IS_TRAINING = "is(train|training)"
FOLD = "k?fold(id)?"
GROUP = "(patient|subject|lesion|study|case|scene|video|group)(id)?"


def plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


class Columns:
    """A table's columns and their roles. Without a header, their titles are 1, 2, 3 and so on."""

    def __init__(
        self,
        table: Table,
        spec: DataSpec,
        is_image: Sequence[Callable[[str], bool]],
        embedded: Sequence[str] = (),
    ) -> None:
        """`is_image` are the tests of a cell, from the cheapest; `embedded` columns hold images."""
        self.table, self.spec, self.path = table, spec, table.path
        self.start, self.has_header = 0, True
        if embedded:
            self.titles, self.rows = list(table.titles or ()), table.head
            candidates = [self.titles.index(title) for title in embedded]
        else:
            candidates = self._find_header(is_image)
        given = self.named("image_column", spec.image_column)
        self.image = self._image_column(candidates) if given is None else given
        self.images = {*candidates, self.image} if embedded else {self.image}
        self.group = self.named("group_column", spec.group_column)
        self.split = self.named("split_column", spec.split_column)
        if self.split is None and spec.conventions.finds_split_column:
            self.split = self._split_column()

    def _find_header(self, tests: Sequence[Callable[[str], bool]]) -> list[int]:
        """Returns the columns that name images."""
        head = [[] if _is_comment(row) else row for row in self.table.head]
        for is_image in tests:
            found = [{n for n, cell in enumerate(row) if cell and is_image(cell)} for row in head]
            if any(found):
                break
        else:
            raise InputError(
                f"{self.path}: none of its first {LOOK_AHEAD} lines names an image that is there. "
                "A row should read like `photos/1.jpg,cat`. If it gives ids, name their folders "
                "with DATA.IMAGE_DIRS."
            )
        self.start = next(number for number, columns in enumerate(found) if columns)
        width = len(head[self.start])
        titles = self.table.titles
        if titles is None:
            titles = self._header(width)
        else:
            self.start = 0
        self.has_header = bool(titles)
        titles = [*titles, *[""] * (width - len(titles))]
        self.rows = [
            row + [""] * (len(titles) - len(row)) for row in head[self.start :] if any(row)
        ]
        self._unnamed = {
            n for n, title in enumerate(titles) if matches(r"(unnamed: \d+|#)?", title)
        }
        self.titles = [title or str(number) for number, title in enumerate(titles, 1)]
        distinct = [
            len({row[n] for row, columns in zip(head, found) if n in columns})
            for n in range(len(titles))
        ]
        if is_image is tests[0]:
            return [n for n, count in enumerate(distinct) if count]
        return [n for n, count in enumerate(distinct) if count == max(distinct)]

    def _header(self, width: int) -> list[str]:
        """Titles and comments may come before it, and rows whose images are missing after it."""
        above = [
            (number, row)
            for number, row in enumerate(self.table.head[: self.start])
            if sum(map(bool, row)) >= min(2, width)
        ]
        known = f"{_IMAGE}|{LABEL}|{OTHER_LABEL}"
        for number, row in reversed(above):
            if any(plain(cell) and matches(known, plain(cell)) for cell in row):
                if not has_image_name(self.table.head[self.start][0]):
                    self.start = number + 1
                return row
        return next((row for _, row in reversed(above) if not _is_comment(row)), [])

    def named(self, key: str, title: str) -> int | None:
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

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self.rows]

    def _image_column(self, candidates: Sequence[int]) -> int:
        usual = [n for n in self.titled(_IMAGE) if n in candidates]
        if len(candidates) == 1 or len(usual) == 1:
            return (usual or candidates)[0]
        if any(map(has_image_name, self.cells(candidates[0]))):
            return candidates[0]
        titles = [self.titles[n] for n in usual or candidates]
        raise NeedsSetting(
            f"{self.path}: the images could be in {some_of(titles)}. Name the column, such as "
            f"with {opts('DATA.IMAGE_COLUMN', titles[0])}."
        )

    def _split_column(self) -> int | None:
        labels = self.titled(f"{LABEL}|{OTHER_LABEL}")
        for n, title in enumerate(self.titles):
            if len(self.titles) < 3 and n not in self.titled("split"):
                continue
            if n in labels or title in self.spec.label_columns or not self.rows:
                continue
            if matches(f"{IS_VALIDATION}|{IS_TRAINING}", plain(title)):
                if all(map(is_flag, self.cells(n))):
                    return n
            elif all(matches(f"{ANY_SPLIT}|dev", cell) for cell in self.cells(n)):
                return n
        return None

    def unused_split_columns(self) -> list[str]:
        """Titles of the columns that look as if they should decide the validation split."""
        if self.split is not None or self.group is not None:
            return []
        found = [n for n in self.titled(f"{_SPLIT}|{FOLD}") if plain(self.titles[n]) != "dataset"]
        found += [n for n in self.titled(GROUP) if len(set(self.cells(n))) < len(self.rows)]
        return [self.titles[n] for n in found if n != self.image]

    def others(self) -> list[int]:
        """The columns that could hold labels."""
        taken = {*self.images, self.split, self.group, *self.titled(FOLD)}
        found = [n for n in range(len(self.titles)) if n not in taken and any(self.cells(n))]
        if self.has_header and self.table.titles is None:  # pandas saves its index without a title
            return [n for n in found if n not in self._unnamed] or found
        return found


def _is_comment(row: Sequence[str]) -> bool:
    return bool(row) and row[0].startswith("#") and row[0] != "#" and not has_image_name(row[0])
