"""Write files atomically, so that a crash leaves either the old content or the new."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import secrets
import shutil
from pathlib import Path
from typing import IO, Iterator

from swin.errors import InputError, RunError

PARTIAL = ".partial"


def write_failure(path: str | Path, error: OSError) -> Exception:
    """Return the error for a failed write: RunError for a full or failing disk, else InputError."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
        return RunError(
            f"{path} could not be written: {error.strerror}. What was saved before is intact. "
            "Free some space and run the same command again."
        )
    return InputError(f"{path} cannot be written: {error.strerror}. Choose a writable path.")


def make_folder(path: Path, mode: int = 0o777) -> None:
    try:
        path.mkdir(mode, parents=True, exist_ok=True)
    except OSError as error:
        raise write_failure(path, error) from None


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device or a descriptor, and so cannot be renamed over."""
    if str(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/")):
        return True
    return os.path.exists(path) and not (path.is_file() or path.is_dir())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that atomically replaces `path`, keeping its mode, when the block succeeds."""
    try:
        with _streamed(path) if is_stream(path) else _renamed_over(path) as file:
            yield file
    except OSError as error:
        raise write_failure(path, error) from None
    except RuntimeError as error:  # torch.save wraps a failed write in its own error
        if isinstance(error.__context__, OSError):
            raise write_failure(path, error.__context__) from None
        raise


@contextlib.contextmanager
def _streamed(path: Path) -> Iterator[IO[bytes]]:
    """Yield a seekable buffer, then append it to the stream, so that a shell's `>>` works."""
    content = io.BytesIO()
    yield content
    with path.open("ab") as file:
        file.write(content.getvalue())


@contextlib.contextmanager
def _renamed_over(path: Path) -> Iterator[IO[bytes]]:
    target = Path(os.path.realpath(path))
    make_folder(target.parent)
    partial = _partial_path(target)
    try:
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


def _partial_path(path: Path) -> Path:
    """Return a temporary name beside `path` that no other job has, of at most 255 bytes."""
    return path.with_name(f".{path.name[-50:]}.{secrets.token_hex(6)}{PARTIAL}")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def duplicate(source: Path, target: Path) -> None:
    """Hard-link `source` to `target`, or copy it where the file system has no hard links."""
    make_folder(target.parent)
    partial = _partial_path(target)
    try:
        os.link(source, partial)
        partial.replace(target)
        partial.unlink(missing_ok=True)  # which remains if `target` already was that file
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
