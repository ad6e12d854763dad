"""`swin export`."""

from __future__ import annotations

import logging
from pathlib import Path

from swin.builders.pixels import build_preprocessing
from swin.builders.trained import Trained
from swin.config import as_plain
from swin.errors import InputError, some_of
from swin.inference import export as formats

log = logging.getLogger(__name__)

_FORMATS = ("official", "timm", "torchvision", "hf", "onnx")


def export(trained: Trained, layout: str, out: Path) -> None:
    if layout not in _FORMATS:
        raise InputError(f"The format is {layout!r}; it must be one of {', '.join(_FORMATS)}.")
    source = Path(trained.weights.name).expanduser()
    if out.exists() and source.exists() and out.samefile(source):
        raise InputError(f"--out is {out}, which would overwrite --checkpoint. Give another path.")
    model, preprocessing = trained.model(), build_preprocessing(trained.cfg)
    formats.export(
        formats.Exported(model, model.classes, preprocessing, as_plain(trained.cfg)), layout, out
    )
    log.info(f"Wrote {out} in the {layout} format.")
    if layout in ("timm", "torchvision") or out.suffix == ".safetensors":
        log.warning(
            f"{out} is a bare state dict, without class names or preprocessing. The head's order "
            f"is {some_of(model.classes)}. The hf and onnx formats keep both."
        )
