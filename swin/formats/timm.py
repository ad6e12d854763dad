"""timm's format: a state dict, or a folder that `timm.create_model("local-dir:...")` opens."""

from __future__ import annotations

import argparse
import logging
import re
from pathlib import Path
from typing import Any, Mapping

from swin.formats import base
from swin.formats.base import Exported, Folder, Format, Renames, Settings, State
from swin.model.architecture import Architecture
from swin.utils import compat

log = logging.getLogger(__name__)

_RENAMES: Renames = [("head.", "head.fc.")]
_SIZES_IN_A_NAME = re.compile(r"window(?:(\d+)to)?(\d+)_(?:(\d+)to)?(\d+)")
# Any model name of the right version will do, as `model_args` replaces all of its sizes.
_ARCHITECTURES = {1: "swin_tiny_patch4_window7_224", 2: "swinv2_tiny_window8_256"}
_USAGE = 'import timm\n\nmodel = timm.create_model("local-dir:THIS_FOLDER", pretrained=True).eval()'


def _merges_before_blocks(state: State) -> bool:
    """Return whether the state dict has timm's layout, in which patch merging begins a stage."""
    merges = [name for name in state if ".downsample." in name]
    return bool(merges) and not any(name.startswith("layers.0.") for name in merges)


def from_timm(state: State) -> State:
    """Return a state dict of any release of timm under our parameter names."""
    if _merges_before_blocks(state):
        state = base.with_merges_moved(state, -1)
    return base.renamed(state, _RENAMES, back=True)


def to_timm(state: State) -> State:
    """Return our state dict under timm's parameter names."""
    return base.renamed(base.with_merges_moved(state, 1), _RENAMES)


def config_of_checkpoint(content: Mapping[str, Any]) -> dict[str, Any]:
    """Build a timm-style config.json dict from the `args` in a checkpoint of timm's train.py."""
    arguments = content.get("args")
    flags = vars(arguments) if isinstance(arguments, argparse.Namespace) else {}
    return {
        "architecture": content.get("arch", ""),
        "model_args": {**(flags.get("model_kwargs") or {}), "img_size": flags.get("img_size")},
        "pretrained_cfg": flags,
    }


def read_settings(config: Mapping[str, Any], state: State) -> Settings:
    """Return swin config values, by dotted key, for the sizes and preprocessing in timm's config.

    `config` is timm's config.json, and `state` serves only to tell the type of Swin.
    """
    section = base.section_of(state)
    settings: Settings = {}
    arguments = config.get("model_args") or {}
    recipe = config.get("pretrained_cfg") or config
    if named := _SIZES_IN_A_NAME.search(str(config["architecture"])):
        first_window, window, first_size, size = (int(n) if n else 0 for n in named.groups())
        settings = {f"{section}.WINDOW_SIZE": window, "DATA.IMG_SIZE": size}
        if first_window:
            sides = [min(first_window, first_size // 4 // 2**stage) for stage in range(4)]
            settings[f"{section}.PRETRAINED_WINDOW_SIZES"] = sides
    if recipe.get("crop_mode") == "border":
        settings["DATA.RESIZE"] = "pad"
        if recipe.get("crop_pct") != 1:
            log.warning("timm crops this model's images after padding them, and we only pad them.")
    input_size = recipe.get("input_size")
    given = {
        f"{section}.WINDOW_SIZE": arguments.get("window_size"),
        f"{section}.PRETRAINED_WINDOW_SIZES": arguments.get("pretrained_window_sizes"),
        "DATA.IMG_SIZE": arguments.get("img_size") or (input_size and input_size[1:]),
        "DATA.MEAN": recipe.get("mean"),
        "DATA.STD": recipe.get("std"),
        "DATA.INTERPOLATION": recipe.get("interpolation") or None,
        "TEST.CROP_SQUASH": recipe.get("crop_mode") == "squash" or None,
        "TEST.CROP_PCT": recipe.get("crop_pct"),
        "DATA.EXIF_ROTATE": config.get("swin_exif_rotate"),  # only our exports have it
    }
    return {**settings, **base.without_none(given)}


def _stage_difference(arch: Architecture, index: int) -> str | None:
    stage = arch.stages[index]
    shifts = stage.depth > 1 and any(stage.shift)
    # Rolling and padding commute only if an axis is padded by half a window, or not at all.
    axes = zip(stage.size, stage.window)
    if shifts and not all(2 * (side % window) in (0, window) for side, window in axes):
        return "it shifts windows differently, as it rolls before it pads and we pad first"
    if compat.timm_takes_odd_maps():
        return None
    if base.merges_odd_map(arch, index) or (shifts and stage.padded != stage.size):
        return "its releases before 1.0.31 miscalculate the size of an odd or padded feature map"
    return base.unit_window_difference(arch, index)


def _write(source: Exported, path: Path) -> Folder | State:
    """Return what a timm export should save at `path`: a hub folder's content or a state dict.

    It is a folder if `path` is a directory, or does not exist and has no extension.
    """
    state = to_timm(source.model.state_dict())
    is_folder = path.is_dir() or not (path.suffix or path.exists())
    return Folder(state, {"config.json": _config(source)}, _USAGE) if is_folder else state


def _config(source: Exported) -> dict[str, Any]:
    """Return the content of the config.json from which timm builds the model and its transform."""
    arch, classes, preprocessing = source.model.arch, source.model.classes, source.preprocessing
    image = {"in_chans": arch.in_chans, "img_size": arch.img_size}
    crop = "squash" if preprocessing.crop_squash else "center"
    return {
        "architecture": _ARCHITECTURES[arch.version],
        "num_classes": len(classes),
        "label_names": list(classes),
        "model_args": {**base.shape_arguments(arch), **image},
        "pretrained_cfg": {
            "input_size": preprocessing.shape,
            "fixed_input_size": True,
            "interpolation": preprocessing.evaluation_filter,
            "crop_mode": {"crop": crop, "squash": "squash", "pad": "border"}[preprocessing.resize],
            "crop_pct": preprocessing.crop_pct or 1.0,
            "mean": preprocessing.mean,
            "std": preprocessing.std,
            "num_classes": len(classes),
            "classifier": "head.fc",
        },
        "swin_exif_rotate": preprocessing.exif_rotate,
        **source.task,
    }


FORMAT = Format(
    name="timm",
    library="timm",
    offers=frozenset({"any_channels", "no_qkv_bias", "pretrained_windows"}),
    differences=lambda arch: base.size_differences(arch, _stage_difference),
    matches=lambda state: _merges_before_blocks(state) or "head.fc.weight" in state,
    read=from_timm,
    write=_write,
)
