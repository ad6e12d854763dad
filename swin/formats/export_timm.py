"""Describes a model in the config.json from which timm's `local-dir:` builds it."""

from __future__ import annotations

from typing import Any, Sequence

from swin.data.transforms.preprocess import Preprocessing
from swin.model.architecture import Architecture

# Any of timm's names of that version will do, as `model_args` replaces its whole shape.
_ARCHITECTURES = {1: "swin_tiny_patch4_window7_224", 2: "swinv2_tiny_window8_256"}
_SHAPE = "patch_size in_chans embed_dim depths num_heads window_size mlp_ratio qkv_bias img_size"


def timm_config(
    arch: Architecture, classes: Sequence[str], preprocessing: Preprocessing
) -> dict[str, Any]:
    shape = {name: getattr(arch, name) for name in _SHAPE.split()}
    if arch.version == 2:
        stages = range(len(arch.depths))
        shape["pretrained_window_sizes"] = [arch.pretrained_window(stage) for stage in stages]
    crop = "squash" if preprocessing.crop_squash else "center"
    return {
        "architecture": _ARCHITECTURES[arch.version],
        "num_classes": len(classes),
        "label_names": list(classes),
        "model_args": shape,
        "pretrained_cfg": {
            "input_size": preprocessing.shape,
            "fixed_input_size": True,
            "interpolation": preprocessing.evaluation_filter,
            "crop_mode": {"crop": crop, "squash": "squash", "pad": "border"}[preprocessing.resize],
            "crop_pct": preprocessing.crop_pct or 1.0,
            "mean": preprocessing.mean,
            "std": preprocessing.std,
            "num_classes": len(classes),
            "classifier": "head.fc",
        },
        "swin_exif_rotate": preprocessing.exif_rotate,
    }
