"""The CPU kernels are C, compiled on first use. The model also runs without them.

kernels.h is the guide to the C files.
"""

from swin.kernels.cpu.library import multiplies_in, takes, why_unavailable
from swin.kernels.cpu.operations import attention, layer_norm, linear

__all__ = ["attention", "layer_norm", "linear", "multiplies_in", "takes", "why_unavailable"]
