"""Copies architecture and preprocessing settings from pretrained weights into a config."""

from __future__ import annotations

import logging
from typing import Any, Mapping, Sequence

from swin.config import Config, Layer, Level, flatten, merge
from swin.config.keys import KEYS, Scope, keys_in
from swin.errors import InputError
from swin.formats import Weights, open_weights
from swin.formats.fitting import load_adapted
from swin.model import SwinTransformer
from swin.model.architecture import BLOCKS, Architecture
from swin.model.blocks import Block

log = logging.getLogger(__name__)

_DENSE = keys_in(Scope.DENSE)


def open_pretrained(cfg: Config) -> Weights:
    """Open the weights that MODEL.PRETRAINED names."""
    try:
        return open_weights(cfg.model.pretrained)
    except InputError as error:
        if cfg.is_argument("MODEL.PRETRAINED"):
            raise
        raise InputError(
            f"{error} To start from other weights, pass --pretrained with a file, a folder, or a "
            "hub name such as microsoft/swin-tiny-patch4-window7-224."
        ) from None


def with_pretrained_shape(cfg: Config) -> Config:
    """Return the config with the architecture of MODEL.PRETRAINED, unless it sets its own size."""
    return cfg if _sizes_its_model(cfg) else with_reachable_weights(cfg)[0]


def with_reachable_weights(cfg: Config) -> tuple[Config, Weights | None]:
    """Return the config merged with the settings of MODEL.PRETRAINED, and those weights or None.

    If the weights cannot be opened (offline, say), this only warns, unless an argument names them.
    """
    if not cfg.model.pretrained:
        return cfg, None
    try:
        weights = open_pretrained(cfg)
    except InputError as error:
        if cfg.is_argument("MODEL.PRETRAINED"):
            raise
        log.warning(f"This is the config's own model, which the weights may yet change. {error}")
        return cfg, None
    return with_weights_settings(cfg, settings_of(weights), weights.name), weights


def load_pretrained(model: SwinTransformer, classes: Sequence[str], weights: Weights) -> str:
    """Load the weights into the model, and return a log line on what was kept, resized or reset.

    `classes` are the model's class names, by which rows of the pretrained head are reused.
    """
    if weights.own_model:
        log.warning(
            f"{weights.name} holds a user's own model. Its weights go into one without those "
            "changes; to keep them, pass swin.load_model(..., model=...) as `model`."
        )
    source = architecture_of(settings_of(weights), weights.name)
    changes = load_adapted(model, classes, weights, source)
    return f"{weights.name} ({weights.layout}): {'; '.join(changes)}"


def settings_of(weights: Weights) -> dict[str, Any]:
    """Return the architecture and preprocessing settings stored with the weights, by config key."""
    if weights.checkpoint:
        return model_settings(flatten(weights.checkpoint["config"]))
    # What a published model's masks meant says nothing of the masks that are to train it.
    return {key: value for key, value in weights.settings.items() if "DATA.SEG." not in key}


def model_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of the flat config `values` that set architecture and preprocessing."""
    wanted = keys_in(Scope.SHAPE | Scope.COLOURS | Scope.FRAMING)
    # A classifier's defaults must not override a dense task's.
    if values.get("MODEL.ALWAYS_SHIFT"):
        wanted += ["MODEL.ALWAYS_SHIFT", *(key for key in _DENSE if key.startswith("MODEL."))]
    return {key: values[key] for key in wanted if key in values}


def architecture_of(settings: Mapping[str, Any], name: str) -> Architecture | None:
    """Build the architecture from pretrained weights' `settings`, or None without an image size.

    `name` identifies the weights in error messages.
    """
    if "DATA.IMG_SIZE" not in settings:
        return None
    shape = {key: value for key, value in settings.items() if key not in _DENSE}
    return merge([Layer.parse(name, Level.WEIGHTS, shape)]).backbone


def _sizes_its_model(cfg: Config) -> bool:
    keys = ("EMBED_DIM", "DEPTHS", "NUM_HEADS")
    return any(cfg.origin(f"{cfg.shape_section}.{key}") for key in keys)


def with_weights_settings(
    cfg: Config, settings: Mapping[str, Any], name: str, *others: Layer
) -> Config:
    """Return the config with its unset keys filled from pretrained weights' `settings`.

    A config that sets its own width, depths or heads keeps its architecture. `name` identifies the
    weights in messages, and `others` are further layers of config settings to merge.
    """
    section = BLOCKS.get(settings["MODEL.TYPE"], Block).section
    other_type = cfg.origin("MODEL.TYPE") and cfg.shape_section != section
    takes_shape = not (other_type or _sizes_its_model(cfg))
    left_out = [] if takes_shape else keys_in(Scope.SHAPE)
    if "dense_output" not in cfg.objective_class.offers:
        left_out += _DENSE
    channels = f"{section}.IN_CHANS"
    if (cfg.origin(channels) or not takes_shape) and cfg.backbone.in_chans != settings[channels]:
        left_out += keys_in(Scope.COLOURS)
    resize = settings.get("DATA.RESIZE")
    if resize and cfg.origin("TEST.CROP") and (resize == "crop") != cfg.test.crop:
        left_out.append("DATA.RESIZE")
    window = f"{section}.WINDOW_SIZE"
    if takes_shape and window not in settings and not cfg.origin(window):
        kind = settings["MODEL.TYPE"]
        raise InputError(
            f"{name} is a {'Swin V2' if kind == 'swinv2' else 'Swin-MoE'} that does not say its "
            "window. Give its config, or add "
            f"--opts MODEL.TYPE {kind} {window} 8 DATA.IMG_SIZE 256 with its own values."
        )
    taken = {key: value for key, value in settings.items() if key not in left_out}
    cfg = cfg.with_layers(Layer.parse(name, Level.WEIGHTS, taken), *others)
    source = architecture_of(settings, name) if takes_shape else None
    return with_pretrained_windows(cfg, source, name)


def with_pretrained_windows(cfg: Config, source: Architecture | None, name: str) -> Config:
    """Return the config with PRETRAINED_WINDOW_SIZES set if the attention window sizes changed.

    `source` is the architecture of the pretrained weights, and `name` identifies those weights.
    """
    key = f"{cfg.shape_section}.PRETRAINED_WINDOW_SIZES"
    if not source or key not in KEYS or cfg.origin(key) not in (None, name):
        return cfg
    before = [shape.window for shape in source.stages]
    if before == [shape.window for shape in cfg.backbone.stages]:
        return cfg
    sides = [source.pretrained_window(n) or max(pair) for n, pair in enumerate(before)]
    return cfg.with_values({key: sides}, name)
