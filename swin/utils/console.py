"""Prints the log and progress bars. The bars use no thread, whose lock a worker could inherit."""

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
    """Print the `swin` logger's records within the block, at its own level or else at INFO."""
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


def open_bar(steps: int) -> _TerminalBar | _NotebookBar | None:
    """Return a progress bar for a notebook or a terminal, or None if the output is a pipe."""
    if hasattr(sys.stdout, "parent_header"):  # a Jupyter kernel's stream
        return _NotebookBar(steps)
    return _TerminalBar(steps) if sys.stdout and sys.stdout.isatty() else None


class _TerminalBar:
    def __init__(self, steps: int) -> None:
        from rich import progress

        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(bar_width=None),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.fields[status]}"),
            auto_refresh=False,
            transient=True,
        )
        self._task = self._bar.add_task("starting", total=steps, status="")
        self._bar.start()

    def update(self, title: str, step: int, status: str) -> None:
        with contextlib.suppress(OSError):  # the terminal was closed
            self._bar.update(
                self._task, completed=step, description=title, status=status, refresh=True
            )

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._bar.stop()


class _NotebookBar:
    """A progress bar that updates one Jupyter output in place, without needing ipywidgets."""

    def __init__(self, steps: int) -> None:
        from IPython.display import display

        self._steps = steps
        self._output = display({"text/plain": "starting"}, raw=True, display_id=True)

    def update(self, title: str, step: int, status: str) -> None:
        bar = f'<progress value="{step}" max="{self._steps}"></progress>'
        forms = {
            "text/plain": f"{title}  {status}",
            "text/html": f"<pre>{title} {bar} {status}</pre>",
        }
        self._output.update(forms, raw=True)

    def close(self) -> None:
        """Leave the bar on display with its last figures."""
