"""Finds config keys by words in their names or meanings."""

from __future__ import annotations

from typing import Any, Sequence

from swin.config.defaults import KEYS
from swin.errors import InputError, some_of


def find_keys(words: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return the keys that match every word, and first those whose names do."""

    def matches(text: str) -> bool:
        return all(
            word.lower().replace("-", "_") in text.lower().replace("-", "_") for word in words
        )

    names = [name for name, key in KEYS.items() if matches(f"{name} {key.meaning}")]
    if not names:
        raise InputError(f"No config key matches {some_of(words)}. `swin keys` lists them all.")
    names.sort(key=lambda name: not matches(name))
    return {name: {"default": KEYS[name].default, "meaning": KEYS[name].meaning} for name in names}
