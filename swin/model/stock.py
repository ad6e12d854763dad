"""Names that the builders and the export still import."""

from __future__ import annotations

from typing import Iterator

from swin.model.attention import DotProductAttention, WindowAttention
from swin.model.blocks import Block, Mlp
from swin.model.blocks.v2 import CosineAttention
from swin.model.equivalence import log_once as log_once
from swin.model.equivalence import patched
from swin.model.layers import Stage
from swin.model.replaceable import LayerNorm, Linear
from swin.model.transformer import SwinTransformer


def changed_everywhere() -> Iterator[str]:
    """Describe each monkey patch of the model's classes, which changes every model."""
    classes = (SwinTransformer, Stage, Block, WindowAttention, Mlp, Linear, LayerNorm)
    reasons = [patched(kind, "forward") for kind in classes]
    reasons += [
        patched(kind, "attend", "project") for kind in (DotProductAttention, CosineAttention)
    ]
    return filter(None, reasons)
