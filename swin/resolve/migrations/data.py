"""Lets a stored run read its data by the rules, and in the order, with which it began."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping

import numpy as np

from swin.data.spec import Conventions
from swin.data.split import Split
from swin.errors import InputError

_RELEASE_0_2 = Conventions(version=2, strict=False, judged_rows=50)
_RELEASE_0_1 = replace(
    _RELEASE_0_2,
    version=1,
    finds_split_column=False,
    finds_nested_tables=False,
    prefers_class_column=True,
)
_CONVENTIONS = {1: _RELEASE_0_1, 2: _RELEASE_0_2}


def stored_conventions(checkpoint: Mapping[str, Any]) -> Conventions:
    """Return the rules by which this run's release read data. 0.1.0 did not store them."""
    return _CONVENTIONS.get(checkpoint.get("run", {}).get("conventions", 1), Conventions())


def stored_encoding(checkpoint: Mapping[str, Any]) -> str:
    """Return `cp1252` if an earlier release took this run's UTF-8 for that, as its classes show."""
    names = "".join(checkpoint.get("classes") or ())
    if stored_conventions(checkpoint).strict or names.isascii():
        return ""
    try:
        names.encode("cp1252").decode("utf-8")
    except UnicodeError:
        return ""
    return "cp1252"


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


def validation_fingerprint(val: Split, stored: Mapping[str, Any] | None) -> str:
    """Return the split's fingerprint, or the stored one if only a corrected match changed it.

    0.2.0 gave every validation image of a repeated class name to the last class of that name.
    """
    if stored and val.labels.ndim == 1 and len(set(val.classes)) < len(val.classes):
        last = {name: index for index, name in enumerate(val.classes)}
        merged = np.array([last[name] for name in val.classes], np.int32)[val.labels]
        if replace(val, labels=merged).fingerprint() == stored["run"].get("validation"):
            return stored["run"]["validation"]
    return val.fingerprint()
