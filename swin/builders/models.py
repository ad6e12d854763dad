"""Builds the model."""

from __future__ import annotations

from yacs.config import CfgNode

from swin.config.read import architecture, drop_schedule
from swin.devices.capabilities import CAPABILITIES
from swin.model import LayerDropout, NpuDropPath, SwinTransformer
from swin.optim.groups import freeze_stages


def build_model(cfg: CfgNode, device: str | None = None) -> SwinTransformer:
    """Build a model with random weights on the CPU, in the form that suits that kind of device."""
    device = device or cfg.MODEL.DEVICE.replace("auto", "cpu")
    can = CAPABILITIES[device]
    drop_type = cfg.MODEL.DROP.TYPE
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
