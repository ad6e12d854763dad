"""Reads images out of files that allow no random access, by unpacking them once into a cache.

A cache file holds the images' bytes, then the offset at which each ends, and then a stamp of the
files that they came from. It appears whole or not at all.
"""

from __future__ import annotations

import contextlib
import copy
import fcntl
import functools
import hashlib
import logging
import os
import shutil
import tempfile
import time
import weakref
from array import array
from pathlib import Path
from typing import IO, Callable, Iterator, Sequence

import numpy as np

from swin.data.io.stores import Container, EncodedStore, Names, on_disk, read_file
from swin.errors import InputError, RunError, Unreadable
from swin.utils import disk, host
from swin.utils.console import is_main_rank, open_bar

log = logging.getLogger(__name__)

MIN_KEPT_BYTES = 2**26  # smaller data unpacks in a moment, so it leaves no file behind

_UNUSED_SECONDS = 30 * 24 * 3600  # after which the next unpacking deletes a cache
_ALWAYS_ALLOWED_BYTES = 2**25
_MAX_GROWTH = 50  # of the images over their files; image files hardly compress
_IMAGES_PER_UPDATE = 256  # of the progress bar


class UnpackedStore(EncodedStore):
    """Holds the images in one column of some files, which it unpacks when the first is read."""

    def __init__(
        self,
        paths: Sequence[Path],
        counts: Sequence[int],
        column: str,
        read: Callable[[], Iterator[bytes]],
        names: Names,
    ) -> None:
        """`counts` are the rows of each file, and `read` yields the bytes of all rows in order."""
        super().__init__()
        self.names = names
        self._files = list(map(Container, paths))
        self._ends = np.cumsum(counts)
        self._rows = np.arange(len(names))
        self._cache = _Cache(self._files, column, len(names), read)

    def only(self, rows: Sequence[int]) -> UnpackedStore:
        kept = copy.copy(self)
        kept.names = Names(self.names[row] for row in rows)
        kept._rows = self._rows[rows]
        return kept

    def _file(self, row: int) -> Container:
        return self._files[self._ends.searchsorted(self._rows[row], side="right")]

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
    def __init__(
        self,
        files: Sequence[Container],
        column: str,
        count: int,
        read: Callable[[], Iterator[bytes]],
    ) -> None:
        self._files = files
        self._count = count
        self._read = read
        self._name = _digest([column, *(os.path.realpath(file.path) for file in files)]).hex()[:32]
        self._stamp = _digest([count, *(file.stamp for file in files)])
        self._size = sum(file.stamp[0] for file in files)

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
        """A descriptor, which forked workers share and which outlives the file's name."""
        with self._kept() if self._size >= MIN_KEPT_BYTES else self._temporary() as file:
            offsets = self._offsets(file)
            assert offsets
            descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, descriptor)
        return descriptor, offsets

    def _offsets(self, file: IO[bytes]) -> array[int] | None:
        """Return where each image starts and the last ends, or None for a stale or cut file."""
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
        try:
            with tempfile.TemporaryFile() as file:
                self._write(file, shows_progress=False)
                yield file
        except OSError as error:
            raise self._no_room(tempfile.gettempdir(), error, "TMPDIR") from None

    @contextlib.contextmanager
    def _kept(self) -> Iterator[IO[bytes]]:
        folder = host.cache_folder() / "parquet" / self._name
        path = folder / "images"
        try:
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
        except OSError as error:
            raise self._no_room(folder, error, "XDG_CACHE_HOME") from None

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
        with disk.replacing(path) as file:
            try:
                self._write(file, shows_progress=is_main_rank())
            except OSError as error:
                raise self._no_room(path.parent, error, "XDG_CACHE_HOME") from None

    def _write(self, file: IO[bytes], shows_progress: bool) -> None:
        offsets = array("q", [0])
        with contextlib.ExitStack() as stack:
            if bar := open_bar(self._count) if shows_progress else None:
                stack.callback(bar.close)
            for done, content in enumerate(self._read(), 1):
                offsets.append(offsets[-1] + file.write(content))
                if offsets[-1] > _ALWAYS_ALLOWED_BYTES + _MAX_GROWTH * self._size:
                    raise InputError(
                        f"{self._files[0].path} unpacks to over {_MAX_GROWTH} times its size. "
                        "Store its images as JPEG or PNG, or write it with compression='none'."
                    )
                if bar and (done % _IMAGES_PER_UPDATE == 0 or done == self._count):
                    bar.update("unpacking", done, f"{done:,} of {self._count:,} images")
        for source in self._files:
            source.check()
        if len(offsets) != self._count + 1:
            raise InputError(f"{self._files[0].path} is not whole: its rows do not add up.")
        file.write(offsets.tobytes() + self._stamp)
        file.flush()

    def _no_room(self, folder: object, error: OSError, variable: str) -> RunError:
        return RunError(
            f"The images in {self._files[0].path} cannot be unpacked into {folder}: "
            f"{error.strerror}. Set {variable} to a folder with room for them, which is at least "
            f"{self._size / 1e6:,.0f} MB."
        )


def _prune(caches: Path) -> None:
    """Delete the caches that no run has opened for a long time. An open file stays readable."""
    for folder in caches.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(folder)


def _digest(values: Sequence[object]) -> bytes:
    return hashlib.sha256(ascii(values).encode()).digest()
