"""The causes for which data cannot be read, as types that a caller can tell apart."""

from __future__ import annotations

import json
import shlex
from typing import Sequence

from swin.errors import InputError


class Unreadable(Exception):
    """One image cannot be read, and gets weight 0. The message says why."""


class Unlabelled(InputError):
    """Images have no labels, which is normal for a test split and for some tasks."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(f"{reason}. {remedy}".rstrip())
        self.reason = reason


def label_column_keys(titles: Sequence[str]) -> list[str]:
    """Return the key and value that choose these label columns."""
    are_plain = not any(set(title) & set(",[]()'\"") for title in titles)
    listed = ",".join(titles) if are_plain else json.dumps(list(titles), ensure_ascii=False)
    return ["DATA.LABEL_COLUMNS", listed]


def opts(*words: object) -> str:
    """Format keys and values as a `--opts` argument that a user can paste."""
    return f"`--opts {shlex.join(map(str, words))}`"
