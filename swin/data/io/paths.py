"""Lists and opens files and folders in the same way on disk and inside an archive."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import io
import os
import posixpath
import re
from pathlib import Path
from typing import IO, Iterator, Sequence, TextIO

from swin.data.errors import Unreadable, opts
from swin.data.io import filenames
from swin.data.io.archives import Archive
from swin.data.io.filenames import ARCHIVE, has_image_name, is_junk, matches, starts_as_image
from swin.data.io.stores import on_disk
from swin.errors import InputError
from swin.utils import text

NAME_THE_ENCODING = (
    f"Save it as UTF-8, or name its encoding, such as {opts('DATA.ENCODING', 'gbk')} "
    "(or cp932, cp949, big5, cp1250, cp1251, cp1252, utf-16-le, utf-32)."
)

_BACKUP = re.compile(r"(.*)(~|\.(bak|tmp|part|crdownload))", re.IGNORECASE | re.DOTALL)


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """List a folder in order, without junk. `cat.bak/` is junk only beside `cat/`."""
    try:
        with os.scandir(folder) as listing:
            found = {e.name: e for e in listing if not is_junk(e.name, os.path.isdir(e))}
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}.") from None
    return [
        entry
        for name, entry in sorted(found.items())
        if not ((backup := _BACKUP.fullmatch(name)) and backup.group(1) in found)
    ]


class DataPath:
    """The path of a file or folder, on disk or inside a zip or tar file."""

    def __init__(self, path: Path, archive: Archive | None = None, encoding: str = "") -> None:
        self.path = path
        self.archive = archive
        self.encoding = encoding  # of text files and of a zip's names; empty: detected
        self.name = path.name

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> DataPath:
        return DataPath(Path(os.path.normpath(self.path / name)), self.archive, self.encoding)

    @property
    def stem(self) -> str:
        return re.sub(f"{ARCHIVE}$", "", self.name, flags=re.IGNORECASE)

    @functools.cached_property
    def inside(self) -> str:
        """The path within the archive."""
        assert self.archive
        return str(self.path)[len(str(self.archive.file.path)) + 1 :]

    @property
    def is_folder(self) -> bool:
        return self.inside in self.archive.folders if self.archive else os.path.isdir(self.path)

    @property
    def is_archive(self) -> bool:
        return matches(f".*{ARCHIVE}", self.name) and not self.is_folder

    @property
    def opened(self) -> DataPath:
        """This archive as a folder, or this path itself if it is not an archive."""
        return self._as_folder if self.is_archive else self

    @functools.cached_property
    def _as_folder(self) -> DataPath:
        if self.archive:
            raise InputError(f"{self} is an archive in an archive. Unpack the outer one.")
        return DataPath(self.path, Archive(self.path, self.encoding), self.encoding)

    def has_file(self, name: str) -> bool:
        if self.archive:
            return posixpath.join(self.inside, name.lstrip("/")) in self.archive.members
        return os.path.isfile(on_disk(os.path.join(self.path, name)))

    @functools.cached_property
    def _listing(self) -> tuple[list[DataPath], list[DataPath], list[str]]:
        if self.archive:
            folders, files = map(sorted, self.archive.folders.get(self.inside, ((), ())))
        else:
            found = entries(self.path)
            folders = [entry.name for entry in found if os.path.isdir(entry)]
            files = [entry.name for entry in found if not os.path.isdir(entry)]
        others = [self / name for name in files if not has_image_name(name)]
        return [self / name for name in folders], others, files

    def folders(self, pattern: str = ".*") -> list[DataPath]:
        return [path for path in self._listing[0] if matches(pattern, path.name)]

    def files(self, pattern: str = ".*") -> list[DataPath]:
        """List the files that match `pattern` and are not named as images."""
        return [path for path in self._listing[1] if matches(pattern, path.name)]

    def has_images(self) -> bool:
        """Return whether images lie directly in this folder."""
        return any(map(self.is_image, self._listing[2]))

    def is_image(self, name: str) -> bool:
        """Recognize an image by its name, so that a broken one is reported, or its first bytes."""
        if has_image_name(name):
            return True
        if filenames.is_note(name) or not self.has_file(name):
            return False
        with contextlib.suppress(InputError), (self / name).open() as file:
            return starts_as_image(file.read(16))
        return False

    def glob(self, pattern: str) -> list[DataPath]:
        """Match a pattern of `*`, `?`, `[0-4]` and `{a,b}`, which may reach into archives."""
        if braces := re.fullmatch(r"(.*?)\{([^{}]*,[^{}]*)\}(.*)", pattern):
            start, choices, end = braces.groups()
            return [p for choice in choices.split(",") for p in self.glob(start + choice + end)]
        found = [self]
        for part in Path(os.path.expanduser(pattern.replace("\\", "/"))).parts:
            found = [child for path in found for child in path.opened._children(part)]
        return found

    def _children(self, pattern: str) -> list[DataPath]:
        if pattern in ("/", ".."):
            is_top = pattern == "/" or (self.archive and not self.inside)
            return [
                DataPath((self / pattern).path, None if is_top else self.archive, self.encoding)
            ]
        if not self.is_folder:
            return []
        if (self / pattern).is_folder or self.has_file(pattern):
            return [self / pattern]
        return [p for p in self.folders() + self.files() if fnmatch.fnmatchcase(p.name, pattern)]

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            if self.archive:
                yield io.BytesIO(self.archive.members[self.inside].read(self.archive.file))
            elif os.path.exists(self.path) and not os.path.isfile(self.path):
                raise Unreadable("it is not a file")
            else:
                with self.path.open("rb") as file:
                    yield file
        except (OSError, Unreadable) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"{self} cannot be read: {reason}.") from None

    @contextlib.contextmanager
    def open_text(self, encoding: str = "") -> Iterator[TextIO]:
        with self.open() as file:
            with text.decoded(file, self, encoding or self.encoding, NAME_THE_ENCODING) as opened:
                yield opened


def describe(paths: Sequence[DataPath]) -> str:
    """Name one or several paths for a message."""
    return str(paths[0]) + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
