"""The causes for which data cannot be read, as types that a caller can tell apart."""

from __future__ import annotations

import shlex

from swin.errors import InputError


class Unreadable(Exception):
    """One image cannot be read, and gets weight 0. The message says why."""


class Unlabelled(InputError):
    """Images have no labels, which is normal for a test split and for some tasks."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(f"{reason}. {remedy}".rstrip())
        self.reason = reason


class NeedsSetting(InputError):
    """A file is a table of images, but reading it needs a config key or a package."""


def opts(*words: object) -> str:
    """Format keys and values as a `--opts` argument that a user can paste."""
    return f"`--opts {shlex.join(map(str, words))}`"
