"""Re-exports names that now live in the files of their formats."""

from swin.formats.hf import to_hf
from swin.formats.timm import to_timm

__all__ = ["to_hf", "to_timm"]
