"""`swin embed`"""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path

from swin import api
from swin.commands.predict_files import embed_files


def run(args: argparse.Namespace) -> int:
    with contextlib.closing(api.load_predictor(args.checkpoint, args.cfg, args.opts)) as predictor:
        embed_files(predictor, args.images, Path(args.out), args.overwrite)
    return 0
