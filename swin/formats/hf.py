"""The format of Hugging Face's transformers: a model folder, with its image processor."""

from __future__ import annotations

import logging
import math
import re
from typing import Any, Iterable, Mapping

import torch
from PIL import Image

from swin.data.transforms.preprocess import Preprocessing
from swin.errors import InputError
from swin.formats import base, upernet
from swin.formats.base import Destination, Exported, Format, Metadata, Renames, Settings, State
from swin.model.architecture import Architecture
from swin.model.geometry import shift_for

log = logging.getLogger(__name__)

# This maps our tasks to transformers' `problem_type`, which our exports in every format record.
PROBLEM_TYPES = {"multilabel": "multi_label_classification", "regression": "regression"}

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
_HF_KEYS = {"window_size": "WINDOW_SIZE", "mlp_ratio": "MLP_RATIO"}

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 5: "hamming"}
# Image processors resize to `size`, then crop to `crop_size`. They differ in whether a single
# number as `size` means a square or the shorter side.
_TO_A_SQUARE = ("", "ViT", "DeiT", "Beit", "Siglip", "Segformer")
_TO_A_SHORTER_SIDE = ("Bit", "CLIP", "MobileNetV1", "MobileNetV2")
_CONVNEXT_SQUASHES_FROM = 384


def _read(state: State) -> State:
    if upernet.matches(state):
        return upernet.from_hf(state, _from_hf)
    return _with_final_norm(_from_hf(state))


def _with_final_norm(state: State) -> State:
    """Give a saved backbone a final norm: that of its last stage, or else a new one.

    A `SwinBackbone` has a norm for each stage that it outputs, and a `Swinv2Backbone` has none.
    """
    last = len({name.split(".")[1] for name in state if name.startswith("layers.")})
    kept = {k: v for k, v in state.items() if not k.startswith("hidden_states_norms.")}
    for part, new in (("weight", torch.ones_like), ("bias", torch.zeros_like)):
        if f"hidden_states_norms.stage{last}.{part}" in state:
            kept[f"norm.{part}"] = state[f"hidden_states_norms.stage{last}.{part}"]
        elif "head.weight" not in state and f"layers.{last - 1}.blocks.0.norm1.bias" in state:
            kept.setdefault(f"norm.{part}", new(state[f"layers.{last - 1}.blocks.0.norm1.bias"]))
    return kept


def _from_hf(state: State) -> State:
    """Convert transformers' names to ours, and join its query, key and value layers into `qkv`."""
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


def task_of(metadata: Mapping[str, Any], state: State) -> str | None:
    """Return the MODEL.TASK that transformers would assume, or None for plain classification."""
    if upernet.CLASSIFIER in state:
        return upernet.TASK
    problem_type = metadata.get("problem_type")
    if problem_type is None and len(state.get("head.weight", ())) == 1 and "model_type" in metadata:
        problem_type = "regression"
    tasks = {theirs: ours for ours, theirs in PROBLEM_TYPES.items()}
    return tasks.get(str(problem_type))


def _read_settings(metadata: Metadata, state: State) -> Settings | None:
    """Read transformers' config.json and preprocessor_config.json."""
    name, config, processor = metadata.name, metadata.config, metadata.preprocessor
    settings: Settings = {}
    if upernet.CLASSIFIER in state:
        settings = {**upernet.head_settings(state, config, name), **upernet.mask_settings(config)}
        config = config and upernet.backbone_config(config, processor)
    if not config or "architecture" in config:  # A config.json with that key is timm's.
        return settings or None
    for key, ours in (("hidden_act", "gelu"), ("layer_norm_eps", 1e-5)):
        if config.get(key, ours) != ours:
            raise InputError(
                f"{name} cannot be loaded: its config.json has {key} {config[key]!r}, and our "
                f"Swin supports only {ours!r}. Use other weights."
            )
    section = base.section_of(state)
    settings.update({f"{section}.{ours}": config.get(theirs) for theirs, ours in _HF_KEYS.items()})
    if base.version_of(state) == 2:
        settings[f"{section}.PRETRAINED_WINDOW_SIZES"] = config.get("pretrained_window_sizes")
    settings["DATA.IMG_SIZE"] = config.get("image_size")
    if processor:
        settings.update(_processor_settings(processor, config.get("image_size"), name))
    return base.without_none(settings)


def _processor_settings(processor: Mapping[str, Any], image_size: Any, name: str) -> dict[str, Any]:
    """Return the config keys that reproduce an image processor's pixels."""
    try:
        settings = {**_normalization(processor), **_resizing(processor, image_size, name)}
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        flaw = f"lacks {error}" if isinstance(error, KeyError) else f"is not valid ({error})"
        raise InputError(
            f"The preprocessor_config.json of {name} {flaw}. Save the processor again with "
            "save_pretrained, or delete the file to use ImageNet's preprocessing."
        ) from None
    return {**settings, "DATA.INTERPOLATION": _PILLOW_FILTERS.get(processor.get("resample", -1))}


def _normalization(processor: Mapping[str, Any]) -> dict[str, Any]:
    """Return DATA.MEAN and DATA.STD, rescaled from the processor's pixel range to [0, 1]."""
    normalizes = processor.get("do_normalize", True)
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    white = round(255 * factor, 6)
    settings = {}
    for key, theirs, neutral in (("DATA.MEAN", "image_mean", 0), ("DATA.STD", "image_std", 1)):
        values = processor.get(theirs) if normalizes else neutral
        if values is not None:
            values = values if isinstance(values, list) else [values]
            settings[key] = [value / white for value in values]
    return settings


def _resizing(processor: Mapping[str, Any], image_size: Any, name: str) -> dict[str, Any]:
    """Return the keys for an image processor's resize and crop, and warn if ours will differ."""

    def warn(difference: str) -> None:
        log.warning(f"Our pixels for {name} may differ from its image processor's: {difference}.")

    if processor.get("swin_resize") == "windows":  # only our exports have it
        return {"TEST.SLIDING_WINDOW": True, "DATA.ZOOM": processor["swin_zoom"]}
    if processor.get("swin_resize"):
        return {"DATA.RESIZE": processor["swin_resize"]}
    kind = processor.get("image_processor_type") or processor.get("feature_extractor_type") or ""
    family = re.sub("(ImageProcessor|FeatureExtractor).*", "", kind)
    if family not in (*_TO_A_SQUARE, *_TO_A_SHORTER_SIDE, "ConvNext"):
        warn(f"{kind} is taken to resize to `size` and crop to `crop_size`")
    crops = processor.get("do_center_crop") or family == "ConvNext"
    if not processor.get("do_resize", True):
        warn("it does not resize, and we resize each whole image to the model's size")
        return {"TEST.CROP": False}
    if not crops and "size" not in processor:
        return {"TEST.CROP": False}

    resized, squashes = _sides(processor["size"], family in _TO_A_SQUARE)
    final = resized
    if family == "ConvNext":
        squashes = resized[0] >= _CONVNEXT_SQUASHES_FROM
        if not squashes:
            side = int(resized[0] / (processor.get("crop_pct") or 0.875))
            resized = side, side
    elif crops:
        final, _ = _sides(processor["crop_size"], True)
    elif not squashes:
        warn("it keeps each image's shape, and we resize each whole image to the model's size")
        return {"TEST.CROP": False}
    if image_size and final != (expected := _sides(image_size, True)[0]):
        warn("it gives {} x {} pixels, and the model takes {} x {}".format(*final, *expected))
    if squashes and resized == final:
        return {"TEST.CROP": False}

    if final[0] > resized[0]:
        warn("it pads the image for its crop, and we enlarge it")
    # Adding 0.5 stops the later division by CROP_PCT from rounding down a pixel.
    fraction = min(1.0, max(final) / (max(resized) + 0.5))
    if squashes and tuple(int(side / fraction) for side in final) != resized:
        warn("it crops other fractions of the height and the width")
    return {
        "TEST.CROP": True,
        "TEST.CROP_PCT": fraction if squashes else min(1.0, min(final) / (resized[0] + 0.5)),
        "TEST.CROP_SQUASH": squashes,
        "TEST.CROP_ROUNDING": processor.get("swin_crop_rounding", "down"),  # from our exports
    }


def _sides(size: Any, number_is_square: bool) -> tuple[tuple[int, int], bool]:
    """Return a processor's size as (height, width), and whether images get exactly that shape.

    If they do not, the size applies to the shorter side, and the aspect ratio is kept.
    """
    if isinstance(size, list):
        height, width = size
        return (int(height), int(width)), True
    if not isinstance(size, Mapping):
        return (int(size), int(size)), number_is_square
    if size.get("shortest_edge"):
        return _sides(size["shortest_edge"], False)
    return (int(size["height"]), int(size["width"])), True


def _differences(arch: Architecture) -> Iterable[str]:
    if arch.head.per_pixel:
        return upernet.differences(arch)
    return base.size_differences(arch, _stage_difference)


def _stage_difference(arch: Architecture, index: int) -> str | None:
    stage = arch.stages[index]
    if arch.version == 1 and stage.window != (arch.window_size,) * 2:
        return "it cannot shrink its position table with the window"
    height, width = (side // arch.stride(index) for side in arch.img_size)
    window = min(height, arch.window_size), min(width, arch.window_size)
    has_other_window = window != stage.window or shift_for((height, width), window) != stage.shift
    if arch.version == 2 and has_other_window:
        return "it rounds the feature map's size down, and so chooses another window or shift"
    return base.square_window_difference(arch, index)


def _write(source: Exported, out: Destination) -> None:
    model = source.model
    config = _config(source)
    if model.arch.head.per_pixel:
        state, config = upernet.to_hf(model, to_hf), upernet.hf_config(model, config)
        tag, auto_class = upernet.PIPELINE_TAG, upernet.AUTO_CLASS
    else:
        state = to_hf(model.state_dict())
        tag, auto_class = "image-classification", "AutoModelForImageClassification"
    base.write_folder(
        state,
        source,
        out,
        json_files={
            "config.json": {**config, **source.task},
            "preprocessor_config.json": _processor_config(source.preprocessing),
        },
        caveat=_preprocessing_caveat(source.preprocessing),
        pipeline_tag=tag,
        usage=f"from transformers import {auto_class}\n\n"
        f'model = {auto_class}.from_pretrained("THIS_FOLDER")',
    )


def _config(source: Exported) -> dict[str, Any]:
    """Return the content of the config.json that describes this model as a classifier."""
    arch = source.model.arch
    height, width = arch.img_size
    family = "Swinv2" if arch.version == 2 else "Swin"
    config = {
        "architectures": [f"{family}ForImageClassification"],
        "model_type": family.lower(),
        "image_size": height if height == width else [height, width],
        "patch_size": arch.patch_size,
        "num_channels": arch.in_chans,
        "embed_dim": arch.embed_dim,
        "depths": arch.depths,
        "num_heads": arch.num_heads,
        "window_size": arch.window_size,
        "mlp_ratio": arch.mlp_ratio,
        "qkv_bias": arch.qkv_bias,
        "drop_path_rate": source.model.drop.rate,
        "id2label": dict(enumerate(source.classes)),
        "label2id": {name: index for index, name in enumerate(source.classes)},
    }
    if arch.version == 2:
        stages = range(len(arch.depths))
        config["pretrained_window_sizes"] = [arch.pretrained_window(stage) for stage in stages]
    return config


def _processor_config(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the content of preprocessor_config.json. Only we read its `swin_*` entries."""
    height, width = preprocessing.size
    size = {"height": height, "width": width}
    preprocessor = {
        "image_processor_type": "BitImageProcessor",  # ViTImageProcessor cannot crop
        "size": size,
        "do_center_crop": preprocessing.crop_pct is not None,
        "crop_size": size,
        "do_convert_rgb": preprocessing.channels == 3,
        "resample": int(Image.Resampling[preprocessing.evaluation_filter.upper()]),
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }
    if preprocessing.crop_pct:
        resized = {name: math.floor(side / preprocessing.crop_pct) for name, side in size.items()}
        shorter = {"shortest_edge": min(resized.values())}
        preprocessor["size"] = resized if preprocessing.crop_squash else shorter
        preprocessor["swin_crop_rounding"] = preprocessing.crop_rounding
    if preprocessing.pads:
        preprocessor["swin_resize"] = preprocessing.resize
    if preprocessing.whole:
        preprocessor.update(swin_resize=preprocessing.whole, swin_zoom=preprocessing.zoom)
        # The pipeline needs a processor that can turn logits into masks.
        preprocessor["image_processor_type"] = "SegformerImageProcessor"
        preprocessor["do_resize"] = not preprocessing.slides
    return preprocessor


def _preprocessing_caveat(preprocessing: Preprocessing) -> str | None:
    """Return a warning if transformers' image processor gives other pixels than we do."""
    height, width = preprocessing.size
    if preprocessing.whole in ("crop", "pad") or preprocessing.zoom != 1:
        return (
            f"This model's images are {preprocessing.describe()}, which transformers' image "
            "processor cannot express. Scale them yourself, and pass do_resize=False."
        )
    if preprocessing.pads:
        return (
            "transformers' image processors cannot express DATA.RESIZE pad, and would squash an "
            f"image. First pad it to the shape of {height} x {width} with the colour "
            f"{preprocessing.fill}, or use the timm format, which pads."
        )
    if preprocessing.resize == "crop" and height != width and not preprocessing.crop_squash:
        return (
            f"transformers' image processors cannot resize an image to cover {height} x {width}, "
            "so they crop or pad it otherwise. With TEST.CROP_SQUASH True or DATA.RESIZE squash, "
            "they can give our pixels."
        )
    return None


FORMAT = Format(
    name="hf",
    library="transformers",
    offers=frozenset({"any_channels", "dense_head", "no_qkv_bias", "pretrained_windows"}),
    differences=_differences,
    matches=lambda state: any("embeddings.patch_embeddings." in name for name in state),
    read=_read,
    read_settings=_read_settings,
    write=_write,
    folder_files=lambda path: (base.WEIGHTS_FILE, "config.json", "preprocessor_config.json"),
)
