"""Reads paths on disk and in archives, and holds the stores in which images are kept."""
