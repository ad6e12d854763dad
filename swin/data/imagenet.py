"""Look up ImageNet's classes in timm: synsets such as `n01440764`, and their descriptions."""

from __future__ import annotations

import functools
import importlib.util
import re
from pathlib import Path
from typing import Any, Sequence

CLASSES_1K = 1000
CLASSES_21K = 21_841
TEDDY_BEAR = "n04399382"
# ImageNet-22k lacks the teddy bear. Microsoft takes the row of a garment with a similar name.
TEDDY_BEAR_ROW = 5564
# Google's list ends with two extra classes, chipboard and knothole. Microsoft's head has them in
# these rows.
_REFILLED_ROWS = (9205, 15027)


@functools.lru_cache(maxsize=None)
def _timm_lines(name: str) -> list[str]:
    """Return the lines of one of timm's ImageNet class files, without the slow import of timm."""
    timm: Any = importlib.util.find_spec("timm")
    return Path(timm.origin).parent.joinpath("data", "_info", name).read_text("utf-8").splitlines()


def synsets(classes: int) -> list[str] | None:
    """Return the synsets of an ImageNet head with this many classes, or None for other sizes."""
    if classes not in (CLASSES_1K, CLASSES_21K):
        return None
    # timm's other 22k lists give the wrong rows of Microsoft's head.
    subset = "imagenet" if classes == CLASSES_1K else "imagenet21k_goog"
    names = list(_timm_lines(f"{subset}_synsets.txt"))
    for row, name in zip(_REFILLED_ROWS, names[classes:]):
        names[row] = name
    return names[:classes]


def is_synset(name: str) -> bool:
    return re.fullmatch(r"n\d{8}", name) is not None


def as_synsets(names: Sequence[str]) -> list[str]:
    """Return ImageNet's synsets if `names` are its descriptions, and `names` otherwise.

    Hugging Face stores descriptions, which are not unique.
    """
    standard = synsets(len(names))
    if standard:
        alike = sum(_first_words(a) == _first_words(b) for a, b in zip(names, readable(standard)))
        if alike > 0.95 * len(names):
            return standard
    return list(names)


def _first_words(description: str) -> str:
    return description.split(",")[0].replace("_", " ").lower()


def readable(classes: Sequence[str]) -> list[str]:
    """Replace each synset in `classes` with its description."""
    if not any(map(is_synset, classes)):
        return list(classes)
    descriptions = dict(line.split("\t") for line in _timm_lines("imagenet_synset_to_lemma.txt"))
    return [descriptions.get(name, name) for name in classes]
