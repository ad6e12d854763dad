"""Re-exports a name that now lives in `swin.formats.base`."""

from swin.formats.base import History

__all__ = ["History"]
