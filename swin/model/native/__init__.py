"""CPU kernels in C, compiled on first use. The model also runs without them."""

from swin.model.native.library import why_unavailable
from swin.model.native.operations import (
    attention,
    handles,
    handles_products,
    layer_norm,
    linear,
    mlp,
)

__all__ = [
    "attention",
    "handles",
    "handles_products",
    "layer_norm",
    "linear",
    "mlp",
    "why_unavailable",
]
