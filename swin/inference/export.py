"""Writes a model in another library's layout, such that it loads strictly there."""

from __future__ import annotations

import json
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
from swin.model.attention import CosineAttention, WindowAttention
from swin.utils.outputs import Outputs
from swin.weights import geometry, layouts

_HF_FILES = ("model.safetensors", "config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class Exported:
    model: SwinTransformer
    classes: list[str]
    preprocessing: Preprocessing
    config: Mapping[str, Any]  # as plain values
    task: Mapping[str, Any] = field(default_factory=dict)  # what says how to read the outputs


def check_destination(layout: str, out: Path, outputs: Outputs) -> None:
    if layout == "hf" and any(Path(name).resolve() == out.resolve() for name in outputs.inputs):
        raise InputError(f"We never overwrite an input, as {out} is. Give another path.")
    for path in [out / name for name in _HF_FILES] if layout == "hf" else [out]:
        outputs.check(path, f"{layout} export")


def export(source: Exported, layout: str, out: Path, outputs: Outputs | None = None) -> None:
    model, outputs, kind = source.model, outputs or Outputs(overwrite=True), f"{layout} export"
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
    state, described = dict(model.state_dict()), None
    if layout == "hf":
        state, out, folder = layouts.to_hf(state), out / _HF_FILES[0], out
    elif layout == "timm":
        state = layouts.to_timm(state)
    elif layout == "torchvision":
        state = layouts.to_torchvision({**state, **dict(_buffers(model, layout))})
    else:
        state.update(_buffers(model, layout))
        described = {
            "model": state,
            "config": source.config,
            "classes": source.classes,
            **source.task,
        }
    with outputs.open(out, kind) as file:
        if out.suffix == ".safetensors":
            from safetensors.torch import save

            file.write(save({k: v.contiguous() for k, v in state.items()}, {"format": "pt"}))
        else:
            torch.save(described or state, file)
    if layout == "hf":
        for name, description in zip(_HF_FILES[1:], _hf_descriptions(source)):
            outputs.write_text(folder / name, kind, json.dumps(description, indent=2))


def _buffers(model: SwinTransformer, layout: str) -> Iterator[tuple[str, Tensor]]:
    """We rebuild these; Microsoft and torchvision store them."""
    for name, module in model.named_modules():
        if isinstance(module, WindowAttention):
            index, windows = module.relative_position_index, module.windows
            yield (
                f"{name}.relative_position_index",
                index if layout == "official" else index.flatten(),
            )
            if isinstance(module, CosineAttention):
                offsets = (2 * side - 1 for side in windows.window)
                yield (
                    f"{name}.relative_coords_table",
                    module.relative_coords_table.reshape(1, *offsets, 2),
                )
            if layout == "official" and windows.mask is not None:
                yield f"{name}_mask", windows.mask


def _hf_descriptions(source: Exported) -> tuple[dict[str, Any], dict[str, Any]]:
    arch, preprocessing = source.model.arch, source.preprocessing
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
        config["pretrained_window_sizes"] = [
            arch.pretrained_window(n) for n in range(len(arch.depths))
        ]
    whole = {"height": height, "width": width}
    preprocessor = {
        "image_processor_type": "BitImageProcessor",  # ViT's cannot crop
        "size": whole,
        "do_center_crop": preprocessing.crop_pct is not None,
        "crop_size": whole,
        "do_convert_rgb": arch.in_chans == 3,
        "resample": int(FILTERS[preprocessing.evaluation_filter]),
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }
    if preprocessing.crop_pct:
        preprocessor["size"] = {
            "shortest_edge": math.floor(min(height, width) / preprocessing.crop_pct)
        }
    return {**config, **source.task}, preprocessor
