"""timm's format: a state dict, or a folder that `timm.create_model("local-dir:...")` opens."""

from __future__ import annotations

import argparse
import logging
import re
from pathlib import Path
from typing import Any, Mapping

from torch import nn

from swin.formats import base
from swin.formats.base import Destination, Exported, Format, Metadata, Renames, Settings, State
from swin.model import SwinTransformer
from swin.model.architecture import Architecture
from swin.utils import compat

log = logging.getLogger(__name__)

_RENAMES: Renames = [("head.", "head.fc.")]
_SIZES_IN_A_NAME = re.compile(r"window(?:(\d+)to)?(\d+)_(?:(\d+)to)?(\d+)")
# Any model name of the right version will do, as `model_args` replaces all of its sizes.
_ARCHITECTURES = {1: "swin_tiny_patch4_window7_224", 2: "swinv2_tiny_window8_256"}
_SHAPE = "patch_size in_chans embed_dim depths num_heads window_size mlp_ratio qkv_bias img_size"
_USAGE = 'import timm\n\nmodel = timm.create_model("local-dir:THIS_FOLDER", pretrained=True).eval()'


def _merges_before_blocks(state: State) -> bool:
    """Return whether patch merging begins a stage, as in timm. In Microsoft's model it ends one."""
    merges = [name for name in state if ".downsample." in name]
    return bool(merges) and not any(name.startswith("layers.0.") for name in merges)


def _from_timm(state: State) -> State:
    if _merges_before_blocks(state):
        state = base.renumbered(state, base.DOWNSAMPLE, "layers.{}.downsample.", 1, -1)
    return base.renamed(state, _RENAMES, back=True)


def to_timm(state: State) -> State:
    """Return our state dict under timm's parameter names."""
    return base.renamed(
        base.renumbered(state, base.DOWNSAMPLE, "layers.{}.downsample.", 1, 1), _RENAMES
    )


def _read_settings(metadata: Metadata, state: State) -> Settings | None:
    """Read timm's config.json, or the arguments that its training script puts in a checkpoint."""
    if "architecture" in metadata.config:
        return _settings_of(metadata.config, state)
    content = metadata.training_file
    if isinstance(content.get("config"), Mapping):  # Microsoft's script wrote this checkpoint.
        return None
    arguments = content.get("args")
    flags = vars(arguments) if isinstance(arguments, argparse.Namespace) else {}
    config = {
        "architecture": content.get("arch", ""),
        "model_args": {**(flags.get("model_kwargs") or {}), "img_size": flags.get("img_size")},
        "pretrained_cfg": flags,
    }
    return _settings_of(config, state)


def _settings_of(config: Mapping[str, Any], state: State) -> Settings:
    """Return our config keys for timm's model name, `model_args` and `pretrained_cfg`."""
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


def _model_args(arch: Architecture) -> dict[str, Any]:
    arguments = {name: getattr(arch, name) for name in _SHAPE.split()}
    if arch.version == 2:
        stages = range(len(arch.depths))
        arguments["pretrained_window_sizes"] = [arch.pretrained_window(stage) for stage in stages]
    return arguments


def as_timm_model(model: SwinTransformer) -> nn.Module:
    """Build timm's implementation of a Swin V1 or V2, and load our model's weights into it."""
    import timm

    arch = model.arch
    name = _ARCHITECTURES[arch.version]
    theirs = timm.create_model(name, num_classes=arch.num_classes, **_model_args(arch))
    theirs.load_state_dict(to_timm(dict(model.state_dict())))
    return theirs


def _folder_files(path: Path) -> tuple[str, ...]:
    """Return a folder's files if `path` is a folder, or a new name without an extension."""
    is_folder = path.is_dir() or not (path.suffix or path.exists())
    return (base.WEIGHTS_FILE, "config.json") if is_folder else ()


def _write(source: Exported, out: Destination) -> None:
    state = to_timm(dict(source.model.state_dict()))
    if not _folder_files(out.path):
        base.write_state_dict(state, out.path, out)
        return
    base.write_folder(
        state,
        source,
        out,
        json_files={"config.json": _config(source)},
        pipeline_tag="image-classification",
        usage=_USAGE,
    )


def _config(source: Exported) -> dict[str, Any]:
    """Return the content of the config.json from which timm builds the model and its transform."""
    preprocessing = source.preprocessing
    crop = "squash" if preprocessing.crop_squash else "center"
    return {
        "architecture": _ARCHITECTURES[source.model.arch.version],
        "num_classes": len(source.classes),
        "label_names": list(source.classes),
        "model_args": _model_args(source.model.arch),
        "pretrained_cfg": {
            "input_size": preprocessing.shape,
            "fixed_input_size": True,
            "interpolation": preprocessing.evaluation_filter,
            "crop_mode": {"crop": crop, "squash": "squash", "pad": "border"}[preprocessing.resize],
            "crop_pct": preprocessing.crop_pct or 1.0,
            "mean": preprocessing.mean,
            "std": preprocessing.std,
            "num_classes": len(source.classes),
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
    read=_from_timm,
    read_settings=_read_settings,
    write=_write,
    folder_files=_folder_files,
)
