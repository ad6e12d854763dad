"""Format what commands print besides the log: JSON, tables and suggested commands."""

from __future__ import annotations

import json
import math
import os
import shlex
import sys
from typing import Any, Sequence

from rich import box
from rich.console import Console as RichConsole
from rich.table import Table

from swin.utils.console import is_main_rank, write


def write_json(value: Any) -> None:
    """Print the value as one line of JSON, on the main rank only."""
    if is_main_rank():
        write(json.dumps(_finite(value)))


def _finite(value: Any) -> Any:
    """Replace inf and NaN with None at any depth, as JSON has neither."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], text_columns: Sequence[int]
) -> str:
    """Format a table as plain text. All columns but `text_columns` are aligned to the right."""
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, heading in enumerate(headings):
        drawn.add_column(heading, justify="left" if column in text_columns else "right")
    for row in rows:
        drawn.add_row(*row)
    # A narrower screen would cut the cells short.
    screen = RichConsole(width=100_000, color_system=None, markup=False)
    text = "".join(segment.text for segment in screen.render(drawn))
    return "\n".join(line.rstrip() for line in text.splitlines())


def command(name: str, *arguments: object) -> str:
    """Format a command for the user to run next, launched the way that this one was."""
    started = os.path.basename(sys.argv[0])
    python = _shortest(sys.executable)
    if started in ("train.py", "eval.py") and name in ("train", "eval"):
        words = [python, _shortest(os.path.join(os.path.dirname(sys.argv[0]), f"{name}.py"))]
    else:
        words = [program("swin"), name] if started == "swin" else [python, "-m", "swin", name]
    return shlex.join([*words, *map(str, arguments)])


def program(name: str) -> str:
    """Return the shortest way to call a program that is installed beside this Python."""
    beside = os.path.join(os.path.dirname(sys.executable), name)
    return _shortest(beside) if os.path.exists(beside) else name


def _shortest(path: str) -> str:
    folder, name = os.path.split(os.path.abspath(path))
    if folder in os.get_exec_path()[:1]:
        return name
    return min(os.path.abspath(path), os.path.relpath(path), key=len)
