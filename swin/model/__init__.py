"""The Swin Transformer V1 and V2, the bases for a new block or head, and stochastic depth."""

import importlib

from swin.model.architecture import BLOCKS
from swin.model.blocks import Block
from swin.model.drop import LayerDropout, NpuDropPath
from swin.model.heads import Head, HeadInput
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

# The kernels are a plug-in, which registers itself in `replaceable.REPLACEMENTS`. It is loaded here
# so that a model is as fast however it was built or unpickled. The model works without this line.
importlib.import_module("swin.kernels")
