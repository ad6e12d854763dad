"""Lists and opens files and folders in the same way on disk and inside a zip or tar file.

`filenames` recognizes files by their names, and `stores` holds the images that have been listed.
"""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import io
import os
import posixpath
import re
import tarfile
import zipfile
from pathlib import Path
from typing import IO, Iterable, Iterator, Sequence

from swin.data.io import filenames, stores
from swin.data.io.filenames import ARCHIVE, has_image_name, is_junk, matches, starts_as_image
from swin.data.io.stores import ArchiveStore, Container, EncodedStore, Files, Member, Names, on_disk
from swin.errors import InputError, Unreadable, opts
from swin.utils import text

_ZIP_KINDS = {zipfile.ZIP_STORED: stores.STORED, zipfile.ZIP_DEFLATED: stores.DEFLATED}
_ENCRYPTED, _UTF8 = 0x1, 0x800  # a zip member's flags
_LARGEST_RECORD = 2**20
_DEEPEST = 100  # levels of folders
_NAME_THE_ENCODING = (
    f"Save it as UTF-8, or name its encoding, such as {opts('DATA.ENCODING', 'gbk')} "
    "(or cp932, cp949, big5, cp1250, cp1251, cp1252, utf-16-le, utf-32)."
)
_CONVERTED = ("png", "jpg", "tif", "tiff")
_BACKUP = re.compile(r"(.*)(~|\.(bak|tmp|part|crdownload))", re.IGNORECASE | re.DOTALL)


class Archive:
    """The index of a zip or tar file, from which each member can be read by its offset."""

    def __init__(self, path: Path, encoding: str = "") -> None:
        self.members: dict[str, Member] = {}  # by path, without junk
        self.spelling: dict[str, str] = {}  # where the archive has another, such as `./a.jpg`
        self.repeated: set[str] = set()  # paths that several members have
        self.is_zip = path.suffix.lower() == ".zip"
        try:
            self.file = Container(path)
            with self.file.open() as file:
                if self.is_zip:
                    self._index_zip(file, encoding)
                else:
                    self._index_tar(file)
        except InputError:
            raise
        except Exception as error:  # both libraries raise almost anything on a damaged header
            reason = str(error) or type(error).__name__
            raise InputError(
                f"{path} is not a whole zip file ({reason}). Copy it again."
                if self.is_zip
                else f"{path} is not a whole, uncompressed tar file ({reason}). Copy it again, "
                "or decompress it: members are read by their offset in the file."
            ) from None

    @functools.cached_property
    def folders(self) -> dict[str, tuple[set[str], list[str]]]:
        """The names of the subfolders and of the files in each folder, by its path."""
        found: dict[str, tuple[set[str], list[str]]] = {"": (set(), [])}
        for path in self.members:
            folder, _, name = path.rpartition("/")
            is_new = folder not in found
            found.setdefault(folder, (set(), []))[1].append(name)
            while is_new and folder:
                folder, _, name = folder.rpartition("/")
                found.setdefault(folder, (set(), []))[0].add(name)
        return found

    def member(self, path: str) -> Member:
        """Return the offset, length and compression of the file at `path` in the archive.

        A missing file gives a Member that raises Unreadable when read, as a missing file on disk
        does.
        """
        member = self.members.get(path, Member())
        if member.kind == stores.UNSUPPORTED:
            raise InputError(
                f"{self.file.path}/{path} is encrypted or compressed in a way that we cannot read. "
                "Pack it again with `zip -0 -r`."
            )
        return member

    def _add(self, name: str, member: Member) -> None:
        path = _normalized(name)
        *folders, file = path.split("/")
        if len(folders) > _DEEPEST or not 0 <= min(member) <= max(member) < 2**63:
            raise ValueError(f"the entry of {name[:80]!r} is impossible")
        if file and not (is_junk(file) or any(is_junk(part, folder=True) for part in folders)):
            if self.members.get(path, member) != member:
                self.repeated.add(path)
            self.members[path] = member
            if path != name:
                self.spelling[path] = name

    def _index_zip(self, file: IO[bytes], encoding: str) -> None:
        with zipfile.ZipFile(file) as opened:
            for info in opened.infolist():
                name = info.filename
                if not info.flag_bits & _UTF8:  # many tools write UTF-8 and do not say so
                    with contextlib.suppress(UnicodeError):
                        name = name.encode("cp437").decode(encoding or "utf-8")
                kind = _ZIP_KINDS.get(info.compress_type, stores.UNSUPPORTED)
                if info.flag_bits & _ENCRYPTED:
                    kind = stores.UNSUPPORTED
                if not name.endswith(("/", "\\")):
                    member = Member(kind, info.header_offset, info.compress_size, info.CRC)
                    self._add(name.replace("\\", "/"), member)

    def _index_tar(self, file: IO[bytes]) -> None:
        links = {}
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as opened:
            for info in opened:
                if opened.offset <= info.offset or info.size < 0:  # tarfile would go round for ever
                    raise tarfile.ReadError("a member has a negative size")
                if info.isfile():
                    kind = stores.UNSUPPORTED if info.issparse() else stores.IN_TAR
                    self._add(info.name, Member(kind, info.offset_data, info.size))
                elif info.islnk() or info.issym():
                    start = posixpath.dirname(info.name) if info.issym() else ""
                    links[info.name] = _normalized(posixpath.join(start, info.linkname))
            _check_end(file, opened.offset)
        for name, target in links.items():
            self._add(name, self.members.get(target, Member()))


def _normalized(name: str) -> str:
    return posixpath.normpath("/" + name).lstrip("/")


def _check_end(file: IO[bytes], end: int) -> None:
    """Raise ReadError unless just a tar's end marker and padding follow the byte offset `end`.

    `tarfile` silently takes truncation, damage or a run of zeros as the end of the archive.
    """
    file.seek(end)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it has no end mark")
    size = file.seek(0, 2)
    # Two empty blocks end a tar, and padding fills its last record, which `tar -b` may enlarge.
    record = max(tarfile.RECORDSIZE, min(size & -size, _LARGEST_RECORD))
    if size - end >= record + 2 * tarfile.BLOCKSIZE:
        raise tarfile.ReadError(f"its members end at byte {end:,} of {size:,}")


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """Return a folder's entries sorted by name, without hidden, system and backup files.

    `cat.bak/` is a backup only beside `cat/`. A DICOM file is omitted beside a PNG, JPEG or TIFF
    copy.
    """
    try:
        with os.scandir(folder) as listing:
            found = {e.name: e for e in listing if not is_junk(e.name, os.path.isdir(e))}
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}.") from None
    return [
        entry
        for name, entry in sorted(found.items())
        if not ((backup := _BACKUP.fullmatch(name)) and backup.group(1) in found)
        and not (name.endswith(".dcm") and any(name[:-3] + end in found for end in _CONVERTED))
    ]


def files_under(folder: str, above: frozenset[str] = frozenset()) -> Iterator[os.DirEntry[str]]:
    """Yield the files under `folder` at any depth, in the order of torchvision's ImageFolder.

    `above` holds the real paths of the enclosing folders, so that symbolic link loops are skipped.
    """
    real = os.path.realpath(folder)
    if real in above:
        return
    if len(above) > _DEEPEST:
        raise InputError(f"{folder} lies more than {_DEEPEST} folders deep. Move its images up.")
    listed = [(entry, os.path.isdir(entry)) for entry in entries(folder)]
    yield from (entry for entry, is_folder in listed if not is_folder)
    for entry, is_folder in listed:
        if is_folder:
            yield from files_under(entry.path, above | {real})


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

    @functools.cached_property
    def opened(self) -> DataPath:
        """A path that lists this zip or tar file as a folder, or `self` if it is not an archive."""
        if not self.is_archive:
            return self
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
        """Return whether the file `name` in this folder has an image's extension or first bytes."""
        if has_image_name(name):
            return True
        if filenames.is_note(posixpath.basename(name)) or not self.has_file(name):
            return False
        with contextlib.suppress(InputError), (self / name).open() as file:
            return starts_as_image(file.read(16))
        return False

    def file_names(self) -> Iterable[str]:
        """Return the paths from this folder of all its files, at any depth."""
        if self.archive:
            start = posixpath.join(self.inside, "")
            return [path[len(start) :] for path in self.archive.members if path.startswith(start)]
        start = os.path.join(self.path, "")
        return (entry.path[len(start) :] for entry in files_under(str(self)))

    def image_names(self) -> Iterator[str]:
        """Yield the paths from this folder of its images, at any depth."""
        return filter(self.is_image, self.file_names())

    def store(self, names: Names) -> EncodedStore:
        """Return a reader of the images at `names`, which are paths relative to this folder."""
        if not self.archive:
            return Files(self.path, names)
        store = ArchiveStore(self.inside)
        for name in (name.lstrip("/") for name in names):
            member = self.archive.member(posixpath.join(self.inside, name))
            store.add(name, self.archive.file, member)
        return store

    def glob(self, pattern: str) -> list[DataPath]:
        """Return the paths that match a glob of `*`, `?`, `[0-4]` and `{a,b}`, even in archives."""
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
                yield io.BytesIO(self.archive.member(self.inside).read(self.archive.file))
            elif os.path.exists(self.path) and not os.path.isfile(self.path):
                raise Unreadable("it is not a file")
            else:
                with self.path.open("rb") as file:
                    yield file
        except (OSError, Unreadable) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"{self} cannot be read: {reason}.") from None

    @contextlib.contextmanager
    def open_utf8(self) -> Iterator[tuple[IO[bytes], str]]:
        """Open a text file, and yield a binary stream of it in UTF-8 and its original encoding."""
        with self.open() as file:
            blocks = iter(lambda: file.read(2**20), b"")
            is_ascii = all(block.isascii() and b"\0" not in block for block in blocks)
            file.seek(0)
            if is_ascii and not self.encoding:  # A long list then need not fit in memory as text.
                yield file, "utf-8"
                return
            content, encoding = text.decode(file.read(), self, self.encoding, _NAME_THE_ENCODING)
        yield io.BytesIO(content.encode(errors="replace")), encoding

    @property
    def label_map(self) -> list[DataPath]:
        """A list of the label file beside this zip (`train_map.txt` for `train.zip`), or []."""
        is_zip = self.name.lower().endswith(".zip")
        return (self / "..").files(re.escape(self.stem) + r"_map\.txt") if is_zip else []


def describe(paths: Sequence[DataPath]) -> str:
    """Return the first path as text for a message, followed by `and N more` if there are others."""
    return str(paths[0]) + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
