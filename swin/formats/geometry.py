"""Re-exports names that now live in `swin.formats`."""

from swin.formats import FORMATS, differences

__all__ = ["LIBRARIES", "differences"]

LIBRARIES = {name: format.library for name, format in FORMATS.items()}
