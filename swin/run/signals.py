"""Turns signals into requests that the training loop handles between updates."""

from __future__ import annotations

import contextlib
import signal
import threading
from typing import Any, Iterator, TypeVar

T = TypeVar("T")


class _WaitInterrupted(BaseException):
    """A stop interrupted a wait for data. No `except Exception` may catch this."""


class Signals:
    """The pending requests from signals: SIGUSR1 asks to save; SIGINT, SIGTERM, SIGHUP to stop."""

    def __init__(self) -> None:
        self.stop = 0  # the number of the signal that asked to stop, or 0
        self.save = False
        self._is_waiting = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Install the signal handlers for the block, if this is the main thread."""
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, it stays ignored.
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def next_unless_stopped(self, items: Iterator[T]) -> T | None:
        """Return the next item, or None at the end or on a stop, even if the loader is stuck."""
        try:
            try:
                self._is_waiting = True
                return None if self.stop else next(items, None)
            finally:
                self._is_waiting = False
        except _WaitInterrupted:
            return None

    def _handle(self, number: int, frame: Any) -> None:
        if number == signal.SIGUSR1:
            self.save = True
            return
        if number == signal.SIGINT and self.stop:
            raise KeyboardInterrupt
        self.stop = self.stop or number
        if self._is_waiting:
            self._is_waiting = False
            raise _WaitInterrupted
