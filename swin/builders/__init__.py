"""Constructs objects from a resolved config. Nothing here reads a file or changes the config."""
