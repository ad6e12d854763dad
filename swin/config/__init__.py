"""Loads and validates configs. A loaded config is frozen."""

from swin.config.load import (
    Source,
    as_plain,
    dump,
    flatten,
    from_sources,
    load_config,
    origin_of,
    stored_source,
    with_overrides,
)

__all__ = [
    "Source",
    "with_overrides",
    "as_plain",
    "dump",
    "flatten",
    "from_sources",
    "load_config",
    "origin_of",
    "stored_source",
]
