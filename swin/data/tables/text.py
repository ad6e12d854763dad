"""Reads the rows of a CSV, TSV, text or JSON file, as cells of text."""

from __future__ import annotations

import contextlib
import csv
import functools
import io
import itertools
import json
import re
from typing import Any, Generator, Iterator, Sequence, TextIO

from swin.data.cells import as_cell, is_flag
from swin.data.io.filenames import IMAGE_EXTENSION, has_image_name
from swin.data.io.paths import DataPath
from swin.data.io.stores import EncodedStore, Names
from swin.errors import InputError

LOOK_AHEAD = 50  # lines in which to find the separator and the header
BLOCK = 256  # rows read at once; more would outlive the garbage collector's youngest generation
MAX_LINE = 2**20  # characters

_CHUNK = 2**16  # characters
_SEPARATORS = "\t;,|"
_PATH_THEN_SPACE = re.compile(rf'(?:"[^"]*"|[^\t;,|"]*{IMAGE_EXTENSION}) +[^\s;,|]', re.IGNORECASE)
_SPACED_ROW = re.compile(rf"\s*(.*?{IMAGE_EXTENSION})(?:\s+(.*?))?\s*$", re.IGNORECASE)
_JSON_PAIR = re.compile(r'[\s,\[]*\[\s*("[^"\\]*(?:\\.[^"\\]*)*")\s*,\s*"?(-?\d+)"?\s*\]')

Rows = Generator["list[str]", None, None]


class Table:
    """A file of rows, which is read either by `rows` or, if it is columnar, by `blocks`."""

    is_columnar = False
    is_list = False  # each row is an image's path, and then all the rest of its line
    separator = ","
    encoding = "utf-8"

    def __init__(self, path: DataPath) -> None:
        self.path = path
        self.titles: list[str] | None = None  # None: any header is among the rows
        self.class_names: dict[str, list[str]] = {}  # of the columns that number their classes
        self.embedded: list[int] = []  # the columns that hold images themselves

    @functools.cached_property
    def head(self) -> list[list[str]]:
        """The first rows, in which the header is sought."""
        with contextlib.closing(self.rows()) as rows:
            return list(itertools.islice(rows, LOOK_AHEAD))

    def rows(self) -> Rows:
        """Yield the cells of each line."""
        raise NotImplementedError

    def blocks(self, columns: Sequence[int], size: int) -> Iterator[list[Sequence[str]]]:
        """Yield the cells of these columns, for up to `size` rows at a time."""
        raise NotImplementedError

    def store(self, column: int, names: Names) -> EncodedStore:
        """Return the images that an embedded column holds."""
        raise NotImplementedError


class TextTable(Table):
    """A table in a text file, whose format and separator are detected."""

    def __init__(self, path: DataPath) -> None:
        super().__init__(path)
        with path.open_text() as file:
            self.encoding = file.encoding
            is_pairs = re.match(r"\s*\[\s*\[", file.read(200)) is not None
            file.seek(0)
            if is_pairs:
                self._parse = self._json_pairs
                self.separator = " "
            elif path.name.lower().endswith(".jsonl"):
                self._parse = self._json_lines
                self.titles = list({key: None for record in self._records(file) for key in record})
            else:
                head = itertools.islice(self._lines(file), LOOK_AHEAD)
                lines = [line for line in head if line.strip() and not line.startswith("# ")]
                self.separator = _separator(lines)
                self.is_list = self.separator == " " and not _has_spaced_header(lines)
                self._parse = self._spaced if self.is_list else self._separated

    def rows(self) -> Rows:
        with self.path.open_text(self.encoding) as file:
            try:
                yield from self._parse(file)
            except (csv.Error, json.JSONDecodeError) as error:
                raise InputError(f"{self.path} is not a table: {error}.") from None

    def _lines(self, file: TextIO) -> Iterator[str]:
        return itertools.chain.from_iterable(map(io.StringIO, self._chunks(file)))

    def _chunks(self, file: TextIO) -> Iterator[str]:
        """Yield text in pieces of whole lines."""
        while block := file.read(_CHUNK):
            block += file.readline(MAX_LINE)
            if len(block) - block.rfind("\n", 0, -1) > MAX_LINE:
                raise InputError(f"{self.path} has a line of over {MAX_LINE:,} characters.")
            yield block

    def _separated(self, file: TextIO) -> Iterator[list[str]]:
        reader = csv.reader(self._lines(file), delimiter=self.separator, skipinitialspace=True)
        line = 0
        for row in reader:
            line += 1
            if reader.line_num > line:
                self._check_quotes(row, line)
                yield from ([] for _ in range(reader.line_num - line))  # so that rows count lines
                line = reader.line_num
            yield [*map(str.strip, row)]

    def _check_quotes(self, row: Sequence[str], line: int) -> None:
        """Refuse a quote that was left open and swallows rows. A note may span several lines."""
        for cell in row:
            swallowed = [part.split(self.separator) for part in cell.splitlines()[1:]]
            if any(len(cells) == len(row) or has_image_name(cells[0]) for cells in swallowed):
                raise InputError(f"{self.path}, line {line}: a quote is not closed on its line.")

    def _spaced(self, file: TextIO) -> Iterator[list[str]]:
        """Split each line into a path, which runs to its extension, and the rest."""
        for line in self._lines(file):
            if '"' in line and "[" not in line:
                yield next(csv.reader([line.strip()], delimiter=" ", skipinitialspace=True))
            elif len(words := line.split()) > 2 and (row := _SPACED_ROW.match(line[:4096])):
                yield [row.group(1), " ".join(line[row.end(1) :].split())]
            else:
                yield [" ".join(words[:-1]), words[-1]] if len(words) > 2 else words

    def _records(self, file: TextIO) -> Iterator[dict[str, Any]]:
        for number, line in enumerate(self._lines(file), 1):
            try:
                record = json.loads(line) if line.strip() else {}
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise InputError(f"{self.path}, line {number}: {line[:60]!r} is not a JSON object.")
            yield record

    def _json_lines(self, file: TextIO) -> Iterator[list[str]]:
        for record in self._records(file):
            yield [as_cell(record.get(title)) for title in self.titles or ()]

    def _json_pairs(self, file: TextIO) -> Iterator[list[str]]:
        """Parse `[[path, number], ...]` in pieces, as 14 million rows would take gigabytes."""
        text = ""
        for block in iter(lambda: file.read(MAX_LINE), ""):
            text, at = text + block, 0
            while pair := _JSON_PAIR.match(text, at):
                quoted, at = pair.group(1), pair.end()
                yield [as_cell(json.loads(quoted)) if "\\" in quoted else quoted[1:-1], pair[2]]
            text = text[at:]
            if len(text) > MAX_LINE:
                break
        if text.strip() != "]":
            raise InputError(
                f"{self.path}: expected `[[path, number], ...]`, but found {text[:60]!r}."
            )


def holds_predictions(path: DataPath) -> bool:
    """Recognize the ranked CSV that `swin predict` and `swin eval --report` write."""
    with path.open() as file:
        titles = file.readline(200).strip().split(b",")
    return titles[0] == b"path" and {b"label", b"probability"} <= set(titles)


def _separator(lines: Sequence[str]) -> str:
    """Detect the separator from the plainest line, as a title or a short row would mislead."""
    whole = [line for line in lines if line.count('"') % 2 == 0] or lines  # no part of a long note
    unquoted = [re.sub(r'"[^"]*"|\[[^][]*\]|["\']', "", line[:4096]) for line in whole]
    separated = [line for line in reversed(unquoted) if set(line) & set(_SEPARATORS)]
    if not separated or 2 * sum(bool(_PATH_THEN_SPACE.match(line)) for line in lines) > len(lines):
        return " "
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    commonest = max(_SEPARATORS, key=lambda mark: sum(mark in line for line in separated))
    plainest = min(
        separated, key=lambda line: (commonest not in line, len(set(line) & set(_SEPARATORS)))
    )
    return sniffer.sniff(plainest, _SEPARATORS).delimiter


def _has_spaced_header(lines: Sequence[str]) -> bool:
    """Return whether spaces divide titled columns, and not only each path from its label."""
    rows = [line.split() for line in lines]
    if len(rows) > 1 and len(rows[0]) == 1 and rows[0][0].isdecimal():  # CelebA's count of rows
        del rows[0]
    if not rows or any(map(has_image_name, rows[0])):
        return False
    widths = set(map(len, rows[1:]))
    if widths == {len(rows[0]) + 1}:  # The images' column has no title.
        return len(rows[0]) > 1 and all(is_flag(cell) for row in rows[1:] for cell in row[1:])
    return widths <= {len(rows[0])} and len(rows[0]) > 2
