"""Refuses class folders that look like splits or parts, and warns of masks among the images."""

from __future__ import annotations

from typing import Sequence

from swin.data.errors import opts
from swin.data.io.filenames import ANY_SPLIT, PART, TEST, TRAIN, VAL, matches, mentions
from swin.data.io.paths import DataPath
from swin.data.sources.found import Found
from swin.data.sources.root import DataRoot
from swin.errors import InputError, some_of

_SUSPECT = f"{mentions(ANY_SPLIT)}|{PART}|dev|eval(uation)?|hold[_ -]?out|learn(ing)?"
_MASKS = r"(.*[_ -])?(masks?|segmentations?|ground[_ -]?truth)"
_COMPARED_CLASSES = 20


def check_class_folders(folder: DataRoot, found: Found) -> None:
    """Refuse training classes whose names suggest splits, folds or parts of the data."""
    top = found.paths[0].opened
    names = set(found.split.classes)
    while len(top.folders()) == 1 and top.folders()[0].name not in names:
        top = top.folders()[0]
    classes = [path for path in top.folders() if path.name in names]
    doubt = (
        _splits_of_classes(folder, classes)
        or _flat_parts(classes, found.split.classes)
        or _unlabelled_among(folder, top, classes)
    )
    if doubt:
        suspects, remedy = doubt
        raise InputError(
            f"{top} holds {some_of(suspects)}, which may be splits or parts of the data, and not "
            f"classes. {remedy} If they are classes, pass "
            f"{opts('DATA.TRAIN', folder.relative(found.paths[0]))}."
        )
    _warn_of_shared_subfolders(folder, classes)


def _named(paths: Sequence[DataPath], pattern: str) -> list[DataPath]:
    return [path for path in paths if matches(pattern, path.name)]


def _splits_of_classes(
    folder: DataRoot, classes: Sequence[DataPath]
) -> tuple[list[str], str] | None:
    """Recognize `learn/CLASS` beside `holdout/CLASS`. Return their names and a remedy."""
    suspects = _named(classes, _SUSPECT)
    nested = [path for path in suspects if path.folders()]
    if not nested or (len(nested) == 1 and len(suspects) < len(classes)):
        return None
    training = _named(nested, mentions(TRAIN)) or _named(nested, "learn.*")
    val = next((path for path in reversed(nested) if path not in training), None)
    keys = ["DATA.TRAIN", folder.glob_of(training or [path for path in nested if path is not val])]
    if val:
        keys += ["DATA.VAL", folder.relative(val)]
    remedy = f"If so, say which is which, such as with {opts(*keys)}."
    return [path.name for path in suspects], remedy


def _flat_parts(classes: Sequence[DataPath], names: list[str]) -> tuple[list[str], str] | None:
    """Recognize `part_1` beside `part_2`, or `train2017` beside `val2017`."""
    are_parts = len(_named(classes, PART)) == len(classes) > 1
    are_splits = all(matches(mentions(ANY_SPLIT), name) for name in names)
    has_held_out = any(matches(mentions(f"{VAL}|{TEST}"), name) for name in names)
    if are_parts or (are_splits and has_held_out and len(names) > 1):
        return names, "If so, the labels need a table, which DATA.TRAIN names."
    return None


def _unlabelled_among(
    folder: DataRoot, top: DataPath, classes: Sequence[DataPath]
) -> tuple[list[str], str] | None:
    """Find class folders named like `test` or `unlabelled`, and return them with a remedy."""
    suspects = _named(classes, f"{VAL}|{TEST}|unlabell?ed")
    if not suspects or top.folders(TRAIN) or top.path != folder.root.path:
        return None
    others = folder.glob_of([path for path in classes if path not in suspects])
    remedy = f"To leave that out, pass {opts('DATA.TRAIN', others)}."
    return [path.name for path in suspects], remedy


def _warn_of_shared_subfolders(folder: DataRoot, classes: Sequence[DataPath]) -> None:
    if len(classes) < 2:
        return
    listed = ({inner.name for inner in path.folders()} for path in classes[:_COMPARED_CLASSES])
    shared = sorted(set.intersection(*listed))
    top = classes[0] / ".."
    masks = [name for name in shared if matches(_MASKS, name)]
    words = [name for name in shared if not matches(rf"\d+|{PART}", name)]
    if masks and len(shared) > len(masks):
        photos = top / "*" / next(name for name in shared if name not in masks)
        folder.diagnostics.warn(
            f"{top}: each class has the folder {masks[0]!r}, whose images are trained on too. To "
            f"leave them out, pass {opts('DATA.TRAIN', folder.relative(photos))}."
        )
    elif len(words) > len(classes):
        folder.diagnostics.warn(
            f"{top}: the classes are {some_of(path.name for path in classes)}, which each hold "
            f"{some_of(words, 3)}. If those are the classes, name the folders above them, such "
            f"as with {opts('DATA.TRAIN', folder.relative(classes[0]))}."
        )
