"""The format of Hugging Face's transformers: a folder with a classifier, backbone or UperNet."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Iterator, Mapping

import torch

from swin.errors import InputError
from swin.formats import base, image_processor
from swin.formats.base import Exported, Folder, Format, Renames, Settings, State
from swin.model import SwinTransformer
from swin.model.architecture import Architecture
from swin.model.geometry import shift_for
from swin.objectives.segmentation.head import AUXILIARY_STAGE, POOL_BINS, ConvUnit

# This maps our tasks to transformers' `problem_type`, which our exports in every format record.
PROBLEM_TYPES = {"multilabel": "multi_label_classification", "regression": "regression"}
MASK_KEYS = ("DATA.SEG.CLASSES", "DATA.SEG.IGNORE")  # which an export stores as `mask_values`
UPERNET_CLASSIFIER = "head.decode_head.classifier.weight"

_PARTS = ("query", "key", "value")
_RENAMES: Renames = [
    ("patch_embed.proj.", "embeddings.patch_embeddings.projection."),
    ("patch_embed.norm.", "embeddings.norm."),
    ("layers.", "encoder.layers."),
    ("norm1.", "layernorm_before."),
    ("norm2.", "layernorm_after."),
    ("attn.proj.", "attention.output.dense."),
    ("attn.cpb_mlp.", "attention.self.continuous_position_bias_mlp."),
    ("attn.", "attention.self."),
    ("mlp.fc1.", "intermediate.dense."),
    ("mlp.fc2.", "output.dense."),
    ("head.", "classifier."),
]
# Each pair is transformers' name for a part of a V1 in memory, and its name on disk.
_HF_IN_MEMORY: Renames = [
    *((f"attention.{part[0]}_proj.", f"attention.self.{part}.") for part in _PARTS),
    ("attention.o_proj.", "attention.output.dense."),
    ("attention.relative_position_bias.", "attention.self."),
]
_STAGE_NORM = "hidden_states_norms.stage"  # followed by the stage's number, from 1
_BATCH_NORM = ("weight", "bias", "running_mean", "running_var")
_EPS = 1e-5  # of transformers' BatchNorm
_FAMILIES = {"swin": "Swin", "swinv2": "Swinv2", "upernet": "UperNet"}  # by `model_type`
_USAGE = 'from transformers import {0}\n\nmodel = {0}.from_pretrained("THIS_FOLDER")'

# The options in config.json of which we support one value only
_FIXED_IN_SWIN = {"hidden_act": "gelu", "layer_norm_eps": 1e-5}
_FIXED_IN_UPERNET = {
    "pool_scales": list(POOL_BINS),
    "auxiliary_num_convs": 1,
    "auxiliary_concat_input": False,
}


def _read(state: State) -> State:
    if "decode_head.classifier.weight" in state:
        return _from_upernet(state)
    return _with_final_norm(_from_hf(state))


def _with_final_norm(state: State) -> State:
    """Return a backbone's state dict with a final norm: its last stage's, or else a fresh one.

    A `SwinBackbone` has a norm for each stage that it outputs, and a `Swinv2Backbone` has none.
    """
    stages = base.count_stages(state)
    kept = {name: value for name, value in state.items() if not name.startswith(_STAGE_NORM)}
    template = state.get(f"layers.{stages - 1}.blocks.0.norm1.bias")
    for part, new in (("weight", torch.ones_like), ("bias", torch.zeros_like)):
        if f"{_STAGE_NORM}{stages}.{part}" in state:
            kept[f"norm.{part}"] = state[f"{_STAGE_NORM}{stages}.{part}"]
        elif "head.weight" not in state and template is not None:
            kept.setdefault(f"norm.{part}", new(template))
    return kept


def _from_hf(state: State) -> State:
    """Return transformers' state dict with swin's names, fusing query, key and value as `qkv`."""
    state = base.substituted(state, r"^swin(v2)?\.", "")
    state = base.renamed(base.renamed(state, _HF_IN_MEMORY), _RENAMES, back=True)
    state = base.substituted(state, r"^layernorm\.", "norm.")
    state = base.substituted(state, r"^embeddings\.(?=mask_token)", "")
    for kind in ("weight", "bias"):
        for attention in base.prefixes(state, f"query.{kind}"):
            names = [f"{attention}{part}.{kind}" for part in _PARTS]
            if kind == "bias" and base.version_of(state) == 2 and names[2] in state:
                state[f"{attention}q_bias"] = state.pop(names[0])
                state[f"{attention}v_bias"] = state.pop(names[2])
            elif len({state[name].shape if name in state else None for name in names}) == 1:
                state[f"{attention}qkv.{kind}"] = torch.cat([state.pop(name) for name in names])
    return state


def to_hf(state: State) -> State:
    """Return our state dict under transformers' names, with `qkv` split into three layers."""
    state = dict(state)
    for kind in ("weight", "bias"):
        for attention in base.prefixes(state, f"qkv.{kind}"):
            for part, value in zip(_PARTS, state.pop(f"{attention}qkv.{kind}").chunk(3)):
                state[f"{attention}{part}.{kind}"] = value.clone()
    for attention in base.prefixes(state, "q_bias"):
        state[f"{attention}query.bias"] = state.pop(f"{attention}q_bias")
        state[f"{attention}value.bias"] = state.pop(f"{attention}v_bias")
    prefix = "swinv2." if base.version_of(state) == 2 else "swin."
    state = base.substituted(state, r"^norm\.", "layernorm.")
    return {
        name if name.startswith("classifier.") else prefix + name: value
        for name, value in base.renamed(state, _RENAMES).items()
    }


def _from_upernet(theirs: State) -> State:
    """Convert a transformers UperNet state dict to swin's, folding BatchNorms to gain and bias."""
    backbone = {}
    head = {}
    for name, value in theirs.items():
        if norm := re.match(rf"backbone\.{_STAGE_NORM}(\d+)\.(\w+)", name):
            head[f"head.norms.{int(norm[1]) - 1}.{norm[2]}"] = value
        elif name.startswith("backbone."):
            backbone[name[len("backbone.") :]] = value
        elif not name.endswith("num_batches_tracked"):
            head["head." + re.sub(r"(psp_modules\.\d+)\.1\.", r"\1.", name)] = value
    for unit in base.prefixes(head, "conv.weight"):
        names = [f"{unit}batch_norm.{part}" for part in _BATCH_NORM]
        if all(name in head for name in names):
            scale, shift, mean, variance = (head.pop(name).double() for name in names)
            head[f"{unit}weight"] = head.pop(f"{unit}conv.weight")
            head[f"{unit}gain"] = gain = scale / (variance + _EPS).sqrt()
            head[f"{unit}bias"] = shift - mean * gain
    state = _from_hf(backbone)
    # The last stage's norm takes the place of the classifier's final one, which is unused.
    last_norm = rf"^head\.norms\.{base.count_stages(state) - 1}\."
    return {**state, **base.substituted(head, last_norm, "norm.")}


@torch.no_grad()
def _to_upernet(model: SwinTransformer) -> State:
    """Return the segmentation model's state dict for transformers' UperNet.

    Each convolution's gain and bias become an equivalent BatchNorm.
    """
    backbone = {k: v for k, v in model.state_dict().items() if not k.startswith("head.")}
    state = {
        **base.substituted(to_hf(backbone), r"^swin\.", "backbone."),
        **model.head.state_dict(),
    }
    for name, unit in model.head.named_modules():
        if isinstance(unit, ConvUnit):
            _, gain, bias = (state.pop(f"{name}.{part}") for part in ("weight", "gain", "bias"))
            name = re.sub(r"psp_modules\.\d+", r"\g<0>.1", name)
            values = gain, bias, torch.zeros_like(gain), torch.full_like(gain, 1 - _EPS)
            state.update({f"{name}.batch_norm.{part}": v for part, v in zip(_BATCH_NORM, values)})
            state[f"{name}.batch_norm.num_batches_tracked"] = torch.tensor(0)
            state[f"{name}.conv.weight"] = unit.filters().detach()
    norms = [*(f"norms.{n}." for n in range(len(model.layers) - 1)), "backbone.layernorm."]
    renames = [(ours, f"backbone.{_STAGE_NORM}{n + 1}.") for n, ours in enumerate(norms)]
    return base.renamed(state, renames)


def task_of(metadata: Mapping[str, Any], state: State) -> str | None:
    """Infer MODEL.TASK from a config.json (`metadata`) and the head's tensors in `state`.

    Returns segmentation, multilabel or regression, or None for single-label classification.
    """
    if UPERNET_CLASSIFIER in state:
        return "segmentation"
    problem_type = metadata.get("problem_type")
    if problem_type is None and len(state.get("head.weight", ())) == 1 and "model_type" in metadata:
        problem_type = "regression"
    tasks = {theirs: ours for ours, theirs in PROBLEM_TYPES.items()}
    return tasks.get(str(problem_type))


def mask_settings(metadata: Mapping[str, Any]) -> Settings:
    """Return DATA.SEG.CLASSES and DATA.SEG.IGNORE from an export's metadata, or {} if absent.

    These two config settings map the pixel values of segmentation masks to classes.
    """
    values = metadata.get("mask_values")
    return dict(zip(MASK_KEYS, values)) if isinstance(values, list) else {}


def read_settings(
    config: Mapping[str, Any], processor: Mapping[str, Any], state: State, name: str
) -> Settings:
    """Return swin config values, by dotted key, for a model saved by transformers.

    `config` is its config.json and `processor` its preprocessor_config.json. A value that neither
    file states is None or absent. `name` is what messages call the model.
    """
    settings: Settings = {}
    if UPERNET_CLASSIFIER in state:
        _check_supported(config, _FIXED_IN_UPERNET, name)
        auxiliary = state.get("head.auxiliary_head.classifier.weight")
        settings = {
            "MODEL.ALWAYS_SHIFT": True,
            "MODEL.SEG.CHANNELS": state[UPERNET_CLASSIFIER].shape[1],
            "MODEL.SEG.AUX_CHANNELS": 0 if auxiliary is None else auxiliary.shape[1],
            "MODEL.SEG.NORM": "frozen",
            **mask_settings(config),
        }
        config = config and _backbone_config(config, processor)
        if not config:
            return settings
    _check_supported(config, _FIXED_IN_SWIN, name)
    for key in ("window_size", "mlp_ratio"):
        settings[f"{base.section_of(state)}.{key.upper()}"] = config.get(key)
    if base.version_of(state) == 2:
        settings["MODEL.SWINV2.PRETRAINED_WINDOW_SIZES"] = config.get("pretrained_window_sizes")
    settings["DATA.IMG_SIZE"] = config.get("image_size")
    if processor:
        settings.update(image_processor.read_settings(processor, config.get("image_size"), name))
    return settings


def _check_supported(config: Mapping[str, Any], fixed: Mapping[str, Any], name: str) -> None:
    for key, ours in fixed.items():
        if config.get(key, ours) != ours:
            raise InputError(
                f"{name} cannot be loaded: its config.json has {key} {config[key]!r}, and swin "
                f"supports only {ours!r}. Use other weights."
            )


def _backbone_config(config: Mapping[str, Any], processor: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `backbone_config` of UperNet's config.json, with the processor's image size.

    The backbone's own `image_size` is that of its pre-training, not of the segmentation model.
    """
    backbone = dict(config.get("backbone_config") or {})
    size = processor.get("size")
    if isinstance(size, Mapping) and {"height", "width"} <= size.keys():
        size = [size["height"], size["width"]]
    return {**backbone, "image_size": size} if isinstance(size, (int, list)) else backbone


def _differences(arch: Architecture) -> Iterator[str]:
    if not arch.head.per_pixel:
        yield from base.size_differences(arch, _stage_difference)
        return
    if not arch.always_shift:
        yield "its backbone always shifts windows, and this model has MODEL.ALWAYS_SHIFT False"
    if arch.version == 2:
        yield "it has no option like a Swin V2 under UperNet"
    if len(arch.depths) < 3:
        yield "its UperNet needs at least three stages"


def _stage_difference(arch: Architecture, index: int) -> str | None:
    stage = arch.stages[index]
    height, width = (side // arch.stride(index) for side in arch.img_size)
    window = min(height, arch.window_size), min(width, arch.window_size)
    has_other_window = window != stage.window or shift_for((height, width), window) != stage.shift
    if arch.version == 2 and has_other_window:
        return "it rounds the feature map's size down, and so chooses another window or shift"
    return base.fixed_table_difference(arch, index)


def _write(source: Exported, path: Path) -> Folder:
    model = source.model
    if model.arch.head.per_pixel:
        state, config = _to_upernet(model), _upernet_config(model)
        task, tag = "SemanticSegmentation", "image-segmentation"
    else:
        state, config = to_hf(model.state_dict()), _swin_config(model)
        task, tag = "ImageClassification", "image-classification"
    files = {
        "config.json": {
            "architectures": [f"{_FAMILIES[config['model_type']]}For{task}"],
            **config,
            "id2label": dict(enumerate(model.classes)),
            "label2id": {name: index for index, name in enumerate(model.classes)},
            **source.task,
        },
        "preprocessor_config.json": image_processor.config_of(source.preprocessing),
    }
    usage = _USAGE.format(f"AutoModelFor{task}")
    return Folder(state, files, usage, tag, image_processor.caveat_of(source.preprocessing))


def _swin_config(model: SwinTransformer) -> dict[str, Any]:
    """Return the entries of transformers' config.json that describe the model's Swin backbone."""
    arch = model.arch
    height, width = arch.img_size
    return {
        "model_type": "swinv2" if arch.version == 2 else "swin",
        "image_size": height if height == width else [height, width],
        "num_channels": arch.in_chans,
        **base.shape_arguments(arch),
        "drop_path_rate": model.drop.rate,
    }


def _upernet_config(model: SwinTransformer) -> dict[str, Any]:
    """Return the entries of config.json that describe a UperNet and its backbone."""
    stages = model.arch.stages
    out_features = [f"stage{number + 1}" for number in range(len(stages))]
    config = {
        "model_type": "upernet",
        "backbone_config": {**_swin_config(model), "out_features": out_features},
        "hidden_size": model.arch.head_channels,
        "use_auxiliary_head": model.head.auxiliary_head is not None,
    }
    if model.head.auxiliary_head is not None:
        config["auxiliary_in_channels"] = stages[min(AUXILIARY_STAGE, len(stages) - 1)].dim
        config["auxiliary_channels"] = model.head.auxiliary_head.classifier.in_channels
    return {**config, **_FIXED_IN_UPERNET}


FORMAT = Format(
    name="hf",
    library="transformers",
    offers=frozenset({"any_channels", "dense_head", "no_qkv_bias", "pretrained_windows"}),
    differences=_differences,
    matches=lambda state: any("embeddings.patch_embeddings." in name for name in state),
    read=_read,
    write=_write,
)
