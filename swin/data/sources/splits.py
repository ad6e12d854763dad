"""The training and validation images of a data folder."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from swin.data.io.paths import Place
from swin.data.io.stores import Files, Names
from swin.data.sources.discover import TEST, TRAIN, VAL, DataFolder
from swin.data.sources.lookup import tidy
from swin.data.sources.manifest import LabelList
from swin.data.spec import Unlabelled
from swin.data.split import TRAINS, VALIDATES, Split, unlabelled_split
from swin.errors import InputError, some_of


@contextlib.contextmanager
def _described(folder: DataFolder, **changes: Any) -> Iterator[None]:
    said, folder.said = folder.said, replace(folder.said, **changes)
    try:
        yield
    finally:
        folder.said = said


def training(folder: DataFolder, targets: str) -> Split:
    """The training split, or else all the data."""
    try:
        found = folder.find(TRAIN) or folder.whole()
    except Unlabelled:
        if targets != "class or none":
            raise
        with _described(folder, targets="none"):
            return folder.find(TRAIN) or folder.whole()
    is_known = set(found.classes) <= folder.said.known_classes
    if targets == "class or none" and len(found.classes) < 2 and not is_known:  # such as images/
        return replace(found, labels=np.zeros(len(found), np.int32), classes=[])
    return found


def validation(folder: DataFolder, targets: str, classes: Sequence[str] = ()) -> Split | None:
    """A test split serves where there is no other, if it has labels. `classes` are the model's."""
    findings, needs_labels = folder.said.findings, targets != "class or none" or bool(classes)
    for name in (VAL, TEST):
        expected = (findings.label_columns or folder.said.label_columns) if name == TEST else ()
        try:
            with _described(folder, expected_columns=expected):
                found = folder.find(name)
        except Unlabelled as error:
            if needs_labels and name == VAL:
                raise
            if needs_labels:
                findings.ignore(f"{folder.root}: the test split", str(error).split(". ")[0], 0)
                return None
            with _described(folder, targets="none"):
                found = folder.find(name)
        if found is None:
            continue
        if len(found.classes) == 1 and found.labels.ndim == 1 and not found.numbered:
            if not needs_labels:
                found = unlabelled_split(found.source, found.store, len(found))
            elif name == TEST and classes and found.classes[0] not in classes:  # test/images/
                findings.ignore(found.source, "it has no labels", len(found))
                return None
        if found.sides is not None:
            found = divided(found)[1]
        if name == TEST:
            findings.warn(
                f"{folder.root} has no validation split, so {found.source} serves as one."
            )
        return found
    return None


def divided(whole: Split) -> tuple[Split, Split]:
    """By a table's split column."""
    trains, validates = (np.flatnonzero(whole.sides == side) for side in (TRAINS, VALIDATES))
    return whole.part(trains, " (training rows)"), whole.part(validates, " (validation rows)")


def training_and_validation(
    folder: DataFolder, targets: str, finds_val: bool
) -> tuple[Split, Split | None]:
    if not folder.has(TRAIN) and (folder.has(VAL) or folder.has(TEST)) and not folder.has_table:
        raise InputError(
            f"{folder.path} has a validation split but no train/, train.csv or train.zip. Name "
            "the training images with DATA.TRAIN; `.` takes all its folders as classes."
        )
    train, val = training(folder, targets), None
    if train.sides is not None:
        train, val = divided(train)
        if finds_val and folder.has(VAL):
            folder.said.findings.warn(f"{val.source} are left out, as there is a validation split.")
        elif train.labels.ndim == 1 and len(lacking := np.setdiff1d(val.labels, train.labels)):
            names = some_of(train.classes[label] for label in lacking)
            folder.said.findings.warn(f"{train.source} have no image of the classes {names}.")
    if finds_val and (val is None or folder.has(VAL)):
        val = validation(folder, targets, train.classes)
    return train, val


def as_stored(whole: Split, checkpoint: Mapping[str, Any] | None) -> Split | None:
    """The data in the order that trained `checkpoint`, or None if it is other data."""
    if not (checkpoint and "data" in checkpoint.get("run", {})):
        return None
    try:
        whole = whole.matched_to(checkpoint.get("classes") or (), "the checkpoint")
    except InputError:
        return None
    # Earlier versions kept the order of the table or the archive.
    if whole.fingerprint() != checkpoint["run"]["data"]:
        whole = whole.in_standard_order()
    return whole if whole.fingerprint() == checkpoint["run"]["data"] else None


def listed_images(folder: DataFolder) -> tuple[str, list[tuple[str, str]]]:
    """Where the data path is a table: the title of its image column, and each id and path."""
    table = Place(folder.path, None, folder.said.encoding)
    listed = LabelList([table], folder.root, folder.folders_of(folder.file_split), folder.said)
    columns = listed.columns
    ids = [row[columns.image] for _, row in listed.rows()]
    store = listed.store(Names(map(tidy, ids)))
    if not isinstance(store, Files):
        raise InputError(f"The images of {table} are not files of their own. Unpack them.")
    title = columns.titles[columns.image] if columns.has_header else "path"
    return title, [(name, store.location(row)) for row, name in enumerate(ids)]
