"""Reads Parquet tables, which may hold the images themselves, as Hugging Face's do."""

from __future__ import annotations

import contextlib
import functools
import json
from typing import Any, Iterator, NamedTuple, Sequence

from swin.data.cells import as_cell
from swin.data.errors import NeedsSetting
from swin.data.io.paths import DataPath
from swin.data.io.stores import EncodedStore, Names
from swin.data.io.unpacked import UnpackedStore
from swin.data.tables.text import LOOK_AHEAD, Table
from swin.errors import InputError

MAX_GROUP_BYTES = 2**30  # a writer may put a whole row group in one page, which is read at once

_IMAGES_AT_ONCE = 32
_BUFFER_BYTES = 2**20


class _Leaves(NamedTuple):
    """The paths in the schema of one column's image bytes and of its text. Either may be empty."""

    content: str
    text: str


@contextlib.contextmanager
def _opened(path: DataPath, **options: Any) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise NeedsSetting(f"{path} is Parquet, which needs `pip install pyarrow`.") from None
    with path.open() as file:
        try:
            yield pyarrow.parquet.ParquetFile(
                file, pre_buffer=False, buffer_size=_BUFFER_BYTES, **options
            )
        except InputError:
            raise
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            reason = str(error).partition("\n")[0]
            raise InputError(
                f"{path} is not a whole Parquet file ({reason}). Copy it again."
            ) from None


class ParquetTable(Table):
    """A table in Parquet files, of which only the columns that are asked for are decoded.

    An image that it holds appears in its cell as its name.
    """

    is_columnar = True

    def __init__(self, paths: Sequence[DataPath]) -> None:
        super().__init__(paths[0])
        self._paths = paths
        if self.path.archive:
            raise InputError(f"{self.path} is Parquet inside an archive. Unpack it.")
        schemas = list(map(_describe, paths))
        for path, schema in zip(paths, schemas):
            if schema != schemas[0]:
                raise InputError(f"{path} has other columns or class names than {self.path}.")
        leaves, self.class_names = schemas[0]
        self.titles = list(leaves)
        self._leaves = list(leaves.values())
        self.embedded = [n for n, leaf in enumerate(self._leaves) if self._has_content(leaf)]

    @functools.cached_property
    def head(self) -> list[list[str]]:
        every = range(len(self._leaves))
        return [list(row) for row in zip(*next(self.blocks(every, LOOK_AHEAD), []))]

    def _has_content(self, leaves: _Leaves) -> bool:
        """Return whether any row has bytes. `datasets` may write each image as a path alone."""
        for path in self._paths if leaves.content else ():
            with _opened(path) as file:
                _check_row_groups(path, file.metadata, leaves.content)
                if any(cells.null_count < len(cells) for cells in _contents(file, leaves.content)):
                    return True
        return False

    def blocks(self, columns: Sequence[int], size: int) -> Iterator[list[Sequence[str]]]:
        leaves = [self._leaves[n] for n in columns]
        titles = [self.titles[n] for n in columns] if self.titles else []
        wanted = list(dict.fromkeys(leaf.text for leaf in leaves if leaf.text))
        for path in self._paths:
            with _opened(path) as file:
                texts = [leaf.path for leaf in file.schema if leaf.physical_type == "BYTE_ARRAY"]
            # As a dictionary, a long text that many rows share is held once.
            with _opened(path, read_dictionary=list({*texts} & {*wanted})) as file:
                for batch in file.iter_batches(size, columns=wanted, use_threads=False):
                    yield [
                        _cells(batch.column(title), leaf) if leaf.text else [""] * batch.num_rows
                        for title, leaf in zip(titles, leaves)
                    ]

    def store(self, column: int, names: Names) -> EncodedStore:
        leaf = self._leaves[column].content
        counts = []
        for path in self._paths:
            with _opened(path) as file:
                _check_row_groups(path, file.metadata, leaf)
                counts.append(file.metadata.num_rows)
        if sum(counts) != len(names):
            raise InputError(f"{self.path} is not a whole Parquet file: its rows do not add up.")
        read = functools.partial(_images, self._paths, leaf)
        return UnpackedStore([path.path for path in self._paths], counts, leaf, read, names)


def _describe(path: DataPath) -> tuple[dict[str, _Leaves], dict[str, list[str]]]:
    with _opened(path) as file:
        schema = file.schema_arrow
    leaves = {}
    for column in schema:
        name = column.name
        kind = str(column.type)
        if kind.endswith(("binary", "binary_view")):
            leaves[name] = _Leaves(name, "")
        elif kind.startswith("struct") and column.type.get_field_index("bytes") >= 0:
            has_path = column.type.get_field_index("path") >= 0
            leaves[name] = _Leaves(f"{name}.bytes", f"{name}.path" if has_path else "")
        else:
            leaves[name] = _Leaves("", name)
    return leaves, _class_names(schema.metadata or {})


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Return the names that `datasets` keeps for a ClassLabel, directly or under a list."""
    with contextlib.suppress(KeyError, ValueError, TypeError, AttributeError, RecursionError):
        found = {}
        for title, feature in json.loads(metadata[b"huggingface"])["info"]["features"].items():
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(feature, dict) and isinstance(feature.get("names"), list):
                found[title] = [as_cell(name) for name in feature["names"]]
        return found
    return {}


def _cells(array: Any, leaves: _Leaves) -> Sequence[str]:
    import pyarrow

    if leaves.content:
        array = array.flatten()[0]
    if pyarrow.types.is_dictionary(array.type):
        indices = array.indices.to_pylist()
        texts = {i: as_cell(array.dictionary[i].as_py()) for i in set(indices) - {None}}
        return [texts.get(index, "") for index in indices]
    if "[ns" in str(array.type):  # Python's own times stop at microseconds.
        if pyarrow.types.is_nested(array.type):
            return ["{time: ...}"] * len(array)
        array = array.cast(pyarrow.string())
    return list(map(as_cell, array.to_pylist()))


def _check_row_groups(path: DataPath, metadata: Any, leaf: str) -> None:
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            if column.path_in_schema == leaf and column.total_uncompressed_size > MAX_GROUP_BYTES:
                raise InputError(
                    f"{path} has a row group of {column.total_uncompressed_size:,} bytes, and one "
                    f"may have {MAX_GROUP_BYTES:,}. Write it again with row_group_size=1000."
                )


def _contents(file: Any, leaf: str) -> Iterator[Any]:
    """Yield arrays of a few images' bytes. No batch spans row groups, so that each is freed."""
    for group in range(file.num_row_groups):
        for batch in file.iter_batches(_IMAGES_AT_ONCE, [group], [leaf], use_threads=False):
            array = batch.column(0)
            yield array.flatten()[0] if str(array.type).startswith("struct") else array


def _images(paths: Sequence[DataPath], leaf: str) -> Iterator[bytes]:
    """Yield each row's image, which is empty where the row has none."""
    import pyarrow

    for path in paths:
        with _opened(path) as file:
            for array in _contents(file, leaf):
                yield from (content or b"" for content in array.to_pylist())
    pyarrow.default_memory_pool().release_unused()  # or each loader worker would inherit it
