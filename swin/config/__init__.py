"""Configs: defaults, loading and validation. A loaded config is frozen."""

from swin.config.load import (
    Source,
    amended,
    as_plain,
    dump,
    flatten,
    from_sources,
    load_config,
    origin_of,
    stored_source,
)

__all__ = [
    "Source",
    "amended",
    "as_plain",
    "dump",
    "flatten",
    "from_sources",
    "load_config",
    "origin_of",
    "stored_source",
]
