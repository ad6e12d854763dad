"""Reads config files and flags as layers, and merges the layers into one frozen `Config`."""

from swin.config.layers import Layer, Level, Opts, dump, flatten, nest
from swin.config.merge import Config, as_yacs, load, merge, stored_values

__all__ = [
    "Config",
    "Layer",
    "Level",
    "Opts",
    "as_yacs",
    "dump",
    "flatten",
    "load",
    "merge",
    "nest",
    "stored_values",
]
