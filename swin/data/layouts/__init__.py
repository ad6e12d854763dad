"""Detects where a data set keeps its training, validation and test splits.

Each function in LAYOUTS returns a split's paths under one naming convention, and the first match
wins. `split` is a regex of the split's names (TRAIN, VAL or TEST), or empty for all the data. If
the labels could come from two places, `detect` raises InputError.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import List, Sequence

import numpy as np

from swin.data.io import DataPath
from swin.data.io.filenames import (
    ANY_SPLIT,
    ARCHIVE,
    PART,
    TABLE,
    TAR,
    TEST,
    TRAIN,
    VAL,
    matches,
    mentions,
)
from swin.data.io.stores import EncodedStore
from swin.data.layouts import masks
from swin.data.layouts.root import META, DataRoot, Source
from swin.data.sources.folders import Listing
from swin.data.spec import TargetKind
from swin.data.split import class_name
from swin.data.tables import LABEL
from swin.data.tables.columns import FOLD, GROUP, SPLIT, Columns, mask_column
from swin.errors import InputError, opts, some_of

Paths = List[DataPath]

_LIST = r"\.(csv|tsv|txt)"
_TABLE_IN_FOLDER = rf"(metadata|_classes|labels?|val_annotations){TABLE}"
_NOT_A_CLASS = rf"{mentions(ANY_SPLIT)}|(.*[_. -])?(pred\w*|unlabell?ed)|{META}"
_LIKE_A_SPLIT = f"{mentions(ANY_SPLIT)}|{PART}|dev|eval(uation)?|hold[_ -]?out|learn(ing)?"
_SHARD = re.compile(r"(.*?)(\d+)-of-(\d{1,6})(?!\d)")  # as in train-00002-of-00004.parquet


def _named_table(root: DataRoot, split: str) -> Paths:
    """Return the label table named after a data split, in a list that is empty if there is none.

    Examples are `train.csv`, `train_labels.csv`, `meta/train.txt` and Microsoft's `train_map.txt`.
    """
    named = rf"({split})([_-]?labels)?|labels[_-]({split})"
    pattern = rf"({named})({_LIST}|\.jsonl)|.*_map_({split})\.(txt|json)"
    tables = _without_predictions(root, root.top.files(pattern))
    if not (tables or root.folders_of(split)) and split == VAL:
        tables = root.top.files(pattern)  # predictions, which reading refuses by name
    if not (tables or _named_zip(root, split)):
        tables = root.top.files(rf"({split})_map\.txt")
    tables = tables or [table for meta in root.top.folders(META) for table in meta.files(pattern)]
    return _only(root, tables, split)


def _named_folder(root: DataRoot, split: str) -> Paths:
    return _only(root, root.top.folders(split), split)


def _prefixed_folder(root: DataRoot, split: str) -> Paths:
    """Return a list of the one folder whose name contains the data split's name, or [].

    `seg_train` beside `seg_test` counts, but the class folder `freight_train` beside `bus` does
    not.
    """
    names = {class_name(path.name) for path in root.top.folders()}
    training, folders = root.top.folders(mentions(TRAIN)), root.top.folders(mentions(split))
    are_classes = names & root.spec.known_classes or not all(
        matches(_NOT_A_CLASS, n) for n in names
    )
    if are_classes or not len(training) == len(folders) == 1:
        return []
    has_labels = training[0].folders() or training[0].files(_TABLE_IN_FOLDER)
    return (
        folders if has_labels or root.top.files(f".*{_LIST}") or not root.spec.needs_labels else []
    )


def _named_zip(root: DataRoot, split: str) -> Paths:
    return _only(root, root.top.files(rf"({split})\.zip"), split)


def _named_shards(root: DataRoot, split: str) -> Paths:
    """Return a data split's shards, such as `train-000.tar` or `data/train-*.parquet`, or [].

    `train.tar` beside `bus.tar` and `car.tar` is taken as a class, and is not returned.
    """
    tars_are_classes = len(root.top.files(f"(?!.*({ANY_SPLIT}|dev)).*{TAR}")) > 1
    extensions = [] if tars_are_classes and not root.top.files(VAL + TAR) else [TAR]
    for extension in [*extensions, r"\.parquet"]:
        pattern = rf"(.*[_.-])?({split})([_.\d-].*)?{extension}"
        folders = [root.top, *root.top.folders("data")]
        if shards := [path for folder in folders for path in folder.files(pattern)]:
            return shards
    return []


def _versioned_table(root: DataRoot, split: str) -> Paths:
    """Return a list of the data split's one label table named like `train_v2.csv`, or []."""
    tables = root.top.files(f"(?!.*(split|test)){mentions(split)}{_LIST}")
    columns = root.peek(tables[0]) if len(tables) == 1 and not root.top.folders(TRAIN) else None
    return tables if columns and columns.filled else []


LAYOUTS = (
    _named_table,
    _named_folder,
    _prefixed_folder,
    _named_zip,
    _named_shards,
    _versioned_table,
)


def locate(root: DataRoot, split: str) -> Paths:
    """Return the folders, archives or tables of a data split, or [] if none is found.

    DATA.TRAIN or DATA.VAL decides if it is set, and otherwise the first naming convention that
    fits.
    """
    if paths := root.given(split):
        return paths
    if root.file or has_no_splits(root):
        return []
    if root.prefer_zip and split == TRAIN and not _named_zip(root, split) and not locate(root, VAL):
        raise InputError(f"DATA.ZIP_MODE is on, but {root.top} holds no train.zip.")
    layouts = [_named_zip] if root.prefer_zip else LAYOUTS
    return next(filter(None, (layout(root, split) for layout in layouts)), [])


def has_no_splits(root: DataRoot) -> bool:
    """Return whether top-level folders are classes and not splits, as `train/` beside `bus/` is."""
    top, given = root.top, root.given(TRAIN)
    are_classes = all(path.is_folder and not path.folders() for path in given)
    tops = {root.relative(path).partition("/")[0] for path in given}
    if "." in tops or (len(tops) > 1 and are_classes):
        return True
    named = top.folders(ANY_SPLIT)
    if not named or {class_name(path.name) for path in named} <= root.spec.known_classes:
        return bool(named)
    return (
        not top.files(f".*({ANY_SPLIT}).*{TABLE}")
        and any(not path.files(f".*{TABLE}") for path in top.folders(f"(?!({_NOT_A_CLASS})$).*"))
        and all(p.has_images() and not (p.folders() or p.files(_TABLE_IN_FOLDER)) for p in named)
    )


def table_for_all(root: DataRoot) -> Paths:
    """Return a list of the one file that labels the whole data set, or [] if there is none.

    This is the data path itself if that is a file, or else a table such as `labels.csv`.
    """
    if root.file:
        return [root.file]
    if not root.spec.targets.is_spatial:
        return _only(root, _without_predictions(root, root.top.files(f"labels?{TABLE}")), TRAIN)
    tables = (t for t in root.tables_near() if not matches(mentions(ANY_SPLIT), t.path.stem))
    return _only(root, [table for table in tables if _has_masks(root, table)], TRAIN)


def detect(root: DataRoot, split: str) -> Source | None:
    """Return the Source (image folders and label tables) of a data split, or None if absent.

    `split` is TRAIN, VAL or TEST, or empty for the data set as a whole.
    """
    paths = locate(root, split) if split else table_for_all(root) or _packed_in(root.top)
    if root.file and not split:
        split = next((s for s in (TRAIN, VAL, TEST) if matches(mentions(s), root.path.stem)), "")
    if not root.spec.targets.is_spatial:
        return _source(root, paths or [root.top], split) if paths or not split else None
    if paths and _has_masks(root, paths[0]):
        _check_shards(root, paths, split)
        return Source(split, root.folders_of(split), paths)
    source = masks.detect(root, paths, split)
    if source and not source.lists:
        return _with_list(root, source, _tables_of(root, source, masks.images_of(root, source)))
    return source


def _source(root: DataRoot, paths: Paths, split: str) -> Source:
    """Return the Source of a data split, given the `paths` of its tables, folders or archives."""
    first = paths[0]
    _check_shards(root, paths, split)
    if not any(path.is_folder or path.is_archive for path in paths):
        if not matches(rf".*({TABLE}|\.json)", first.name):
            raise InputError(
                f"{first} is not a folder, a table (.csv, .tsv, .txt, .jsonl, .parquet), "
                "a .zip or a .tar. Save a spreadsheet as CSV."
            )
        return Source(split, root.folders_of(split), paths)
    if not all(path.is_folder or path.is_archive for path in paths):
        raise InputError(f"{some_of(map(str, paths))} mix folders and other files.")
    if len(paths) == 1:
        folder = inner = first.opened
        if first.is_archive and first.label_map:
            return Source(split, [folder, *folder.folders(re.escape(first.stem))], first.label_map)
        if [path.name for path in folder.folders()] == [first.stem] and not folder.files():
            inner = folder.folders()[0]  # as in seg_train/seg_train
        if table := _table_in(root, inner, split):
            return Source(split, [inner], table)
        if packed := _packed_in(inner):
            return _source(root, packed, split)
        paths = [folder]
    return _folders(root, Source(split, paths))


def _folders(root: DataRoot, source: Source) -> Source:
    """Return a Source of image folders or shards with the nearby tables that apply to it added.

    A table gives the labels if the folders do not. Raise InputError if the labels are ambiguous.
    """
    spec, paths = root.spec, source.images
    listing = root.listing(paths)
    tables = _tables_of(root, source, listing.store)
    if spec.targets is TargetKind.NONE or listing.label_fields:
        return _with_list(root, source, tables)
    classes = set(filter(None, listing.labels.values))
    # One folder, such as images/, is no class, and numbered folders may be batches.
    if len(classes) < 2 or spec.targets is TargetKind.NUMBERS:
        labelling = [columns.table.path for columns, _ in tables if columns.filled]
        if len(labelling) == 1 or (labelling and spec.needs_labels):
            is_part = len(paths) == 1 and paths[0].path != root.top.path
            return replace(source, tables=_only(root, labelling, source.split), is_part=is_part)
    is_given = root.given(source.split)
    if not is_given and spec.follows_lists and len(paths) == 1:
        _check_no_masks(root, paths[0].opened, source.split)
    if not (is_given or set(map(class_name, classes)) <= spec.known_classes):
        for columns, rows in tables:
            _check_agrees(root, source, listing, columns, rows)
        if source.split in ("", TRAIN) and len(paths) == 1:
            _check_are_classes(root, paths[0].opened, classes)
    return _with_list(root, source, tables)


def _tables_of(
    root: DataRoot, source: Source, store: EncodedStore
) -> list[tuple[Columns, np.ndarray]]:
    """Return (table, row numbers) for each table near `source` that lists images of `store`.

    The array holds each image's row in that table, or -1 if the table does not list the image.
    """
    tables = []
    others = "|".join(s for s in (TRAIN, VAL, TEST) if s != source.split) if source.split else "$^"
    for path in root.tables_near(source.images):
        is_other = matches(mentions(others), path.path.stem)
        is_other = is_other and not matches(mentions(source.split), path.path.stem)
        columns = None if is_other else root.peek(path, store)
        if columns and not columns.table.embedded:
            rows = root.rows_of(store, columns.paths(columns.image))
            # A few small numbers in any table could pass for the ids of images.
            if (rows >= 0).sum() >= (1 if columns.holds_images(columns.image) else len(rows) / 2):
                tables.append((columns, rows))
    return tables


def _with_list(
    root: DataRoot, source: Source, tables: Sequence[tuple[Columns, np.ndarray]]
) -> Source:
    """Return `source` with `lists` set to the table that assigns its images to splits or groups.

    `tables` are the candidates, from `_tables_of`. Raise InputError if more than one qualifies.
    """
    lists = []
    for columns, _ in tables if root.spec.follows_lists else ():
        has_folds = columns.titled(FOLD) and root.spec.split_column != "none"
        divides = source.split in ("", TRAIN) and (columns.split is not None or has_folds)
        if divides or columns.group_candidates():
            lists.append(columns.table.path)
    if len(lists) > 1:
        raise InputError(
            f"{some_of(map(str, lists))} could each divide or group the images. Keep one, or pass "
            f"{opts('DATA.SPLIT_COLUMN', 'none', 'DATA.GROUP_COLUMN', 'none')} to follow neither."
        )
    return replace(source, lists=lists)


def _check_agrees(
    root: DataRoot, source: Source, listing: Listing, columns: Columns, rows: np.ndarray
) -> None:
    """Raise InputError if the table `columns` labels images differently from their class folders.

    `rows` holds the table row of each image in `listing`, or -1 if it has none.
    """
    folders, rows = listing.labels.texts()[rows >= 0].tolist(), rows[rows >= 0]
    classes = set(folders)
    choices = [n for n in columns.filled if n not in columns.titled(f"{GROUP}|{SPLIT}")]
    cells = {n: columns[n].texts()[rows].tolist() for n in columns.titled(LABEL) or choices}
    # A column that tells many images of a class apart is an id or a measurement.
    most = len(rows) - (len(rows) > 4 * len(classes) and not columns.titled(LABEL))
    conflicting = [set(zip(texts, folders)) for texts in cells.values() if len(set(texts)) <= most]
    for pairs in conflicting:
        is_one_to_one = len(pairs) == len(dict(pairs)) == len(classes)
        if is_one_to_one and all(cell == folder or cell not in classes for cell, folder in pairs):
            return
    if conflicting:
        key = _key(source.split)
        raise InputError(
            f"{columns.source} names the images in {listing.source}, but their folders "
            f"({some_of(sorted(classes), 3)}) would give them other labels. For the table, pass "
            f"{opts(key, root.relative(columns.table.path))}. For the folders, pass "
            f"{opts(key, root.relative(*source.images))}."
        )


def _check_are_classes(root: DataRoot, split_folder: DataPath, names: set[str]) -> None:
    """Raise InputError if the class folders `names` may really be splits, folds or versions."""
    top = split_folder
    while len(top.folders()) == 1 and top.folders()[0].name not in names:
        top = top.folders()[0]
    classes = [path for path in top.folders() if path.name in names]
    nested = [path for path in classes if matches(_LIKE_A_SPLIT, path.name) and path.folders()]
    unseen = top.folders(f"{VAL}|{TEST}|unlabell?ed") if top.path == root.top.path else []
    shared = _shared_folders(classes)
    are_splits = all(matches(mentions(ANY_SPLIT), name) for name in names)
    if len(nested) > 1:
        training = [path for path in nested if matches(f"{mentions(TRAIN)}|learn.*", path.name)]
        val = next((path for path in reversed(nested) if path not in training), None)
        keys = ["DATA.TRAIN", root.relative(*(training or nested[:-1]))]
        keys += ["DATA.VAL", root.relative(val)] if val else []
        other = f"If they are splits, say which is which, such as with {opts(*keys)}"
    elif len(names) > 1 and (
        all(matches(PART, name) for name in names)
        or (are_splits and any(matches(mentions(f"{VAL}|{TEST}"), name) for name in names))
    ):
        other = "If they are splits or parts, the labels need a table, which DATA.TRAIN names"
    elif set(unseen) & set(classes) and not top.folders(TRAIN):
        keys = ["DATA.TRAIN", root.relative(*(path for path in classes if path not in unseen))]
        other = f"To leave out {some_of(path.name for path in unseen)}, pass {opts(*keys)}"
    elif len(shared) > len(classes):
        keys = ["DATA.TRAIN", root.relative(classes[0])]
        other = f"Each holds {some_of(shared, 3)}. If those are the classes, pass {opts(*keys)}"
    else:
        return
    raise InputError(
        f"{top} holds {some_of(sorted(names))}, which may not be folders of one class's images. "
        f"{other}. To train on them as classes, pass "
        f"{opts('DATA.TRAIN', root.relative(split_folder))}."
    )


def _shared_folders(classes: Paths) -> list[str]:
    """Return the subfolder names, except numbered ones, common to the first 20 class folders."""
    inner = [{path.name for path in each.folders(rf"(?!(\d+|{PART})$).*")} for each in classes[:20]]
    return sorted(set.intersection(*inner)) if len(inner) > 1 else []


def _check_no_masks(root: DataRoot, top: DataPath, split: str) -> None:
    """Raise InputError if class folders hold `masks/` beside `images/`, as both would be inputs."""
    shared = _shared_folders(top.folders())
    photos = [name for name in shared if not matches(masks.MASK_FOLDER, name)]
    if photos and photos != shared:
        raise InputError(
            f"Each class in {top} holds {some_of(shared)}. To leave the masks out, pass "
            f"{opts(_key(split), root.relative(top / '*' / photos[0]))}."
        )


def _check_shards(root: DataRoot, paths: Paths, split: str) -> None:
    """Raise InputError if a series of shards such as `train-00002-of-00004` is incomplete.

    Shards that the user chose, with the data path, DATA.TRAIN or DATA.VAL, are not checked.
    """
    named = [name for path in paths if (name := _SHARD.match(path.name))]
    if not named or root.file or root.given(split):
        return
    count, present = int(named[0][3]), {int(name[2]) for name in named}
    first = int(count in present)  # Some writers count from 1.
    if missing := sorted(set(range(first, first + count)) - present):
        pattern = paths[0] / ".." / re.sub(r"\d+-of-.*(?=\.)", "*", paths[0].name)
        raise InputError(
            f"{paths[0]}: of {count} shards, these are missing: {some_of(missing)}. Copy them. To "
            f"do without, pass {opts(_key(split), root.relative(pattern))}."
        )


def _table_in(root: DataRoot, folder: DataPath, split: str) -> Paths:
    """Return a list of the label table inside `folder`, such as `metadata.csv`, or [].

    If there are class subfolders too, the table counts only if it clearly has a label column.
    """
    table = _only(root, _without_predictions(root, folder.files(_TABLE_IN_FOLDER)), split)
    if not table or len(folder.folders()) < 2 or root.spec.label_columns:
        return table
    columns = root.peek(table[0])
    is_titled = columns and (columns.titled("labels?|class") or "_classes" in table[0].name)
    return table if is_titled else []


def _packed_in(folder: DataPath) -> Paths:
    """Return a folder's archives or Parquet files, if it has no folders or images beside them."""
    packed = folder.files(f".*{ARCHIVE}") or folder.files(r".*\.parquet")
    return packed if packed and not (folder.folders() or folder.has_images()) else []


def _has_masks(root: DataRoot, path: DataPath) -> bool:
    is_wanted = root.spec.targets is TargetKind.MASK and matches(f".*{TABLE}", path.name)
    columns = root.peek(path) if is_wanted else None
    return columns is not None and mask_column(columns) is not None


def _without_predictions(root: DataRoot, tables: Paths) -> Paths:
    return [t for t in tables if not (t.name.endswith(".csv") and root.table(t).holds_predictions)]


def _only(root: DataRoot, paths: Paths, split: str) -> Paths:
    """Return `paths`, or raise InputError if there are several candidates for the data split."""
    if len(paths) > 1:
        raise InputError(
            f"{root.top} holds {some_of(map(root.relative, paths))}, which could each be the "
            f"same split. Name one, such as with {opts(_key(split), root.relative(paths[0]))}."
        )
    return paths


def _key(split: str) -> str:
    return "DATA.TRAIN" if split in ("", TRAIN) else "DATA.VAL"
