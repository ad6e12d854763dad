"""The command `swin export`, which writes a model for another library."""

from __future__ import annotations

import argparse

from swin import api


def run(args: argparse.Namespace) -> int:
    api.export(
        args.checkpoint,
        args.format,
        args.out,
        cfg=args.cfg,
        opts=args.opts,
        overwrite=args.overwrite,
        int8=args.int8,
    )
    return 0
