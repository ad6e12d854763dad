"""CPU kernels in C, compiled on first use. The model also runs without them."""

from swin.model.kernels.cpu.branches import mlp
from swin.model.kernels.cpu.library import multiplies_in, takes, why_unavailable
from swin.model.kernels.cpu.operations import attention, layer_norm, linear

__all__ = ["attention", "layer_norm", "linear", "mlp", "multiplies_in", "takes", "why_unavailable"]
