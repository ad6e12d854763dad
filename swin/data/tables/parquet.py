"""Reads Parquet files. As they allow no random access, their images are unpacked into a cache.

A cache file holds the images' bytes, then the offset at which each ends, and then a stamp of the
files that they came from. It appears whole or not at all.
"""

from __future__ import annotations

import contextlib
import copy
import fcntl
import functools
import hashlib
import json
import logging
import os
import shutil
import tempfile
import time
import weakref
from array import array
from pathlib import Path
from typing import IO, Any, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from swin.data.cells import as_cell
from swin.data.io import DataPath
from swin.data.io.stores import Container, EncodedStore, Names, on_disk, read_file
from swin.errors import InputError, RunError, Unreadable
from swin.utils import disk, host
from swin.utils.console import is_main_rank, open_bar

log = logging.getLogger(__name__)

MAX_GROUP_BYTES = 2**30  # a writer may put a whole row group in one page, which is read at once
MIN_KEPT_BYTES = 2**26  # smaller data unpacks in a moment, so it leaves no file behind

_UNUSED_SECONDS = 30 * 24 * 3600  # after which the next unpacking deletes a cache
_ALWAYS_ALLOWED_BYTES = 2**25
_MAX_GROWTH = 50  # of the images over their files; image files hardly compress
_IMAGES_PER_UPDATE = 256  # of the progress bar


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


def read_parquet(path: DataPath) -> tuple[Any, dict[int, str], dict[str, list[str]]]:
    """Return a Parquet file's pyarrow table, its embedded image columns, and its class names.

    The second maps a column index to its field of bytes, such as `image.bytes`, and the third maps
    a column name to its classes. The table holds an embedded image's file name, not its bytes.
    """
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
            if text:
                array = file.read([text], use_threads=False)[0]
                arrays.append(array.flatten()[0] if content else array)
            else:
                arrays.append(pa.nulls(file.metadata.num_rows))
    return pa.table(arrays, schema.names), embedded, _class_names(schema.metadata or {})


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Return the Hugging Face ClassLabel names in Parquet schema metadata, by column name."""
    names = {}
    with contextlib.suppress(KeyError, ValueError, TypeError, AttributeError, RecursionError):
        for title, feature in json.loads(metadata[b"huggingface"])["info"]["features"].items():
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(feature, dict) and isinstance(feature.get("names"), list):
                names[title] = [as_cell(name) for name in feature["names"]]
    return names


def _image_bytes(path: DataPath, file: Any, leaf: str) -> Iterator[bytes]:
    """Yield each row's encoded image from the Parquet field `leaf`, or b"" if the row has none.

    `file` is the open ParquetFile of `path`. It is read by row group, to bound memory.
    """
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


def _images(paths: Sequence[DataPath], leaf: str) -> Iterator[bytes]:
    """Yield the encoded images in the field `leaf`, such as `image.bytes`, of Parquet files."""
    for path in paths:
        with _parquet_file(path) as file:
            yield from _image_bytes(path, file, leaf)
    pa.default_memory_pool().release_unused()  # or each loader worker would inherit it


class ParquetStore(EncodedStore):
    """Holds the images in a column of Parquet files, and unpacks them to a cache on first read."""

    def __init__(
        self, paths: Sequence[DataPath], counts: Sequence[int], leaf: str, names: Names
    ) -> None:
        """Take each file's number of rows in `counts`, and a field like `image.bytes` in `leaf`."""
        self.names = names
        self._ends = np.cumsum(counts)
        self._rows = np.arange(len(names))
        self._cache = _Cache(paths, leaf, len(names))

    def only(self, rows: Sequence[int]) -> ParquetStore:
        kept = copy.copy(self)
        kept.names = Names(self.names[row] for row in rows)
        kept._rows = self._rows[rows]
        return kept

    def _file(self, row: int) -> Container:
        return self._cache.files[self._ends.searchsorted(self._rows[row], side="right")]

    def location(self, row: int) -> str:
        return f"{self._file(row).path}/{self._rows[row]}/{self.names[row]}".rstrip("/")

    def read(self, row: int) -> bytes:
        file = self._file(row)
        file.check()
        if content := self._cache.read(self._rows[row]):
            return content
        if not self.names[row]:
            raise Unreadable("its row holds no image")
        return read_file(on_disk(os.path.join(file.path.parent, self.names[row])))


class _Cache:
    """A file on disk that gives random access to the images in one column of Parquet files."""

    def __init__(self, paths: Sequence[DataPath], leaf: str, count: int) -> None:
        self.files = [Container(path.path) for path in paths]
        self._paths = paths
        self._leaf = leaf
        self._count = count
        self._stamp = _digest([count, *(file.stamp for file in self.files)])
        self._size = sum(file.stamp[0] for file in self.files)

    def read(self, index: int) -> bytes:
        descriptor, offsets = self._opened
        start, end = offsets[index : index + 2]
        try:
            content = os.pread(descriptor, end - start, start)
        except OSError as error:
            raise RunError(f"The images' cache cannot be read: {error.strerror}.") from None
        if len(content) < end - start:
            raise RunError("The images' cache was cut short while in use. Run the command again.")
        return content

    @functools.cached_property
    def _opened(self) -> tuple[int, array[int]]:
        """The cache file's descriptor, which forked workers share, and the images' offsets."""
        with self._kept() if self._size >= MIN_KEPT_BYTES else self._temporary() as file:
            offsets = self._offsets(file)
            assert offsets
            descriptor = os.dup(file.fileno())  # It stays readable if the file is deleted.
        weakref.finalize(self, os.close, descriptor)
        return descriptor, offsets

    def _offsets(self, file: IO[bytes]) -> array[int] | None:
        """Return the images' byte boundaries in the cache `file`, or None if stale or truncated."""
        length = 8 * (self._count + 1) + len(self._stamp)
        start = file.seek(0, os.SEEK_END) - length
        file.seek(max(start, 0))
        tail = file.read()
        if start < 0 or not tail.endswith(self._stamp):
            return None
        offsets = array("q", tail[: -len(self._stamp)])
        return offsets if offsets[-1] == start else None

    @contextlib.contextmanager
    def _temporary(self) -> Iterator[IO[bytes]]:
        with self._needing_room(tempfile.gettempdir(), "TMPDIR"), tempfile.TemporaryFile() as file:
            self._write(file, shows_progress=False)
            yield file

    @contextlib.contextmanager
    def _kept(self) -> Iterator[IO[bytes]]:
        name = _digest([self._leaf, *(os.path.realpath(file.path) for file in self.files)])
        folder = host.cache_folder() / "parquet" / name.hex()[:32]
        path = folder / "images"
        with self._needing_room(folder, "XDG_CACHE_HOME"):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            folder.chmod(0o700)  # The images may be private.
            os.utime(folder)
            if not self._is_current(path):
                _prune(folder.parent)
                with (folder / "lock").open("w") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX)  # One rank unpacks, and the others wait.
                    if not self._is_current(path):
                        self._replace(path)
            with path.open("rb") as file:
                yield file

    def _is_current(self, path: Path) -> bool:
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            return self._offsets(file) is not None
        return False

    def _replace(self, path: Path) -> None:
        log.info(
            f"Unpacking {self._count:,} images ({self._size / 1e9:.1f} GB) into {path.parent}. "
            "This happens once; delete that folder to get the space back."
        )
        path.unlink(missing_ok=True)
        with disk.replacing(path) as file, self._needing_room(path.parent, "XDG_CACHE_HOME"):
            self._write(file, shows_progress=is_main_rank())

    def _write(self, file: IO[bytes], shows_progress: bool) -> None:
        offsets = array("q", [0])
        with contextlib.ExitStack() as stack:
            if bar := open_bar(self._count) if shows_progress else None:
                stack.callback(bar.close)
            for done, content in enumerate(_images(self._paths, self._leaf), 1):
                offsets.append(offsets[-1] + file.write(content))
                if offsets[-1] > _ALWAYS_ALLOWED_BYTES + _MAX_GROWTH * self._size:
                    raise InputError(
                        f"{self.files[0].path} unpacks to over {_MAX_GROWTH} times its size. "
                        "Store its images as JPEG or PNG, or write it with compression='none'."
                    )
                if bar and (done % _IMAGES_PER_UPDATE == 0 or done == self._count):
                    bar.update("unpacking", done, f"{done:,} of {self._count:,} images")
        for source in self.files:
            source.check()
        if len(offsets) != self._count + 1:
            raise InputError(f"{self.files[0].path} is not whole: its rows do not add up.")
        file.write(offsets.tobytes() + self._stamp)
        file.flush()

    @contextlib.contextmanager
    def _needing_room(self, folder: object, variable: str) -> Iterator[None]:
        """Turn an OSError on writing to `folder` into a RunError that says how to get room.

        `variable` is the environment variable that moves the folder, such as TMPDIR.
        """
        try:
            yield
        except OSError as error:
            raise RunError(
                f"The images in {self.files[0].path} cannot be unpacked into {folder}: "
                f"{error.strerror}. Set {variable} to a folder with room for them, which is at "
                f"least {self._size / 1e6:,.0f} MB."
            ) from None


def _prune(caches: Path) -> None:
    """Delete the Parquet image caches under `caches` that have not been opened for 30 days."""
    for folder in caches.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(folder)


def _digest(values: Sequence[object]) -> bytes:
    return hashlib.sha256(ascii(values).encode()).digest()
