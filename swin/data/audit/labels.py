"""Checks that the targets which were read can be learned and scored, whatever their source."""

from __future__ import annotations

import contextlib
import logging
from typing import Any, Mapping

import numpy as np

from swin.data.io.stores import EncodedStore
from swin.data.spec import DataSpec, TargetKind
from swin.data.split import Split
from swin.errors import InputError, Unreadable, opts, some_of

log = logging.getLogger(__name__)

_FEWEST_ROWS = 4  # in which as many classes as rows are a sign of ids
_SHOWN_VALUES = 8
_TRIED_CLASSES, _TRIED_IMAGES = 200, 32  # the rarest classes, and evenly spaced images of each
_ENCODINGS = ("cp1252", "cp1250", "cp1251", "cp1254", "gbk", "cp932", "cp949", "big5")


def check_not_ids(train: Split) -> None:
    """Raise InputError if nearly every image has a unique label, as ids and measurements do."""
    counts = np.bincount(train.labels) if train.labels.ndim == 1 else (train.labels == 1).sum(0)
    singles = [name for name, count in zip(train.classes, counts) if count == 1]
    if len(singles) > 0.9 * len(train) and len(train) >= _FEWEST_ROWS:
        raise InputError(
            f"{train.source}: nearly every image has a label of its own, such as "
            f"{some_of(singles, 3)}. If these are ids, choose another column with "
            "DATA.LABEL_COLUMNS; if they are measurements, set MODEL.TASK regression. If they are "
            f"classes, pass {opts('MODEL.NUM_CLASSES', len(train.classes))}."
        )


def check_classes_are_readable(split: Split, max_pixels: int) -> None:
    """Raise InputError if some class has no readable image among a sample of its images.

    The overall limit on unreadable images would miss the loss of a small class.
    """
    if split.labels.ndim > 1 or not isinstance(split.store, EncodedStore):
        return

    def is_readable(index: int) -> bool:
        with contextlib.suppress(Unreadable):
            split.store.open(split.row(index), False, max_pixels).stored()
            return True
        return False

    counts = np.bincount(split.labels)
    rarest = [label for label in counts.argsort(kind="stable") if counts[label]][:_TRIED_CLASSES]
    lost = []
    for label in rarest:
        indices = np.flatnonzero(split.labels == label)
        if not any(map(is_readable, indices[:: -(-len(indices) // _TRIED_IMAGES)])):
            lost.append(indices[0])
    if 0 < len(lost) < len(rarest):  # If all are unreadable, the loader says why.
        names = some_of(split.classes[split.labels[index]] for index in lost)
        raise InputError(
            f"{split.source}: the images of {names} cannot be read, such as "
            f"{split.location(lost[0])}. Copy them again, or remove them."
        )


def unlearnable(train: Split, kind: TargetKind) -> str:
    """Return text for a message that names the outputs which training cannot learn, or "".

    These are classes that no training image has, and targets that are the same for every image.
    """
    labels = train.labels
    is_constant: Any
    if labels.ndim == 1:
        counts = np.bincount(labels, minlength=len(train.classes))
        is_constant = [not counts[n] and name != str(n) for n, name in enumerate(train.classes)]
    elif kind.is_spatial:
        is_constant = ~labels.any(0)
    else:
        is_constant = ~(np.fmin.reduce(labels) < np.fmax.reduce(labels))
    return some_of(train.classes[index] for index in np.flatnonzero(is_constant))


def check_scorable(val: Split, kind: TargetKind) -> None:
    """Log the multi-label tags that no validation image has, as the metrics leave them out."""
    if kind is TargetKind.TAGS and len(lacking := np.flatnonzero(~(val.labels == 1).any(axis=0))):
        log.info(
            f"{val.source} has no image with the tags {some_of(val.classes[n] for n in lacking)}, "
            "so they are left out of the mAP, macro F1 and AUROC."
        )


def check_encoding(split: Split, spec: DataSpec, encodings: Mapping[str, str]) -> None:
    """Raise InputError if non-ASCII class names rely on a guessed text encoding.

    `encodings` maps each non-Unicode file to its guessed encoding. DATA.ENCODING settles the
    matter.
    """
    names = [name for name in split.classes if not (name.isascii() or name in spec.known_classes)]
    if not names or not encodings or spec.encoding:
        return
    file, guess = next(iter(encodings.items()))
    content = names[0].encode("sloppy-windows-1252" if "1252" in guess else guess, "replace")
    readings = []
    for encoding in _ENCODINGS:
        with contextlib.suppress(UnicodeError):
            readings.append(f"{content.decode(encoding)!r} with {opts('DATA.ENCODING', encoding)}")
    raise InputError(
        f"{file} is not Unicode, so its names need an encoding. One of them reads "
        f"{', '.join(readings)}. Choose, or save the file as UTF-8."
    )


def example_row(split: Split, kind: TargetKind) -> str:
    """Return a line for the log that shows one image's path and its targets as they were parsed."""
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
    """Return each class's fraction of all mask pixels. Ignored pixels make up the rest."""
    assert split.masks is not None
    pixels = split.masks.sizes[split.store_rows].prod(1).sum()
    return dict(zip(split.classes, (split.labels.sum(0, dtype=float) / max(1, pixels)).tolist()))


def describe_shares(split: Split) -> str:
    shares = sorted(pixel_shares(split).items(), key=lambda pair: -pair[1])
    shown = [f"{name!r} {share:.1%}" for name, share in shares[:_SHOWN_VALUES]]
    shown += ["..."] * (len(shares) > len(shown))
    return f"{', '.join(shown)}; {max(0, 1 - sum(share for _, share in shares)):.1%} ignored"
