"""Checks that nothing else in a data folder claims to label the images that discovery found."""

from __future__ import annotations

from swin.data.audit.folder_names import check_class_folders
from swin.data.audit.unused import check_rival_tables
from swin.data.io.filenames import TRAIN
from swin.data.sources.found import Found
from swin.data.sources.root import DataRoot


def check_source(folder: DataRoot, found: Found) -> set[str]:
    """Refuse a split that convention may have misread. Return the tables that agree with it."""
    are_known = set(found.split.classes) <= folder.spec.known_classes
    if found.table or are_known or not found.by_convention:
        return set()
    agreeing = check_rival_tables(folder, found)
    if found.name in ("", TRAIN) and len(found.paths) == 1:
        check_class_folders(folder, found)
    return agreeing
