"""The gate for masks, which reads every one of them before any is used."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Callable, NamedTuple, Sequence

import numpy as np

from swin.data.errors import Unreadable, opts
from swin.data.io.stores import Store
from swin.data.masks import IGNORED, Masks, Pair, colour_values, stored_values, written
from swin.data.spec import MaskSpec
from swin.data.split import Split
from swin.data.targets.legends import Found, choose_legend
from swin.errors import InputError


class _Histogram(NamedTuple):
    stored: np.ndarray  # one mask's distinct values, or its palette's indices
    pixels: np.ndarray
    colours: np.ndarray | None  # the values that its palette gives those indices


@dataclass
class RawMasks:
    """A mask for each row of a store. `surveyed` fills in what they hold."""

    source: str
    store: Store
    open: Callable[[int], Pair]
    location: Callable[[int], str]
    histograms: list[_Histogram] = field(default_factory=list)
    sizes: list[tuple[int, int]] = field(default_factory=list)
    turns: dict[int, int] = field(default_factory=dict)

    def surveyed(self, rows: int, spec: MaskSpec) -> RawMasks:
        """Read every mask, and refuse one that is unreadable or does not fit its image."""
        undecided = {}  # row -> an orientation that leaves the image's size as it is
        is_upright = False  # some mask is plainly drawn on its image as a viewer shows that
        for row in range(rows):
            try:
                image, mask = self.open(row)
                stored = stored_values(mask)
            except Unreadable as reason:
                names = f"{self.store.location(row)} or its mask {self.location(row)}"
                raise InputError(f"{names} cannot be read: {reason}. Fix or remove it.") from None
            size = image.height, image.width
            is_turned_alone = image.orientation in range(2, 9) and mask.orientation == 1
            changes_size = image.orientation > 4 and size[0] != size[1]
            if is_turned_alone and changes_size and stored.shape == size[::-1]:
                self.turns[row] = image.orientation
            elif stored.shape != size:
                raise InputError(
                    f"{self.location(row)} is {stored.shape[1]} x {stored.shape[0]}, but its image "
                    f"{self.store.location(row)} is {size[1]} x {size[0]}. Give them one size; "
                    "a mask needs the nearest-neighbour filter."
                )
            elif is_turned_alone and changes_size:
                is_upright = True
            elif is_turned_alone:
                undecided[row] = image.orientation
            self.sizes.append(size)
            self.histograms.append(_histogram(stored, mask.palette))
        if self.turns and not is_upright:
            self.turns.update(undecided)
        elif undecided and spec.exif_rotate is None and is_upright == bool(self.turns):
            raise InputError(
                f"{self.store.location(min(undecided))} is turned by its EXIF tag, and its mask "
                f"has none. If the masks were drawn on the images as a viewer shows them, pass "
                f"{opts('DATA.EXIF_ROTATE', True)}; if on the stored pixels, "
                f"{opts('DATA.EXIF_ROTATE', False)}."
            )
        return self


def _histogram(stored: np.ndarray, palette: np.ndarray | None) -> _Histogram:
    if stored.dtype == np.uint8:
        pixels = sum(np.bincount(part.ravel(), minlength=256) for part in np.array_split(stored, 8))
        values = np.flatnonzero(pixels)
        pixels = np.asarray(pixels)[values]
    else:
        values, pixels = np.unique(stored, return_counts=True)
    colours = None if palette is None else colour_values(palette)[values]
    return _Histogram(values.astype(np.int64), pixels, colours)


def _values(histogram: _Histogram, by_index: bool) -> np.ndarray:
    return histogram.stored if by_index or histogram.colours is None else histogram.colours


def _readings(histograms: Sequence[_Histogram], source: str, is_named: bool) -> list[bool]:
    """List whether palettes may be read by index (True) or by colour, the likelier way first."""
    pairs = [
        pair
        for stored, _, colours in histograms
        if colours is not None
        for pair in zip(stored.tolist(), colours.tolist())
    ]
    indices, colours = ({pair[side] for pair in pairs} for side in (0, 1))
    if len(set(pairs)) > len(indices):  # The palettes differ, by an optimizer's doing or at random.
        if sum(colour != 0 for _, colour in pairs) > len(colours - {0}):  # Some colour recurs.
            return [False]
        if is_named:
            return [False, True]
        keys = (
            ",".join(f"class{n}={written(v)}" for n, v in enumerate(sorted(own)[:20]))
            for own in (indices, colours)
        )
        raise InputError(
            f"The masks of {source} have palettes that share no colour. If their indices are the "
            f"classes, pass {opts('DATA.SEG.CLASSES', next(keys))}; if their colours are, "
            f"{opts('DATA.SEG.CLASSES', next(keys))}."
        )
    # An optimizer also turns some grey or RGB masks into palettes of their few colours.
    plain = {v for own in histograms if own.colours is None for v in own.stored.tolist()}
    are_values = len(colours) == len(indices) and (max(colours, default=0) < 256 or plain - indices)
    return [False, True] if are_values else [True, False]


def mask_split(
    raw: RawMasks,
    spec: MaskSpec,
    described: Sequence[Sequence[str]] = (),
    together: Callable[[], Sequence[RawMasks]] | None = None,
) -> Split:
    """Return a split whose labels are each image's pixels of each class.

    `described` are the ways in which the data set's own files may name the values. Where nothing
    names them, the classes are the values found in all the splits that `together` gives.
    """
    is_named = bool(spec.classes or described)
    parts = [raw] if is_named or not together else together()
    histograms = [own for part in parts for own in part.histograms]

    def found(by_index: bool) -> Found:
        files = [
            (part.location, row, _values(own, by_index), own.pixels)
            for part in parts
            for row, own in enumerate(part.histograms)
        ]
        return Found(files, by_index)

    readings = list(map(found, _readings(histograms, raw.source, is_named)))
    legend, by_index = choose_legend(readings, spec, described)
    names = legend.names
    everything = np.unique(np.concatenate([_values(own, by_index) for own in raw.histograms]))
    class_of = legend.classes_of(everything)
    labels = np.zeros((len(raw.histograms), len(names)), np.float32)
    for row, own in enumerate(raw.histograms):
        places = class_of[everything.searchsorted(_values(own, by_index))]
        counts = places != IGNORED
        labels[row] = np.bincount(places[counts], own.pixels[counts], len(names))
    if not labels.any():
        raise InputError(f"Every pixel of {raw.source} is ignored. Check DATA.SEG.IGNORE.")
    sizes = np.array(raw.sizes)
    masks = Masks(raw.open, raw.location, sizes, raw.turns, legend, by_index, np.arange(len(names)))
    split = Split(raw.source, raw.store, labels, names, unnamed=0, masks=masks)
    are_numbers = all(map(str.isdecimal, names))
    return replace(split, numbered=are_numbers, nameless=are_numbers)
