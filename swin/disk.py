"""Writing a file so that it is either whole or as it was."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from pathlib import Path
from typing import IO, Iterator

from swin.errors import InputError, RunError

PARTIAL = ".partial"


def write_failure(path: str | Path, error: OSError) -> Exception:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
        return RunError(
            f"{path} could not be written: {error.strerror}. What was saved before is intact. "
            "Free some space and run the same command again."
        )
    return InputError(f"{path} cannot be written: {error.strerror}. Choose a writable place.")


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_failure(path, error) from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete and on the disk."""
    make_folder(path.parent)
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        raise write_failure(path, error) from None
    except RuntimeError as error:  # torch.save hides a failed write behind its own complaint
        if isinstance(error.__context__, OSError):
            raise write_failure(path, error.__context__) from None
        raise
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def duplicate(source: Path, target: Path) -> None:
    """Without taking more space, where the file system has hard links."""
    make_folder(target.parent)
    try:
        os.link(source, target)
    except OSError:
        copy(source, target)


def copy(source: Path, target: Path) -> None:
    with source.open("rb") as original, replacing(target) as file:
        shutil.copyfileobj(original, file)


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # some network file systems refuse
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
