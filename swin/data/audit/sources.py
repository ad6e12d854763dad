"""Checks that a split is complete, and that nothing else claims to label its images."""

from __future__ import annotations

import collections
import re

from swin.data.audit.folder_names import check_class_folders
from swin.data.audit.unused import check_rival_tables
from swin.data.errors import opts
from swin.data.io.filenames import TRAIN
from swin.data.sources.found import Found
from swin.data.sources.root import DataRoot
from swin.errors import InputError, some_of

_SHARD = re.compile(r"(.*?)(\d+)-of-(\d{1,6})(?!\d)")  # as in train-00002-of-00004.parquet


def check_source(folder: DataRoot, found: Found) -> set[str]:
    """Refuse a split that convention may have misread. Return the tables that agree with it."""
    _check_shards(folder, found)
    are_known = set(found.split.classes) <= folder.spec.known_classes
    if found.table or are_known or not found.by_convention:
        return set()
    agreeing = check_rival_tables(folder, found)
    if found.name in ("", TRAIN) and len(found.paths) == 1:
        check_class_folders(folder, found)
    return agreeing


def _check_shards(folder: DataRoot, found: Found) -> None:
    """Refuse numbered shards of which some are missing. If a key chose them, only warn."""
    numbers = collections.defaultdict(set)
    for path in found.files if folder.file is None else ():
        if named := _SHARD.match(path.name):
            numbers[named[1], int(named[3])].add(int(named[2]))
    for (_, count), present in numbers.items():
        first = int(count in present)  # Some writers count from 1.
        if missing := sorted(set(range(first, first + count)) - present):
            lack = (
                f"{found.split.source}: of {count} shards, these are missing: {some_of(missing)}."
            )
            if found.by_convention:
                key = "DATA.TRAIN" if found.name in ("", TRAIN) else "DATA.VAL"
                first_file = found.files[0]
                pattern = first_file / ".." / re.sub(r"\d+-of-.*(?=\.)", "*", first_file.name)
                raise InputError(
                    f"{lack} Copy them. To do without, pass {opts(key, folder.relative(pattern))}."
                )
            folder.diagnostics.warn(lack)
