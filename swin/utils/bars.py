"""Draw progress bars. They use no thread, as a forked loader worker could inherit its lock."""

from __future__ import annotations

import contextlib
import sys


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
