"""Re-exports a name that now lives in `swin.formats`."""

from swin.formats import class_names

__all__ = ["class_names"]
