"""Runs `swin plan`, which works out what a config asks of each device, without any of them."""

from __future__ import annotations

from typing import Any

from yacs.config import CfgNode

from swin.config.read import architecture
from swin.resolve.layout import build_layout, fewest_micro_batches, memory_model


def build_plan(cfg: CfgNode) -> dict[str, Any]:
    if cfg.MODEL.PRETRAINED:  # only then does planning import torch
        from swin.resolve.pretrained import with_pretrained_shape

        cfg = with_pretrained_shape(cfg)
    device = "cpu" if cfg.MODEL.DEVICE == "auto" else cfg.MODEL.DEVICE
    arch = architecture(cfg)
    layout = build_layout(cfg, device)
    memory = memory_model(cfg, device)
    count = len(layout.stages)
    stages: list[dict[str, Any]] = []
    for index, units in enumerate(layout.stages):
        own = arch.units[units.start : units.stop]
        breakdown = memory.breakdown(own, index, count)
        stages.append(
            {
                "device": index,
                "units": [unit.name for unit in own],
                "parameters": sum(unit.parameters for unit in own),
                "flops": sum(unit.flops for unit in own),
                "bytes": sum(breakdown.values()),
                "memory": breakdown,
            }
        )
    flops = [stage["flops"] for stage in stages]
    # Devices wait while the pipeline fills and drains, and for its slowest stage throughout.
    slots = layout.accumulation + fewest_micro_batches(device, count) - 1
    busy = sum(flops) * layout.accumulation / (max(flops) * count * slots)
    return {
        "model": cfg.MODEL.NAME,
        "device": cfg.MODEL.DEVICE,
        "parameters": sum(stage["parameters"] for stage in stages),
        "layers_per_ipu": layout.layers,
        "stages": stages,
        "slowest_stage": flops.index(max(flops)),
        "idle_share": 1 - busy,
        "resolutions": [
            {"map": shape.size, "padded": shape.padded, "window": shape.window, "width": shape.dim}
            for shape in arch.stages
        ],
        "global_batch": layout.global_batch,
        "batch": layout.describe_batch(),
        "learning_rate": cfg.TRAIN.BASE_LR * layout.lr_scale(cfg.TRAIN.LR_REFERENCE_BATCH),
    }
