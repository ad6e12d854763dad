"""The command `swin eval`, which prints the scores."""

from __future__ import annotations

import argparse

from swin import api
from swin.cli import output


def run(args: argparse.Namespace) -> int:
    scores = api.evaluate(
        args.checkpoint,
        cfg=args.cfg,
        opts=args.opts,
        report=args.report,
        split=args.split,
        overwrite=args.overwrite,
        tta=args.tta,
    )
    if args.json:
        output.write_json(scores)
    return 0
