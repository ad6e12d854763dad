"""Reads a CSV, text, JSON or Parquet file once, into pyarrow's columns."""

from __future__ import annotations

import contextlib
import csv
import functools
import io
import itertools
import json
import re
import statistics
from dataclasses import dataclass, field
from typing import IO, Any, Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from swin.data.cells import as_cell, is_flag
from swin.data.io.filenames import IMAGE_EXTENSION, has_image_name
from swin.data.io.paths import DataPath
from swin.data.io.stores import EncodedStore, Names
from swin.data.io.unpacked import UnpackedStore
from swin.errors import InputError

LOOK_AHEAD = 50  # lines in which to find the separator and the header
MAX_LINE = 2**20  # bytes
MAX_GROUP_BYTES = 2**30  # a writer may put a whole row group in one page, which is read at once

_BLOCK = 4096  # rows that are Python objects at one time
_SEPARATORS = "\t;,|"
_PATH_THEN_SPACE = re.compile(rf'(?:"[^"]*"|[^\t;,|"]*{IMAGE_EXTENSION}) +[^\s;,|]', re.IGNORECASE)
_SPACED_ROW = re.compile(rf"\s*(.*?{IMAGE_EXTENSION})(?:\s+(.*?))?\s*$", re.IGNORECASE)
_JSON_PAIR = re.compile(rb'[\s,\[]*\[\s*("[^"\\]*(?:\\.[^"\\]*)*")\s*,\s*"?(-?\d+)"?\s*\]')


@dataclass
class Table:
    """The cells of one file, by column."""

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

    def blocks(self, column: int, start: int = 0) -> Iterator[list[str]]:
        """Yield a column's cells as text, some thousands at a time."""
        array = self.arrays[column]
        return (_texts(array[at : at + _BLOCK]) for at in range(start, len(array), _BLOCK))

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
    """Read a table in the format that its name or its first characters show."""
    if path.name.lower().endswith(".parquet"):
        return _read_parquet(path)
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
    """Return a pyarrow table of text, in which a field may first appear in any record."""
    records, parts = iter(records), [pa.table({})]
    while block := list(itertools.islice(records, _BLOCK)):
        titles = dict.fromkeys(itertools.chain(parts[-1].column_names, *block))
        parts.append(pa.table({key: [record.get(key, "") for record in block] for key in titles}))
    return pa.concat_tables(parts, promote_options="default")


def _json_lines(file: IO[bytes]) -> Iterator[dict[str, str]]:
    """Parse each line. pyarrow's reader would refuse a column that has both 3 and "cat"."""
    for number, line in enumerate(file, 1):
        record = None
        with contextlib.suppress(ValueError, RecursionError):
            record = json.loads(line) if line.strip() else {}
        if not isinstance(record, dict):
            raise ValueError(f"line {number} is not a JSON object")
        yield {as_cell(title): as_cell(value) for title, value in record.items()}


def _json_pairs(file: IO[bytes]) -> Iterator[dict[str, str]]:
    """Parse `[[path, number], ...]` in pieces, as 14 million lists would take gigabytes."""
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
    """Let pyarrow parse the rows of the usual width, and Python the others, such as a title."""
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
        unquoted = (_without_spaced_quotes(column) for column in cells.columns)
        cells = pa.table(dict(zip(names, unquoted)))
    if irregular:
        rows = {number: next(parse([line]), []) for number, line in irregular.items()}
        cells = _with_rows(cells, rows, max(2, *map(len, head)))
    table = Table(path, cells.columns, None, head, separator)
    if has_quotes:
        _check_quotes(table)
    return table


def _without_spaced_quotes(column: Any) -> Any:
    """Unquote the cat of `1.png, "cat"`, which pyarrow takes literally because of the space."""
    return pa.array([re.sub(r'^ +"(.*)"\s*$', r"\1", cell) for cell in column.to_pylist()], "str")


def _with_rows(cells: Any, rows: Mapping[int, Sequence[str]], width: int) -> Any:
    """Insert rows at their numbers. Only a comment may have more than `width` cells."""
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
    """Refuse a quote that was left open and swallows rows. A note may span several lines."""
    for column in range(len(table.arrays)):
        for number, cell in enumerate(itertools.chain.from_iterable(table.blocks(column)), 1):
            for line in cell.splitlines()[1:] if "\n" in cell or "\r" in cell else ():
                table.unit = "row"
                cells = line.split(table.separator)
                if len(cells) == len(table.arrays) or has_image_name(cells[0]):
                    raise ValueError(f"a quote on line {number} is not closed on that line")


def _path_and_rest(line: str) -> list[str]:
    """Split a line of a list into a path, which runs to its extension, and the rest."""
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


@contextlib.contextmanager
def _parquet_file(path: DataPath) -> Iterator[Any]:
    if path.archive:
        raise InputError(f"{path} is Parquet inside an archive. Unpack it.")
    with path.open() as file:
        try:
            yield pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20)
        except InputError:
            raise
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            reason = str(error).partition("\n")[0]
            raise InputError(
                f"{path} is not a whole Parquet file ({reason}). Copy it again."
            ) from None


def _read_parquet(path: DataPath) -> Table:
    """Read all but the images' bytes. An image that the file holds appears as its name."""
    arrays, embedded = [], {}
    with _parquet_file(path) as file:
        schema = file.schema_arrow
        for number, column in enumerate(schema):
            content, text = "", column.name
            members = [each.name for each in column.type] if pa.types.is_struct(column.type) else []
            if str(column.type).endswith(("binary", "binary_view")):
                content, text = column.name, ""
            elif "bytes" in members:
                content, text = f"{text}.bytes", f"{text}.path" * ("path" in members)
            # `datasets` may write each image as a path alone.
            if content and any(_image_bytes(path, file, content)):
                embedded[number] = content
            array = file.read([text], use_threads=False)[0] if text else None
            if array is None:
                array = pa.nulls(file.metadata.num_rows)
            arrays.append(array.flatten()[0] if content and text else array)
    names = _class_names(schema.metadata or {})
    return Table(path, arrays, schema.names, unit="row", class_names=names, embedded=embedded)


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Return the names that `datasets` keeps for a ClassLabel, directly or under a list."""
    names = {}
    with contextlib.suppress(KeyError, ValueError, TypeError, AttributeError, RecursionError):
        for title, feature in json.loads(metadata[b"huggingface"])["info"]["features"].items():
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(feature, dict) and isinstance(feature.get("names"), list):
                names[title] = [as_cell(name) for name in feature["names"]]
    return names


def _image_bytes(path: DataPath, file: Any, leaf: str) -> Iterator[bytes]:
    """Yield each row's image, or no bytes. No batch spans row groups, so that each is freed."""
    for number, group in enumerate(map(file.metadata.row_group, range(file.num_row_groups))):
        for column in map(group.column, range(group.num_columns)):
            if column.path_in_schema == leaf and column.total_uncompressed_size > MAX_GROUP_BYTES:
                raise InputError(
                    f"{path} has a row group of {column.total_uncompressed_size:,} bytes, and one "
                    f"may have {MAX_GROUP_BYTES:,}. Write it again with row_group_size=1000."
                )
        for batch in file.iter_batches(32, [number], [leaf], use_threads=False):
            array = batch[0].flatten()[0] if pa.types.is_struct(batch[0].type) else batch[0]
            yield from (content or b"" for content in array.to_pylist())


def embedded_store(tables: Sequence[Table], leaf: str, names: Names) -> EncodedStore:
    """Return the images whose bytes some Parquet files hold in the column `leaf`."""
    paths = [table.path for table in tables]
    counts = [len(table.arrays[0]) for table in tables]
    read = functools.partial(_images, paths, leaf)
    return UnpackedStore([path.path for path in paths], counts, leaf, read, names)


def _images(paths: Sequence[DataPath], leaf: str) -> Iterator[bytes]:
    for path in paths:
        with _parquet_file(path) as file:
            yield from _image_bytes(path, file, leaf)
    pa.default_memory_pool().release_unused()  # or each loader worker would inherit it
