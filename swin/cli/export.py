"""`swin export`"""

from __future__ import annotations

import argparse
import logging
from pathlib import Path

from swin.build.data import build_preprocessing
from swin.build.trained import open_trained
from swin.config import as_plain
from swin.errors import InputError, some_of
from swin.inference.export import Exported, export

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    out, source = Path(args.out).expanduser(), Path(args.checkpoint).expanduser()
    if out.exists() and source.exists() and out.samefile(source):
        raise InputError(f"--out is {out}, which would overwrite --checkpoint. Give another path.")
    trained = open_trained(args.checkpoint, args.cfg, args.opts)
    preprocessing = build_preprocessing(trained.cfg)
    export(
        Exported(trained.model(), trained.class_names(), preprocessing, as_plain(trained.cfg)),
        args.format,
        out,
    )
    log.info(f"Wrote {out} in the {args.format} format.")
    if args.format in ("timm", "torchvision") or out.suffix == ".safetensors":
        log.warning(
            f"{out} is a bare state dict, without class names or preprocessing. The head's order "
            f"is {some_of(trained.class_names())}. The hf and onnx formats keep both."
        )
    return 0
