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
from swin.inference.export_onnx import onnx_graph
from swin.model import SwinTransformer
from swin.model.attention import WindowAttention
from swin.model.blocks.v2 import CosineAttention
from swin.utils.outputs import Outputs
from swin.weights import geometry, layouts

log = logging.getLogger(__name__)

_HF_FILES = ("model.safetensors", "config.json", "preprocessor_config.json")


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


def check_destination(layout: str, out: Path, outputs: Outputs) -> None:
    """Raise if an export may not write its files at `out`."""
    if layout == "hf" and any(Path(name).resolve() == out.resolve() for name in outputs.inputs):
        raise InputError(f"We never overwrite an input, as {out} is. Give another path.")
    paths = [out / name for name in _HF_FILES] if layout == "hf" else [out]
    for path in paths:
        outputs.check(path, f"{layout} export")


def export(source: Exported, layout: str, out: Path, outputs: Outputs | None = None) -> None:
    """Write the model to `out` in the format `layout`, unless that would change its outputs."""
    model = source.model
    outputs = outputs or Outputs(overwrite=True)
    kind = f"{layout} export"
    if layout == "onnx":
        content = onnx_graph(model, source.classes, source.preprocessing, source.task)
        with outputs.open(out, kind) as file:
            file.write(content)
        return
    if differences := geometry.differences(model.arch, layout):
        raise InputError(
            f"{geometry.LIBRARIES[layout]} cannot represent this model: {'; '.join(differences)}. "
            "--format onnx can."
        )
    if layout == "hf" and source.preprocessing.pixel_range:
        raise InputError(
            "transformers' image processors cannot apply DATA.PIXEL_RANGE. "
            "--format onnx describes this model's input."
        )
    state = dict(model.state_dict())
    if layout == "hf":
        state = layouts.to_hf(state)
    elif layout == "timm":
        state = layouts.to_timm(state)
    elif layout == "torchvision":
        state = layouts.to_torchvision({**state, **dict(_buffers(model, layout))})
    else:
        state.update(_buffers(model, layout))
    path = out / _HF_FILES[0] if layout == "hf" else out
    with outputs.open(path, kind) as file:
        if path.suffix == ".safetensors":
            from safetensors.torch import save

            file.write(save({k: v.contiguous() for k, v in state.items()}, {"format": "pt"}))
        elif layout == "official":
            metadata = {"config": source.config, "classes": source.classes, **source.task}
            torch.save({"model": state, **metadata}, file)
        else:
            torch.save(state, file)
    if layout == "hf":
        for name, description in zip(_HF_FILES[1:], _hf_configs(source)):
            outputs.write_text(out / name, kind, json.dumps(description, indent=2))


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
        _warn_of_another_crop(preprocessing)
    return {**config, **source.task}, preprocessor


def _warn_of_another_crop(preprocessing: Preprocessing) -> None:
    height, width = preprocessing.size
    if height != width and not preprocessing.crop_squash:
        log.warning(
            f"transformers' image processors cannot resize an image to cover {height} x {width}, "
            "so they crop or pad it otherwise. With TEST.CROP_SQUASH True or TEST.CROP False, "
            "they can give our pixels."
        )
    elif preprocessing.crop_rounding != "down":
        log.warning(
            "transformers rounds the centre crop's offset down, so it crops some images one pixel "
            "from where we do. `swin eval --opts TEST.CROP_ROUNDING down` scores its pixels."
        )
