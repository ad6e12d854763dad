"""Re-exports names that now live in `swin.formats`."""

from swin.formats import Weights, from_checkpoint, open_weights

__all__ = ["Weights", "from_checkpoint", "open_weights"]
