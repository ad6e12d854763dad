"""Class folders that may be something else: splits, parts, versions or masks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

from swin.data.io.filenames import ANY_SPLIT, PART, TEST, TRAIN, VAL, matches, mentions
from swin.data.io.paths import Place
from swin.data.spec import opts
from swin.data.split import Split
from swin.errors import InputError, some_of

if TYPE_CHECKING:
    from swin.data.sources.discover import DataFolder

_SUSPECT = f"{mentions(ANY_SPLIT)}|{PART}|dev|eval(uation)?|hold[_ -]?out|learn(ing)?"
_MASKS = r"(.*[_ -])?(masks?|segmentations?|ground[_ -]?truth)"
_COMPARED_CLASSES = 20


def check(split: Split, folder: DataFolder, places: Sequence[Place]) -> None:
    """Refuses classes that look like splits, folds or parts."""
    if len(places) > 1 or not split.classes or set(split.classes) <= folder.said.known_classes:
        return
    top, classes = places[0].opened, set(split.classes)
    while len(top.folders()) == 1 and top.folders()[0].name not in classes:
        top = top.folders()[0]
    inside = [place for place in top.folders() if place.name in classes]
    as_classes = f"If they are classes, pass {opts('DATA.TRAIN', folder.relative(places[0]))}."
    suspects = [p for p in inside if matches(_SUSPECT, p.name)]
    nested = [place for place in suspects if place.folders()]
    parts = [place for place in suspects if matches(PART, place.name)]
    named = [place.name for place in suspects]
    are_splits = all(matches(mentions(ANY_SPLIT), name) for name in classes) and any(
        matches(mentions(f"{VAL}|{TEST}"), name) for name in classes
    )
    if len(nested) > 1 or (nested and len(suspects) == len(inside)):
        training = [place for place in nested if matches(mentions(TRAIN), place.name)]
        training = training or [place for place in nested if matches("learn.*", place.name)]
        val = next((place for place in reversed(nested) if place not in training), None)
        keys = ["DATA.TRAIN", folder.glob_of(training or [p for p in nested if p is not val])]
        keys += ["DATA.VAL", folder.relative(val)] if val else []
        remedy = f"If so, say which is which, such as with {opts(*keys)}."
    elif len(parts) == len(inside) > 1 or (are_splits and len(classes) > 1):
        named = split.classes
        remedy = "If so, the labels need a table, which DATA.TRAIN names."
    else:
        suspects = [p for p in inside if matches(f"{VAL}|{TEST}|unlabell?ed", p.name)]
        others = [place for place in inside if place not in suspects]
        if not suspects or top.folders(TRAIN) or top.path != folder.root.path:
            _warn_of_subfolders(inside, folder)
            return
        named = [place.name for place in suspects]
        remedy = f"To leave that out, pass {opts('DATA.TRAIN', folder.glob_of(others))}."
    raise InputError(
        f"{top} holds {some_of(named)}, which may be splits or parts "
        f"of the data, and not classes. {remedy} {as_classes}"
    )


def _warn_of_subfolders(classes: Sequence[Place], folder: DataFolder) -> None:
    """Of those that every class has."""
    if len(classes) < 2:
        return
    listed = ({inner.name for inner in place.folders()} for place in classes[:_COMPARED_CLASSES])
    shared, top = sorted(set.intersection(*listed)), classes[0] / ".."
    masks = [name for name in shared if matches(_MASKS, name)]
    words = [name for name in shared if not matches(rf"\d+|{PART}", name)]
    if masks and len(shared) > len(masks):
        photos = top / "*" / next(name for name in shared if name not in masks)
        folder.said.findings.warn(
            f"{top}: each class has the folder {masks[0]!r}, whose images are trained on too. To "
            f"leave them out, pass {opts('DATA.TRAIN', folder.relative(photos))}."
        )
    elif len(words) > len(classes):
        folder.said.findings.warn(
            f"{top}: the classes are {some_of(place.name for place in classes)}, which each hold "
            f"{some_of(words, 3)}. If those are the classes, name the folders above them, such "
            f"as with {opts('DATA.TRAIN', folder.relative(classes[0]))}."
        )
