"""Defines the description of a split that discovery returns and the audit reads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from swin.data.io.paths import DataPath
from swin.data.io.stores import EncodedStore
from swin.data.split import Split


@dataclass(frozen=True)
class Found:
    """A split that was read, and where it came from."""

    split: Split
    paths: Sequence[DataPath] = ()  # the folders, archives or tables that stand for the split
    files: Sequence[DataPath] = ()  # the shards that were read, which may lie inside `paths`
    name: str = ""  # TRAIN, VAL or TEST; empty for data that has no splits
    by_convention: bool = False  # no key named the paths
    table: str = ""  # the table that lists the images, if any
    label_columns: Sequence[str] = ()  # the titles of the labels, in a table or WebDataset's JSON
    test_images: frozenset[str] = frozenset()  # the stems of the images that it keeps for a test
    hold_out_warning: str = ""  # about a column that a random hold-out would ignore
    masks: EncodedStore | None = None  # one for each row of the split's store
