"""`swin predict`"""

from __future__ import annotations

import argparse
import contextlib
import logging
from pathlib import Path
from typing import Any, Mapping

from swin import api, console, disk
from swin.cli import output
from swin.errors import InputError, counted, some_of
from swin.inference.report import as_csv
from swin.text import printable

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    heatmaps, count = Path(args.heatmaps) if args.heatmaps else None, 0
    with contextlib.ExitStack() as stack:
        predictor = api.load_predictor(args.checkpoint, args.cfg, args.opts)
        stack.callback(predictor.close)
        sheet = stack.enter_context(disk.replacing(Path(args.csv))) if args.csv else None
        results = predictor.stream(args.images, args.top_k, skip_unreadable=True, heatmaps=heatmaps)
        for result in stack.enter_context(contextlib.closing(results)):
            if args.json:
                output.write_json(result)
            else:
                console.write(_as_text(result))
            if sheet:
                sheet.write(as_csv(_as_rows(result)[1 if count else 0 :]).encode())
            count += 1
        if not count:
            raise InputError(f"There is no readable image in {some_of(args.images)}.")
    if written := [path for path in (args.csv, args.heatmaps) if path]:
        log.info(f"Wrote {' and '.join(written)} for {counted(count, 'image')}.")
    return 0


def _as_text(result: Mapping[str, Any]) -> str:
    if "values" in result:
        lines = [f"  {value:10.5g}  {name}" for name, value in result["values"].items()]
    else:
        lines = [f"  {p['probability']:7.2%}  {p['label']}" for p in result["predictions"]]
    return "\n".join(map(printable, [result["path"], *lines]))


def _as_rows(result: Mapping[str, Any]) -> list[list[Any]]:
    """The header, and the image's rows."""
    if "values" in result:
        return [["path", *result["values"]], [result["path"], *result["values"].values()]]
    rows = [
        [result["path"], rank, best["label"], f"{best['probability']:.6f}"]
        for rank, best in enumerate(result["predictions"], 1)
    ]
    return [["path", "rank", "label", "probability"], *rows]
