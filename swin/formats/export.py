"""Export a model in another library's layout, so that it loads strictly there."""

from __future__ import annotations

import json
import logging
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor

from swin.data.transforms.preprocess import FILTERS, Preprocessing
from swin.errors import InputError
from swin.formats import geometry, layouts, upernet
from swin.formats.export_timm import timm_config
from swin.formats.model_card import History, model_card
from swin.formats.onnx import onnx_graph
from swin.model import SwinTransformer
from swin.model.architecture import BlockSpecMoe
from swin.model.attention import WindowAttention
from swin.model.blocks.v2 import CosineAttention
from swin.utils.outputs import Outputs

log = logging.getLogger(__name__)

_WEIGHTS, _CARD = "model.safetensors", "README.md"
_JSON_FILES = {"hf": ("config.json", "preprocessor_config.json"), "timm": ("config.json",)}


@dataclass(frozen=True)
class Exported:
    """A model to export, with the metadata that is written beside its weights."""

    model: SwinTransformer
    classes: list[str]
    preprocessing: Preprocessing
    config: Mapping[str, Any]  # as plain values
    task: Mapping[str, Any] = field(
        default_factory=dict
    )  # metadata on how to interpret the outputs
    history: History = History()


def names_a_folder(layout: str, out: Path) -> bool:
    """Return whether to write a folder. For timm that is one that exists, or a new bare name."""
    is_new_and_bare = not (out.suffix or out.exists())
    return layout == "hf" or (layout == "timm" and (out.is_dir() or is_new_and_bare))


def check_destination(layout: str, out: Path, outputs: Outputs) -> None:
    """Raise if an export may not write its files at `out`."""
    is_folder = names_a_folder(layout, out)
    if is_folder and any(Path(name).resolve() == out.resolve() for name in outputs.inputs):
        raise InputError(f"We never overwrite an input, as {out} is. Give another path.")
    paths = [out / name for name in (_WEIGHTS, *_JSON_FILES[layout])] if is_folder else [out]
    for path in paths:
        outputs.check(path, f"{layout} export")


def export(
    source: Exported,
    layout: str,
    out: Path,
    outputs: Outputs | None = None,
    as_folder: bool = False,
) -> None:
    """Write the model to `out` in the format `layout`, unless that would change its outputs."""
    model = source.model
    outputs = outputs or Outputs(overwrite=True)
    kind = f"{layout} export"
    if layout == "onnx" and model.arch.experts.eval_capacity:
        raise InputError(
            "ONNX cannot hold MODEL.SWIN_MOE.EVAL_CAPACITY, as the capacity follows the batch's "
            "size. Make it False."
        )
    if layout == "onnx":
        content = onnx_graph(model, source.classes, source.preprocessing, source.task)
        with outputs.open(out, kind) as file:
            file.write(content)
        return
    if model.arch.block is BlockSpecMoe:
        raise InputError(f"MODEL.TYPE swin_moe cannot be exported as {layout}. --format onnx can.")
    if differences := geometry.differences(model.arch, layout):
        raise InputError(
            f"{geometry.LIBRARIES[layout]} cannot represent this model: {'; '.join(differences)}. "
            "--format onnx can."
        )
    as_folder = as_folder or layout == "hf"
    if as_folder and source.preprocessing.pixel_range:
        raise InputError(
            f"The preprocessing of {geometry.LIBRARIES[layout]} cannot apply DATA.PIXEL_RANGE. "
            "--format onnx describes this model's input."
        )
    state = dict(model.state_dict())
    if layout == "hf":
        state = upernet.to_hf(model) if model.arch.head.per_pixel else layouts.to_hf(state)
    elif layout == "timm":
        state = layouts.to_timm(state)
    elif layout == "torchvision":
        state = layouts.to_torchvision({**state, **dict(_buffers(model, layout))})
    else:
        state.update(_buffers(model, layout))
    path = out / _WEIGHTS if as_folder else out
    with outputs.open(path, kind) as file:
        if path.suffix == ".safetensors":
            from safetensors.torch import save

            file.write(save({k: v.contiguous() for k, v in state.items()}, {"format": "pt"}))
        elif layout == "official":
            metadata = {"config": source.config, "classes": source.classes, **source.task}
            torch.save({"model": state, **metadata}, file)
        else:
            torch.save(state, file)
    if as_folder:
        _describe(source, layout, out, outputs)


def _describe(source: Exported, layout: str, folder: Path, outputs: Outputs) -> None:
    """Write the library's JSON files and a model card beside the weights."""
    kind = f"{layout} export"
    preprocessing = source.preprocessing
    if layout == "hf":
        descriptions = list(_hf_configs(source))
        caveats = list(_hf_caveats(preprocessing))
    else:
        config = timm_config(source.model.arch, source.classes, preprocessing)
        descriptions = [{**config, **source.task}]
        caveats = list(_timm_caveats(preprocessing))
    for name, description in zip(_JSON_FILES[layout], descriptions):
        outputs.write_text(folder / name, kind, json.dumps(description, indent=2))
    for caveat in caveats:
        log.warning(caveat)
    card = model_card(
        geometry.LIBRARIES[layout], source.history, source.classes, preprocessing, caveats
    )
    try:
        outputs.write_text(folder / _CARD, kind, card)
    except InputError as error:  # such as a card that the user has edited
        log.warning(f"No model card was written. {error}")


def _buffers(model: SwinTransformer, layout: str) -> Iterator[tuple[str, Tensor]]:
    """Yield the derived buffers that Microsoft's and torchvision's state dicts include."""
    for name, module in model.named_modules():
        if isinstance(module, WindowAttention):
            windows = module.windows
            index = module.relative_position_index
            index = index if layout == "official" else index.flatten()
            yield f"{name}.relative_position_index", index
            if isinstance(module, CosineAttention):
                sides = (2 * side - 1 for side in windows.window)
                table = module.relative_coords_table.reshape(1, *sides, 2)
                yield f"{name}.relative_coords_table", table
            if layout == "official" and windows.mask is not None:
                yield f"{name}_mask", windows.mask


def _hf_configs(source: Exported) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the content of transformers' config.json and preprocessor_config.json."""
    arch = source.model.arch
    preprocessing = source.preprocessing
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
    size = {"height": height, "width": width}
    preprocessor = {
        "image_processor_type": "BitImageProcessor",  # ViTImageProcessor cannot crop
        "size": size,
        "do_center_crop": preprocessing.crop_pct is not None,
        "crop_size": size,
        "do_convert_rgb": arch.in_chans == 3,
        "resample": int(FILTERS[preprocessing.evaluation_filter]),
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
        config = upernet.hf_config(source.model, config)
    return {**config, **source.task}, preprocessor


def _timm_caveats(preprocessing: Preprocessing) -> Iterator[str]:
    """Say where timm's transform gives other pixels than ours."""
    if preprocessing.resize != "crop":
        return
    height, width = preprocessing.size
    if preprocessing.crop_rounding == "down" or (height != width and not preprocessing.crop_squash):
        yield "timm rounds this centre crop otherwise, so it crops some images a pixel from ours."


def _hf_caveats(preprocessing: Preprocessing) -> Iterator[str]:
    """Say where transformers' image processor gives other pixels than ours."""
    height, width = preprocessing.size
    if preprocessing.whole not in ("", "squash"):
        yield (
            f"This model's images are {preprocessing.describe()}, and transformers' image "
            "processor would squash them. Scale or cut them yourself, and pass do_resize=False."
        )
    elif preprocessing.pads:
        yield (
            "transformers' image processors cannot express DATA.RESIZE pad, and would squash an "
            f"image. First pad it to the shape of {height} x {width} with the colour "
            f"{preprocessing.fill}, or use the timm format, which pads."
        )
    elif preprocessing.resize == "squash":
        return
    elif height != width and not preprocessing.crop_squash:
        yield (
            f"transformers' image processors cannot resize an image to cover {height} x {width}, "
            "so they crop or pad it otherwise. With TEST.CROP_SQUASH True or DATA.RESIZE squash, "
            "they can give our pixels."
        )
    elif preprocessing.crop_rounding != "down":
        yield (
            "transformers rounds the centre crop's offset down, so it crops some images one pixel "
            "from where we do. `swin eval --opts TEST.CROP_ROUNDING down` scores its pixels."
        )
