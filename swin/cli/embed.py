"""The command `swin embed`, which writes a file of embeddings."""

from __future__ import annotations

import argparse
from pathlib import Path

from swin import api


def run(args: argparse.Namespace) -> int:
    options = {"typed": args.images, "out": Path(args.out), "overwrite": args.overwrite}
    api.embed_files(args.checkpoint, args.cfg, args.opts, **options)
    return 0
