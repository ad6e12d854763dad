"""Reads a segmentation mask's pixel values, and maps them to a class for each pixel.

A pixel value is one integer: the stored number or grey level, or `COLOUR` + 0xRRGGBB for a colour.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Callable, Mapping, Sequence, Tuple

import numpy as np

from swin.data.images.decode import LazyImage
from swin.data.images.rasters import upright
from swin.errors import InputError, Unreadable

IGNORED = -100  # as in torch's cross-entropy
UNNAMED = -1
COLOUR = 2**24

_STRIP = 1024  # rows of a scene that are decoded at once
_ID_IN_ONE_CHANNEL = 64  # no colour that marks a class is darker than this

Pair = Tuple[LazyImage, LazyImage]  # an image and its mask


def stored_values(mask: LazyImage) -> np.ndarray:
    """Return a segmentation mask as [height, width] integers: ids, palette indices or colours.

    An RGB colour is packed into one integer by `colour_values`. NaN becomes -1.
    """
    bands = mask.stored()
    if bands.dtype == bool:
        bands = bands.astype(np.uint8) * np.uint8(255)
    if bands.dtype.kind == "f":
        bands = np.nan_to_num(bands, nan=-1).clip(-1, COLOUR - 1)
        if (bands != np.rint(bands)).any():
            raise Unreadable("it holds fractions, where a mask needs whole numbers")
        bands = bands.astype(np.int32)
    if mask.has_alpha:  # What is fully transparent shows nothing of its colour.
        bands = bands[:-1] * (bands[-1] > 0) if bands[-1].any() else bands[:-1]
    if (bands == bands[0]).all():
        return bands[0]
    if len(bands) != 3 or bands.min() < 0 or bands.max() > 255:
        raise Unreadable(
            f"it has {len(bands)} bands or pages that differ, and are no 8-bit colours. Save one "
            "band with each pixel's class"
        )
    used = bands.any(axis=(1, 2))
    if used.sum() == 1 and bands.max() < _ID_IN_ONE_CHANNEL:
        return bands[used.argmax()]
    return colour_values(bands)


def colour_values(rgb: np.ndarray) -> np.ndarray:
    """Pack RGB colours, [3, ...], into integers: the grey level, or else `COLOUR` + 0xRRGGBB."""
    red, green, blue = rgb.astype(np.int32)
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)


def written(value: int) -> str:
    return f"#{value - COLOUR:06X}" if value >= COLOUR else str(value)


@dataclass(frozen=True)
class Legend:
    """A label map from mask pixel values to classes, in the syntax of the DATA.SEG config keys."""

    classes: Sequence[str]  # `name=value`, `name=low-high` or `name=#RRGGBB`; a name may repeat
    ignore: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        """The class names in order, without classes whose pixel values are all ignored."""
        ignored = [_span(text, "IGNORE") for text in self.ignore if text != "other"]
        kept = (name for name, span in self._spans() if span not in ignored)
        return list(dict.fromkeys(kept))

    @property
    def values(self) -> list[int]:
        """One pixel value per class: 255 if its first range has it, else that range's start."""
        first = dict(reversed(self._spans()))
        return [255 if 255 in first[name] else first[name].start for name in self.names]

    def _spans(self) -> list[tuple[str, range]]:
        entries = (entry.rpartition("=") for entry in self.classes)
        return [(name.strip(), _span(values, "CLASSES")) for name, _, values in entries]

    def classes_of(self, values: np.ndarray) -> np.ndarray:
        """Return each pixel value's class index, or IGNORED, or UNNAMED if no class has it."""
        places = {name: place for place, name in enumerate(self.names)}
        found = np.full(len(values), UNNAMED, np.int16)
        for name, span in self._spans():
            inside = (values >= span.start) & (values < span.stop)
            place = places.get(name, IGNORED)
            if (taken := inside & (found != UNNAMED) & (found != place)).any():
                value = written(values[taken][0])
                raise InputError(f"DATA.SEG.CLASSES gives the value {value} to two classes.")
            found[inside] = place
        for span in (_span(text, "IGNORE") for text in self.ignore if text != "other"):
            found[(values >= span.start) & (values < span.stop)] = IGNORED
        found[(values < 0) | ((found == UNNAMED) & ("other" in self.ignore))] = IGNORED
        return found


def _span(text: str, key: str) -> range:
    numbers = re.fullmatch(r"\s*(\d{1,7})(?:\s*-\s*(\d{1,7}))?\s*", text)
    if numbers and (span := range(int(numbers[1]), int(numbers[2] or numbers[1]) + 1)):
        return span
    if colour := re.fullmatch(r"\s*#([0-9a-fA-F]{6})\s*", text):
        value = int(colour_values(np.frombuffer(bytes.fromhex(colour[1]), np.uint8)))
        return range(value, value + 1)
    raise InputError(
        f"DATA.SEG.{key} has the value {text!r}. Write a number, a range such as 127-130, or a "
        "colour such as #8429F6."
    )


@dataclass(frozen=True)
class Masks:
    """Reads a data set's segmentation masks as class indices, aligned with their images."""

    open: Callable[[int], Pair]
    location: Callable[[int], str]
    sizes: np.ndarray  # [rows, 2]: height and width
    turns: Mapping[int, int]  # row -> the EXIF orientation that the mask takes from its image
    legend: Legend
    by_index: bool  # a palette's indices are the values, and not its colours
    places: np.ndarray  # of the legend's classes among the split's

    def relabelled(self, places: np.ndarray) -> Masks:
        return replace(self, places=places[self.places])

    def read(
        self, row: int, window: tuple[slice, slice] | None = None
    ) -> tuple[LazyImage, np.ndarray]:
        """Return image number `row`, and its mask as int16 class indices of [height, width].

        `window` crops both, by slices of pixel rows and columns. Pixels where the image has no data
        get the class IGNORED. A bad file raises Unreadable.
        """
        image, mask = self.open(row)
        if window:
            image = image.window(*window)
        if window and mask.is_scene:
            classes = self.classes(row, mask.window(*window))
        else:
            classes = self.classes(row, mask)[window or ...]
        if classes.shape != (image.height, image.width):
            raise InputError(f"{self.location(row)} no longer has the size of its image.")
        if image.no_data is not None:
            step = _STRIP if image.is_scene else image.height
            for rows in (slice(top, top + step) for top in range(0, image.height, step)):
                classes[rows][image.window(rows, slice(None)).lacks_data()] = IGNORED
        return image, classes

    def classes(self, row: int, mask: LazyImage) -> np.ndarray:
        """Return each pixel's class index in `mask`, the mask (or a crop) of image number `row`."""
        stored = upright(stored_values(mask)[None], self.turns.get(row, 1))[0]
        if stored.dtype == np.uint8:
            values, indices = np.arange(256), stored
        else:
            values = np.unique(stored)
            indices = values.searchsorted(stored)
        if mask.palette is not None and not self.by_index:
            values = colour_values(mask.palette)[values]
        places = self.legend.classes_of(values.astype(np.int64))
        places[places >= 0] = self.places[places[places >= 0]]
        classes = places[indices]
        if (classes == UNNAMED).any():
            value = written(values[indices[classes == UNNAMED][0]])
            raise InputError(f"{self.location(row)} now has the value {value}, which is no class.")
        return classes
