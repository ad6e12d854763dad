"""Print the log to standard output, and warnings to standard error."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from typing import Iterator

from swin.utils.text import printable_lines


def is_main_rank() -> bool:
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"


class Console(logging.Handler):
    """A log handler that prints each record, and stores a failed write instead of raising it."""

    all_to_stderr = False  # set when standard output is reserved for JSON
    failure: OSError | None = None

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        text = ("warning: " if is_warning else "") + record.getMessage()
        # A closed terminal or pipe must not end a run that has its own log.
        try:
            write(text, to_stderr=is_warning or self.all_to_stderr)
        except OSError as error:
            self.failure = error


@contextlib.contextmanager
def logging_to_console() -> Iterator[Console]:
    """Print the `swin` logger's records, at the level that the caller set on it or else INFO."""
    logger = logging.getLogger("swin")
    if outer := [handler for handler in logger.handlers if isinstance(handler, Console)]:
        yield outer[0]
        return
    handler = Console(logger.level or logging.INFO)
    old_level = logger.level
    old_propagate = logger.propagate
    logger.setLevel(logging.DEBUG if is_main_rank() else logging.CRITICAL)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield handler
    finally:
        logger.removeHandler(handler)
        logger.setLevel(old_level)
        logger.propagate = old_propagate


def write(text: str, to_stderr: bool = False) -> None:
    """Print text, escaping control characters and any that the stream cannot encode."""
    stream = sys.stderr if to_stderr else sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    text = printable_lines(text).encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        error.filename = "standard error" if to_stderr else "standard output"
        raise
