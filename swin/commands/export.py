"""Runs `swin export`, which writes a checkpoint's model for another library."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Iterator

import numpy as np
import torch

from swin.builders.pixels import build_preprocessing
from swin.config import as_plain, origin_of
from swin.config.load import COMMAND_LINE
from swin.config.read import architecture
from swin.data.errors import Unreadable
from swin.data.split import Split
from swin.data.target_kind import TargetKind
from swin.data.transforms.normalize import Normalize
from swin.data.transforms.preprocess import Preprocessing
from swin.errors import InputError, some_of
from swin.formats import export as formats
from swin.formats.descriptions import PROBLEM_TYPES
from swin.formats.onnx import onnx_graph, outputs_of, quantized
from swin.model import SwinTransformer, stock
from swin.model.borrowing import borrowed
from swin.model.changes import why_not_stock
from swin.resolve.checkpoint import LoadedCheckpoint
from swin.resolve.data import evaluation_data
from swin.resolve.data_spec import data_path, trained_on
from swin.resolve.history import history_of
from swin.utils.outputs import Outputs

log = logging.getLogger(__name__)

_FORMATS = ("official", "timm", "torchvision", "hf", "onnx")
_COMPARED_IMAGES = 500


def export(trained: LoadedCheckpoint, layout: str, out: Path, overwrite: bool, int8: bool) -> None:
    if layout not in _FORMATS:
        raise InputError(f"The format is {layout!r}; it must be one of {', '.join(_FORMATS)}.")
    if int8 and layout != "onnx":
        raise InputError(f"--int8 is for --format onnx; the format is {layout}.")
    arch = architecture(trained.cfg)
    if arch.head.per_pixel and (int8 or layout not in ("hf", "onnx")):
        raise InputError(
            f"MODEL.TASK {trained.cfg.MODEL.TASK} exports as hf or onnx, and without --int8; the "
            f"format is {layout}."
        )
    if not (arch.has_linear_head or arch.head.per_pixel):
        raise InputError(
            f"{trained.weights.name} was trained for {trained.cfg.MODEL.TASK}, and has no "
            "classifier to export. Train from it first, with --cfg finetune --pretrained."
        )
    outputs = Outputs(trained.inputs, overwrite)
    formats.check_destination(layout, out, outputs)
    with borrowed(trained.module):
        model = trained.standalone_model()
        if layout != "onnx":
            _check_stock(trained, layout)
        _write(trained, model, layout, out, outputs, int8)


def _check_stock(trained: LoadedCheckpoint, layout: str) -> None:
    """Refuse to export only the weights of a model whose code is changed."""
    reason = trained.module is not None and why_not_stock(trained.module)
    if reason := reason or next(stock.changed_everywhere(), None):
        raise InputError(
            f"The {layout} format holds only a stock Swin's weights, and in this one {reason}. "
            "Use the onnx format, or undo the change; an adapter can be merged into its layers."
        )


def _write(
    trained: LoadedCheckpoint,
    model: SwinTransformer,
    layout: str,
    out: Path,
    outputs: Outputs,
    int8: bool,
) -> None:
    preprocessing = build_preprocessing(trained.cfg)
    task = {}
    if trained.cfg.MODEL.TASK in PROBLEM_TYPES:
        task["problem_type"] = PROBLEM_TYPES[trained.cfg.MODEL.TASK]
    if "thresholds" in trained.weights.objective:
        task["thresholds"] = trained.weights.objective["thresholds"]
    config = as_plain(trained.cfg)
    history = history_of(trained.weights.checkpoint, trained.objective())
    source = formats.Exported(model, model.classes, preprocessing, config, task, history)
    as_folder = formats.names_a_folder(layout, out)
    if int8:
        _export_int8(trained, source, out, outputs)
    else:
        formats.export(source, layout, out, outputs, as_folder)
    log.info(f"Wrote {out} in the {layout} format.")
    if not as_folder and (layout in ("timm", "torchvision") or out.suffix == ".safetensors"):
        log.warning(
            f"{out} is a bare state dict, without class names or preprocessing. The head's order "
            f"is {some_of(model.classes)}, and an image is to be {preprocessing.describe()}. "
            "The hf and onnx formats keep both, as does timm with a folder as --out."
        )


def _export_int8(
    trained: LoadedCheckpoint, source: formats.Exported, out: Path, outputs: Outputs
) -> None:
    split = _images_to_compare_on(trained)
    original = onnx_graph(source.model, source.classes, source.preprocessing, source.task)
    content = quantized(original)
    if split is None:
        log.warning("The int8 model was compared with the original on no image; add --data-path.")
    else:
        pair = outputs_of([original, content], _model_inputs(split, source.preprocessing))
        log.info(f"On {pair.shape[1]:,} images of {split.source}, {_agreement(trained, pair)}.")
    with outputs.open(out, "onnx export") as file:
        file.write(content)


def _images_to_compare_on(trained: LoadedCheckpoint) -> Split | None:
    """Return the given images, or else the run's validation split if it is still there."""
    cfg = trained.cfg
    checkpoint = trained.weights.checkpoint
    if not (cfg.DATA.DATA_PATH or cfg.DATA.DATASET == "fashion_mnist"):
        return None
    try:
        # A hold-out is found again by its labels, read as training read them. Others need none.
        is_its_data = trained_on(checkpoint, data_path(cfg))
        targets = trained.training_targets if is_its_data else TargetKind.NONE
        return evaluation_data(cfg, checkpoint, targets=targets)
    except InputError as error:
        if origin_of(cfg, "DATA.DATA_PATH") == COMMAND_LINE:
            raise
        log.warning(str(error))
        return None


def _model_inputs(split: Split, preprocessing: Preprocessing) -> Iterator[torch.Tensor]:
    normalize = Normalize(preprocessing.mean, preprocessing.std)
    found = False
    for index in np.linspace(0, len(split) - 1, min(len(split), _COMPARED_IMAGES), dtype=int):
        try:
            yield normalize(preprocessing.load(split.store, split.row(index))[None])[0]
            found = True
        except Unreadable as reason:
            log.warning(f"Skipping {split.location(index)!r}: {reason}.")
    if not found:
        raise InputError(f"None of the images tried in {split.source} can be read.")


def _agreement(trained: LoadedCheckpoint, pair: np.ndarray) -> str:
    objective = trained.objective()
    if objective.targets == TargetKind.NUMBERS:
        distance = np.abs(pair[0] - pair[1]).mean()
        return f"the int8 model lies {distance:.3g} from the original on average"
    before, after = ([objective.as_row(row)[0] for row in side] for side in torch.from_numpy(pair))
    same = np.mean([a == b for a, b in zip(before, after)])
    return f"the int8 model gives the original's answer for {same:.1%}"
