"""Writes a model in another library's layout, such that it loads strictly there."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor

from swin import disk
from swin.data.preprocess import FILTERS, Preprocessing
from swin.errors import InputError
from swin.inference.export_onnx import write_onnx
from swin.model import SwinTransformer
from swin.model.attention import CosineAttention, WindowAttention
from swin.weights import geometry, layouts


@dataclass(frozen=True)
class Exported:
    model: SwinTransformer
    classes: list[str]
    preprocessing: Preprocessing
    config: Mapping[str, Any]  # as plain values


def export(source: Exported, layout: str, out: Path) -> None:
    model = source.model
    if layout != "hf" and out.is_dir():
        raise InputError(f"--out is the folder {out}; the {layout} format needs a file's name.")
    if layout == "onnx":
        write_onnx(model, source.classes, source.preprocessing, out)
        return
    if differences := geometry.differences(model.arch, layout):
        raise InputError(
            f"{geometry.LIBRARIES[layout]} cannot represent this model: {'; '.join(differences)}. "
            "--format onnx can."
        )
    state = dict(model.state_dict())
    if layout == "hf":
        _write_hf_folder(source, layouts.to_hf(state), out)
    elif layout == "timm":
        _write_state(layouts.to_timm(state), out)
    elif layout == "torchvision":
        _write_state(layouts.to_torchvision({**state, **dict(_buffers(model, layout))}), out)
    else:
        state.update(_buffers(model, layout))
        described = {"model": state, "config": source.config, "classes": source.classes}
        _write_state(state, out, described)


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


def _write_state(state: layouts.State, out: Path, wrapped: Mapping[str, Any] | None = None) -> None:
    with disk.replacing(out) as file:
        if out.suffix == ".safetensors":
            from safetensors.torch import save

            file.write(save({k: v.contiguous() for k, v in state.items()}, {"format": "pt"}))
        else:
            torch.save(wrapped or state, file)


def _write_hf_folder(source: Exported, state: layouts.State, out: Path) -> None:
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
    _write_state(state, out / "model.safetensors")
    disk.write_text(out / "config.json", json.dumps(config, indent=2))
    disk.write_text(out / "preprocessor_config.json", json.dumps(preprocessor, indent=2))
