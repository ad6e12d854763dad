"""Writing a file so that it is either whole or as it was."""

from __future__ import annotations

import contextlib
import errno
import io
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


def is_stream(path: Path) -> bool:
    """A pipe or a device, or a name for an open descriptor, which cannot be renamed over."""
    if str(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/")):
        return True
    return os.path.exists(path) and not (path.is_file() or path.is_dir())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place and the mode of `path` once it is complete and on the disk."""
    try:
        with _streamed(path) if is_stream(path) else _renamed_over(path) as file:
            yield file
    except OSError as error:
        raise write_failure(path, error) from None
    except RuntimeError as error:  # torch.save hides a failed write behind its own complaint
        if isinstance(error.__context__, OSError):
            raise write_failure(path, error.__context__) from None
        raise


@contextlib.contextmanager
def _streamed(path: Path) -> Iterator[IO[bytes]]:
    """Through memory, as a writer may seek. It appends, so that a shell's `>>` holds."""
    content = io.BytesIO()
    yield content
    with path.open("ab") as file:
        file.write(content.getvalue())


@contextlib.contextmanager
def _renamed_over(path: Path) -> Iterator[IO[bytes]]:
    target = Path(os.path.realpath(path))
    make_folder(target.parent)
    partial = _partial(target)
    try:
        partial.unlink(missing_ok=True)  # a kill may have left a link to another file there
        with partial.open("wb") as file:
            if target.exists():
                with contextlib.suppress(PermissionError):  # some file systems have no modes
                    shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
        _sync_folder(target.parent)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name[-50:]}{PARTIAL}")  # a name may have only 255 bytes


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def duplicate(source: Path, target: Path) -> None:
    """Without taking more space, where the file system has hard links."""
    make_folder(target.parent)
    try:
        os.link(source, _partial(target))
        _partial(target).replace(target)
        _sync_folder(target.parent)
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
