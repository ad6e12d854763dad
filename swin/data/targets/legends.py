"""Decides which class each value of the masks means, or refuses with the keys to paste."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

from swin.data.errors import opts
from swin.data.masks import COLOUR, UNNAMED, Legend, written
from swin.data.spec import MaskSpec
from swin.errors import InputError, some_of

_VOID = 255
_FEW_IDS = 64  # numbers below this are ids, whatever their gaps
_LARGEST_ID = 223  # a blurred edge of a white object gives brighter values
_NEAR = 16  # values that are closer than this in every channel look like one class
_MAIN_SHARE = 0.005  # of the pixels, above which a value is offered as a class
_MOST_CLASSES = 2**12


class Found:
    """The values of all masks, with their palettes read in one way."""

    def __init__(
        self,
        files: Sequence[tuple[Callable[[int], str], int, np.ndarray, np.ndarray]],
        by_index: bool,
    ) -> None:
        """Each file has a way to name it, its row, its distinct values and their pixels."""
        self.files = files
        self.by_index = by_index
        self.values, inverse = np.unique(np.concatenate([f[2] for f in files]), return_inverse=True)
        self.pixels = np.bincount(inverse, np.concatenate([f[3] for f in files]))

    def file_with(self, value: int) -> str:
        return next(name(row) for name, row, values, _ in self.files if value in values)

    def has_void(self, classes: np.ndarray) -> bool:
        """Return whether 255 beside these ids is the usual mark of pixels to ignore.

        It is an object in masks of 0 and 255, also where other files of the set have 0 and 1.
        """
        if len(classes) < 2 or classes.tolist() != [0, 1]:
            return len(classes) >= 2
        return any(1 in values and _VOID in values for _, _, values, _ in self.files)


def choose_legend(
    readings: Sequence[Found], spec: MaskSpec, described: Sequence[Sequence[str]]
) -> tuple[Legend, bool]:
    """Return the first legend that names every value, and whether palettes are read by index."""
    ignore = [*spec.ignore, *(["0", str(_VOID)] if spec.reduces_zero else [])]
    is_typed = bool(spec.classes) and not (spec.inherited and described)
    failures = []
    for entries in [spec.classes] if is_typed else described:
        named = _with_values(entries, first=int(spec.reduces_zero))
        for found in readings:
            # In a data set's own list, an entry without a name is to be ignored.
            own = [*ignore, *(entry[1:] for entry in named if entry[0] == "=")]
            legend = Legend([entry for entry in named if entry[0] != "="], own)
            places = legend.classes_of(found.values)
            unnamed = found.values[places == UNNAMED]
            is_void = unnamed.tolist() == [_VOID] and found.has_void(found.values[places >= 0])
            if is_void and not is_typed:
                return Legend(legend.classes, [*own, str(_VOID)]), found.by_index
            if not len(unnamed):
                return legend, found.by_index
            failures.append((legend, found, unnamed))
    if failures:
        raise _refusal_of_unnamed(*min(failures, key=lambda failure: len(failure[2])))
    return _by_values(readings[0], ignore, spec.reduces_zero), readings[0].by_index


def _with_values(entries: Sequence[str], first: int) -> list[str]:
    return [text if "=" in text else f"{text}={n}" for n, text in enumerate(entries, first)]


def _by_values(found: Found, ignore: list[str], reduces_zero: bool) -> Legend:
    """Make each value a class, if the values are ids, or greys or colours that lie apart."""
    kept = [text for text in ignore if text != "other"]
    values = found.values[Legend([], kept).classes_of(found.values) == UNNAMED]
    others = values[values != _VOID]
    top = others.max(initial=0)
    is_dense = top < max(_FEW_IDS, 2 * len(others)) and (top <= _LARGEST_ID or top > _VOID)
    are_ids = top < COLOUR and (is_dense or reduces_zero)
    are_apart = len(values) <= 256 and (_distances(values) >= _NEAR).sum() == len(values) * (
        len(values) - 1
    )
    if are_ids and not are_apart and _VOID in values:
        are_ids = found.has_void(others)
        values, ignore = (others, [*ignore, str(_VOID)]) if are_ids else (values, ignore)
    if not (are_ids or are_apart) or len(values) > _MOST_CLASSES:
        raise _refusal_of_doubt(found, values)
    shift = int(reduces_zero)
    names = (written(value - shift * (value < COLOUR)) for value in values.tolist())
    return Legend([f"{name}={written(v)}" for name, v in zip(names, values.tolist())], ignore)


def _distances(values: np.ndarray, others: np.ndarray | None = None) -> np.ndarray:
    """Return the largest difference in any channel between each value and each of `others`."""

    def channels(own: np.ndarray) -> np.ndarray:
        return np.where(own[:, None] < COLOUR, own[:, None], own[:, None] >> [16, 8, 0] & 255)

    return np.abs(channels(values)[:, None] - channels(values if others is None else others)).max(2)


def _refusal_of_doubt(found: Found, values: np.ndarray) -> InputError:
    """Offer the commonest values as classes, each with the greys that are nearest to it."""
    pixels = found.pixels[np.isin(found.values, values)]
    main = values[:0]
    for place in np.argsort(-pixels, kind="stable")[:256]:
        is_apart = (_distances(values[[place]], main) >= _NEAR).all()
        if is_apart and (pixels[place] >= _MAIN_SHARE * pixels.sum() or len(main) < 2):
            main = np.sort(np.append(main, values[place]))
    entries = [f"class{number}={written(value)}" for number, value in enumerate(main.tolist())]
    keys = ["DATA.SEG.CLASSES", ",".join(entries), "DATA.SEG.IGNORE", "other"]
    if values.max() < COLOUR:
        nearest = _distances(values, main).argmin(1)
        groups = (values[nearest == number] for number in range(len(main)))
        spans = ("-".join(map(str, sorted({own.min(), own.max()}))) for own in groups)
        keys = [keys[0], ",".join(f"class{number}={span}" for number, span in enumerate(spans))]
    if values.tolist() == [0, 1, _VOID]:
        keys = [keys[0], "background=0,object=1,object=255"]
    odd = int([*values[~np.isin(values, main)], values[-1]][0])
    return InputError(
        f"The masks have the values {some_of(map(written, values.tolist()), 8)}, and not each "
        f"looks like a class: see {written(odd)} in {found.file_with(odd)}. Resizing and JPEG "
        f"cause this. Name the classes, such as with {opts(*keys)}. DATA.SEG.IGNORE takes values "
        "that count for nothing."
    )


def _refusal_of_unnamed(legend: Legend, found: Found, unnamed: np.ndarray) -> InputError:
    first = written(unnamed[0])
    few = len(unnamed) <= 4
    ignored = [*legend.ignore, *(map(written, unnamed.tolist()) if few else ["other"])]
    more = f" So it is with {some_of(map(written, unnamed[1:].tolist()))}." * (len(unnamed) > 1)
    entries = ",".join([*legend.classes, f"{legend.names[-1] if legend.names else 'NAME'}={first}"])
    return InputError(
        f"{found.file_with(unnamed[0])} has the value {first}, which no class names.{more} Give it "
        f"to a class, old or new, as in {opts('DATA.SEG.CLASSES', entries)}; or, if it counts for "
        f"nothing, pass {opts('DATA.SEG.IGNORE', ','.join(ignored))}."
    )
