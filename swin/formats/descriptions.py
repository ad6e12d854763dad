"""Infer config keys from another library's weights and the metadata stored with them."""

from __future__ import annotations

import argparse
import logging
import math
import re
from collections import Counter
from typing import Any, Dict, Mapping

from swin.errors import InputError
from swin.formats import experts, imagenet, processors
from swin.formats.layouts import State, version_of
from swin.model.architecture import BLOCKS

log = logging.getLogger(__name__)

Settings = Dict[str, Any]  # KEY.PATH -> value

# This maps our tasks to transformers' `problem_type`.
PROBLEM_TYPES = {"multilabel": "multi_label_classification", "regression": "regression"}
_TIMM_NAME = re.compile(r"window(?:(\d+)to)?(\d+)_(?:(\d+)to)?(\d+)")
_ROUTING = ("TOP_VALUE", "CAPACITY_FACTOR", "NORMALIZE_GATE", "USE_BPR")
_HF_KEYS = {"window_size": "WINDOW_SIZE", "mlp_ratio": "MLP_RATIO"}


def type_of(state: State) -> str:
    """Return the MODEL.TYPE of these weights."""
    if any(".spatial_mlp." in key for key in state):
        return "swin_mlp"
    if version_of(state) == 2:
        return "swinv2"
    return "swin_moe" if any(".cpb_mlp." in key for key in state) else "swin"


def section_of(state: State) -> str:
    """Return the config section that describes these weights' type of Swin."""
    return BLOCKS[type_of(state)].section


def _heads_and_window(state: State, kind: str, stage: int) -> tuple[int, int | None]:
    """Read a stage's heads, and its window's side if that shows, from its first block."""
    block = f"layers.{stage}.blocks.0"
    if kind == "swin_mlp":
        rows, tokens, _ = state[f"{block}.spatial_mlp.weight"].shape
        return rows // tokens, math.isqrt(tokens)
    if kind == "swin_moe":
        return len(state[f"{block}.attn.cpb_mlp.2.weight"]), None
    if kind == "swinv2":
        return state[f"{block}.attn.logit_scale"].shape[0], None
    offsets, heads = state[f"{block}.attn.relative_position_bias_table"].shape
    return heads, (math.isqrt(offsets) + 1) // 2


def from_shapes(state: State, name: str) -> Settings:
    """Infer the architecture from tensor shapes, which do not show image size or V2's windows."""
    blocks = [re.match(r"layers\.(\d+)\.blocks\.(\d+)\.", key) for key in state]
    indices = {(int(found[1]), int(found[2])) for found in blocks if found}
    blocks_in_stage = Counter(stage for stage, _ in indices)
    depths = [blocks_in_stage[stage] for stage in range(len(blocks_in_stage))]
    kind = type_of(state)
    try:
        stem, width, channels, patch = _stem(state)
        stacked = state.get("layers.0.blocks.0.mlp._moe_layer.experts.batched_fc1_w")
        hidden = len(state["layers.0.blocks.0.mlp.fc1.weight"] if stacked is None else stacked[0])
        heads, windows = zip(*(_heads_and_window(state, kind, n) for n in range(len(depths))))
    except (KeyError, ValueError, IndexError, ZeroDivisionError) as error:
        flaw = f"it lacks {error}" if isinstance(error, KeyError) else "its shapes are not a Swin's"
        raise InputError(
            f"{name} is not a Swin V1 or V2 in Microsoft's, timm's, torchvision's, "
            f"OpenMMLab's or Hugging Face's layout: {flaw}."
        ) from None
    shape = {
        "PATCH_SIZE": patch,
        "IN_CHANS": channels,
        "EMBED_DIM": width,
        "DEPTHS": depths,
        "NUM_HEADS": list(heads),
        "MLP_RATIO": hidden / width,
        "QKV_BIAS": any(key.endswith(("qkv.bias", "q_bias")) for key in state),
        "APE": "absolute_pos_embed" in state,
        "PATCH_NORM": "patch_embed.norm.weight" in state,
    }
    if windows[0]:
        shape["WINDOW_SIZE"] = windows[0]
    if kind == "swin_mlp":
        del shape["QKV_BIAS"]
    if kind == "swin_moe":
        shape.update(_experts(state, depths))
    normed = [int(found[2]) for found in blocks if found and ".norm3." in found.string]
    if kind == "swinv2" and normed:
        shape["EXTRA_NORM_PERIOD"] = min(normed) + 1
    settings = {f"{section_of(state)}.{key}": value for key, value in shape.items()}
    return {"MODEL.TYPE": kind, "MODEL.STEM": stem, **settings}


def _stem(state: State) -> tuple[str, int, int, int]:
    """Return the kind of stem, its width, the image's channels and the patch's side."""
    count = sum(bool(re.fullmatch(r"patch_embed\.convs\.\d+\.weight", key)) for key in state)
    if count:
        first, last = (state[f"patch_embed.convs.{index}.weight"] for index in (0, count - 1))
        return "conv", len(last), first.shape[1], 2**count
    width, channels, patch, _ = state["patch_embed.proj.weight"].shape
    return "patch", width, channels, patch


def _experts(state: State, depths: list[int]) -> Settings:
    """Infer the keys of a Swin-MoE that show in its shapes."""
    counts = [
        [experts.count_in(state, f"layers.{stage}.blocks.{index}.mlp") for index in range(depth)]
        for stage, depth in enumerate(depths)
    ]
    settings = {
        "MOE_BLOCKS": [[n for n, count in enumerate(stage) if count] or [-1] for stage in counts],
        "NUM_EXPERTS": max(map(max, counts)),
        "MLP_FC2_BIAS": any(key.endswith(("fc2.bias", "fc2_bias")) for key in state),
    }
    if widths := [len(value) for key, value in state.items() if key.endswith(".sim_matrix")]:
        settings.update(COSINE_ROUTER=True, COSINE_ROUTER_DIM=widths[0])
    return settings


def from_training_file(content: Mapping[str, Any], state: State) -> Settings:
    """Read settings from the config in a Microsoft or Graphcore checkpoint, or timm's `args`."""
    config = content.get("config")
    if isinstance(config, Mapping):
        model = ("WINDOW_SIZE", "QK_SCALE", "PRETRAINED_WINDOW_SIZES", *_ROUTING)
        data = ("IMG_SIZE", "RESIZE", "INTERPOLATION", "MEAN", "STD", "EXIF_ROTATE", "PIXEL_RANGE")
        keys = [f"{section_of(state)}.{key}" for key in model]
        keys += [f"DATA.{key}" for key in data]
        keys += ["TEST.CROP", "TEST.CROP_PCT", "TEST.CROP_SQUASH", "TEST.CROP_ROUNDING"]
        return _without_none({key: _look_up(config, key) for key in keys})
    arguments = content.get("args")
    given = vars(arguments) if isinstance(arguments, argparse.Namespace) else {}
    metadata = {
        "architecture": content.get("arch", ""),
        "model_args": {**(given.get("model_kwargs") or {}), "img_size": given.get("img_size")},
        "pretrained_cfg": given,
    }
    return _from_timm(metadata, state)


def _look_up(config: Any, key: str) -> Any:
    for part in key.split("."):
        config = config.get(part) if isinstance(config, Mapping) else None
    return config


def from_hub_files(
    config: Mapping[str, Any], preprocessor: Mapping[str, Any], state: State, name: str
) -> Settings:
    """Read settings from the JSON files of a timm or transformers model folder."""
    if "architecture" in config:
        return _from_timm(config, state)
    for key, ours in (("hidden_act", "gelu"), ("layer_norm_eps", 1e-5)):
        if config.get(key, ours) != ours:
            raise InputError(f"{name} has {key} {config[key]!r}; our Swin has {ours!r}.")
    section = section_of(state)
    settings = {f"{section}.{ours}": config.get(theirs) for theirs, ours in _HF_KEYS.items()}
    if version_of(state) == 2:
        settings[f"{section}.PRETRAINED_WINDOW_SIZES"] = config.get("pretrained_window_sizes")
    settings["DATA.IMG_SIZE"] = config.get("image_size")
    if preprocessor:
        settings.update(processors.settings_of(preprocessor, config.get("image_size"), name))
    return _without_none(settings)


def _from_timm(config: Mapping[str, Any], state: State) -> Settings:
    section = section_of(state)
    settings: Settings = {}
    arguments = config.get("model_args") or {}
    recipe = config.get("pretrained_cfg") or config
    if named := _TIMM_NAME.search(str(config["architecture"])):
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
        "DATA.EXIF_ROTATE": config.get("swin_exif_rotate"),  # our export's own
    }
    return {**settings, **_without_none(given)}


def _without_none(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if value is not None}


def task_of(metadata: Mapping[str, Any], outputs: int) -> str | None:
    """Return the task that transformers' `problem_type` names or would infer, or None."""
    problem_type = metadata.get("problem_type")
    if problem_type is None and outputs == 1 and "model_type" in metadata:
        problem_type = "regression"
    tasks = {theirs: ours for ours, theirs in PROBLEM_TYPES.items()}
    return tasks.get(str(problem_type))


def class_names(metadata: Mapping[str, Any], count: int) -> list[str] | None:
    """Return the class names in a hub config or an export, or None if they are placeholders."""
    names = metadata.get("label_names") or metadata.get("classes")
    for key in ("meta.dataset_meta.classes", "meta.CLASSES"):  # OpenMMLab's, new and old
        if isinstance(stored := _look_up(metadata, key), (list, tuple)):
            names = list(stored)
    if isinstance(metadata.get("id2label"), Mapping):
        names = [metadata["id2label"].get(str(index)) for index in range(count)]
    if not count or not isinstance(names, list) or len(names) != count or None in names:
        return None
    return None if str(names[0]) == "LABEL_0" else imagenet.as_synsets(list(map(str, names)))
