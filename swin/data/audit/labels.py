"""Checks that the targets which were read can be learned and scored, whatever their source."""

from __future__ import annotations

import logging

import numpy as np
from ftfy.badness import is_bad

from swin.data.errors import opts
from swin.data.io.paths import NAME_THE_ENCODING
from swin.data.spec import Diagnostics, TargetKind
from swin.data.split import Split, look_alikes
from swin.errors import some_of
from swin.utils.text import UndecodableText

log = logging.getLogger(__name__)

_FEWEST_ROWS = 4  # in which as many classes as rows are a sign of ids
_SHOWN_VALUES = 8


def check_learnable(train: Split, kind: TargetKind, diagnostics: Diagnostics) -> None:
    """Warn, by name, of the outputs that the training data cannot teach."""
    if twins := look_alikes(train.classes):
        diagnostics.warn(
            f"{train.source}: these classes stay separate, though alike: {some_of(twins)}."
        )
    for names, problem in _unlearnable(train, kind):
        if len(names):
            listed = some_of(train.classes[index] for index in names)
            diagnostics.warn(f"{train.source}: {problem.format(listed)}")


def _unlearnable(train: Split, kind: TargetKind) -> list[tuple[np.ndarray, str]]:
    """Return the outputs that have each problem, with a message that has a place for them."""
    labels = train.labels
    if kind is TargetKind.MASK:
        shares = labels.sum(0) / labels.sum()
        most = "{} has over 95% of the pixels. If it crowds out the rest, set TRAIN.BALANCE loss."
        return [
            (np.flatnonzero(shares == 0), "no mask has {}, so they cannot be learned."),
            (np.flatnonzero(shares > 0.95), most),
        ]
    if kind is TargetKind.NUMBERS:
        varies = np.fmin.reduce(labels) < np.fmax.reduce(labels)
        return [(np.flatnonzero(~varies), "{} never varies, so there is nothing to learn of it.")]
    counts = np.bincount(labels) if labels.ndim == 1 else (labels == 1).sum(axis=0)
    singles = np.flatnonzero(counts == 1)
    are_ids = len(singles) > 0.9 * len(train) and len(train) >= _FEWEST_ROWS
    ids = (
        "nearly every image has a label of its own, such as {}. If these are ids, choose another "
        "column with DATA.LABEL_COLUMNS; if they are measurements, set MODEL.TASK regression."
    )
    found = [(singles, ids)] if are_ids and train.classes else []
    if kind is not TargetKind.TAGS:
        return found
    has_negative = (labels == 0).any(axis=0)
    no_negative = (
        "no image is known to lack the tags {}, so the model will give them to every image. If a "
        f"blank means absent, pass {opts('DATA.BLANK_LABEL', 'absent')}."
    )
    return [
        *found,
        (
            np.flatnonzero(counts == len(train)),
            "every image has the tags {}, so they tell nothing.",
        ),
        (np.flatnonzero(~has_negative & (counts > 0) & (counts < len(train))), no_negative),
        (np.flatnonzero(counts == 0), "no image has the tags {}, so they cannot be learned."),
    ]


def check_scorable(val: Split, kind: TargetKind) -> None:
    """Warn of tags that no image of the scored split has."""
    if kind is not TargetKind.TAGS:
        return
    lacking = np.flatnonzero(~(val.labels == 1).any(axis=0))
    if len(lacking) == len(val.classes):
        log.warning(f"No image in {val.source} has a tag, so its mAP is 0 whatever the model.")
    elif len(lacking):
        names = some_of(val.classes[index] for index in lacking)
        log.warning(
            f"{val.source} has no image with the tags {names}, so they are left out of the mAP, "
            "macro F1 and AUROC."
        )


def check_not_garbled(train: Split, diagnostics: Diagnostics) -> None:
    """Refuse class names that are mojibake, where a file's encoding was detected as not Unicode."""
    if diagnostics.encodings and (garbled := list(filter(is_bad, train.classes))):
        raise UndecodableText(
            f"Reading {diagnostics.encodings_used} gives garbled names, such as "
            f"{some_of(garbled, 3)}. {NAME_THE_ENCODING}"
        )


def example_row(split: Split, kind: TargetKind) -> str:
    """Describe one image and its targets as they were read. For tags, it is one that has some."""
    if not split.classes:
        return ""
    if split.labels.ndim == 1:
        return f"{split.location(0)} is {split.classes[split.labels[0]]!r}"
    if split.masks:
        return f"{split.location(0)} has the mask {split.masks.location(split.row(0))}"
    is_given = split.labels == 1 if kind is TargetKind.TAGS else ~np.isnan(split.labels)
    index = int(is_given.any(axis=1).argmax())
    pairs = list(zip(split.classes, split.labels[index]))
    if kind is TargetKind.TAGS:
        shown = [some_of((name for name, value in pairs if value == 1), _SHOWN_VALUES) or "no tag"]
    else:
        known = [f"{name!r} = {value:g}" for name, value in pairs if not np.isnan(value)]
        shown = known[:_SHOWN_VALUES] + ["..."] * (len(known) > _SHOWN_VALUES)
    unknown = some_of(name for name, value in pairs if np.isnan(value))
    return f"{split.location(index)} has {', '.join(shown)}" + (unknown and f"; unknown: {unknown}")


def pixel_shares(split: Split) -> dict[str, float]:
    """Return each class's share of the pixels of a split with masks. The rest are ignored."""
    assert split.masks is not None
    pixels = split.masks.sizes[slice(None) if split.rows is None else split.rows].prod(1).sum()
    return dict(zip(split.classes, (split.labels.sum(0, dtype=float) / max(1, pixels)).tolist()))


def describe_shares(split: Split) -> str:
    shares = sorted(pixel_shares(split).items(), key=lambda pair: -pair[1])
    shown = [f"{name!r} {share:.1%}" for name, share in shares[:_SHOWN_VALUES]]
    shown += ["..."] * (len(shares) > len(shown))
    return f"{', '.join(shown)}; {max(0, 1 - sum(share for _, share in shares)):.1%} ignored"
