"""The part of the hf format that converts `UperNetForSemanticSegmentation` with a Swin backbone."""

from __future__ import annotations

import re
from typing import Any, Callable, Iterator, Mapping

import torch

from swin.errors import InputError
from swin.formats.base import State
from swin.model import SwinTransformer
from swin.model.architecture import Architecture
from swin.objectives.segmentation.head import AUXILIARY_STAGE, POOL_BINS, ConvUnit

TASK = "segmentation"
PIPELINE_TAG = "image-segmentation"
AUTO_CLASS = "AutoModelForSemanticSegmentation"
CLASSIFIER = "head.decode_head.classifier.weight"

MASK_KEYS = ("DATA.SEG.CLASSES", "DATA.SEG.IGNORE")  # which an export stores as `mask_values`
_EPS = 1e-5  # of transformers' BatchNorm
_STATISTICS = ("weight", "bias", "running_mean", "running_var")
_FIXED = {"pool_scales": list(POOL_BINS), "auxiliary_num_convs": 1, "auxiliary_concat_input": False}


def matches(state: Mapping[str, Any]) -> bool:
    return "decode_head.classifier.weight" in state


def from_hf(theirs: State, convert_backbone: Callable[[State], State]) -> State:
    """Convert transformers' UperNet to our names, folding each BatchNorm into a gain and a bias."""
    backbone = {}
    head = {}
    for name, value in theirs.items():
        if norm := re.match(r"backbone\.hidden_states_norms\.stage(\d+)\.(\w+)", name):
            head[f"norms.{int(norm[1]) - 1}.{norm[2]}"] = value
        elif name.startswith("backbone."):
            backbone[re.sub(r"^backbone\.(swin\.)?", "", name)] = value
        elif not name.endswith("num_batches_tracked"):
            head[re.sub(r"(psp_modules\.\d+)\.1\.", r"\1.", name)] = value
    for unit in [name[: -len("conv.weight")] for name in head if name.endswith(".conv.weight")]:
        if all(f"{unit}batch_norm.{part}" in head for part in _STATISTICS):
            scale, shift, mean, variance = (
                head.pop(f"{unit}batch_norm.{part}").double() for part in _STATISTICS
            )
            head[f"{unit}weight"] = head.pop(f"{unit}conv.weight")
            head[f"{unit}gain"] = gain = scale / (variance + _EPS).sqrt()
            head[f"{unit}bias"] = shift - mean * gain
    state = convert_backbone(backbone)
    last = len({name.split(".")[1] for name in state if name.startswith("layers.")}) - 1
    # The last stage's norm takes the place of the classifier's final one, which is unused.
    state.update({re.sub(rf"^head\.norms\.{last}\.", "norm.", f"head.{k}"): head[k] for k in head})
    return state


@torch.no_grad()
def to_hf(model: SwinTransformer, convert_backbone: Callable[[State], State]) -> State:
    """Convert our UperNet to transformers' names, with a BatchNorm for each gain and bias."""
    ours = model.state_dict()
    head = {name[len("head.") :]: ours.pop(name) for name in list(ours) if name.startswith("head.")}
    state = {"backbone." + name[len("swin.") :]: v for name, v in convert_backbone(ours).items()}
    for kind in ("weight", "bias"):
        head[f"norms.{len(model.layers) - 1}.{kind}"] = state.pop(f"backbone.layernorm.{kind}")
    for name, unit in model.head.named_modules():
        if isinstance(unit, ConvUnit):
            _, gain, bias = (head.pop(f"{name}.{part}") for part in ("weight", "gain", "bias"))
            name = re.sub(r"psp_modules\.\d+", r"\g<0>.1", name)
            values = gain, bias, torch.zeros_like(gain), torch.full_like(gain, 1 - _EPS)
            head.update({f"{name}.batch_norm.{part}": v for part, v in zip(_STATISTICS, values)})
            head[f"{name}.batch_norm.num_batches_tracked"] = torch.tensor(0)
            head[f"{name}.conv.weight"] = unit.filters().detach()

    def norm_of_stage(match: re.Match[str]) -> str:
        return f"backbone.hidden_states_norms.stage{int(match[1]) + 1}"

    return {**state, **{re.sub(r"^norms\.(\d+)", norm_of_stage, k): v for k, v in head.items()}}


def head_settings(state: State, config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return the head's config keys, and refuse a config.json that describes another head."""
    for key, ours in _FIXED.items():
        if config.get(key, ours) != ours:
            raise InputError(
                f"{name} cannot be loaded: its config.json has {key} {config[key]!r}, and our "
                f"UperNet supports only {ours!r}. Use other weights."
            )
    auxiliary = state.get("head.auxiliary_head.classifier.weight")
    return {
        "MODEL.ALWAYS_SHIFT": True,
        "MODEL.SEG.CHANNELS": state[CLASSIFIER].shape[1],
        "MODEL.SEG.AUX_CHANNELS": 0 if auxiliary is None else auxiliary.shape[1],
        "MODEL.SEG.NORM": "frozen",
    }


def mask_settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that say what the masks' values mean, if one of our exports stored them."""
    values = metadata.get("mask_values")
    return dict(zip(MASK_KEYS, values)) if isinstance(values, list) else {}


def backbone_config(config: Mapping[str, Any], processor: Mapping[str, Any]) -> dict[str, Any]:
    """Return the backbone's part of config.json, with the image processor's size.

    The size that the backbone's config states is only that of its pre-training.
    """
    backbone = dict(config.get("backbone_config") or {})
    size = (processor or {}).get("size")
    if isinstance(size, Mapping) and {"height", "width"} <= size.keys():
        size = [size["height"], size["width"]]
    return {**backbone, "image_size": size} if isinstance(size, (int, list)) else backbone


def hf_config(model: SwinTransformer, classifier: Mapping[str, Any]) -> dict[str, Any]:
    """Return UperNet's config.json, given the config that its backbone has as a classifier."""
    backbone = dict(classifier)
    labels = {key: backbone.pop(key) for key in ("id2label", "label2id")}
    del backbone["architectures"]
    stages = model.arch.stages
    backbone["out_features"] = [f"stage{number + 1}" for number in range(len(stages))]
    config = {
        "architectures": ["UperNetForSemanticSegmentation"],
        "model_type": "upernet",
        "backbone_config": backbone,
        "hidden_size": model.arch.head_channels,
        "use_auxiliary_head": model.head.auxiliary_head is not None,
    }
    if model.head.auxiliary_head is not None:
        config["auxiliary_in_channels"] = stages[min(AUXILIARY_STAGE, len(stages) - 1)].dim
        config["auxiliary_channels"] = model.head.auxiliary_head.classifier.in_channels
    return {**config, **_FIXED, **labels}


def differences(arch: Architecture) -> Iterator[str]:
    """Yield each reason why transformers' UperNet would not compute this model's outputs."""
    if not arch.always_shift:
        yield "its backbone always shifts windows, and this model has MODEL.ALWAYS_SHIFT False"
    if arch.version == 2:
        yield "it has no option like a Swin V2 under UperNet"
    if len(arch.depths) < 3:
        yield "its UperNet needs at least three stages"
