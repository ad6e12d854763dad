"""Decides what a config takes over from the weights that a run starts from."""

from __future__ import annotations

import logging
from typing import Any, Mapping, Sequence

from yacs.config import CfgNode

from swin.config import Source, flatten, from_sources, origin_of, with_overrides
from swin.config.defaults import KEYS
from swin.config.load import COMMAND_LINE
from swin.config.read import architecture, backbone, shape_section
from swin.errors import InputError
from swin.formats.fitting import load_adapted
from swin.formats.opened import Weights, open_weights
from swin.model import SwinTransformer
from swin.model.architecture import BLOCKS, PER_PIXEL_KEYS, SECTIONS, Architecture, BlockSpec

log = logging.getLogger(__name__)

_COLOURS = ("DATA.MEAN", "DATA.STD", "DATA.PIXEL_RANGE")
_FRAMING = ("DATA.RESIZE", "DATA.INTERPOLATION", "TEST.CROP")  # and the keys that begin so
_SHAPE = ("MODEL.TYPE", "MODEL.STEM", *(f"{section}." for section in SECTIONS), "DATA.IMG_SIZE")


def open_pretrained(cfg: CfgNode) -> Weights:
    """Open the weights that MODEL.PRETRAINED names."""
    try:
        return open_weights(cfg.MODEL.PRETRAINED)
    except InputError as error:
        if origin_of(cfg, "MODEL.PRETRAINED") == COMMAND_LINE:
            raise
        raise InputError(
            f"{error} To start from other weights, pass --pretrained with a file, a folder, or a "
            "hub name such as microsoft/swin-tiny-patch4-window7-224."
        ) from None


def with_pretrained_shape(cfg: CfgNode) -> CfgNode:
    """Return the config of the model that `train` would build, for a command that loads nothing.

    A config's own choice of weights may be out of reach where it is planned, which is a warning.
    """
    if not cfg.MODEL.PRETRAINED or _sizes_its_model(cfg):
        return cfg
    try:
        weights = open_pretrained(cfg)
    except InputError as error:
        if origin_of(cfg, "MODEL.PRETRAINED") == COMMAND_LINE:
            raise
        log.warning(f"This is the config's own model, which the weights may yet change. {error}")
        return cfg
    return with_weights_settings(cfg, settings_of(weights), weights.name)


def load_pretrained(model: SwinTransformer, classes: Sequence[str], weights: Weights) -> str:
    """Load the weights into the model, and return a line on what was kept, resized and reset."""
    if weights.own_model:
        log.warning(
            f"{weights.name} holds a user's own model. Its weights go into one without those "
            "changes; to keep them, pass swin.load_model(..., model=...) as `model`."
        )
    source = architecture_of(settings_of(weights), weights.name)
    changes = load_adapted(model, classes, weights, source)
    return f"{weights.name} ({weights.layout}): {'; '.join(changes)}"


def settings_of(weights: Weights) -> dict[str, Any]:
    return stored_settings(weights.checkpoint["config"]) if weights.checkpoint else weights.settings


def stored_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of the architecture and the preprocessing from a checkpoint's config."""
    wanted: tuple[str, ...] = (*_SHAPE, *_COLOURS, *_FRAMING)
    flat = flatten(config)
    if flat.get("MODEL.ALWAYS_SHIFT"):  # A classifier's defaults must not override a dense task's.
        wanted += ("MODEL.ALWAYS_SHIFT", "MODEL.SEG.")
    return {key: value for key, value in flat.items() if key.startswith(wanted)}


def architecture_of(settings: Mapping[str, Any], name: str) -> Architecture | None:
    """Return the weights' own architecture, or None if they do not say their image size."""
    known = "DATA.IMG_SIZE" in settings
    return backbone(from_sources([Source(name, _for_a_classifier(settings))])) if known else None


def _for_a_classifier(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.startswith(PER_PIXEL_KEYS)}


def _sizes_its_model(cfg: CfgNode) -> bool:
    keys = ("EMBED_DIM", "DEPTHS", "NUM_HEADS")
    return any(origin_of(cfg, f"{shape_section(cfg)}.{key}") for key in keys)


def with_weights_settings(cfg: CfgNode, settings: Mapping[str, Any], name: str) -> CfgNode:
    """Fill the keys that the config leaves unset, but for the shape if it sizes its own model."""
    if not architecture(cfg).head.per_pixel:
        settings = _for_a_classifier(settings)
    theirs = BLOCKS.get(settings["MODEL.TYPE"], BlockSpec).section
    other_type = origin_of(cfg, "MODEL.TYPE") and shape_section(cfg) != theirs
    takes_shape = not (other_type or _sizes_its_model(cfg))
    taken = {k: v for k, v in settings.items() if takes_shape or not k.startswith(_SHAPE)}

    resize = taken.get("DATA.RESIZE")
    if resize and origin_of(cfg, "TEST.CROP") and (resize == "crop") != cfg.TEST.CROP:
        del taken["DATA.RESIZE"]
    channels = f"{theirs}.IN_CHANS"
    sets_channels = origin_of(cfg, channels) or not takes_shape
    if sets_channels and backbone(cfg).in_chans != settings[channels]:
        taken = {key: value for key, value in taken.items() if key not in _COLOURS}
    window = f"{theirs}.WINDOW_SIZE"
    if takes_shape and window not in settings and not origin_of(cfg, window):
        kind = settings["MODEL.TYPE"]
        raise InputError(
            f"{name} is a {'Swin V2' if kind == 'swinv2' else 'Swin-MoE'} that does not say its "
            "window. Give its config, or add "
            f"--opts MODEL.TYPE {kind} {window} 8 DATA.IMG_SIZE 256 with its own values."
        )
    result = with_overrides(cfg, taken, name, underneath=True)
    if takes_shape and (windows := pretrained_windows(result, architecture_of(settings, name))):
        return with_overrides(cfg, {**taken, **windows}, name, underneath=True)
    return result


def pretrained_windows(cfg: CfgNode, source: Architecture | None) -> dict[str, list[int]]:
    """Return the key that tells a position network its earlier windows, if they have changed."""
    arch = backbone(cfg)
    key = f"{shape_section(cfg)}.PRETRAINED_WINDOW_SIZES"
    if not source or key not in KEYS:
        return {}
    before = [shape.window for shape in source.stages]
    if before == [shape.window for shape in arch.stages]:
        return {}
    sides = [source.pretrained_window(n) or max(pair) for n, pair in enumerate(before)]
    return {key: sides}
