"""Config -> model, and what a config takes over from a weights file."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from yacs.config import CfgNode

from swin.architecture.shape import Architecture
from swin.config import Source, flatten, from_sources, origin_of, with_overrides
from swin.config.read import architecture, drop_schedule, shape_section
from swin.devices.capabilities import CAPABILITIES
from swin.errors import InputError
from swin.model import LayerDropout, NpuDropPath, SwinTransformer
from swin.optim.groups import freeze_stages
from swin.weights.fitting import load_adapted
from swin.weights.opened import Weights

_COLOURS = ("DATA.MEAN", "DATA.STD", "DATA.PIXEL_RANGE")
_FRAMING = ("DATA.INTERPOLATION", "TEST.CROP", "TEST.CROP_PCT")
_SHAPE = ("MODEL.TYPE", "MODEL.SWIN.", "MODEL.SWINV2.", "DATA.IMG_SIZE")


def build_model(cfg: CfgNode, device: str | None = None) -> SwinTransformer:
    """On the CPU, with random weights, in the form that suits `device` (default: the config's)."""
    device = device or cfg.MODEL.DEVICE.replace("auto", "cpu")
    can, drop_type = CAPABILITIES[device], cfg.MODEL.DROP.TYPE
    static = can.static_shapes or (
        drop_type == "auto" and (cfg.TRAIN.COMPILE or can.prefers_masking)
    )
    model = SwinTransformer(
        architecture(cfg),
        drop_schedule(cfg),
        drop_class=NpuDropPath if static or drop_type == "npu_drop_path" else LayerDropout,
        dropout=cfg.MODEL.DROP_RATE,
        # Such a compiler has its own recomputation, and knows only torch's plain operators.
        checkpointing=cfg.TRAIN.USE_CHECKPOINT and not can.compiles_ahead,
        kernels="plain" if can.compiles_ahead else cfg.MODEL.KERNELS,
    )
    freeze_stages(model, cfg.MODEL.FREEZE_STAGES)
    return model


def with_drop_type(cfg: CfgNode, device: str, stored: Mapping[str, Any] | None) -> CfgNode:
    """Where `auto` masks by preference, a run records its class, and keeps it when it resumes."""
    if cfg.MODEL.DROP.TYPE != "auto" or not CAPABILITIES[device].prefers_masking:
        return cfg
    chosen = "npu_drop_path"
    if stored and stored["run"]["device"] == device:
        earlier = flatten(stored["config"])
        chosen = earlier["MODEL.DROP.TYPE"]
        if chosen == "auto":  # as 0.1.0 stored it, when it masked only to compile
            chosen = "npu_drop_path" if earlier["TRAIN.COMPILE"] else "layer_dropout"
    return with_overrides(cfg, {"MODEL.DROP.TYPE": chosen}, "this run")


def load_pretrained(model: SwinTransformer, classes: Sequence[str], weights: Weights) -> str:
    """Says what was kept, resized and reset."""
    source = architecture_of(settings_of(weights), weights.name)
    changes = load_adapted(model, classes, weights, source)
    return f"{weights.name} ({weights.layout}): {'; '.join(changes)}"


def settings_of(weights: Weights) -> dict[str, Any]:
    return stored_settings(weights.checkpoint["config"]) if weights.checkpoint else weights.settings


def stored_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The architecture and preprocessing in one of our checkpoints."""
    wanted = (*_SHAPE, *_COLOURS, *_FRAMING)
    return {key: value for key, value in flatten(config).items() if key.startswith(wanted)}


def architecture_of(settings: Mapping[str, Any], name: str) -> Architecture | None:
    """None for a file that does not say what image size it was made for."""
    known = "DATA.IMG_SIZE" in settings
    return architecture(from_sources([Source(name, settings)])) if known else None


def with_weights_settings(cfg: CfgNode, settings: Mapping[str, Any], name: str) -> CfgNode:
    """Fills what the config leaves open. One that sizes its own model takes no architecture."""
    theirs = f"MODEL.{settings['MODEL.TYPE'].upper()}"
    own_size = (f"{shape_section(cfg)}.{key}" for key in ("EMBED_DIM", "DEPTHS", "NUM_HEADS"))
    other_type = origin_of(cfg, "MODEL.TYPE") and shape_section(cfg) != theirs
    takes_shape = not (other_type or any(origin_of(cfg, key) for key in own_size))
    taken = {k: v for k, v in settings.items() if takes_shape or not k.startswith(_SHAPE)}

    channels = f"{theirs}.IN_CHANS"
    sets_channels = origin_of(cfg, channels) or not takes_shape
    if sets_channels and architecture(cfg).in_chans != settings[channels]:
        taken = {key: value for key, value in taken.items() if key not in _COLOURS}
    window = f"{theirs}.WINDOW_SIZE"
    if takes_shape and window not in settings and not origin_of(cfg, window):
        raise InputError(
            f"{name} is a Swin V2 that does not say its window. Give its config, or add "
            f"--opts MODEL.TYPE swinv2 {window} 8 DATA.IMG_SIZE 256 with its own values."
        )
    result = with_overrides(cfg, taken, name, underneath=True)

    source, arch = architecture_of(settings, name), architecture(result)
    if takes_shape and source and arch.version == 2:
        before = [shape.window for shape in source.stages]
        if before != [shape.window for shape in arch.stages]:
            sides = [source.pretrained_window(n) or max(pair) for n, pair in enumerate(before)]
            taken[f"{theirs}.PRETRAINED_WINDOW_SIZES"] = sides
            return with_overrides(cfg, taken, name, underneath=True)
    return result
