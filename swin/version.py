"""The release's version, which every checkpoint records."""

__version__ = "0.4.0"
