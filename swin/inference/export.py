"""Runs `swin export`, which writes a model for another library, with its history but no paths."""

from __future__ import annotations

import logging
import os
import re
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any, Iterator, Mapping

import numpy as np
import torch

from swin.config import needs, nest, stored_values
from swin.config.keys import KEYS, Scope
from swin.data.spec import TargetKind
from swin.data.split import Split
from swin.data.transforms.preprocess import Preprocessing
from swin.errors import InputError, Unreadable, some_of
from swin.formats import FORMATS
from swin.formats.base import Destination, Exported, Format, History, needs_of
from swin.formats.files import FILE_ENDINGS, without_secrets
from swin.formats.hf import PROBLEM_TYPES
from swin.formats.onnx import Graph, onnx_graph, quantized
from swin.formats.timm import as_timm_model
from swin.formats.upernet import MASK_KEYS
from swin.model import SwinTransformer
from swin.model.architecture import SHIPPED, Architecture
from swin.model.changes import describe_modification, temporarily_loaded
from swin.objectives.base import Objective
from swin.run.resolve.checkpoint import LoadedCheckpoint
from swin.run.resolve.data import evaluation_data
from swin.run.resolve.data_spec import data_path, trained_on
from swin.run.resolve.fingerprints import fill_with_noise, noise
from swin.utils import compat
from swin.utils.outputs import Outputs
from swin.utils.seeding import keeping_random_state

log = logging.getLogger(__name__)


WRITABLE = {name: format for name, format in sorted(FORMATS.items()) if format.write}
_COMPARED_IMAGES = 500

# The sizes of the model on which our source code is tested before an export
_TINY = Architecture(
    img_size=(48, 48),
    num_classes=4,
    embed_dim=8,
    depths=(2, 2),
    num_heads=(2, 2),
    window_size=4,
    head_channels=8,
)
# timm has neither of these kinds, so these are the outputs of our unmodified code.
_SWIN_MLP_OUTPUTS = [-2.5567573, -0.55384443, -1.6943617, -1.2374331]
_DENSE_HEAD_OUTPUTS = [2.2267168, -27.596518, 14.950434, -1.2767084]


def export(
    trained: LoadedCheckpoint,
    name: str,
    out: Path,
    overwrite: bool,
    int8: bool,
    end_to_end: bool = False,
) -> None:
    """Write a model to `out` in the format `name`, unless its outputs would change there."""
    if name not in WRITABLE:
        raise InputError(f"The format is {name!r}; it must be one of {', '.join(WRITABLE)}.")
    format = WRITABLE[name]
    arch, task = trained.cfg.arch, trained.cfg.model.task
    if not (arch.has_linear_head or arch.head.classifiers):
        raise InputError(
            f"{trained.weights.name} was trained for {task}, and has no classifier to export. "
            "Train from it first, with --cfg finetune --pretrained."
        )
    # Any other head's outputs mean nothing without its task's postprocessing.
    is_whole = end_to_end or not (arch.has_linear_head or arch.head.per_pixel)
    preprocessing = trained.cfg.preprocessing
    if is_whole and (preprocessing.full_depth or preprocessing.bands):
        raise InputError(
            "An end-to-end graph takes 8-bit pixels, and this model has DATA.PIXEL_RANGE, "
            "DATA.BANDS or more than four bands."
        )
    if is_whole and preprocessing.whole == "crop":
        raise InputError(
            "--end-to-end needs a model input of one size. Set TEST.SLIDING_WINDOW True, or "
            "DATA.RESIZE squash or pad."
        )
    destination = Destination(out, format, Outputs(trained.inputs, overwrite))
    destination.check()
    with temporarily_loaded(trained.module):
        source = _with_metadata(trained)
        holds_only_weights = "custom_model" not in format.offers
        wanted = _export_needs(arch, task, int8)
        if is_whole:
            wanted["end_to_end"] = "--end-to-end" if end_to_end else f"MODEL.TASK {task}"
            source = replace(
                source, objective=trained.objective(), task={**source.task, "task": task}
            )
        change = holds_only_weights and trained.module and describe_modification(trained.module)
        if change:
            wanted["custom_model"] = f"Custom code ({change}; merge any adapter first)"
        _check_offers(format, wanted)
        if differences := list(format.differences(arch)):
            raise InputError(
                f"{format.library} would compute other outputs from these weights: "
                f"{'; '.join(differences)}. Use --format onnx."
            )
        if holds_only_weights and _source_is_modified(arch):
            raise InputError(
                f"The {name} format holds only weights, and swin's model code is edited or patched "
                "so that it no longer computes a standard Swin. Use --format onnx, or undo that."
            )
        if int8:
            _write_int8(trained, source, destination)
        else:
            assert format.write
            format.write(source, destination)
    log.info(f"Wrote {out} in the {name} format.")


def _with_metadata(trained: LoadedCheckpoint) -> Exported:
    """Return a checkpoint's model, with everything that an export stores beside the weights."""
    cfg = trained.cfg
    model = trained.standalone_model()
    task: dict[str, Any] = {}
    if cfg.model.task in PROBLEM_TYPES:
        task["problem_type"] = PROBLEM_TYPES[cfg.model.task]
    if "thresholds" in trained.weights.objective:
        task["thresholds"] = trained.objective().state()["thresholds"]
    if cfg.data.seg.classes:
        task["mask_values"] = [cfg.values[key] for key in MASK_KEYS]
    history = history_of(trained.weights.checkpoint, trained.objective())
    config = nest(without_paths(cfg.values))
    return Exported(model, model.classes, cfg.preprocessing, config, task, history)


def _export_needs(arch: Architecture, task: str, int8: bool) -> dict[str, str]:
    """Return the features that a format must offer for this export, each with its wording."""
    wanted = needs_of(arch)
    if arch.head.per_pixel:
        wanted["dense_head"] = f"MODEL.TASK {task}"
    if SHIPPED.get(arch.block) == "swin_moe":
        wanted["experts"] = "MODEL.TYPE swin_moe"
    if arch.experts.eval_capacity:
        wanted["expert_capacity"] = "MODEL.SWIN_MOE.EVAL_CAPACITY True"
    if int8:
        wanted["int8"] = "--int8"
    return wanted


def _check_offers(format: Format, wanted: Mapping[str, str]) -> None:
    """Refuse a format that lacks something in `wanted`, and name the formats that have it all."""
    able = [name for name, other in WRITABLE.items() if wanted.keys() <= other.offers]
    remedy = f"use --format {' or '.join(able)}" if able else "keep the checkpoint"
    lacks = wanted.keys() - format.offers
    features = [needs.Feature(name, "do without it", [need]) for need, name in wanted.items()]
    needs.check(needs.Feature(f"--format {format.name}", remedy, lacks=lacks), *features)


def _source_is_modified(arch: Architecture) -> bool:
    """Return whether an edit or a patch of our code changes what this kind of model computes.

    A tiny model with seeded weights is compared with timm's, or with stored outputs.
    """
    tiny = replace(_TINY, version=arch.version, custom_block=arch.custom_block, head=arch.head)
    stored = None
    if arch.head.per_pixel:
        tiny, stored = replace(tiny, always_shift=True), _DENSE_HEAD_OUTPUTS
    elif SHIPPED.get(arch.block) == "swin_mlp":
        stored = _SWIN_MLP_OUTPUTS
    elif not compat.timm_takes_odd_maps():
        tiny = replace(tiny, img_size=(64, 64))  # At this size no feature map needs padding.
    images = noise("images", (1, *tiny.input_shape))
    # Float64 is unaffected by autocast, and by settings that lower the precision of matmuls.
    with keeping_random_state(), torch.no_grad():
        model = SwinTransformer(tiny).double()
        fill_with_noise(model)
        with model.evaluating_plainly():
            outputs = model(images).reshape(tiny.num_classes, -1)
        expected = torch.tensor(stored) if stored else as_timm_model(model).double().eval()(images)
    # A per-pixel output is summed with random weights, so that moving a pixel changes the sum.
    sums = outputs @ noise("pixels", outputs.shape[1:]) if arch.head.per_pixel else outputs[:, 0]
    return not (sums - expected).abs().max() <= 1e-5 * expected.abs().max()


def _write_int8(trained: LoadedCheckpoint, source: Exported, out: Destination) -> None:
    """Write a quantized ONNX graph, and report how well it agrees with the float32 graph."""
    split = _images_to_compare_on(trained) if trained.cfg.arch.has_linear_head else None
    original = onnx_graph(source)
    content = quantized(original)
    if not trained.cfg.arch.has_linear_head:
        log.info("To see what int8 costs this model, give the file to `swin eval`.")
    elif split is None:
        log.warning("The int8 model was compared with the original on no image; add --data-path.")
    else:
        graphs = [Graph(each, str(out.path)) for each in (original, content)]
        preprocessing = source.preprocessing
        images = _pixels(
            split, replace(preprocessing, whole="keep") if source.objective else preprocessing
        )
        pairs = [[graph(pixels) for graph in graphs] for pixels in images]
        log.info(
            f"On {len(pairs):,} images of {split.source}, {_agreement(trained, pairs, graphs[0])}."
        )
    with out.outputs.open(out.path, out.kind) as file:
        file.write(content)


def _images_to_compare_on(trained: LoadedCheckpoint) -> Split | None:
    """Return the images of --data-path, or else the run's validation split if it still exists."""
    cfg = trained.cfg
    checkpoint = trained.weights.checkpoint
    if not (cfg.data.data_path or cfg.data.dataset == "fashion_mnist"):
        return None
    try:
        # Redrawing the run's hold-out needs its labels. Any other images need no labels.
        is_its_data = trained_on(checkpoint, data_path(cfg))
        targets = trained.training_targets if is_its_data else TargetKind.NONE
        return evaluation_data(cfg, checkpoint, targets=targets)
    except InputError as error:
        if cfg.is_argument("DATA.DATA_PATH"):
            raise
        log.info(str(error))
        return None


def _pixels(split: Split, preprocessing: Preprocessing) -> Iterator[torch.Tensor]:
    """Yield preprocessed images from evenly spaced rows of the split, skipping unreadable ones."""
    any_readable = False
    for index in np.linspace(0, len(split) - 1, min(len(split), _COMPARED_IMAGES), dtype=int):
        try:
            yield preprocessing.load(split.store, split.row(index))
            any_readable = True
        except Unreadable as reason:
            log.info(f"Skipping {split.location(index)!r}: {reason}.")
    if not any_readable:
        raise InputError(f"None of the images tried in {split.source} can be read.")


def _agreement(trained: LoadedCheckpoint, pairs: list[list[torch.Tensor]], graph: Graph) -> str:
    """Describe how closely two graphs agree, given the pair of their outputs for each image."""
    objective = trained.objective()
    outputs = torch.stack([torch.stack(pair) for pair in pairs], 1)  # [2, images, outputs]
    if objective.targets == TargetKind.NUMBERS:
        distance = (outputs[0] - outputs[1]).abs().mean()
        return f"the int8 model lies {distance:.3g} from the original on average"
    objective.load(
        {"thresholds": graph.metadata["thresholds"]} if "thresholds" in graph.metadata else {}
    )
    outputs = objective.outputs_for(outputs.double()) if graph.is_end_to_end else outputs
    before, after = ([objective.as_row(row)[0] for row in side] for side in outputs)
    same = np.mean([a == b for a, b in zip(before, after)])
    return f"the int8 model gives the original's answer for {same:.1%}"


_ALSO_RECIPE = ("MODEL.NUM_CLASSES", "DATA.BATCH_SIZE", "PRECISION", "TRAIN.DISTILL.TEACHER")
_WEIGHTS = ("MODEL.PRETRAINED", "TRAIN.DISTILL.TEACHER")
_PLACES = (*_WEIGHTS, "MODEL.RESUME", "DATA.DATA_PATH", "OUTPUT", "TAG", "IPU.EXECUTABLE_CACHE")
_WITHIN_THE_DATA = ("DATA.TRAIN", "DATA.VAL", "DATA.IMAGE_DIRS", "DATA.SEG.MASKS")


def without_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    """Reset every key that names a place on this machine. Paths relative to the data stay."""
    private = list(_PLACES)
    for key in _WITHIN_THE_DATA:
        paths = [values[key]] if isinstance(values[key], str) else values[key]
        if any(path.startswith(("/", "~", "..")) for path in paths):
            private.append(key)
    return {**values, **{key: KEYS[key].default for key in private}}


def history_of(checkpoint: Mapping[str, Any] | None, objective: Objective) -> History:
    """Return the history. Of a path it keeps only the last name, as a card may be published."""
    if not checkpoint:
        return History()
    config = stored_values(checkpoint)
    run = checkpoint.get("run", {})
    data = {}
    if "data" in run:
        path = config["DATA.DATA_PATH"] or config["DATA.DATASET"].replace("imagenet", "a Dataset")
        data = {"Source": PurePath(path).name, "Fingerprint": run["data"]}
        data.update(zip(("Training images", "Validation images"), run.get("images", ())))
    recipe = {
        name: _public_name(config[name]) if name in _WEIGHTS else config[name]
        for name, key in KEYS.items()
        if (Scope.FREE not in key.scope or name in _ALSO_RECIPE) and config[name] != key.default
    }
    recipe.update(
        {name: run[name] for name in ("global_batch", "loss", "transform") if name in run}
    )
    scores = checkpoint.get("scores", {})
    shown = {
        metric.title: metric.show(scores[name], checkpoint.get("intervals", {}).get(name))
        for name, metric in objective.metrics.items()
        if name in scores
    }
    if absent := checkpoint.get("absent"):
        shown["Classes without a validation image"] = some_of(absent)
    return History(config["MODEL.NAME"], data, shown, recipe)


def _public_name(weights: str) -> str:
    """Return a hub name as it is, and only the last part of a path or a URL."""
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.@-]+", weights) and not os.path.exists(weights)
    is_file = weights.endswith(FILE_ENDINGS)
    return weights if is_hub_name and not is_file else PurePath(without_secrets(weights)).name
