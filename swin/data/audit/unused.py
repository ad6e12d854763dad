"""Reports the tables, images and folders that discovery did not use.

Where an unused table would give the images other labels, the data is refused.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from typing import Sequence

from swin.data.errors import label_column_keys, opts
from swin.data.io import filenames
from swin.data.io.filenames import ANY_SPLIT, TEST, VAL, has_image_name, matches, mentions
from swin.data.io.paths import DataPath, entries
from swin.data.sources.folders import image_names
from swin.data.sources.found import Found
from swin.data.sources.lookup import Index
from swin.data.sources.manifest import COMPARED_ROWS, Manifest
from swin.data.sources.root import DataRoot
from swin.data.spec import TargetKind
from swin.data.split import Split
from swin.data.tables.label_columns import likely_labels
from swin.errors import InputError, counted, some_of

_LabelledRows = Sequence["tuple[Sequence[str], bytes]"]  # a table's cells, and the folder's label

_OPENED_FILES = 5
_MAX_LISTED = 200_000  # rows; the folders of a longer table are not listed
_QUOTED_IMAGE = re.compile(f'{filenames.IMAGE_EXTENSION}"'.encode(), re.IGNORECASE)


def check_rival_tables(folder: DataRoot, found: Found) -> set[str]:
    """Refuse class folders that a table contradicts. Return the tables that agree with them."""
    agreeing = set()
    for table in folder.tables_near(found.paths):
        manifest = _peek(folder, table, [found.split], found.paths)
        rows = _labelled_rows(manifest, found.split) if manifest else []
        if manifest and rows and _agrees(folder, found, manifest, rows):
            folder.diagnostics.ignore(table, "the folders give the labels")
            agreeing.add(str(table))
    return agreeing


def _peek(
    folder: DataRoot, table: DataPath, splits: Sequence[Split], own: Sequence[DataPath] = ()
) -> Manifest | None:
    """Open a table, recognizing its ids among the splits' names so that no folder is listed."""
    return folder.peek(table, own, functools.partial(_stems_among, splits))


def _stems_among(splits: Sequence[Split], stems: set[str]) -> set[str]:
    names = (name for split in splits for name in split.store.names)
    return stems.intersection(map(filenames.stem, names))


def _labelled_rows(manifest: Manifest, split: Split) -> _LabelledRows:
    """Return the table's rows that name an image of `split`, each with that image's label."""
    if manifest.embedded:
        return []
    rows = manifest.first_rows()
    stems = {filenames.stem(name) for name, _ in rows}
    labels = {
        split.location(index): split.labels[index].tobytes()
        for index in range(len(split))
        if filenames.stem(split.store.names[split.row(index)]) in stems
    }
    index = Index(labels)
    found = [(row, labels[paths[0]]) for name, row in rows if len(paths := index.find(name)) == 1]
    are_ids = not any(has_image_name(name) for name, _ in rows[:1])
    # A few small numbers in any table could pass for the ids of images.
    return [] if are_ids and 2 * len(found) < min(len(split), COMPARED_ROWS) else found


def _agrees(folder: DataRoot, found: Found, manifest: Manifest, rows: _LabelledRows) -> bool:
    """Return whether a table says no more than the folders do, and refuse it if it differs."""
    columns = manifest.columns
    table = folder.relative(manifest.table.path)
    if columns.split is not None and not found.name:
        folder.diagnostics.warn(
            f"{manifest.source} has the column {columns.titles[columns.split]!r}, which is "
            f"ignored. To go by it, pass {opts('DATA.TRAIN', table)}."
        )
    others = columns.others()
    if len(rows) > 4 * len({label for _, label in rows}):
        # A column that tells many images of a class apart is an id or a measurement.
        others = [n for n in others if len({row[n] for row, _ in rows}) < len(rows)]
    rivals = columns.titled("labels?") or others
    if not rivals:
        return bool(found.name)
    if any(_gives_same_labels(found.split, rows, column) for column in rivals):
        return True
    key = "DATA.VAL" if found.name in (VAL, TEST) else "DATA.TRAIN"
    keys = [key, table]
    if len(columns.titled("labels?") or columns.others()) > 1 and not folder.spec.label_columns:
        keys += label_column_keys(likely_labels(columns, rivals))
    raise InputError(
        f"{manifest.source} names the images in {found.split.source}, but their folders "
        f"({some_of(found.split.classes, 3)}) would give them other labels. For the table, pass "
        f"{opts(*keys)}. For the folders, pass {opts(key, folder.glob_of(found.paths))}."
    )


def _gives_same_labels(split: Split, rows: _LabelledRows, column: int) -> bool:
    pairs = {(row[column], label) for row, label in rows}
    if not len(pairs) == len({cell for cell, _ in pairs}) == len({label for _, label in pairs}):
        return False
    classes = set(split.classes)
    return split.labels.ndim > 1 or all(
        cell not in classes or cell == split.classes[int.from_bytes(label, "little")]
        for cell, label in pairs
    )


def report(folder: DataRoot, found: Sequence[Found], agreeing: set[str]) -> None:
    """Warn of what no split took. `found` starts with the training split."""
    if folder.spec.targets in (TargetKind.NONE, TargetKind.MASK):
        return
    splits = [one.split for one in found]
    is_folder = folder.file is None
    read = agreeing | {one.table for one in found}
    explained = {stem for one in found for stem in one.test_images}
    for table in folder.tables_near() if is_folder else ():
        if str(table) not in read:
            with contextlib.suppress(InputError):
                explained |= _report_table(folder, table, found)
    if all(split.whole_size <= _MAX_LISTED for split in splits):
        listed = [one.split for one in found if one.table and one.split.store.has_paths]
        _report_unlisted(folder, listed, explained)
    if is_folder:
        _report_folders(folder, splits)
    if is_folder and not found[0].table:
        _report_other_formats(folder)


def _report_table(folder: DataRoot, table: DataPath, found: Sequence[Found]) -> set[str]:
    """Warn if an unread table names images of the splits. Return the stems that it lists."""
    splits = [one.split for one in found]
    is_test = matches(mentions(TEST), table.path.stem)
    is_small = sum(map(len, splits)) <= _MAX_LISTED
    manifest = folder.peek(table) if is_small else _peek(folder, table, splits)
    if manifest is None:
        return set()
    folder.diagnostics.ignore(table, "not the training or the validation split")
    is_deliberate = is_test or (folder.spec.train and found[0].table)
    if not is_deliberate and (count := sum(len(_labelled_rows(manifest, s)) for s in splits)):
        folder.diagnostics.warn(
            f"{table} names {counted(count, 'image')} of this data, but is not read. "
            "DATA.TRAIN and DATA.VAL name the tables to read."
        )
    return {filenames.stem(name) for name, _ in manifest.first_rows()}


def _report_unlisted(folder: DataRoot, splits: Sequence[Split], explained: set[str]) -> None:
    listed = {
        os.path.normpath(split.store.location(row))
        for split in splits
        for row in range(split.whole_size)
    }
    unlisted = [
        entry.path
        for parent in sorted(filter(os.path.isdir, {os.path.dirname(path) for path in listed}))
        for entry in entries(parent)
        if has_image_name(entry.name)
        and entry.path not in listed
        and filenames.stem(entry.name) not in explained
    ]
    if unlisted:
        folder.diagnostics.ignore(some_of(unlisted, 3), "in no table", len(unlisted))
        folder.diagnostics.warn(
            f"{counted(len(unlisted), 'image')} beside those of {splits[0].source} left out, as "
            f"no row names them: {some_of(unlisted, 3)}."
        )


def _report_folders(folder: DataRoot, splits: Sequence[Split]) -> None:
    start = f"{folder.root}/"
    is_small = sum(map(len, splits)) <= _MAX_LISTED
    used = set(splits[0].classes)
    for split in splits:
        paths = map(split.location, range(0, len(split), 1 if is_small else 1 + len(split) // 1000))
        used.update(p[len(start) :].partition("/")[0] for p in paths if p.startswith(start))
    left_out = []
    for path in folder.root.folders(".*" if is_small else mentions(ANY_SPLIT)):
        if path.name not in used and next(image_names(path), None):
            folder.diagnostics.ignore(path, "neither the training nor the validation split", 0)
            if not matches(rf"{mentions(TEST)}|.*(pred\w*|unlabell?ed)", path.name):
                left_out.append(path.name)
    if left_out and not (folder.spec.train or folder.spec.val or folder.spec.image_dirs):
        folder.diagnostics.warn(
            f"{folder.root}: the images in {some_of(left_out)} are left out. DATA.TRAIN and "
            "DATA.VAL name the splits; DATA.TRAIN . takes every folder as a class."
        )


def _report_other_formats(folder: DataRoot) -> None:
    """Warn of spreadsheets, and of JSON that names images, beside class folders."""
    for path in folder.root.files(r"(?!readme|licen).*\.(xlsx?|ods|json)")[:_OPENED_FILES]:
        with contextlib.suppress(InputError), path.open() as file:
            if not matches(r".*\.json", path.name) or _QUOTED_IMAGE.search(file.read(2**20)):
                folder.diagnostics.ignore(path, "not a format of table that is read")
                folder.diagnostics.warn(
                    f"{path} is not read, and the folders give the labels. If it has others, "
                    "save it as CSV and name that with DATA.TRAIN."
                )
