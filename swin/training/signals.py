"""Turns signals into requests that the loop meets at its next update boundary."""

from __future__ import annotations

import contextlib
import signal
import threading
from typing import Any, Iterator, TypeVar

T = TypeVar("T")


class _Abandoned(BaseException):
    """Ends a wait for data. No handler of `Exception` on the way may take it."""


class Signals:
    def __init__(self) -> None:
        self.stop = 0  # the number of the signal that asked for it
        self.save = False
        self._is_waiting = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def next_unless_stopped(self, items: Iterator[T]) -> T | None:
        """None at their end, or as soon as a stop is asked for, however stuck the loader is."""
        try:
            try:
                self._is_waiting = True
                return None if self.stop else next(items, None)
            finally:
                self._is_waiting = False
        except _Abandoned:
            return None

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGUSR1:
            self.save = True
            return
        if number == signal.SIGINT and self.stop:
            raise KeyboardInterrupt
        self.stop = self.stop or number
        if self._is_waiting:
            self._is_waiting = False
            raise _Abandoned
