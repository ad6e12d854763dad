"""Defines image stores, which open a data set's images by index from files, archives or memory.

A store's index is a few flat buffers, which forked loader workers share and never copy.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
import struct
import sys
import zlib
from array import array
from pathlib import Path
from typing import IO, Any, Iterable, Iterator, NamedTuple, Sequence

import numpy as np
from PIL import Image

from swin.data.cells import Column, as_cell
from swin.data.images.decode import LazyImage
from swin.errors import InputError, RunError, Unreadable
from swin.utils.seeding import Stream, generator, keeping_random_state, seed_libraries

MAX_FILE_BYTES = 2**30
_BLOCK = 4096  # names that are handled at once
_SORTED_BYTES = 512  # of a name
_ASCII_LOCALE = sys.getfilesystemencoding() == "ascii"


class Names:
    """A list of strings that is kept in one buffer."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.buffer = bytearray()
        self._ends = array("q", [0])
        self.extend(names)

    def append(self, name: str) -> None:
        self.buffer += name.encode("utf-8", "surrogateescape")
        self._ends.append(len(self.buffer))

    def extend(self, names: Iterable[str]) -> None:
        encoded = (name.encode("utf-8", "surrogateescape") for name in names)
        while block := list(itertools.islice(encoded, _BLOCK)):
            self._ends.extend(itertools.accumulate(map(len, block), initial=self._ends.pop()))
            self.buffer += b"".join(block)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, row: int) -> str:
        return self.buffer[self._ends[row] : self._ends[row + 1]].decode("utf-8", "surrogateescape")

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(map(self._block, range(0, len(self), _BLOCK)))

    def _block(self, first: int) -> Iterable[str]:
        ends = self._ends[first : first + _BLOCK + 1]
        content = self.buffer[ends[0] : ends[-1]]
        if not content.isascii():
            return map(self.__getitem__, range(first, first + len(ends) - 1))
        text, start = content.decode(), ends[0]
        return [text[a - start : b - start] for a, b in zip(ends, ends[1:])]

    def in_folder_order(self, rows: np.ndarray) -> np.ndarray:
        """Return the indices `rows` sorted by their paths, with files before subfolders."""
        ends = np.frombuffer(self._ends, np.int64)
        starts, stops = ends[rows], ends[1:][rows]
        content = np.frombuffer(self.buffer or b"/", np.uint8)
        width = min(int((stops - starts).max(initial=0)) + 1, _SORTED_BYTES)
        keys = np.empty((len(rows), width), np.uint8)
        for block in (slice(at, at + _BLOCK) for at in range(0, len(rows), _BLOCK)):
            offsets, key = starts[block, None] + np.arange(-1, width - 1), keys[block]
            key[:] = content.take(offsets, mode="clip") * (offsets < stops[block, None])
            # A key is `/a/b/name`, with 1 for its last slash and 2 for the others.
            key[:, 0] = ord("/")
            is_slash = key == ord("/")
            key[is_slash] = 2
            key[np.arange(len(key)), width - 1 - is_slash[:, ::-1].argmax(axis=1)] = 1
        return rows[np.argsort(keys.view(f"S{width}")[:, 0], kind="stable")]


class Store:
    """The base class for collections of images, each of which is opened by its index, `row`."""

    decodes = False  # its images are decoded as they load, so loader workers pay off
    has_paths = False  # each location is a file on disk
    is_synthetic = False  # its pixels are random, so there is nothing to check or to augment
    may_be_random = False  # opening an image may draw from the global random generators
    names = Names()  # one for each row, in a store of image files; otherwise empty
    files: EncodedStore | None = None  # the files behind a Dataset's rows, if it lists them
    pixels: np.ndarray | None = None  # uint8 [images, height, width], if it holds them so

    def location(self, row: int) -> str:
        """Return the image's path, or another name by which a person can find it."""
        raise NotImplementedError

    def read(self, row: int) -> bytes:
        """Return the image's stored bytes, or raise Unreadable."""
        raise NotImplementedError

    def open(self, row: int, exif_rotate: bool, max_pixels: int) -> LazyImage:
        """Return the image, not yet decoded, or raise Unreadable."""
        return LazyImage.open(self.read(row), exif_rotate, max_pixels)

    def generate(self, row: int, shape: Sequence[int]) -> np.ndarray:
        """Return random uint8 pixels of `shape` for image number `row`, for synthetic data only."""
        raise NotImplementedError


class EncodedStore(Store):
    """A collection of encoded images (such as JPEGs), on disk or in archives or Parquet files."""

    decodes = True

    def only(self, rows: Sequence[int]) -> EncodedStore:
        """Return a copy that holds only the images with the indices `rows`, in that order."""
        kept = copy.copy(self)
        kept.names = Names(self.names[row] for row in rows)
        return kept


class Files(EncodedStore):
    """Holds image files on disk, by their paths from `root`."""

    has_paths = True

    def __init__(self, root: Path, names: Names | None = None) -> None:
        self.root = root
        self.names = names or Names()

    def location(self, row: int) -> str:
        return on_disk(os.path.join(self.root, self.names[row]))

    def read(self, row: int) -> bytes:
        return read_file(self.location(row))

    def open(self, row: int, exif_rotate: bool, max_pixels: int) -> LazyImage:
        return LazyImage.of_scene(self.location(row)) or super().open(row, exif_rotate, max_pixels)


def on_disk(path: str) -> str:
    """Return a path from a UTF-8 table in a form that Python can open even under LC_ALL=C."""
    return os.fsdecode(path.encode("utf-8", "surrogateescape")) if _ASCII_LOCALE else path


def read_file(path: str) -> bytes:
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise Unreadable("it is not a file")
        _check_length(os.path.getsize(path))
        with open(path, "rb") as file:
            return file.read()
    except (OSError, ValueError) as error:
        raise Unreadable(getattr(error, "strerror", None) or str(error)) from None


def _check_length(length: int) -> None:
    if length > MAX_FILE_BYTES:
        raise Unreadable(f"it has {length:,} bytes; an image may have {MAX_FILE_BYTES:,}")


class Container:
    """An archive or Parquet file whose size and time are watched, as images are read by offset."""

    def __init__(self, path: Path) -> None:
        self.path = path
        status = path.stat()
        self.stamp = status.st_size, status.st_mtime_ns

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            with self.path.open("rb") as file:
                yield file
        finally:
            self.check()

    def check(self) -> None:
        """Raise RunError if the file has changed since it was indexed."""
        with contextlib.suppress(OSError):
            status = self.path.stat()
            if (status.st_size, status.st_mtime_ns) == self.stamp:
                return
        raise RunError(
            f"{self.path} was changed or removed while in use, so its images no longer match "
            "their labels. Put it back, or start a new run on the new data."
        ) from None


MISSING, IN_TAR, STORED, DEFLATED, UNSUPPORTED = range(5)


class Member(NamedTuple):
    """Says where one file lies in an archive, and how it is compressed."""

    kind: int = MISSING
    offset: int = 0  # of the content in a tar, and of the header in a zip
    length: int = 0
    crc: int = 0

    def read(self, archive: Container) -> bytes:
        if self.kind == MISSING:
            raise Unreadable("the archive has no such member")
        _check_length(self.length)
        try:
            with archive.open() as file:
                file.seek(self.offset)
                if self.kind != IN_TAR:  # the header ends in the lengths of two fields that follow
                    file.seek(sum(struct.unpack("<26xHH", file.read(30))), os.SEEK_CUR)
                content = file.read(self.length)
            if self.kind == DEFLATED:
                content = zlib.decompressobj(-15).decompress(content, MAX_FILE_BYTES)
        except (OSError, ValueError, struct.error, zlib.error) as error:
            raise Unreadable(str(error)) from None
        if self.kind != IN_TAR and zlib.crc32(content) != self.crc:
            raise Unreadable("it fails the archive's checksum")
        return content


class ArchiveStore(EncodedStore):
    """Holds images in archives, by offset. A `ZipFile` would keep an object for each member."""

    def __init__(self, inside: str = "") -> None:
        self.names = Names()
        self._inside = inside  # the folder in the archive at which the names start
        self._archives: list[Container] = []
        self._entries = array("q")  # the archive's number, and then the Member

    def add(self, name: str, archive: Container, member: Member) -> None:
        if not self._archives or self._archives[-1] is not archive:
            self._archives.append(archive)
        self.names.append(name)
        self._entries.extend((len(self._archives) - 1, *member))

    def only(self, rows: Sequence[int]) -> ArchiveStore:
        kept = ArchiveStore(self._inside)
        for row in rows:
            kept.add(self.names[row], *self._member(row))
        return kept

    def location(self, row: int) -> str:
        return os.path.normpath(f"{self._member(row)[0].path}/{self._inside}/{self.names[row]}")

    def read(self, row: int) -> bytes:
        archive, member = self._member(row)
        return member.read(archive)

    def _member(self, row: int) -> tuple[Container, Member]:
        number, *member = self._entries[5 * row : 5 * row + 5]
        return self._archives[number], Member(*member)


class ArrayStore(Store):
    """Holds small grey images in memory."""

    pixels: np.ndarray

    def __init__(self, name: str, pixels: np.ndarray) -> None:
        self.name = name
        self.pixels = pixels

    def location(self, row: int) -> str:
        return f"{self.name}/{row}"

    def read(self, row: int) -> bytes:
        return self.pixels[row].tobytes()

    def open(self, row: int, exif_rotate: bool, max_pixels: int) -> LazyImage:
        return LazyImage(Image.fromarray(self.pixels[row]))


class DatasetStore(Store):
    """Holds the images of a user's map-style Dataset of (image, target)."""

    decodes = True
    may_be_random = True

    def __init__(self, dataset: Any, name: str = "", needs_targets: bool = True) -> None:
        self.dataset = dataset
        self.name = name or type(dataset).__name__
        self.rotates = True  # False overrides DATA.EXIF_ROTATE
        self._needs_targets = needs_targets
        self._targets: tuple[Names, np.ndarray] | None = None

    def expect(self, targets: Column) -> None:
        """Record each item's target, so that `open` raises InputError if one later differs."""
        self._targets = Names(targets.values), targets.codes

    def item(self, row: int) -> tuple[Any, Any]:
        try:
            item = self.dataset[row]
        except StopIteration as error:  # which would silently end the loop over the batches
            raise RunError(f"{self.location(row)} raised StopIteration.") from error
        if isinstance(item, (tuple, list)) and len(item) == 2:
            return item[0], item[1]
        if self._needs_targets or isinstance(item, (tuple, list)):
            found = type(item).__name__
            raise InputError(f"{self.location(row)} is a {found}; it must be (image, target).")
        return item, None

    def location(self, row: int) -> str:
        return f"{self.name}[{row}]"

    def read(self, row: int) -> bytes:
        with keeping_random_state():
            seed_libraries(row)  # so that a random transform gives the same bytes each time
            return np.asarray(self.item(row)[0]).tobytes()

    def open(self, row: int, exif_rotate: bool, max_pixels: int) -> LazyImage:
        image, target = self.item(row)
        if self._targets:
            values, codes = self._targets
            if (cell := target_cell(target)) != values[codes[row]]:
                raise InputError(
                    f"{self.location(row)} has the target {cell[:80]}, but at the start it had "
                    f"{values[codes[row]][:80]}. Bring the Dataset's `targets` up to date, or "
                    "delete it. A target must not change between calls."
                )
        return LazyImage.of(image, exif_rotate and self.rotates, self.location(row))


def target_cell(target: Any) -> str:
    """Convert a Dataset item's target to text for label parsing; a bool becomes "0" or "1"."""
    target = target.tolist() if hasattr(target, "tolist") else target
    if not isinstance(target, (type(None), int, float, str, bytes, list, tuple, set, dict)):
        return as_cell({type(target).__name__: None})  # which is refused, as any mapping is
    return as_cell(int(target) if isinstance(target, int) else target)


class SyntheticStore(Store):
    """Generates seeded noise of any shape, which needs no decoding and gets no augmentation."""

    is_synthetic = True

    def __init__(self, seed: int, part: int) -> None:
        self.seed = seed
        self.part = part

    def location(self, row: int) -> str:
        return f"synthetic/{row}"

    def read(self, row: int) -> bytes:
        return self.generate(row, (16,)).tobytes()

    def generate(self, row: int, shape: Sequence[int]) -> np.ndarray:
        count = int(np.prod(shape))
        source = generator(self.seed, Stream.SYNTHETIC, self.part, row).bit_generator
        return source.random_raw(-(-count // 8)).view(np.uint8)[:count].reshape(shape)
