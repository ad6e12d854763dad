"""Label lists: a path and a class per row, as CSV, TSV, text, or Microsoft's 22k JSON."""

from __future__ import annotations

import csv
import itertools
import json
import logging
import posixpath
import re
from pathlib import Path
from typing import Iterable, Iterator, Sequence

import numpy as np

from swin.data.folders import has_image_name
from swin.data.split import NamedLabels, NumberedLabels, Split
from swin.data.stores import Files
from swin.errors import InputError
from swin.text import open_text

log = logging.getLogger(__name__)

_LOOK_AHEAD = 50  # lines in which to find the separator and the header
_SEPARATORS = ("\t", ";", ",", "|", " ")
_CLASS_HEADERS = ("class", "label", "classname", "labelname", "category", "target", "y")
_WHOLE_DECIMAL = re.compile(r"(\d+)[.,]0{1,2}")  # how spreadsheets may save the class 3
_JSON_PAIR = re.compile(r'[\s,\[]*\[\s*("(?:[^"\\]|\\.)*")\s*,\s*"?(-?\d+)"?\s*\]')


def _cells(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """One list per line. With spaces, the path runs to its extension and the class is the rest."""
    for line in lines:
        if separator == " " and '"' not in line:
            words = line.split()
            ends = [n for n, word in enumerate(words, 1) if has_image_name(word)]
            cut = ends[0] if ends else len(words) - 1
            yield [" ".join(words[:cut]), " ".join(words[cut:])]
        elif '"' in line:
            row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            yield [cell.strip() for cell in row]
        else:
            yield [cell.strip() for cell in line.split(separator)]


def _tidy(path: str) -> str:
    path = path.replace("\\", "/")
    return posixpath.normpath(path) if "./" in path or "//" in path else path


class _Table:
    """The separator and columns of a list, found from its first lines."""

    def __init__(self, path: Path, lines: Sequence[str], root: Path) -> None:
        self.path, self.root = path, root
        for separator in _SEPARATORS:
            rows = list(_cells(lines, separator))
            for start, row in enumerate(rows):
                paths = [column for column, cell in enumerate(row) if self.is_path(cell)]
                if paths and sum(map(bool, row)) > 1:
                    self.separator, self.start, self.path_column = separator, start, paths[0]
                    self.class_column = self._class_column(rows)
                    self.width = max(len(row) for row in rows[max(start - 1, 0) : start + 1])
                    self._refuse_skipped(lines[:start])
                    return
        raise InputError(
            f"{path}: none of its first {_LOOK_AHEAD} lines has an image's path and a class. "
            f"A row should read like `photos/1.jpg,cat`, with the path relative to {root}."
        )

    def is_path(self, cell: str) -> bool:
        if has_image_name(cell):
            return True
        try:
            return bool(cell) and (self.root / _tidy(cell)).is_file()
        except (OSError, ValueError):
            return False

    def _class_column(self, rows: list[list[str]]) -> int:
        header = next((row for row in reversed(rows[: self.start]) if any(row)), [])
        titles = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
        for title in _CLASS_HEADERS:
            if title in titles and titles.index(title) != self.path_column and len(titles) > 1:
                return titles.index(title)
        filled = [n for n, cell in enumerate(rows[self.start]) if cell and n != self.path_column]
        if len(filled) > 1:
            raise InputError(
                f"{self.path}, line {self.start + 1}: {len(filled)} columns could be the class. "
                "Add a header that calls one of them `label`."
            )
        return filled[0]

    def _refuse_skipped(self, lines: Sequence[str]) -> None:
        """A title or a header may come before the first row; an image without a class may not."""
        for number, line in enumerate(lines, 1):
            cells = re.split(r'[\s;,|"]+', line)
            if not line.startswith("#") and any(map(has_image_name, cells)):
                raise self.bad_row(number, line.strip())

    def bad_row(self, number: int, found: str) -> InputError:
        return InputError(
            f"{self.path}, line {number}: found {found[:120]!r}; expected one path and one class, "
            f"separated by {self.separator!r}. Quote a value that contains the separator."
        )


def read_rows(path: Path, root: Path) -> Iterator[tuple[str, str]]:
    """(path, class) of each row."""
    with open_text(path) as file:
        head = list(itertools.islice(file, _LOOK_AHEAD))
        try:
            table = _Table(path, head, root)
            headings = list(_cells(head[: table.start], table.separator))
            rows = _cells(itertools.chain(head[table.start :], file), table.separator)
            needed = max(table.path_column, table.class_column)
            for number, row in enumerate(rows, table.start + 1):
                if not any(row) or row in headings:
                    continue
                if row[0].startswith("#") and not table.is_path(row[0]):
                    continue
                if len(row) <= needed or any(row[table.width :]):
                    raise table.bad_row(number, table.separator.join(row))
                name, label = row[table.path_column], row[table.class_column]
                if not (label and table.is_path(name)):
                    raise table.bad_row(number, table.separator.join(row))
                whole = _WHOLE_DECIMAL.fullmatch(label)
                yield _tidy(name), whole.group(1) if whole else label
        except csv.Error as error:
            raise InputError(f"{path} is not a label list: {error}.") from None


def read_json_rows(path: Path) -> Iterator[tuple[str, str]]:
    """`[[path, number], ...]`, in pieces: parsed whole, 14 million rows take gigabytes."""
    with open_text(path) as file:
        text = ""
        for block in iter(lambda: file.read(2**20), ""):
            text, at = text + block, 0
            while pair := _JSON_PAIR.match(text, at):
                quoted, at = pair.group(1), pair.end()
                yield _tidy(json.loads(quoted) if "\\" in quoted else quoted[1:-1]), pair.group(2)
            text = text[at:]
            if len(text) > 2**20:
                break
    if text.strip() != "]":
        raise InputError(f"{path}: expected `[[path, number], ...]`, but found {text[:60]!r}.")


def read_list(path: Path, root: Path, beside: Path | None, names: Sequence[str] | None) -> Split:
    """Paths are relative to `root`, or else to `beside`, the folder named after the split.

    With `names`, which may be empty, the list's classes are numbers.
    """
    with open_text(path) as file:
        is_json = re.match(r"\s*\[\s*\[", file.read(200)) is not None
    store, named, numbered = Files(root), NamedLabels(), NumberedLabels(names or ())
    is_numbered, where = is_json or names is not None, str(path)
    for name, label in read_json_rows(path) if is_json else read_rows(path, root):
        store.names.append(name)
        if is_numbered:
            numbered.append(label, name, where)
        else:
            named.append(label)
    split = (numbered if is_numbered else named).split(where, store)
    for store.root in filter(None, (root, beside)):
        if split.sampled_files():
            _check_repeats(split, store)
            return split
    raise InputError(
        f"{path} lists files that are not there, such as {root / store.names[0]}. "
        f"Its paths must be relative to {root}."
    )


def _check_repeats(split: Split, store: Files) -> None:
    hashes = np.fromiter(map(hash, store.names), np.int64, len(split))
    order = np.argsort(hashes, kind="stable")
    repeats = np.flatnonzero(np.diff(hashes[order]) == 0)
    for first, second in zip(order[repeats], order[repeats + 1]):
        if (
            split.labels[first] != split.labels[second]
            and store.names[first] == store.names[second]
        ):
            one, other = (split.classes[split.labels[row]] for row in (first, second))
            raise InputError(
                f"{split.source} lists {store.names[first]!r} as {one!r} and as {other!r}. "
                "An image has one class; keep one row."
            )
    if len(repeats):
        log.warning(
            f"{split.source} repeats {len(repeats):,} rows, such as "
            f"{store.names[order[repeats[0]]]!r}. Each repeat counts as an image."
        )
