"""Float32 CPU kernels in C, compiled on first use. The model also runs without them."""

from swin.model.native.library import why_unavailable
from swin.model.native.operations import attention, handles, layer_norm, mlp

__all__ = ["attention", "handles", "layer_norm", "mlp", "why_unavailable"]
