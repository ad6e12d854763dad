"""Builds the model."""

from __future__ import annotations

import contextlib

from yacs.config import CfgNode

from swin.builders.setup import Setup
from swin.config import flatten
from swin.config.read import architecture, drop_schedule
from swin.engine.devices.capabilities import CAPABILITIES
from swin.engine.optim.optimizers import freeze_stages
from swin.model import LayerDropout, NpuDropPath, SwinTransformer
from swin.model.drop import Drop
from swin.model.skeleton import without_weights
from swin.model.transformer import Origin


def build_model(cfg: CfgNode, device: str | None = None) -> SwinTransformer:
    """Build a model with random weights on the CPU, in the form that suits that kind of device."""
    device = device or cfg.MODEL.DEVICE.replace("auto", "cpu")
    can = CAPABILITIES[device]
    model = SwinTransformer(
        architecture(cfg),
        drop_schedule(cfg),
        drop_class=_drop_class(cfg, device),
        dropout=cfg.MODEL.DROP_RATE,
        # Such a compiler has its own recomputation, and knows only torch's plain operators.
        checkpointing=cfg.TRAIN.USE_CHECKPOINT and not can.compiles_ahead,
        kernels="plain" if can.compiles_ahead else cfg.MODEL.KERNELS,
    )
    model.origin = Origin(flatten(cfg))
    freeze_stages(model, cfg.MODEL.FREEZE_STAGES)
    return model


def model_for(setup: Setup) -> SwinTransformer:
    """Build this rank's model. When sharding, only rank 0's has values, which it deals out."""
    with contextlib.nullcontext() if setup.holds_weights else without_weights():
        return build_model(setup.cfg, setup.device.name)


def adapt_model(model: SwinTransformer, cfg: CfgNode, device: str) -> SwinTransformer:
    """Give a user's own model the settings with which `build_model` would have built one."""
    model.arch = architecture(cfg)
    before = model.drop.block_rates(model.arch.depth)
    model.drop = drop_schedule(cfg)
    after = model.drop.block_rates(model.arch.depth)
    for block, old, new in zip(model.blocks(), before, after):
        for holder in list(block.modules()):
            for name, drop in list(holder.named_children()):
                if not isinstance(drop, Drop):
                    continue
                rate = new if drop.rate == old else 0  # one that the user has turned off stays so
                if type(drop) in (LayerDropout, NpuDropPath):
                    setattr(holder, name, _drop_class(cfg, device)(rate))
                getattr(holder, name).set_rate(rate, model.drop.rescale)
    if cfg.TRAIN.USE_CHECKPOINT:
        model.set_grad_checkpointing(True)
    if model.kernels != cfg.MODEL.KERNELS:
        model.use_kernels(cfg.MODEL.KERNELS)
    freeze_stages(model, cfg.MODEL.FREEZE_STAGES)
    return model


def _drop_class(cfg: CfgNode, device: str) -> type[Drop]:
    can = CAPABILITIES[device]
    drop_type = cfg.MODEL.DROP.TYPE
    static = can.static_shapes or (
        drop_type == "auto" and (cfg.TRAIN.COMPILE or can.prefers_masking)
    )
    return NpuDropPath if static or drop_type == "npu_drop_path" else LayerDropout
