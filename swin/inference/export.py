"""Runs `swin export`, which writes a model for another library, leaving out local file paths."""

from __future__ import annotations

import json
import logging
import os
import re
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any, Mapping

import numpy as np
import torch

from swin.config import needs, nest, stored_values
from swin.config.keys import KEYS, Scope
from swin.data.spec import TargetKind
from swin.data.split import Split
from swin.errors import InputError, Unreadable, some_of
from swin.formats import FORMATS
from swin.formats.base import Exported, Folder, Format, needs_of
from swin.formats.files import FILE_ENDINGS, without_secrets
from swin.formats.hf import MASK_KEYS, PROBLEM_TYPES
from swin.formats.onnx import Graph, onnx_graph, quantized
from swin.model import SwinTransformer
from swin.model.architecture import SHIPPED, Architecture
from swin.model.changes import describe_modification, temporarily_loaded
from swin.objectives.base import Objective
from swin.run.resolve.checkpoint import LoadedCheckpoint
from swin.run.resolve.data import evaluation_data
from swin.run.resolve.data_spec import data_path, trained_on
from swin.run.resolve.fingerprints import fill_with_noise, noise
from swin.utils.outputs import Outputs
from swin.utils.seeding import keeping_random_state
from swin.utils.text import printable
from swin.version import __version__

log = logging.getLogger(__name__)

WRITABLE = {name: format for name, format in sorted(FORMATS.items()) if format.write}
_COMPARED_IMAGES = 500
_CLASSES_ON_A_CARD = 50

_ALSO_RECIPE = ("MODEL.NUM_CLASSES", "DATA.BATCH_SIZE", "PRECISION", "TRAIN.DISTILL.TEACHER")
_WEIGHTS = ("MODEL.PRETRAINED", "TRAIN.DISTILL.TEACHER")
_PLACES = (*_WEIGHTS, "MODEL.RESUME", "DATA.DATA_PATH", "OUTPUT", "TAG", "IPU.EXECUTABLE_CACHE")
_WITHIN_THE_DATA = ("DATA.TRAIN", "DATA.VAL", "DATA.IMAGE_DIRS", "DATA.SEG.MASKS")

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
# Its outputs under our unmodified code, by the kind of model. The first two are also timm's.
_TINY_OUTPUTS = {
    "swin": [-3.5832429, -0.68048261, -1.3191079, -0.35717765],
    "swinv2": [-1.6656305, -0.1651524, -1.6256594, -0.70336448],
    "swin_mlp": [-2.5567573, -0.55384443, -1.6943617, -1.2374331],
    "upernet": [2.2267168, -27.596518, 14.950434, -1.2767084],
}


def export(
    trained: LoadedCheckpoint,
    name: str,
    out: Path,
    overwrite: bool,
    int8: bool,
    end_to_end: bool = False,
) -> None:
    """Export the checkpoint's model to the path `out`, in the format `name`, such as timm or onnx.

    Raises an InputError if that format's library would compute different outputs. For ONNX, `int8`
    quantizes the graph, and `end_to_end` puts the pre- and postprocessing into it.
    """
    if name not in WRITABLE:
        raise InputError(f"The format is {name!r}; it must be one of {', '.join(WRITABLE)}.")
    format = WRITABLE[name]
    assert format.write
    wanted = _export_needs(trained, int8, end_to_end)
    outputs, kind = Outputs(trained.inputs, overwrite), f"{name} export"
    if name == "onnx":  # Tracing takes long, so a bad path is refused first.
        outputs.check(out, kind)
    with temporarily_loaded(trained.module):
        source = _with_metadata(trained, "end_to_end" in wanted)
        _check_format(trained, format, wanted)
        content = _quantized(trained, source) if int8 else format.write(source, out)
        if isinstance(content, Folder):
            _check_folder(trained, format, out)
        write_files(content, out, outputs, kind)
    if isinstance(content, Folder):
        if content.caveat:
            log.warning(content.caveat)
        card = _model_card(trained, format.library, content)
        try:
            outputs.write_text(out / "README.md", kind, card)
        except InputError as error:  # such as a card that the user has edited
            log.info(f"No model card was written. {error}")
    log.info(f"Wrote {out} in the {name} format.")


def _export_needs(trained: LoadedCheckpoint, int8: bool, end_to_end: bool) -> dict[str, str]:
    """Return the features that this export needs of a format, as {feature name: text for errors}.

    Raises an InputError if no format could export the model.
    """
    arch, task, preprocessing = trained.cfg.arch, trained.cfg.model.task, trained.cfg.preprocessing
    if not (arch.has_linear_head or arch.head.classifiers):
        raise InputError(
            f"{trained.weights.name} was trained for {task}, and has no classifier to export. "
            "Train from it first, with --cfg finetune --pretrained."
        )
    wanted = needs_of(arch)
    if arch.head.per_pixel:
        wanted["dense_head"] = f"MODEL.TASK {task}"
    if SHIPPED.get(arch.block) == "swin_moe":
        wanted["experts"] = "MODEL.TYPE swin_moe"
    if arch.experts.eval_capacity:
        wanted["expert_capacity"] = "MODEL.SWIN_MOE.EVAL_CAPACITY True"
    if int8:
        wanted["int8"] = "--int8"
    # Any other head's outputs mean nothing without its task's postprocessing.
    if end_to_end or not (arch.has_linear_head or arch.head.per_pixel):
        wanted["end_to_end"] = "--end-to-end" if end_to_end else f"MODEL.TASK {task}"
        if preprocessing.full_depth or preprocessing.bands:
            raise InputError(
                "An end-to-end graph takes 8-bit pixels, and this model has DATA.PIXEL_RANGE, "
                "DATA.BANDS or more than four bands."
            )
        if preprocessing.whole == "crop":
            raise InputError(
                "--end-to-end needs a model input of one size. Set TEST.SLIDING_WINDOW True, or "
                "DATA.RESIZE squash or pad."
            )
    return wanted


def _with_metadata(trained: LoadedCheckpoint, end_to_end: bool) -> Exported:
    """Return the checkpoint's model with the preprocessing, config and task metadata to export.

    With `end_to_end`, the result includes the objective, whose postprocessing goes into the graph.
    """
    cfg = trained.cfg
    task: dict[str, Any] = {}
    if cfg.model.task in PROBLEM_TYPES:
        task["problem_type"] = PROBLEM_TYPES[cfg.model.task]
    if "thresholds" in trained.weights.objective:
        task["thresholds"] = trained.objective().state()["thresholds"]
    if cfg.data.seg.classes:
        task["mask_values"] = [cfg.values[key] for key in MASK_KEYS]
    if end_to_end:
        task["task"] = cfg.model.task
    config = nest(without_paths(cfg.values))
    objective = trained.objective() if end_to_end else None
    return Exported(trained.standalone_model(), cfg.preprocessing, config, task, objective)


def _check_format(trained: LoadedCheckpoint, format: Format, wanted: dict[str, str]) -> None:
    """Raise an InputError if `format` cannot store the model, or its library's outputs differ.

    `wanted` maps the name of each feature that the export needs to its text in the error message.
    """
    holds_only_weights = "custom_model" not in format.offers
    if change := holds_only_weights and trained.module and describe_modification(trained.module):
        wanted = {**wanted, "custom_model": f"Custom code ({change}; merge any adapter first)"}
    able = [name for name, other in WRITABLE.items() if wanted.keys() <= other.offers]
    remedy = f"use --format {' or '.join(able)}" if able else "keep the checkpoint"
    lacks = wanted.keys() - format.offers
    features = [needs.Feature(name, "do without it", [need]) for need, name in wanted.items()]
    needs.check(needs.Feature(f"--format {format.name}", remedy, lacks=lacks), *features)
    if differences := list(format.differences(trained.cfg.arch)):
        raise InputError(
            f"{format.library} would compute other outputs from these weights: "
            f"{'; '.join(differences)}. Use --format onnx."
        )
    if holds_only_weights and _source_is_modified(trained.cfg.arch):
        raise InputError(
            f"The {format.name} format holds only weights, and swin's model code is edited or "
            "patched, and no longer computes a standard Swin. Use --format onnx, or undo that."
        )


def _source_is_modified(arch: Architecture) -> bool:
    """Return whether swin's model code was edited or monkey-patched so that its outputs changed.

    A tiny model of the same type as `arch` is run, and compared with recorded outputs.
    """
    is_dense = arch.head.per_pixel
    tiny = replace(_TINY, version=arch.version, custom_block=arch.custom_block, head=arch.head)
    # Float64 is unaffected by autocast, and by settings that lower the precision of matmuls.
    with keeping_random_state(), torch.no_grad():
        model = SwinTransformer(replace(tiny, always_shift=is_dense), kernels="plain").double()
        fill_with_noise(model)
        outputs = model.eval()(noise("images", (1, *tiny.input_shape))).reshape(
            tiny.num_classes, -1
        )
    # A per-pixel output is summed with random weights, so that moving a pixel changes the sum.
    sums = outputs @ noise("pixels", outputs.shape[1:]) if is_dense else outputs[:, 0]
    expected = torch.tensor(_TINY_OUTPUTS["upernet" if is_dense else SHIPPED[arch.block]])
    return not (sums - expected).abs().max() <= 1e-5 * expected.abs().max()


def _check_folder(trained: LoadedCheckpoint, format: Format, out: Path) -> None:
    """Raise an InputError if the model cannot be exported as a timm or transformers folder.

    That is when `out` is one of the command's inputs, or the model uses DATA.PIXEL_RANGE or
    DATA.BANDS, which those libraries cannot apply.
    """
    if out.resolve() in [Path(name).resolve() for name in trained.inputs]:
        raise InputError(f"{out} is an input of this command. Give another path.")
    if trained.cfg.preprocessing.pixel_range or trained.cfg.preprocessing.bands:
        raise InputError(
            f"The preprocessing of {format.library} cannot apply DATA.PIXEL_RANGE or DATA.BANDS. "
            "Use --format onnx, whose metadata describes this model's input."
        )


def write_files(content: Any, out: Path, outputs: Outputs, kind: str) -> None:
    """Save an export's `content`, which is a Folder, a dict or bytes, at the path `out`.

    `outputs` first checks that no protected file would be overwritten. `kind` names the export in
    that check, such as "timm export".
    """
    files = {out: content}
    if isinstance(content, Folder):
        files = {out / "model.safetensors": content.state}
        for name, entries in content.json_files.items():
            files[out / name] = json.dumps(entries, indent=2).encode()
    for path in files:
        outputs.check(path, kind)
    for path, value in files.items():
        with outputs.open(path, kind) as file:
            if isinstance(value, bytes):
                file.write(value)
            elif path.suffix == ".safetensors":
                from safetensors.torch import save

                file.write(save({k: v.contiguous() for k, v in value.items()}, {"format": "pt"}))
            else:
                torch.save(value, file)


def _quantized(trained: LoadedCheckpoint, source: Exported) -> bytes:
    """Return the model as a serialized int8 ONNX graph, and log its agreement with float32."""
    split = _images_to_compare_on(trained) if trained.cfg.arch.has_linear_head else None
    original = onnx_graph(source)
    content = quantized(original)
    if not trained.cfg.arch.has_linear_head:
        log.info("To see what int8 costs this model, give the file to `swin eval`.")
    elif split is None:
        log.warning("The int8 model was compared with the original on no image; add --data-path.")
    else:
        graphs = [Graph(each, "The new graph") for each in (original, content)]
        outputs = _outputs_on(split, graphs, source)
        agreement = _agreement(trained, outputs, source)
        log.info(f"On {outputs.shape[1]:,} images of {split.source}, {agreement}.")
    return content


def _images_to_compare_on(trained: LoadedCheckpoint) -> Split | None:
    """Return the images on which to compare an int8 export with float32, or None if there are none.

    They come from --data-path, or else from the training run's validation set.
    """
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


def _outputs_on(split: Split, graphs: list[Graph], source: Exported) -> torch.Tensor:
    """Run each ONNX graph on up to 500 evenly spaced images, and return [graphs, images, outputs].

    `source` supplies the preprocessing. Unreadable images are skipped.
    """
    preprocessing = source.preprocessing
    if source.objective:
        preprocessing = replace(preprocessing, whole="keep")
    outputs = []
    for index in np.linspace(0, len(split) - 1, min(len(split), _COMPARED_IMAGES), dtype=int):
        try:
            pixels = preprocessing.load(split.store, split.row(index))
            outputs.append(torch.stack([graph(pixels) for graph in graphs]))
        except Unreadable as reason:
            log.info(f"Skipping {split.location(index)!r}: {reason}.")
    if not outputs:
        raise InputError(f"None of the images tried in {split.source} can be read.")
    return torch.stack(outputs, 1)


def _agreement(trained: LoadedCheckpoint, outputs: torch.Tensor, source: Exported) -> str:
    """Return a phrase for the log on how closely an int8 export's predictions match float32's.

    `outputs` is [2, images, outputs], with the float32 graph first and the int8 graph second.
    """
    objective = trained.objective()
    if objective.targets == TargetKind.NUMBERS:
        distance = (outputs[0] - outputs[1]).abs().mean()
        return f"the int8 model lies {distance:.3g} from the original on average"
    # The graph's head already holds the temperature.
    objective.load({key: source.task[key] for key in ("thresholds",) if key in source.task})
    outputs = objective.outputs_for(outputs.double()) if source.objective else outputs
    before, after = ([objective.as_row(row)[0] for row in side] for side in outputs)
    same = np.mean([a == b for a, b in zip(before, after)])
    return f"the int8 model gives the original's answer for {same:.1%}"


def without_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config values with local paths reset to their defaults, so they can be published.

    Paths that are relative to the data folder are kept.
    """
    private = list(_PLACES)
    for key in _WITHIN_THE_DATA:
        paths = [values[key]] if isinstance(values[key], str) else values[key]
        if any(path.startswith(("/", "~", "..")) for path in paths):
            private.append(key)
    return {**values, **{key: KEYS[key].default for key in private}}


def _model_card(trained: LoadedCheckpoint, library: str, folder: Folder) -> str:
    """Return the Markdown that describes an exported model's input, data, scores and recipe."""
    checkpoint, preprocessing = trained.weights.checkpoint, trained.cfg.preprocessing
    config = stored_values(checkpoint) if checkpoint else {}
    classes = trained.class_names()
    inputs = {
        "Fitting": preprocessing.describe(),
        "Filter": preprocessing.evaluation_filter,
        "Mean": list(preprocessing.mean),
        "Standard deviation": list(preprocessing.std),
    }
    run = (checkpoint or {}).get("run", {})
    parts = [
        f"---\nlibrary_name: {library}\npipeline_tag: {folder.pipeline_tag}\ntags: [swin]\n---",
        f"# {_escaped(config.get('MODEL.NAME', 'Swin Transformer'))}",
        f"Exported by swin {__version__}. Its {len(classes):,} outputs are "
        f"{_escaped(some_of(classes, _CLASSES_ON_A_CARD))}.",
        f"```python\n{folder.usage}\n```",
        "## Input",
        _table(inputs),
        folder.caveat,
        "## Data",
        _data_section(config, run) if "data" in run else "The weights do not record their data.",
        "## Scores",
        _scores_section(checkpoint or {}, trained.objective()),
        _recipe_section(config, run) if checkpoint else None,
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _data_section(config: Mapping[str, Any], run: Mapping[str, Any]) -> str:
    """Return the model card's Markdown table on the training data, with no full local path."""
    path = config["DATA.DATA_PATH"] or config["DATA.DATASET"].replace("imagenet", "a Dataset")
    counts = dict(zip(("Training images", "Validation images"), run.get("images", ())))
    return _table({"Source": PurePath(path).name, "Fingerprint": run["data"], **counts})


def _scores_section(checkpoint: Mapping[str, Any], objective: Objective) -> str:
    scores = checkpoint.get("scores", {})
    rows = {
        metric.title: metric.show(scores[name], checkpoint.get("intervals", {}).get(name))
        for name, metric in objective.metrics.items()
        if name in scores
    }
    if absent := checkpoint.get("absent"):
        rows["Classes without a validation image"] = some_of(absent)
    if not rows:
        return "No evaluation of these very weights is recorded."
    return (
        f"{_table(rows)}\n\nThey are on the run's validation images, which may have chosen these "
        "weights. Any brackets hold 95% confidence intervals."
    )


def _recipe_section(config: Mapping[str, Any], run: Mapping[str, Any]) -> str:
    recipe = {
        name: _public_name(config[name]) if name in _WEIGHTS else config[name]
        for name, key in KEYS.items()
        if (Scope.FREE not in key.scope or name in _ALSO_RECIPE) and config[name] != key.default
    }
    recipe.update({key: run[key] for key in ("global_batch", "loss", "transform") if key in run})
    lines = "\n".join(f"{key}: {json.dumps(value)}" for key, value in recipe.items())
    return lines and f"## Recipe\n\nThe keys that differ from swin's defaults:\n\n```\n{lines}\n```"


def _public_name(weights: str) -> str:
    """Return a name for pretrained weights that is safe to publish in a model card.

    A hub name is kept, and a path or URL is cut to its last component.
    """
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.@-]+", weights) and not os.path.exists(weights)
    is_file = weights.endswith(FILE_ENDINGS)
    return weights if is_hub_name and not is_file else PurePath(without_secrets(weights)).name


def _table(rows: Mapping[str, Any]) -> str:
    lines = [f"| {title} | {_escaped(str(value))} |" for title, value in rows.items()]
    return "\n".join(["| | |", "|---|---|", *lines])


def _escaped(text: str) -> str:
    """Escape text, so that Markdown shows it as it is, on one line."""
    return re.sub(r"[\\`*_\[\]<>|&~$#@]|:(?=/)", r"\\\g<0>", printable(text))
