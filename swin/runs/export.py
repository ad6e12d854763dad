"""`swin export`."""

from __future__ import annotations

import logging
from pathlib import Path

from swin.builders.pixels import build_preprocessing
from swin.builders.trained import Trained
from swin.config import as_plain
from swin.errors import InputError, some_of
from swin.inference import export as formats
from swin.outputs import Outputs
from swin.weights.descriptions import PROBLEM_TYPES

log = logging.getLogger(__name__)

_FORMATS = ("official", "timm", "torchvision", "hf", "onnx")


def export(trained: Trained, layout: str, out: Path, overwrite: bool) -> None:
    if layout not in _FORMATS:
        raise InputError(f"The format is {layout!r}; it must be one of {', '.join(_FORMATS)}.")
    if trained.cfg.MODEL.TASK == "simmim":
        raise InputError(
            f"{trained.weights.name} is pre-trained and has no classifier to export. Train from "
            "it first, with --cfg finetune --pretrained."
        )
    outputs = Outputs(trained.inputs, overwrite)
    formats.check_destination(layout, out, outputs)
    model, preprocessing = trained.standalone_model(), build_preprocessing(trained.cfg)
    task = {}
    if trained.cfg.MODEL.TASK in PROBLEM_TYPES:
        task["problem_type"] = PROBLEM_TYPES[trained.cfg.MODEL.TASK]
    if "thresholds" in trained.weights.objective:
        task["thresholds"] = trained.weights.objective["thresholds"]
    source = formats.Exported(model, model.classes, preprocessing, as_plain(trained.cfg), task)
    formats.export(source, layout, out, outputs)
    log.info(f"Wrote {out} in the {layout} format.")
    if layout in ("timm", "torchvision") or out.suffix == ".safetensors":
        log.warning(
            f"{out} is a bare state dict, without class names or preprocessing. The head's order "
            f"is {some_of(model.classes)}. The hf and onnx formats keep both."
        )
