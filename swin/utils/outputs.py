"""The one way in which a command writes a user's file."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Iterator, Sequence

from swin.errors import InputError
from swin.utils import disk, host

# Some outputs give themselves away by their first bytes. Others, such as a bare state dict or a
# submission, look like a user's own files, and are known by a hash that is noted in the cache.
_BEGINNINGS = {
    "table of predictions": rb"path,rank,label,probability\r\n",
    "report's table": rb"path,label,prediction,probability,correct\r\n",
    "report": rb"<!doctype html>.*default-src 'none'; img-src data:",
    "heat map": rb"\x89PNG",  # under a name that only we give
}
_RUN_FILES = re.compile(r"(last|best|before-\d+)\.pth(\.state)?")


@dataclass(frozen=True)
class Outputs:
    """A file replaces only an earlier output of its kind, or with `overwrite` any but an input."""

    inputs: Sequence[str | os.PathLike[str]] = ()  # files, or folders of them
    overwrite: bool = False

    def check(self, path: Path, kind: str) -> None:
        """Call it before the long work. It changes nothing."""
        if disk.is_stream(path):
            return
        target = Path(os.path.realpath(path))
        try:
            if target.is_dir():
                raise InputError(f"{path} is a folder; the {kind} needs a file's name.")
            if _belongs_to_a_run(target):
                raise InputError(
                    f"We never overwrite a run's checkpoint, as {path} is. Give another path."
                )
            if target.exists():
                self._check_replaceable(path, target, kind)
            tempfile.TemporaryFile(dir=next(p for p in target.parents if p.exists())).close()
        except OSError as error:
            raise disk.write_failure(path, error) from None

    @functools.cached_property
    def _input_inodes(self) -> set[tuple[int, int]]:
        paths = (os.path.expanduser(name) for name in self.inputs)
        return {_inode(path) for path in paths if os.path.exists(path)}

    def _check_replaceable(self, path: Path, target: Path, kind: str) -> None:
        is_ours = not target.stat().st_size or is_earlier_output(target, kind)
        # An earlier output may lie in an input folder. Anything else there is the user's data.
        places = [target] if is_ours else [target, *target.parents]
        if self._input_inodes.intersection(map(_inode, places)):
            raise InputError(f"We never overwrite an input, as {path} is. Give another path.")
        if not (is_ours or self.overwrite):
            raise InputError(
                f"{path} exists, and is no {kind} that swin wrote. Give another path, or pass "
                "--overwrite to replace it."
            )

    @contextlib.contextmanager
    def open(self, path: Path, kind: str) -> Iterator[IO[bytes]]:
        self.check(path, kind)
        with disk.replacing(path) as file:
            yield file
        if not (disk.is_stream(path) or _is_evident(path, kind)):
            with contextlib.suppress(OSError):  # then the next run asks for --overwrite
                note = _note_of(path, kind)
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()

    def write_text(self, path: Path, kind: str, text: str) -> None:
        with self.open(path, kind) as file:
            file.write(text.encode("utf-8", "backslashreplace"))


def _inode(path: str | Path) -> tuple[int, int]:
    found = os.stat(path)
    return found.st_dev, found.st_ino


def _beginning(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def _belongs_to_a_run(path: Path) -> bool:
    if _RUN_FILES.fullmatch(path.name) and any(
        (p / ".lock").exists() for p in list(path.parents)[:2]
    ):
        return True
    return path.exists() and re.match(rb"PK.*format_version", _beginning(path), re.S) is not None


def is_earlier_output(path: Path, kind: str) -> bool:
    if kind == "heat map" and not path.name.endswith(".heatmap.png"):
        return False
    return _is_evident(path, kind) or _note_of(path, kind).exists()


def _is_evident(path: Path, kind: str) -> bool:
    return kind in _BEGINNINGS and re.match(_BEGINNINGS[kind], _beginning(path), re.S) is not None


def _note_of(path: Path, kind: str) -> Path:
    digest = hashlib.sha256(kind.encode())
    with path.open("rb") as file:
        for block in iter(lambda: file.read(2**20), b""):
            digest.update(block)
    return host.cache_folder() / "outputs" / digest.hexdigest()[:32]
