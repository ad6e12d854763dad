"""Swin V1 and V2 from one definition, and the two ways to drop a branch."""

from swin.model.drop import LayerDropout, NpuDropPath
from swin.model.transformer import SwinTransformer, Unit

__all__ = ["LayerDropout", "NpuDropPath", "SwinTransformer", "Unit"]
