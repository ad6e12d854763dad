"""Reads a CSV, text, JSON or Parquet file into pyarrow's columns, and finds its header and rows.

`columns` then decides which columns hold the images, the labels, the splits and the groups.
"""

from __future__ import annotations

import contextlib
import csv
import functools
import io
import itertools
import json
import re
import statistics
import unicodedata
from dataclasses import dataclass, field
from typing import IO, Any, Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.csv

from swin.data.cells import as_cell, is_flag
from swin.data.io import DataPath
from swin.data.io.filenames import IMAGE_EXTENSION, has_image_name, matches, tidy
from swin.data.tables.parquet import read_parquet
from swin.errors import InputError

LOOK_AHEAD = 50  # lines in which to find the separator and the header
MAX_LINE = 2**20  # bytes

# These are patterns for titles as `plain` gives them.
IMAGE = "(image|img|file|photo|picture)?s?(id|idcode|name|path|filename)?"
LABEL = "labels?"
OTHER_LABEL = "class|classname|labelname|category|target|classes|tags?|targets"

_BLOCK = 4096  # rows that are Python objects at one time
_SEPARATORS = "\t;,|"
_PATH_THEN_SPACE = re.compile(rf'(?:"[^"]*"|[^\t;,|"]*{IMAGE_EXTENSION}) +[^\s;,|]', re.IGNORECASE)
_SPACED_ROW = re.compile(rf"\s*(.*?{IMAGE_EXTENSION})(?:\s+(.*?))?\s*$", re.IGNORECASE)
_JSON_PAIR = re.compile(rb'[\s,\[]*\[\s*("[^"\\]*(?:\\.[^"\\]*)*")\s*,\s*"?(-?\d+)"?\s*\]')


def plain(title: str) -> str:
    """Return a column name in lower case, without spaces or punctuation, for matching."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", title).lower())


class NoImages(InputError):
    """Raised when a table's first lines name no image, so that it may not be a label table."""


@dataclass
class Table:
    """The contents of one CSV, text, JSON or Parquet file, as a pyarrow array for each column."""

    path: DataPath
    arrays: list[Any]  # a pyarrow array for each column
    titles: list[str] | None = None  # None: any header is among the rows
    head: list[list[str]] = field(default_factory=list)  # the first rows, as they are written
    separator: str = ","
    encoding: str = "utf-8"
    unit: str = "line"  # what a message calls a row
    class_names: dict[str, list[str]] = field(default_factory=dict)  # of numbered columns
    embedded: dict[int, str] = field(default_factory=dict)  # column -> where its images' bytes are

    def __post_init__(self) -> None:
        first = (_texts(array[:LOOK_AHEAD]) for array in self.arrays)
        self.head = self.head or list(map(list, zip(*first)))

    def __len__(self) -> int:
        return len(self.arrays[0]) if self.arrays else 0

    def cells(self, column: int, start: int = 0) -> Iterator[str]:
        """Yield a column's cells as text, from the row `start` on."""
        array = self.arrays[column]
        blocks = (_texts(array[at : at + _BLOCK]) for at in range(start, len(array), _BLOCK))
        return itertools.chain.from_iterable(blocks)

    def row(self, index: int) -> list[str]:
        return [_texts(array[index : index + 1])[0] for array in self.arrays]

    @property
    def holds_predictions(self) -> bool:
        """Whether this is the ranked CSV that `swin predict` or `swin eval --report` writes."""
        titles = self.head[0] if self.head else []
        return titles[:1] == ["path"] and {"label", "probability"} <= set(titles)


def _texts(array: Any) -> list[str]:
    if "[ns" in str(array.type):  # Python's times stop at microseconds.
        if pa.types.is_nested(array.type):
            return ["{time: ...}"] * len(array)
        array = array.cast(pa.string())
    if array.type == pa.string() and not array.null_count:
        return list(map(str.strip, array.to_pylist()))
    return list(map(as_cell, array.to_pylist()))


def read_table(path: DataPath) -> Table:
    """Read a Parquet, JSON or delimited text file, detecting the format by name and content."""
    if path.name.lower().endswith(".parquet"):
        cells, embedded, names = read_parquet(path)
        titles = cells.column_names
        return Table(path, cells.columns, titles, unit="row", class_names=names, embedded=embedded)
    try:
        with path.open_utf8() as (file, encoding):
            is_pairs = re.match(rb"\s*\[\s*\[", file.read(200))
            file.seek(0)
            if is_pairs:
                table = Table(path, _from_records(_json_pairs(file)).columns, unit="row")
            elif path.name.lower().endswith(".jsonl"):
                records = _from_records(_json_lines(file))
                table = Table(path, records.columns, records.column_names)
            else:
                table = _read_separated(path, file)
    except InputError:
        raise
    except (csv.Error, ValueError, RecursionError) as error:
        reason = str(error)[:200]
        if "straddl" in reason or "field limit" in reason:
            reason = f"a line may have {MAX_LINE:,} bytes, and a cell {csv.field_size_limit():,}"
        raise InputError(f"{path} cannot be read as a table: {reason}.") from None
    table.encoding = encoding
    return table


def _from_records(records: Iterable[Mapping[str, str]]) -> Any:
    """Return a pyarrow table of strings with a row for each record, which may lack some fields."""
    records, parts = iter(records), [pa.table({})]
    while block := list(itertools.islice(records, _BLOCK)):
        titles = dict.fromkeys(itertools.chain(parts[-1].column_names, *block))
        parts.append(pa.table({key: [record.get(key, "") for record in block] for key in titles}))
    return pa.concat_tables(parts, promote_options="default")


def _json_lines(file: IO[bytes]) -> Iterator[dict[str, str]]:
    """Yield each JSON Lines record as a dict of strings, as pyarrow rejects mixed-type columns."""
    for number, line in enumerate(file, 1):
        record = None
        with contextlib.suppress(ValueError, RecursionError):
            record = json.loads(line) if line.strip() else {}
        if not isinstance(record, dict):
            raise ValueError(f"line {number} is not a JSON object")
        yield {as_cell(title): as_cell(value) for title, value in record.items()}


def _json_pairs(file: IO[bytes]) -> Iterator[dict[str, str]]:
    """Yield {"1": path, "2": label} for each pair in a JSON file of `[[path, label], ...]`.

    The file is parsed in blocks, as ImageNet-22K's 14 million pairs would take gigabytes as lists.
    """
    rest = b""
    while len(rest) <= MAX_LINE and (block := file.read(MAX_LINE)):
        rest, at = rest + block, 0
        while pair := _JSON_PAIR.match(rest, at):
            quoted, at = pair[1].decode(), pair.end()
            name = as_cell(json.loads(quoted)) if "\\" in quoted else quoted[1:-1]
            yield {"1": name, "2": pair[2].decode()}
        rest = rest[at:]
    if rest.strip() != b"]":
        raise ValueError(f"expected `[[path, number], ...]`, but found {rest[:60]!r}")


def _read_separated(path: DataPath, file: IO[bytes]) -> Table:
    """Read a delimited text file, such as a CSV, into a Table, detecting the separator.

    pyarrow parses the lines with the usual number of cells, and Python the rest, such as a caption.
    """
    has_quotes = any(b'"' in block for block in iter(lambda: file.read(MAX_LINE), b""))
    file.seek(0)
    text = io.TextIOWrapper(file, "utf-8")
    lines = [line for line in itertools.islice(text, LOOK_AHEAD) if line.strip()]
    lines = [line for line in lines if not line.startswith("# ")]
    separator = _separator(lines)
    parse: Callable[[Iterable[str]], Iterator[list[str]]] = functools.partial(
        csv.reader, delimiter=separator, skipinitialspace=True
    )
    if separator == " " and not _has_spaced_header(lines):
        parse = functools.partial(map, _path_and_rest)
    text.seek(0)
    head = [[cell.strip() for cell in row] for row in itertools.islice(parse(text), LOOK_AHEAD)]
    text.detach().seek(0)
    if not any(head):
        return Table(path, [])
    irregular: dict[int, str] = {}  # row -> its text

    def set_aside(row: Any) -> str:
        irregular[row.number - 1] = row.text
        return "skip"

    names = list(map(str, range(statistics.mode(map(len, filter(None, head))))))
    cells = pyarrow.csv.read_csv(
        file,
        pyarrow.csv.ReadOptions(use_threads=False, block_size=MAX_LINE, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    if has_quotes and separator != " " and any(f"{separator} " in line for line in lines):
        cells = pa.table(list(map(_without_spaced_quotes, cells.columns)), names)
    if irregular:
        rows = {number: next(parse([line]), []) for number, line in irregular.items()}
        cells = _with_rows(cells, rows, max(2, *map(len, head)))
    table = Table(path, cells.columns, None, head, separator)
    if has_quotes:
        _check_quotes(table)
    return table


def _without_spaced_quotes(column: Any) -> Any:
    """Return a pyarrow column without the quotes left by a space after a comma: `1.png, "cat"`."""
    return pa.array([re.sub(r'^ +"(.*)"\s*$', r"\1", cell) for cell in column.to_pylist()], "str")


def _with_rows(cells: Any, rows: Mapping[int, Sequence[str]], width: int) -> Any:
    """Return the pyarrow table `cells` with `rows` inserted; their keys are the final row indices.

    Raise ValueError if a row other than a comment has values beyond `width` columns.
    """
    for number, row in rows.items():
        if any(row[width:]) and not row[0].startswith("#"):
            raise ValueError(
                f"line {number + 1} has {len(row)} cells, where the first lines have {width}. "
                "Quote a value that contains the separator"
            )
    added = _from_records(dict(zip(map(str, range(width)), row or [""])) for row in rows.values())
    numbers = np.append(np.delete(np.arange(len(cells) + len(rows)), list(rows)), list(rows))
    return pa.concat_tables([cells, added], promote_options="default").take(numbers.argsort())


def _check_quotes(table: Table) -> None:
    """Raise ValueError if an unclosed quote has swallowed later table rows into one cell."""
    for column in range(len(table.arrays)):
        for number, cell in enumerate(table.cells(column), 1):
            for line in cell.splitlines()[1:] if "\n" in cell or "\r" in cell else ():
                table.unit = "row"
                cells = line.split(table.separator)
                if len(cells) == len(table.arrays) or has_image_name(cells[0]):
                    raise ValueError(f"a quote on line {number} is not closed on that line")


def _path_and_rest(line: str) -> list[str]:
    """Split a space-separated line into an image path, which may contain spaces, and its labels."""
    if '"' in line and "[" not in line:
        return next(csv.reader([line.strip()], delimiter=" ", skipinitialspace=True))
    if len(words := line.split()) > 2 and (row := _SPACED_ROW.match(line[:4096])):
        return [row[1], " ".join(line[row.end(1) :].split())]
    return [" ".join(words[:-1]), words[-1]] if len(words) > 2 else words


def _separator(lines: Sequence[str]) -> str:
    """Return the separator that most lines have, not counting what is quoted or bracketed."""
    bare = [re.sub(r'"[^"]*"|\[[^][]*\]', "", line[:4096]) for line in lines]
    counts = [sum(mark in line for line in bare) for mark in _SEPARATORS]
    is_list = 2 * sum(bool(_PATH_THEN_SPACE.match(line)) for line in lines) > len(lines)
    if is_list or not any(counts):
        return " "
    # With a tie, as in `a.png,cat;dog`, the separator is the one that follows an image's name.
    after_image = re.findall(rf"{IMAGE_EXTENSION}([{_SEPARATORS}])", "".join(bare), re.IGNORECASE)
    return statistics.mode(after_image) if after_image else _SEPARATORS[counts.index(max(counts))]


def _has_spaced_header(lines: Sequence[str]) -> bool:
    """Return whether `lines` are a space-separated table with a header, not `path label` pairs."""
    rows = [line.split() for line in lines]
    if len(rows) > 1 and len(rows[0]) == 1 and rows[0][0].isdecimal():  # CelebA's count of rows
        del rows[0]
    if not rows or any(map(has_image_name, rows[0])):
        return False
    widths = set(map(len, rows[1:]))
    if widths == {len(rows[0]) + 1}:  # The images' column has no title.
        return len(rows[0]) > 1 and all(is_flag(cell) for row in rows[1:] for cell in row[1:])
    return widths <= {len(rows[0])} and len(rows[0]) > 2


class Rows:
    """A table's header and its rows of data, which are told apart by whether they name an image."""

    def __init__(self, table: Table, is_id: Callable[[str], bool]) -> None:
        """Find the header. `is_id` says whether a cell without a file extension is an image id."""
        self.table = table
        self.titles = table.titles or []  # one for each column; empty where it has none
        self.start = 0  # the index of the first row of data
        self.header_width = len(table.arrays)  # which the rows may exceed; 0 without a header
        self.image_columns = list(table.embedded)  # those that could name the images
        self._skipped: set[int] = set()  # the indices of later rows that are not data
        if not table.embedded:
            self._find_header(is_id)

    def __len__(self) -> int:
        return len(self.table) - self.start - len(self._skipped)

    def _find_header(self, is_id: Callable[[str], bool]) -> None:
        """Set the column names, the first data row and the candidate image columns.

        The header is sought above the first row with an image file name, or else an id that `is_id`
        accepts. Raise NoImages if there is no such row.
        """
        table = self.table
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
        titles, self.start = (table.titles, 0) if table.titles else _titles_above(table.head, first)
        rows = [row for row, columns in zip(head, hits) if columns]
        titled = list(filter(None, titles))
        # CelebA has a title for each column of flags, and none for the images.
        are_flags = all(len(row) > len(titled) and all(map(is_flag, row[1:])) for row in rows)
        if are_flags and titled and not matches(IMAGE, plain(titles[0])):
            titles = ["", *titled] if any(row[len(titled)] for row in rows) else titles
        # In a list such as `a.jpg 3 7`, the first image may have no tags.
        width = max(map(len, rows)) if table.separator == " " else len(rows[0])
        self.header_width = len(titles)
        self.titles = [*titles, *[""] * (width - len(titles))][: len(table.arrays)]
        columns = range(len(self.titles))
        counts = [len({row[n] for row, at in zip(head, hits) if n in at}) for n in columns]
        least = max(counts) if is_image is is_id else 1
        self.image_columns = [n for n in columns if counts[n] >= least]

    def check(self, image: int) -> None:
        """Raise InputError if a table row has extra cells, or no image in column number `image`.

        Blank rows, comments and repeated headers are marked to be skipped instead.
        """
        table, width = self.table, len(self.titles)
        if image in table.embedded:
            return
        for index, row in enumerate(table.head[: self.start]):
            words = re.split(r'[\s;,|"]+', " ".join(row))
            if row and not row[0].startswith("#") and any(map(has_image_name, words)):
                raise self._bad_row(index)
        has_ids = not self.has_file_names(image)
        columns = (table.cells(n, self.start) for n in [image, *range(width, len(table.arrays))])
        for index, (name, *surplus) in enumerate(zip(*columns), self.start):
            is_id = has_ids and name and name[0] != "#" and name != self.titles[image]
            if (is_id or has_image_name(name)) and not any(surplus):
                continue
            row = table.row(index)
            is_file = name and (table.path / "..").has_file(tidy(name))
            if not is_file and (not any(row) or _is_comment(row) or row[:width] == self.titles):
                self._skipped.add(index)
            elif any(surplus) or not is_file:
                raise self._bad_row(index)

    def _bad_row(self, index: int) -> InputError:
        table = self.table
        text = table.separator.join(table.row(index))[:120]
        return InputError(
            f"{table.path}, {table.unit} {index + 1}: found {text!r}; expected an image and its "
            f"label, in {len(self.titles)} cells separated by {table.separator!r}. Quote a value "
            "that contains the separator."
        )

    def head(self, column: int) -> list[str]:
        """Return a column's values in the data rows among the table's first 50 lines."""
        rows = self.table.head[self.start :]
        return [row[column] for row in rows if len(row) > column and not _is_comment(row)]

    def has_file_names(self, column: int) -> bool:
        return any(map(has_image_name, self.head(column)))

    def cells(self, column: int) -> Iterator[str]:
        """Yield a column's cell in each row of data."""
        cells = self.table.cells(column, self.start)
        kept = (cell for n, cell in enumerate(cells, self.start) if n not in self._skipped)
        return kept if self._skipped else cells

    def position(self, index: int) -> str:
        """Return the file and line of data row `index` for messages, as `train.csv, line 7`."""
        rows = np.delete(np.arange(len(self.table)), list(self._skipped))[self.start :]
        return f"{self.table.path}, {self.table.unit} {rows[index] + 1}"


def _titles_above(head: Sequence[list[str]], first: int) -> tuple[list[str], int]:
    """Return a table's header row ([] if it has none) and the index of its first data row.

    `head` holds the table's first rows, and `first` is the index of the first that names an image.
    """
    least = min(2, len(head[first]))
    above = [(n, row) for n, row in enumerate(head[:first]) if sum(map(bool, row)) >= least]
    for number, row in reversed(above):
        if any(t and matches(f"{IMAGE}|{LABEL}|{OTHER_LABEL}", t) for t in map(plain, row)):
            return row, first if has_image_name(head[first][0]) else number + 1
    return next((row for _, row in reversed(above) if not _is_comment(row)), []), first


def _is_comment(row: Sequence[str]) -> bool:
    return bool(row) and row[0].startswith("#") and row[0] != "#" and not has_image_name(row[0])
