"""Write a command's output files without overwriting the user's files by accident.

To recognize an output later, we leave an empty marker in the cache, named by the output's hash.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Iterator, Sequence

from swin.errors import InputError
from swin.utils import disk, host

_RUN_FILES = re.compile(r"(last|best|before-\d+)\.pth(\.state)?")


@dataclass(frozen=True)
class Outputs:
    """A writer that guards a command's output files against accidental overwriting.

    A file may replace an earlier output of the same kind. With `overwrite` it may replace any file
    but an input, a run's checkpoint or another output of the same command.
    """

    inputs: Sequence[str | os.PathLike[str]] = ()  # files, or folders of them
    overwrite: bool = False
    _written: set[tuple[int, int]] = field(default_factory=set)  # the inodes of the files so far

    def check(self, path: Path, kind: str) -> None:
        """Raise if `path` may not be written as an output. Nothing is written, so call it early.

        `kind` says what the output is; an earlier output of the same kind may be replaced.
        """
        if disk.is_stream(path):
            return
        target = Path(os.path.realpath(path))
        try:
            if target.is_dir():
                raise InputError(f"{path} is a folder; the {kind} needs a file's name.")
            if _belongs_to_a_run(target):
                raise InputError(
                    f"{path} is a training run's checkpoint, which is never overwritten. "
                    "Give another path."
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
        if _inode(target) in self._written:
            raise InputError(
                f"Two outputs of this command would both be {path}. Rename an image, or give the "
                "outputs different paths."
            )
        is_ours = not target.stat().st_size or is_earlier_output(target, kind)
        # An earlier output may lie in an input folder. Anything else there is the user's data.
        paths = [target] if is_ours else [target, *target.parents]
        if self._input_inodes.intersection(map(_inode, paths)):
            raise InputError(f"{path} is an input of this command. Give another path.")
        if not (is_ours or self.overwrite):
            raise InputError(
                f"{path} exists, and swin has no record of writing it as its {kind}. "
                "Give another path, or pass --overwrite to replace it."
            )

    @contextlib.contextmanager
    def open(self, path: Path, kind: str) -> Iterator[IO[bytes]]:
        """Yield a file that atomically replaces `path`, after checking that it may be replaced.

        The content's hash is recorded with `kind`, the type of output, so a later run may replace
        it.
        """
        self.check(path, kind)
        is_file = not disk.is_stream(path)
        with disk.replacing(path) as file:
            yield file
            if is_file:  # The marker comes first, so that a kill leaves no output without one.
                file.flush()
                with contextlib.suppress(OSError):  # Without it, the next run needs --overwrite.
                    marker = _marker_path(Path(file.name), kind)
                    marker.parent.mkdir(0o700, parents=True, exist_ok=True)
                    marker.touch()
        if is_file:
            self._written.add(_inode(path))

    def write_text(self, path: Path, kind: str, text: str) -> None:
        with self.open(path, kind) as file:
            file.write(text.encode("utf-8", "backslashreplace"))


def _inode(path: str | Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _belongs_to_a_run(path: Path) -> bool:
    """Return whether `path` names a checkpoint in a run's folder, or holds a copy of one."""
    if _RUN_FILES.fullmatch(path.name) and any(
        (p / ".lock").exists() for p in list(path.parents)[:2]
    ):
        return True
    if not path.exists():
        return False
    with path.open("rb") as file:  # `format_version` is the first key of a run's checkpoint.
        return re.match(rb"PK.*format_version", file.read(512), re.S) is not None


def is_earlier_output(path: Path, kind: str) -> bool:
    """Return whether swin wrote this exact content, on this machine, as an output of this kind."""
    return _marker_path(path, kind).exists()


def _marker_path(path: Path, kind: str) -> Path:
    digest = hashlib.sha256(kind.encode())
    with path.open("rb") as file:
        for block in iter(lambda: file.read(2**20), b""):
            digest.update(block)
    return host.cache_folder() / "outputs" / digest.hexdigest()[:32]
