"""Write the log to a run's `train.log`."""

from __future__ import annotations

import contextlib
import logging
from pathlib import Path
from typing import Iterator, TextIO

from swin.utils import disk
from swin.utils.text import printable_lines


class LogFile(logging.Handler):
    """A log handler that buffers until `open`, so that a refused command writes no file."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(
            logging.Formatter("%(asctime)s %(prefix)s%(message)s", "%Y-%m-%d %H:%M:%S")
        )
        self._held: list[str] = []
        self._file: TextIO | None = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[LogFile]:
        """Attach this handler to the `swin` logger for the block, and log an error that ends it."""
        logger = logging.getLogger("swin")
        logger.addHandler(self)
        try:
            yield self
        except Exception as error:
            self.emit(logging.makeLogRecord({"msg": f"Failed: {error}"}))
            raise
        finally:
            logger.removeHandler(self)
            with contextlib.suppress(OSError):
                if self._file:
                    self._file.close()

    def open(self, path: Path) -> None:
        try:
            self._file = path.open("a", encoding="utf-8")
        except OSError as error:
            raise disk.write_failure(path, error) from None

    def emit(self, record: logging.LogRecord) -> None:
        record.prefix = "warning: " if record.levelno == logging.WARNING else ""
        self._held.append(printable_lines(self.format(record)) + "\n")
        if self._file:
            with contextlib.suppress(OSError):  # the next save reports a full disk
                self._file.writelines(self._held)
                self._file.flush()
            self._held.clear()
