"""Indexes the members of a zip or tar file."""

from __future__ import annotations

import contextlib
import functools
import posixpath
import tarfile
import zipfile
from pathlib import Path
from typing import IO

from swin.data.io import stores
from swin.data.io.filenames import is_junk
from swin.data.io.stores import Container, Member
from swin.errors import InputError

_ZIP_KINDS = {zipfile.ZIP_STORED: stores.STORED, zipfile.ZIP_DEFLATED: stores.DEFLATED}
_ENCRYPTED, _UTF8 = 0x1, 0x800  # a zip member's flags
_LARGEST_RECORD = 2**20
_DEEPEST = 100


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

    def _add(self, name: str, member: Member) -> None:
        path = _plain(name)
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
                    links[info.name] = _plain(posixpath.join(start, info.linkname))
            _check_end(file, opened.offset)
        for name, target in links.items():
            self._add(name, self.members.get(target, Member()))


def _plain(name: str) -> str:
    return posixpath.normpath("/" + name).lstrip("/")


def _check_end(file: IO[bytes], end: int) -> None:
    """Refuse a tar that is cut, damaged or ends in zeros, all of which tarfile takes as its end."""
    file.seek(end)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it has no end mark")
    size = file.seek(0, 2)
    # Two empty blocks end a tar, and padding fills its last record, which `tar -b` may enlarge.
    record = max(tarfile.RECORDSIZE, min(size & -size, _LARGEST_RECORD))
    if size - end >= record + 2 * tarfile.BLOCKSIZE:
        raise tarfile.ReadError(f"its members end at byte {end:,} of {size:,}")
