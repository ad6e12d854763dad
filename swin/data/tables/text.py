"""Reads the rows of a CSV, TSV, text or JSON file, as cells of text."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import json
import re
from typing import Any, Generator, Iterator, Sequence, TextIO

from swin.data.io.filenames import IMAGE_EXTENSION, has_image_name
from swin.data.io.paths import DataPath
from swin.data.targets import ITEM
from swin.errors import InputError

LOOK_AHEAD = 50  # rows in which to find the separator, the header and the columns
MAX_LINE = 2**20  # characters

_BLOCK = 2**16  # characters
_SEPARATORS = "\t;,|"
_PATH_THEN_SPACE = re.compile(rf'(?:"[^"]*"|[^\t;,|"]*{IMAGE_EXTENSION}) +[^\s;,|]', re.IGNORECASE)
_SPACED_ROW = re.compile(rf"\s*(.*?{IMAGE_EXTENSION})(?:\s+(.*?))?\s*$", re.IGNORECASE)
_JSON_PAIR = re.compile(r'[\s,\[]*\[\s*("[^"\\]*(?:\\.[^"\\]*)*")\s*,\s*"?(-?\d+)"?\s*\]')

Rows = Generator["list[str]", None, None]


class Table:
    """A file of rows. `titles` is None where the header, if there is one, is among the rows."""

    def __init__(self, path: DataPath) -> None:
        self.path = path
        self.separator = ","
        self.encoding = "utf-8"
        self.titles: list[str] | None = None
        self.class_names: dict[str, list[str]] = {}  # of the columns that number their classes
        self.head: list[list[str]] = []

    def rows(self) -> Rows:
        raise NotImplementedError

    def first_rows(self, count: int) -> list[list[str]]:
        with contextlib.closing(self.rows()) as rows:
            return list(itertools.islice(rows, count))


class TextTable(Table):
    """A table in a text file, whose format and separator are detected."""

    def __init__(self, path: DataPath) -> None:
        super().__init__(path)
        with path.open_text() as file:
            self.encoding = file.encoding
            is_pairs = re.match(r"\s*\[\s*\[", file.read(200)) is not None
            file.seek(0)
            lines = [] if is_pairs else list(itertools.islice(self._lines(file), LOOK_AHEAD))
        if is_pairs:
            self._parse, self.separator = self._json_pairs, " "
        elif path.name.lower().endswith(".jsonl"):
            self._parse = self._json_lines
            records = (self._record(line, n) for n, line in enumerate(lines, 1) if line.strip())
            self.titles = list(dict.fromkeys(key for record in records for key in record))
        else:
            lines = [line for line in lines if line.strip() and not line.startswith("# ")]
            self.separator = _separator(lines)
            is_list = self.separator == " " and not _has_spaced_header(lines)
            self._parse = self._spaced if is_list else self._separated
        self.head = self.first_rows(LOOK_AHEAD)

    def rows(self) -> Rows:
        with self.path.open_text() as file:
            try:
                yield from self._parse(file)
            except (csv.Error, json.JSONDecodeError) as error:
                raise InputError(f"{self.path} is not a table: {error}.") from None

    def _lines(self, file: TextIO) -> Iterator[str]:
        return itertools.chain.from_iterable(map(io.StringIO, self._blocks(file)))

    def _blocks(self, file: TextIO) -> Iterator[str]:
        """Of whole lines."""
        while block := file.read(_BLOCK):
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
        """A note may run over several lines, but a quote left open swallows the rows after it."""
        for cell in row:
            swallowed = [part.split(self.separator) for part in cell.splitlines()[1:]]
            if any(len(cells) == len(row) or has_image_name(cells[0]) for cells in swallowed):
                raise InputError(f"{self.path}, line {line}: a quote is not closed on its line.")

    def _spaced(self, file: TextIO) -> Iterator[list[str]]:
        """The path runs to its extension, and the class is the rest."""
        for line in self._lines(file):
            if '"' in line:
                yield next(csv.reader([line.strip()], delimiter=" ", skipinitialspace=True))
            elif len(words := line.split()) > 2 and (row := _SPACED_ROW.match(line[:4096])):
                yield [row.group(1), " ".join(line[row.end(1) :].split())]
            else:
                yield [" ".join(words[:-1]), words[-1]] if len(words) > 2 else words

    def _record(self, line: str, number: int) -> dict[str, Any]:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(record := json.loads(line), dict):
                return record
        raise InputError(f"{self.path}, line {number}: {line[:60]!r} is not a JSON object.")

    def _json_lines(self, file: TextIO) -> Iterator[list[str]]:
        for number, line in enumerate(self._lines(file), 1):
            record = self._record(line, number) if line.strip() else {}
            yield [as_cell(record.get(title)) for title in self.titles or ()]

    def _json_pairs(self, file: TextIO) -> Iterator[list[str]]:
        """`[[path, number], ...]`, in pieces: parsed whole, 14 million rows take gigabytes."""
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


def as_cell(value: Any) -> str:
    if isinstance(value, list):
        return "".join(f"{item}{ITEM}" for item in value) if len(value) != 1 else str(value[0])
    text = "" if value is None else str(value).strip()
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def _separator(lines: Sequence[str]) -> str:
    """The sniffer gets the plainest line, as a title or a short row would defeat it."""
    whole = [line for line in lines if line.count('"') % 2 == 0] or lines  # no part of a long note
    unquoted = [re.sub(r'"[^"]*"|["\']', "", line[:4096]) for line in whole]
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
    rows = [line.split() for line in lines]
    is_even = len({len(row) for row in rows}) == 1 and len(rows[0]) > 2
    return is_even and not any(map(has_image_name, rows[0]))
