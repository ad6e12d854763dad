"""Applies TRAIN.COMPILE block by block, so that blocks of one shape share their code."""

from __future__ import annotations

from typing import Collection, ContextManager

from torch import nn

from swin.kernels import guards
from swin.model import NpuDropPath, SwinTransformer, stock
from swin.model.attention import WindowAttention
from swin.model.blocks import Block
from swin.model.blocks.foreign import is_foreign
from swin.model.drop import Drop
from swin.utils import host

_VARIANTS = (
    64  # for each image size; every stage, shift and mode is one, and torch's own limit is 8
)


def compiling(
    model: SwinTransformer, units: Collection[str], sizes: int = 1
) -> ContextManager[None]:
    """Compile the blocks in place, so that names stay. `units` are those that this rank runs."""
    import torch._dynamo

    for name, block in model.named_modules():
        if isinstance(block, WindowAttention):  # a compiled call can neither compare nor log
            stock.allows_kernel(block, guards.within_windows(block))
        if is_foreign(block):
            block.compile(dynamic=False)
        if not isinstance(block, Block):
            continue
        is_whole = f"{name}.attn" in units and f"{name}.mlp" in units
        if is_whole and isinstance(block.drop_path, NpuDropPath):
            block.compile(dynamic=False)  # or the second stage's shape would make all sizes vary
        else:  # no graph can hold a pipeline's cut, or the choice of the samples to skip
            for layer in block.children():
                if not isinstance(layer, (Drop, nn.LayerNorm)):
                    layer.compile()
    return host.setting(torch._dynamo.config, "cache_size_limit", _VARIANTS * sizes)
