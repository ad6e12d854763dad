"""The command `swin compare`, which prints runs side by side."""

from __future__ import annotations

import argparse
import datetime
import os
from typing import Any, Mapping, Sequence

from swin import api
from swin.cli import output
from swin.utils import console
from swin.utils.text import printable


def run(args: argparse.Namespace) -> int:
    runs = api.compare_runs(args.runs)
    if args.json:
        output.write_json({"runs": runs})
    else:
        console.write(_table(runs))
    return 0


def _table(runs: Sequence[Mapping[str, Any]]) -> str:
    folders = [os.path.abspath(one["folder"]) for one in runs]
    parent = os.path.commonpath([os.path.dirname(folder) for folder in folders])
    names = [printable(os.path.relpath(folder, parent)) for folder in folders]
    scores = dict.fromkeys(name for one in runs for name in one["scores"])
    rows = [[name, *(_shown(one["scores"].get(name)) for one in runs)] for name in scores]
    rows.append(["best step", *(_shown(one["best_step"]) for one in runs)])
    rows.append(["steps", *(_shown(one["steps"]) for one in runs)])
    rows.append(["time", *(_duration(one["seconds"]) for one in runs)])
    rows += [[key, *(_shown(one["keys"][key]) for one in runs)] for key in runs[0]["keys"]]
    return output.table(["", *names], rows, text_columns=[0])


def _shown(value: Any) -> str:
    if value in (None, ""):
        return "-"
    return f"{value:.5g}" if isinstance(value, float) else printable(str(value))


def _duration(seconds: float | None) -> str:
    return "-" if seconds is None else str(datetime.timedelta(seconds=round(seconds)))
