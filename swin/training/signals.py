"""Turns signals into requests that the loop meets at its next update boundary."""

from __future__ import annotations

import contextlib
import signal
import threading
from typing import Any, Iterator


class Signals:
    def __init__(self) -> None:
        self.stop = 0  # the number of the signal that asked for it
        self.save = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1) if is_main else ()
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGUSR1:
            self.save = True
        elif number == signal.SIGINT and self.stop:
            raise KeyboardInterrupt
        else:
            self.stop = self.stop or number
