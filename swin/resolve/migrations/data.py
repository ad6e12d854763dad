"""Lets a stored run read its data by the rules, and in the order, with which it began."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping

from swin.data.spec import Conventions
from swin.data.split import Split
from swin.errors import InputError

_CONVENTIONS = {
    1: replace(
        Conventions(version=1),
        finds_split_column=False,
        finds_nested_tables=False,
        prefers_class_column=True,
    ),
}


def stored_conventions(checkpoint: Mapping[str, Any]) -> Conventions:
    """Return the rules of reading of the release that began this run. 0.1.0 stored no number."""
    return _CONVENTIONS.get(checkpoint.get("run", {}).get("conventions", 1), Conventions())


def as_stored(whole: Split, checkpoint: Mapping[str, Any] | None) -> Split | None:
    """Return the data with the classes and order that trained `checkpoint`, if it is that data."""
    if not (checkpoint and "data" in checkpoint.get("run", {})):
        return None
    try:
        whole = whole.matched_to(checkpoint.get("classes") or (), "the checkpoint")
    except InputError:
        return None
    # 0.1.0 kept the order of the table or the archive.
    if whole.fingerprint() != checkpoint["run"]["data"]:
        whole = whole.in_standard_order()
    return whole if whole.fingerprint() == checkpoint["run"]["data"] else None
