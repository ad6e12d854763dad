"""Finds where the rows of a text table start, their titles, and the columns that name images."""

from __future__ import annotations

import re
import unicodedata
from typing import Callable, NamedTuple, Sequence

from swin.data.cells import is_flag
from swin.data.io.filenames import has_image_name, matches
from swin.data.tables.text import LOOK_AHEAD, Table
from swin.errors import InputError

# These are patterns for titles as `plain` gives them.
IMAGE = "(image|img|file|photo|picture)?s?(id|idcode|name|path|filename)?"
LABEL = "labels?"
OTHER_LABEL = "class|classname|labelname|category|target|classes|tags?|targets"

IsImage = Callable[[str], bool]


class Header(NamedTuple):
    """What the top of a table says about its columns."""

    titles: list[str]  # one for each column; empty where it has none
    start: int  # the index of the first row of data
    width: int  # of the header itself, which the rows may exceed; 0 without one
    images: list[int]  # the columns that could name the images


def plain(title: str) -> str:
    """Return a title in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", title).lower())


def find_header(table: Table, tests: Sequence[IsImage]) -> Header:
    """Find the first row that names an image, by the first of `tests` that finds one."""
    head = [[] if _is_comment(row) else row for row in table.head]
    for is_image in tests:
        found = [{n for n, cell in enumerate(row) if cell and is_image(cell)} for row in head]
        if any(found):
            break
    else:
        raise InputError(
            f"{table.path}: none of its first {LOOK_AHEAD} lines names an image that is there. "
            "A row should read like `photos/1.jpg,cat`. If it gives ids, name their folders "
            "with DATA.IMAGE_DIRS."
        )
    first = next(number for number, columns in enumerate(found) if columns)
    if table.titles is None:
        titles, start = _titles_above(table, first)
    else:
        titles, start = table.titles, 0
    rows = [row for row, columns in zip(head, found) if columns]
    if found[first] == {0} and _lacks_first_title(titles, rows):
        titles = ["", *titles[: len(rows[0]) - 1]]
    # In a list such as `a.jpg 3 7`, the first image may have no tags.
    width = max(map(len, rows)) if table.is_list else len(rows[0])
    padded = [*titles, *[""] * (width - len(titles))]
    images = _image_columns(head, found, len(padded), is_image is tests[0])
    return Header(padded, start, len(titles), images)


def _image_columns(
    head: Sequence[Sequence[str]], found: Sequence[set[int]], width: int, by_name: bool
) -> list[int]:
    """Return the columns of file names, or those that hold the most ids of images."""
    counts = [len({row[n] for row, hits in zip(head, found) if n in hits}) for n in range(width)]
    return [n for n, count in enumerate(counts) if count >= (1 if by_name else max(counts))]


def _titles_above(table: Table, first: int) -> tuple[list[str], int]:
    """Return the header, if any, and the start. Rows of missing images may lie between them."""
    least = min(2, len(table.head[first]))
    above = [(n, row) for n, row in enumerate(table.head[:first]) if sum(map(bool, row)) >= least]
    for number, row in reversed(above):
        if any(
            title and matches(f"{IMAGE}|{LABEL}|{OTHER_LABEL}", title) for title in map(plain, row)
        ):
            return row, first if has_image_name(table.head[first][0]) else number + 1
    return next((row for _, row in reversed(above) if not _is_comment(row)), []), first


def _lacks_first_title(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Recognize CelebA's header, which has a title for each column of flags and none for images."""
    count = sum(map(bool, titles))
    if not count or not all(titles[:count]) or matches(IMAGE, plain(titles[0])):
        return False
    are_flags = all(is_flag(cell) for row in rows for cell in row[1:])
    return are_flags and all(len(row) > count for row in rows) and any(row[count] for row in rows)


def _is_comment(row: Sequence[str]) -> bool:
    return bool(row) and row[0].startswith("#") and row[0] != "#" and not has_image_name(row[0])
