"""Reads Parquet tables, which may hold the images themselves, as Hugging Face's do."""

from __future__ import annotations

import contextlib
import copy
import json
from typing import Any, Iterator, Sequence

import numpy as np

from swin.data.errors import NeedsSetting, Unreadable
from swin.data.io.paths import DataPath
from swin.data.io.stores import Container, EncodedStore, Names
from swin.data.tables.text import LOOK_AHEAD, Rows, Table, as_cell
from swin.errors import InputError

MAX_GROUP_BYTES = 2**28  # a row group is the least that can be read


@contextlib.contextmanager
def _reading(path: object) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise NeedsSetting(f"{path} is Parquet, which needs `pip install pyarrow`.") from None
    try:
        yield pyarrow.parquet
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{path} is not a whole Parquet file ({reason}). Copy it again.") from None


class ParquetTable(Table):
    """A table in Parquet files. An image that they hold appears in its cell as its name."""

    def __init__(self, paths: Sequence[DataPath]) -> None:
        super().__init__(paths[0])
        self._paths = paths
        if self.path.archive:
            raise InputError(f"{self.path} is Parquet inside an archive. Unpack it.")
        described = [self._describe(path) for path in paths]
        self.titles, self.class_names, self._leaves = described[0]
        for path, other in zip(paths, described):
            if other != described[0]:
                raise InputError(f"{path} has other columns or class names than {self.path}.")
        self.image_titles = [title for title, (data, _) in self._leaves.items() if data]
        self.head = self.first_rows(LOOK_AHEAD)

    def _describe(self, path: DataPath) -> tuple[list[str], dict[str, list[str]], dict[str, Any]]:
        """Also, for each column, where its bytes and its text are; either may be empty."""
        with path.open() as file, _reading(path) as parquet:
            schema = parquet.ParquetFile(file).schema_arrow
            leaves = {}
            for column in schema:
                name, kind = column.name, str(column.type)
                if kind.endswith("binary"):
                    leaves[name] = name, ""
                elif kind.startswith("struct") and column.type.get_field_index("bytes") >= 0:
                    has_path = column.type.get_field_index("path") >= 0
                    leaves[name] = f"{name}.bytes", f"{name}.path" if has_path else ""
                else:
                    leaves[name] = "", name
            return list(leaves), _class_names(schema.metadata or {}), leaves

    def rows(self) -> Rows:
        texts = [text for _, text in self._leaves.values() if text]
        for path in self._paths:
            with path.open() as file, _reading(path) as parquet:
                opened = parquet.ParquetFile(file, pre_buffer=False)
                for batch in opened.iter_batches(4096, columns=texts, use_threads=False):
                    for record in batch.to_pylist() if texts else [{}] * batch.num_rows:
                        yield [
                            as_cell(
                                (record.get(title) or {}).get("path") if data else record[title]
                            )
                            for title, (data, _) in self._leaves.items()
                        ]

    def store(self, title: str, names: Names) -> ParquetImages:
        return ParquetImages(self._paths, self._leaves[title][0], names)


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """`datasets` keeps a ClassLabel's names in the schema, directly or under a list."""
    with contextlib.suppress(KeyError, ValueError, TypeError, AttributeError):
        found = {}
        for title, feature in json.loads(metadata[b"huggingface"])["info"]["features"].items():
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(feature, dict) and isinstance(feature.get("names"), list):
                found[title] = [as_cell(name) for name in feature["names"]]
        return found
    return {}


class ParquetImages(EncodedStore):
    """Reads the images in Parquet files, holding one row group at a time."""

    def __init__(self, paths: Sequence[DataPath], leaf: str, names: Names) -> None:
        super().__init__()
        self.names, self._leaf = names, leaf
        self._rows = np.arange(len(names))
        self._groups: list[tuple[Container, Any, int]] = []  # a file, its metadata, the group in it
        self._held: tuple[int, Any] = -1, None
        starts = [0]
        for path in paths:
            container = Container(path.path)
            with _reading(path) as parquet, container.open() as file:
                metadata = parquet.ParquetFile(file).metadata
                for number in range(metadata.num_row_groups):
                    group = metadata.row_group(number)
                    if group.total_byte_size > MAX_GROUP_BYTES:
                        raise InputError(
                            f"{path} has a row group of {group.total_byte_size:,} bytes, and one "
                            f"may have {MAX_GROUP_BYTES:,}. Write it again with row_group_size=100."
                        )
                    self._groups.append((container, metadata, number))
                    starts.append(starts[-1] + group.num_rows)
        if starts[-1] != len(names):
            raise InputError(f"{paths[0]} is not a whole Parquet file: its rows do not add up.")
        self._starts = np.array(starts)

    def only(self, rows: Sequence[int]) -> ParquetImages:
        kept = copy.copy(self)
        kept.names, kept._rows = Names(self.names[row] for row in rows), self._rows[rows]
        return kept

    def _find(self, row: int) -> tuple[int, int]:
        """The row group, and the index in it."""
        group = int(np.searchsorted(self._starts, self._rows[row], side="right")) - 1
        return group, int(self._rows[row] - self._starts[group])

    def location(self, row: int) -> str:
        file = self._groups[self._find(row)[0]][0].path
        return f"{file}/{self._rows[row]}/{self.names[row]}".rstrip("/")

    def read(self, row: int) -> bytes:
        group, index = self._find(row)
        container, metadata, number = self._groups[group]
        try:
            with _reading(container.path) as parquet, container.open() as file:
                if self._held[0] != group:
                    opened = parquet.ParquetFile(file, metadata=metadata, pre_buffer=False)
                    table = opened.read_row_group(number, [self._leaf], use_threads=False)
                    self._held = group, table.column(0)
                cell = self._held[1][index].as_py()
        except (InputError, IndexError) as error:
            raise Unreadable(str(error).rstrip(".")) from None
        content = cell.get("bytes") if isinstance(cell, dict) else cell
        if content is None:
            raise Unreadable("its row holds no image")
        return content
