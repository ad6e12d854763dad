"""The Swin Transformer V1 and V2, the bases for a new block or head, and stochastic depth."""

from swin.model.architecture import BLOCKS, HeadInput
from swin.model.blocks import Block
from swin.model.drop import LayerDropout, NpuDropPath
from swin.model.heads import Head
from swin.model.transformer import SwinTransformer, Unit

__all__ = [
    "BLOCKS",
    "Block",
    "Head",
    "HeadInput",
    "LayerDropout",
    "NpuDropPath",
    "SwinTransformer",
    "Unit",
]
