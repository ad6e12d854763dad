"""Where images are kept. An index is a few flat buffers, which forked workers never copy."""

from __future__ import annotations

import os
import struct
import zlib
from array import array
from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np

from swin.seeding import Stream, generator, keeping_random_state, seed_libraries

MAX_FILE_BYTES = 2**30


class Unreadable(Exception):
    """An image that gets weight 0. The message says why."""


class Names:
    """A list of strings in one buffer."""

    def __init__(self) -> None:
        self.buffer = bytearray()
        self._ends = array("q", [0])

    def append(self, name: str) -> None:
        self.buffer += name.encode("utf-8", "surrogateescape")
        self._ends.append(len(self.buffer))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, row: int) -> str:
        return self.buffer[self._ends[row] : self._ends[row + 1]].decode("utf-8", "surrogateescape")

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


class Store:
    def location(self, row: int) -> str:
        """Names the image for a person."""
        raise NotImplementedError

    def read(self, row: int) -> bytes:
        """The stored bytes. Raises Unreadable."""
        raise NotImplementedError


class Encoded(Store):
    """Image files, on their own or inside archives."""

    def __init__(self) -> None:
        self.names = Names()


class Files(Encoded):
    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root = root

    def location(self, row: int) -> str:
        return os.path.join(self.root, self.names[row])

    def read(self, row: int) -> bytes:
        return read_file(self.location(row))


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


class TarMembers(Encoded):
    def __init__(self, shards: Sequence[Path]) -> None:
        super().__init__()
        self.shards = list(shards)
        self._entries = array("q")  # shard, offset and length of each member

    def add(self, name: str, shard: int, offset: int, length: int) -> None:
        self.names.append(name)
        self._entries.extend((shard, offset, length))

    def location(self, row: int) -> str:
        return f"{self.shards[self._entries[3 * row]]}/{self.names[row]}"

    def read(self, row: int) -> bytes:
        shard, offset, length = self._entries[3 * row : 3 * row + 3]
        _check_length(length)
        try:
            with self.shards[shard].open("rb") as file:
                file.seek(offset)
                return file.read(length)
        except OSError as error:
            raise Unreadable(error.strerror) from None


class ZipMembers(Encoded):
    """Read by offset: an open `ZipFile` would hold an object per member in every worker."""

    MISSING = -1

    def __init__(self, archive: Path) -> None:
        super().__init__()
        self.archive = archive
        self._entries = array("q")  # header offset, stored length, whether deflated, CRC-32

    def add(self, name: str, offset: int, length: int, deflated: bool, crc: int) -> None:
        self.names.append(name)
        self._entries.extend((offset, length, deflated, crc))

    def location(self, row: int) -> str:
        return f"{self.archive}/{self.names[row]}"

    def read(self, row: int) -> bytes:
        offset, length, deflated, crc = self._entries[4 * row : 4 * row + 4]
        if offset == self.MISSING:
            raise Unreadable("the archive has no such member")
        _check_length(length)
        try:
            with self.archive.open("rb") as file:
                file.seek(offset + 26)  # the lengths of the header's name and extra field
                file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
                content = file.read(length)
            if deflated:
                content = zlib.decompressobj(-15).decompress(content, MAX_FILE_BYTES)
        except (OSError, struct.error, zlib.error) as error:
            raise Unreadable(str(error)) from None
        if zlib.crc32(content) != crc:
            raise Unreadable("it fails the archive's checksum")
        return content


class Arrays(Store):
    """Small grey images in memory: uint8 [images, height, width]."""

    def __init__(self, name: str, pixels: np.ndarray) -> None:
        self.name = name
        self.pixels = pixels

    def location(self, row: int) -> str:
        return f"{self.name}/{row}"

    def read(self, row: int) -> bytes:
        return self.pixels[row].tobytes()


class Items(Store):
    """A user's map-style Dataset of (image, target)."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def location(self, row: int) -> str:
        return f"{type(self.dataset).__name__}[{row}]"

    def read(self, row: int) -> bytes:
        with keeping_random_state():
            seed_libraries(row)  # so that a random transform gives the same bytes each time
            return np.asarray(self.dataset[row][0]).tobytes()


class Noise(Store):
    """Seeded noise of any shape, which needs no decoding and gets no augmentation."""

    def __init__(self, seed: int, part: int) -> None:
        self.seed = seed
        self.part = part

    def location(self, row: int) -> str:
        return f"synthetic/{row}"

    def read(self, row: int) -> bytes:
        return self.pixels(row, (16,)).tobytes()

    def pixels(self, row: int, shape: Sequence[int]) -> np.ndarray:
        count = int(np.prod(shape))
        source = generator(self.seed, Stream.SYNTHETIC, self.part, row).bit_generator
        return source.random_raw(-(-count // 8)).view(np.uint8)[:count].reshape(shape)
