"""The command `swin predict`, which prints each image's result."""

from __future__ import annotations

import argparse
import itertools
from pathlib import Path
from typing import Any, Mapping

from swin import api
from swin.cli import output
from swin.utils import console
from swin.utils.text import printable

_SHOWN_BESIDE_A_CSV = 3


def run(args: argparse.Namespace) -> int:
    shown = itertools.count()

    def show(result: Mapping[str, Any]) -> None:
        number = next(shown)
        if args.json:
            output.write_json(result)
        elif not args.csv or number < _SHOWN_BESIDE_A_CSV:
            console.write(_as_text(result))
        elif number == _SHOWN_BESIDE_A_CSV:
            console.write("The other images' results go only to the CSV.")

    api.predict_files(
        args.checkpoint,
        args.cfg,
        args.opts,
        typed=args.images,
        show=show,
        top_k=args.top_k,
        csv=Path(args.csv) if args.csv else None,
        wide=args.wide,
        heatmaps=Path(args.heatmaps) if args.heatmaps else None,
        masks=Path(args.masks) if args.masks else None,
        overwrite=args.overwrite,
        tta=args.tta,
        min_confidence=args.min_confidence,
    )
    return 0


def _as_text(result: Mapping[str, Any]) -> str:
    if "mask" in result:
        shares = sorted(result["values"].items(), key=lambda pair: -pair[1])
        lines = [f"  {share:7.2%}  {name}" for name, share in shares if share]
    elif "values" in result:
        lines = [f"  {value:10.5g}  {name}" for name, value in result["values"].items()]
    else:
        lines = [f"  {p['probability']:7.2%}  {p['label']}" for p in result["predictions"]]
    if not lines:
        lines = ["  no answer: its confidence is below --min-confidence"]
    elif "labels" in result:
        lines.append(f"  labels: {', '.join(result['labels']) or 'none'}")
    return "\n".join(map(printable, [result["path"], *lines]))
