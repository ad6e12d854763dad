"""Chooses which of a data folder's splits train and which validate."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

import numpy as np

from swin.data.errors import Unlabelled
from swin.data.io.paths import DataPath
from swin.data.io.stores import Names
from swin.data.sources.discover import TEST, TRAIN, VAL, DataFolder
from swin.data.sources.found import Found
from swin.data.sources.lookup import tidy
from swin.data.spec import TargetKind
from swin.data.split import TRAINS, VALIDATES, Split
from swin.errors import InputError, some_of


def training(folder: DataFolder) -> Found:
    """Read the training split, or all the data if it has no splits."""
    spec = folder.spec
    try:
        found = folder.discover(TRAIN) or folder.whole()
    except Unlabelled:
        if not spec.labels_optional:
            raise
        return training(folder.with_spec(targets=TargetKind.NONE, labels_optional=False))
    classes = found.split.classes
    if spec.labels_optional and len(classes) == 1 and classes[0] not in spec.known_classes:
        return replace(found, split=found.split.without_labels())  # such as images/
    return found


def validation(
    folder: DataFolder, classes: Sequence[str] = (), train: Found | None = None
) -> Found | None:
    """Read the validation split, or else a test split with labels. `classes` are the model's."""
    needs_labels = bool(classes) or not folder.spec.labels_optional
    found = _discover(folder, VAL, needs_labels)
    if found is None:
        found = _test_split(folder, needs_labels, classes, train)
        if found:
            folder.diagnostics.warn(
                f"{folder.root} has no validation split, so {found.split.source} serves as one."
            )
    if found and found.split.roles is not None:
        return replace(found, split=divided(found.split)[1])
    return found


def testing(folder: DataFolder, classes: Sequence[str]) -> Found:
    """Read the test split: one of that name with labels, or else a table's labelled test rows."""
    folder = folder.with_spec(scores_test_rows=True)
    train = training(folder) if folder.has(TRAIN) or folder.has_table or folder.file else None
    found = _test_split(folder, folder.spec.needs_labels, classes, train)
    if found and found.split.roles is None:
        return found
    table = found or train
    if table and table.split.roles is not None and (table.split.roles == VALIDATES).any():
        rows = np.flatnonzero(table.split.roles == VALIDATES)
        return replace(table, split=table.split.part(rows, " (test rows)"))
    raise InputError(
        f"--split is test, but {folder.path} has no test/, test.csv or rows marked `test` with "
        "labels. Give the images to score as --data-path, or use `swin predict` if they have none."
    )


def _discover(folder: DataFolder, name: str, needs_labels: bool) -> Found | None:
    try:
        found = folder.discover(name)
    except Unlabelled:
        if needs_labels:
            raise
        return folder.with_spec(targets=TargetKind.NONE).discover(name)
    if found and _has_one_name(found.split) and not needs_labels:
        return replace(found, split=found.split.without_labels())
    return found


def _test_split(
    folder: DataFolder, needs_labels: bool, classes: Sequence[str], train: Found | None
) -> Found | None:
    expected = (train and train.label_columns) or folder.spec.label_columns
    try:
        found = _discover(folder.with_spec(expected_columns=expected), TEST, needs_labels)
    except Unlabelled as error:
        folder.diagnostics.ignore(f"{folder.root}: the test split", error.reason, 0)
        return None
    if found is None:
        return None
    split = found.split
    if _has_one_name(split) and classes and split.classes[0] not in classes:  # test/images/
        folder.diagnostics.ignore(split.source, "it has no labels", len(split))
        return None
    return found


def _has_one_name(split: Split) -> bool:
    return len(split.classes) == 1 and split.labels.ndim == 1 and not split.numbered


def divided(whole: Split) -> tuple[Split, Split]:
    """Return a table's training rows and its validation rows, by its split column."""
    trains, validates = (np.flatnonzero(whole.roles == role) for role in (TRAINS, VALIDATES))
    return whole.part(trains, " (training rows)"), whole.part(validates, " (validation rows)")


def training_and_validation(folder: DataFolder, finds_val: bool) -> tuple[Found, Found | None]:
    """Read the training split, and the validation split if there is one and `finds_val`."""
    if not folder.has(TRAIN) and (folder.has(VAL) or folder.has(TEST)) and not folder.has_table:
        raise InputError(
            f"{folder.path} has a validation split but no train/, train.csv or train.zip. Name "
            "the training images with DATA.TRAIN; `.` takes all its folders as classes."
        )
    whole = training(folder)
    if whole.split.roles is None:
        return whole, validation(folder, whole.split.classes, whole) if finds_val else None
    train, val = divided(whole.split)
    if finds_val and folder.has(VAL):
        folder.diagnostics.warn(f"{val.source} are left out, as there is a validation split.")
        return replace(whole, split=train), validation(folder, train.classes, whole)
    if train.labels.ndim == 1 and len(lacking := np.setdiff1d(val.labels, train.labels)):
        names = some_of(train.classes[label] for label in lacking)
        folder.diagnostics.warn(f"{train.source} have no image of the classes {names}.")
    return replace(whole, split=train), replace(whole, split=val)


def listed_images(folder: DataFolder) -> tuple[str, list[tuple[str, str]]]:
    """Return the image column's title and each row's id and file, if the data path is a table."""
    table = DataPath(folder.path, None, folder.spec.encoding)
    manifest = folder.manifest([table], folder.folders_of(folder.file_split))
    columns = manifest.columns
    ids = list(manifest.image_ids())
    store = manifest.store(Names(map(tidy, ids)))
    if not store.has_paths:
        raise InputError(f"The images of {table} are not files of their own. Unpack them.")
    title = columns.titles[columns.image] if columns.has_header else "path"
    return title, [(name, store.location(row)) for row, name in enumerate(ids)]
