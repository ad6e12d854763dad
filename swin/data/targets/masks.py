"""Scans a data set's segmentation masks, and decides which class each pixel value means."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Callable, Iterable, NamedTuple, Sequence

import numpy as np

from swin.data.images.decode import LazyImage
from swin.data.io.stores import Store
from swin.data.masks import (
    COLOUR,
    IGNORED,
    UNNAMED,
    Legend,
    Masks,
    Pair,
    colour_values,
    stored_values,
    written,
)
from swin.data.spec import MaskSpec
from swin.data.split import Split
from swin.errors import InputError, Unreadable, opts, some_of
from swin.model.geometry import Size

_VOID = 255
_FEW_IDS = 64  # numbers below this are ids, whatever their gaps
_FEWEST_INSTANCES = 8  # in one mask, before its values are taken for instance ids
_LARGEST_ID = 223  # a blurred edge of a white object gives brighter values
_NEAR = 16  # values that are closer than this in every channel look like one class
_MAIN_SHARE = 0.005  # of the pixels, above which a value is offered as a class
_MOST_NAMED = 10**7  # a legend's numbers have up to seven digits
MAX_CLASSES = 2**12


class _Histogram(NamedTuple):
    """The distinct pixel values of one segmentation mask, and how many pixels have each."""

    file: str
    stored: np.ndarray  # the values, or the indices if it has a palette
    pixels: np.ndarray  # how many pixels have each
    colours: np.ndarray | None  # the values that its palette gives those indices

    def values(self, by_index: bool) -> np.ndarray:
        return self.stored if by_index or self.colours is None else self.colours


class _Values:
    """The distinct pixel values across all segmentation masks, with their pixel counts.

    In a mask with a palette, a value is the palette index if `by_index`, and otherwise the colour.
    """

    def __init__(self, masks: Sequence[_Histogram], by_index: bool) -> None:
        self.masks = masks
        self.by_index = by_index
        self.by_mask = [mask.values(by_index) for mask in masks]
        self.values, inverse = np.unique(np.concatenate(self.by_mask), return_inverse=True)
        self.pixels = np.bincount(inverse, np.concatenate([mask.pixels for mask in masks]))

    def file_with(self, value: int) -> str:
        return next(mask.file for mask in self.masks if value in mask.values(self.by_index))

    def has_void(self, ids: np.ndarray) -> bool:
        """Return whether pixel value 255 means "ignore" in masks whose class ids are `ids`.

        That takes two or more ids. If they are just 0 and 1, some mask must contain both 1 and 255,
        as 255 is otherwise the foreground of a binary mask.
        """
        if ids.tolist() == [0, 1]:
            return any(1 in values and _VOID in values for values in self.by_mask)
        return len(ids) >= 2


def _choose_legend(
    readings: Sequence[_Values], spec: MaskSpec, raw: RawMasks
) -> tuple[Legend, _Values]:
    """Return the first label map (pixel value to class) that fits the masks, and their values.

    `readings` are the masks' values with palettes read by index or by colour, likeliest first.
    Label maps come from the config or the data set, or else are inferred; InputError says if none
    fits. A file's declared no-data value is ignored unless a class has that value.
    """
    ignore = [*spec.ignore, *(["0", str(_VOID)] if spec.reduces_zero else [])]
    no_data = np.array(sorted(raw.no_data), int)
    is_typed = bool(spec.classes) and not (spec.inherited and raw.legends)
    failures = []
    for listed in [spec.classes] if is_typed else raw.legends:
        if len(listed) > MAX_CLASSES:
            raise InputError(f"Masks may have {MAX_CLASSES:,} classes; {len(listed):,} are named.")
        entries = _with_values(listed, int(spec.reduces_zero))
        # In a data set's own list, an entry without a name is to be ignored.
        classes = [entry for entry in entries if entry[0] != "="]
        ignored = [*ignore, *(entry[1:] for entry in entries if entry[0] == "=")]
        ignored += map(str, no_data[Legend(classes, ignored).classes_of(no_data) == UNNAMED])
        legend = Legend(classes, ignored)
        for seen in readings:
            places = legend.classes_of(seen.values)
            unnamed = seen.values[places == UNNAMED]
            is_void = unnamed.tolist() == [_VOID] and seen.has_void(seen.values[places >= 0])
            if is_void and not is_typed:
                return Legend(classes, [*ignored, str(_VOID)]), seen
            if not len(unnamed):
                return legend, seen
            failures.append((legend, seen, unnamed))
    if failures:
        raise _refusal_of_unnamed(*min(failures, key=lambda failure: len(failure[2])))
    return _by_values(readings[0], [*ignore, *map(str, no_data)], spec.reduces_zero), readings[0]


def _with_values(entries: Sequence[str], first: int = 0) -> list[str]:
    """Return label map entries as `name=value`; a bare name gets its position plus `first`."""
    return [entry if "=" in entry else f"{entry}={n}" for n, entry in enumerate(entries, first)]


def numbered_entries(names: Sequence[str], first: int = 0) -> list[str]:
    """Return a label map entry, `name=pixel value`, for each class, counting from `first`."""
    return [f"{name}={value}" for value, name in enumerate(names, first)]


def numbering(names: Sequence[str], spec: MaskSpec) -> dict[str, int]:
    """Return the mask pixel value for each class name, where `names[0]` is the background.

    A class in DATA.SEG.CLASSES has the value which that key gives it, and the others count up from
    the highest such value. Without that key, each class's value is its index in `names`.
    """
    legend = Legend(_with_values(spec.classes))
    given = dict(zip(legend.names, legend.values))
    if given.keys().isdisjoint(names[1:]):  # The key is empty, or it renames every class.
        return {name: n for n, name in enumerate(names)}
    if all(given.get(name) != 0 for name in names):
        given.setdefault(names[0], 0)
    others = [name for name in names if name not in given]
    return {**given, **{name: n for n, name in enumerate(others, max(given.values()) + 1)}}


def _by_values(seen: _Values, ignore: list[str], reduces_zero: bool) -> Legend:
    """Infer a label map for masks without class names, with one class per distinct pixel value.

    Raise InputError unless the values look like class ids, or well-separated greys or colours.
    Values in `ignore` get no class. `reduces_zero` lowers each numeric class name by one.
    """
    kept = [text for text in ignore if text != "other"]
    values = seen.values[Legend([], kept).classes_of(seen.values) == UNNAMED]
    _check_are_classes(seen, values)
    others = values[values != _VOID]
    top = others.max(initial=0)
    is_dense = top < max(_FEW_IDS, 2 * len(others)) and (top <= _LARGEST_ID or top > _VOID)
    are_ids = top < COLOUR and (is_dense or reduces_zero)
    # Values that lie apart are each near only to themselves.
    are_apart = len(values) <= 256 and (_distances(values, values) < _NEAR).sum() == len(values)
    if are_ids and not are_apart and _VOID in values:
        are_ids = seen.has_void(others)
        values, ignore = (others, [*ignore, str(_VOID)]) if are_ids else (values, ignore)
    if not (are_ids or are_apart) or len(values) > MAX_CLASSES:
        raise _refusal_of_doubt(seen, values)
    shift = int(reduces_zero)
    names = (written(value - shift * (value < COLOUR)) for value in values.tolist())
    return Legend([f"{name}={written(v)}" for name, v in zip(names, values.tolist())], ignore)


def _check_are_classes(seen: _Values, values: np.ndarray) -> None:
    """Raise InputError if mask values look like instance ids, or include a no-data marker."""
    counts = [np.count_nonzero(ids > 0) for ids in seen.by_mask]
    are_consecutive = counts == [ids.max(initial=0) for ids in seen.by_mask]
    if are_consecutive and len(set(counts)) > 2 and max(counts) >= _FEWEST_INSTANCES:
        raise InputError(
            f"The masks, such as {seen.file_with(1)}, count from 1 to varying ends, as instance "
            "ids do, with one for each object. To make the objects one class, pass "
            f"{opts('DATA.SEG.CLASSES', 'background=0,object=1-65535')}. If the values are "
            "classes, name them in classes.txt."
        )
    if len(values) > 2 and values[-2] < _FEW_IDS and _VOID < values[-1] < COLOUR:
        raise InputError(
            f"{seen.file_with(values[-1])} has the value {values[-1]} beside small ids. If it "
            f"marks pixels with no data, pass {opts('DATA.SEG.IGNORE', values[-1])}. If it is a "
            "class, name all classes in DATA.SEG.CLASSES."
        )


def _distances(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the matrix of largest per-channel differences between two lists of mask colours.

    Each entry of `values` and `others` is a grey level or id, or an RGB colour packed in an
    integer.
    """
    one, other = (
        np.where(column < COLOUR, column, column >> [16, 8, 0] & 255)
        for column in (values[:, None], others[:, None])
    )
    return np.abs(one[:, None] - other).max(2)


def _example_classes(values: Iterable[str]) -> str:
    return ",".join(f"class{number}={value}" for number, value in enumerate(values))


def _refusal_of_doubt(seen: _Values, values: np.ndarray) -> InputError:
    """Build the error for masks whose pixel values do not all look like classes, as after JPEG.

    The message suggests a DATA.SEG.CLASSES setting that makes the commonest values the classes.
    """
    pixels = seen.pixels[np.isin(seen.values, values)]
    main = values[:0]
    for place in np.argsort(-pixels, kind="stable")[:256]:
        is_apart = (_distances(values[[place]], main) >= _NEAR).all()
        if is_apart and (pixels[place] >= _MAIN_SHARE * pixels.sum() or len(main) < 2):
            main = np.sort(np.append(main, values[place]))
    if values.tolist() == [0, 1, _VOID]:
        keys = ["background=0,object=1,object=255"]
    elif values.max() < COLOUR:
        nearest = _distances(values, main).argmin(1)
        groups = (values[nearest == number] for number in range(len(main)))
        spans = ("-".join(map(str, sorted({greys.min(), greys.max()}))) for greys in groups)
        keys = [_example_classes(spans)]
    else:
        keys = [_example_classes(map(written, main.tolist())), "DATA.SEG.IGNORE", "other"]
    odd = int([*values[~np.isin(values, main)], values[-1]][0])
    return InputError(
        f"The masks have the values {some_of(map(written, values.tolist()), 8)}, and not each "
        f"looks like a class: see {written(odd)} in {seen.file_with(odd)}. Resizing and JPEG "
        f"cause this. Name the classes, such as with {opts('DATA.SEG.CLASSES', *keys)}. "
        "DATA.SEG.IGNORE takes values that count for nothing."
    )


def _refusal_of_unnamed(legend: Legend, seen: _Values, unnamed: np.ndarray) -> InputError:
    names = legend.names
    is_one_short = legend.values == list(range(len(names))) and unnamed.tolist() == [len(names)]
    if is_one_short and names and (0 not in seen.values or "background" not in str(names).lower()):
        shifted = ["background=0"] * (0 in seen.values) + numbered_entries(names, 1)
        return InputError(
            f"{seen.file_with(len(names))} has the value {len(names)}, and the names "
            f"{some_of(names, 3)} count from 0. If they count from 1, pass "
            f"{opts('DATA.SEG.CLASSES', ','.join(shifted))}. Otherwise add a name for that "
            "value, or list it in DATA.SEG.IGNORE."
        )
    first, *others = map(written, unnamed.tolist())
    ignored = [*legend.ignore, *([first, *others] if len(others) < 4 else ["other"])]
    more = f" So it is with {some_of(others)}." if others else ""
    entries = ",".join([*legend.classes, f"{names[-1] if names else 'NAME'}={first}"])
    return InputError(
        f"{seen.file_with(unnamed[0])} has the value {first}, which no class names.{more} Give it "
        f"to a class, old or new, as in {opts('DATA.SEG.CLASSES', entries)}; or, if it counts for "
        f"nothing, pass {opts('DATA.SEG.IGNORE', ','.join(ignored))}."
    )


@dataclass
class RawMasks:
    """The segmentation masks of a set of images, before pixel values are mapped to classes."""

    source: str
    store: Store
    open: Callable[[int], Pair]
    location: Callable[[int], str]
    histograms: list[_Histogram] = field(default_factory=list)
    sizes: list[tuple[int, int]] = field(default_factory=list)
    turns: dict[int, int] = field(default_factory=dict)
    no_data: set[int] = field(default_factory=set)  # the values that the masks' files declare
    legends: Sequence[Sequence[str]] = ()  # the ways in which the data set may name the values

    def surveyed(self, rows: int, spec: MaskSpec) -> RawMasks:
        """Read the first `rows` masks, record their sizes and pixel values, and return `self`.

        Raise InputError if a mask is unreadable, or differs in size from its image.
        """
        orientations = Orientations()
        for row in range(rows):
            name, mask_name = self.store.location(row), self.location(row)
            try:
                image, mask = self.open(row)
                if (pages := max(image.pages, mask.pages)) > 1:
                    raise Unreadable(f"it is a stack of {pages} pages. Save each as an image")
                size = mask.height, mask.width
                if mask.orientation == 1 or size != (image.height, image.width):
                    orientations.add(row, image, size, mask_name, name)
                self.histograms.append(_histogram(mask, mask_name))
            except Unreadable as reason:
                raise InputError(
                    f"{name} or its mask {mask_name} cannot be read: {reason}. Fix or remove it."
                ) from None
            self.sizes.append((image.height, image.width))
            if mask.no_data is not None and 0 <= mask.no_data < _MOST_NAMED:
                self.no_data.add(int(mask.no_data))
        self.turns = orientations.turns(spec, self.store)
        return self


class Orientations:
    """Infers whether masks or boxes were drawn before or after their images' EXIF rotation."""

    def __init__(self) -> None:
        self._stored: dict[int, int] = {}  # row -> its image's EXIF orientation
        self._undecided: dict[int, int] = {}  # likewise, where the sizes cannot tell
        self._any_upright = False

    def add(self, row: int, image: LazyImage, size: Size | None, labels: str, name: str) -> None:
        """Record whether the annotation of image number `row` follows the image's EXIF rotation.

        `size` is the annotation's (height, width), if known; InputError is raised if it does not
        fit the image. `labels` and `name` are the annotation's and the image's file names, for that
        error.
        """
        shown = image.height, image.width
        changes_size = size and image.orientation > 4 and shown[0] != shown[1]
        if changes_size and size == shown[::-1]:
            self._stored[row] = image.orientation
        elif size and size != shown:
            raise InputError(
                f"{labels} is for {size[1]} x {size[0]} px, but its image {name} has {shown[1]} x "
                f"{shown[0]}. Give them one size; a mask needs the nearest-neighbour filter."
            )
        elif changes_size:
            self._any_upright = True
        elif image.orientation in range(2, 9):
            self._undecided[row] = image.orientation

    def turns(self, spec: MaskSpec, store: Store) -> dict[int, int]:
        """Return {image number: EXIF orientation} for annotations that still need rotating.

        Raise InputError if the sizes leave this ambiguous and DATA.EXIF_ROTATE is not set.
        """
        if self._stored and not self._any_upright:
            return {**self._stored, **self._undecided}
        if self._undecided and spec.exif_rotate is None and self._any_upright == bool(self._stored):
            raise InputError(
                f"{store.location(min(self._undecided))} is turned by its EXIF tag, and its labels "
                "have none. If they were drawn on the images as a viewer shows them, pass "
                f"{opts('DATA.EXIF_ROTATE', True)}; if on the stored pixels, "
                f"{opts('DATA.EXIF_ROTATE', False)}."
            )
        return self._stored


def _histogram(mask: LazyImage, file: str) -> _Histogram:
    stored = stored_values(mask)
    if stored.dtype == np.uint8:  # In parts, as `bincount` makes an int64 copy.
        pixels = sum(np.bincount(part.ravel(), minlength=256) for part in np.array_split(stored, 8))
        values = np.flatnonzero(pixels)
        pixels = np.asarray(pixels)[values]
    else:
        values, pixels = np.unique(stored, return_counts=True)
    colours = None if mask.palette is None else colour_values(mask.palette)[values]
    return _Histogram(file, values.astype(np.int64), pixels, colours)


def _readings(histograms: Sequence[_Histogram], source: str, is_named: bool) -> list[bool]:
    """List the ways to read masks' palettes, likeliest first: by index (True) or colour (False).

    `is_named` says that class names are known. `source` names the data set in an error message.
    """
    pairs: list[tuple[int, int]] = []
    for mask in histograms:
        if mask.colours is not None:
            pairs += zip(mask.stored.tolist(), mask.colours.tolist())
    indices, colours = ({pair[side] for pair in pairs} for side in (0, 1))
    if len(set(pairs)) > len(indices):  # The palettes differ, by an optimizer's doing or at random.
        if sum(colour != 0 for _, colour in pairs) > len(colours - {0}):  # Some colour recurs.
            return [False]
        if is_named:
            return [False, True]
        by_index, by_colour = (
            opts("DATA.SEG.CLASSES", _example_classes(map(written, sorted(values)[:20])))
            for values in (indices, colours)
        )
        raise InputError(
            f"The masks of {source} have palettes that share no colour. If their indices are the "
            f"classes, pass {by_index}; if their colours are, {by_colour}."
        )
    # An optimizer also turns some grey or RGB masks into palettes of their few colours.
    plain = {v for each in histograms if each.colours is None for v in each.stored.tolist()}
    are_values = len(colours) == len(indices) and (max(colours, default=0) < 256 or plain - indices)
    return [False, True] if are_values else [True, False]


def mask_split(
    raw: RawMasks, spec: MaskSpec, together: Callable[[], Sequence[RawMasks]] | None = None
) -> Split:
    """Return a segmentation data split, whose `labels` are pixel counts, [images, classes].

    If no class names are known, the classes are inferred from the masks that `together()` returns,
    which are those of all splits, so that training and validation agree.
    """
    is_named = bool(spec.classes or raw.legends)
    parts = [raw] if is_named or not together else together()
    histograms = [each for part in parts for each in part.histograms]
    ways = _readings(histograms, raw.source, is_named)
    legend, seen = _choose_legend([_Values(histograms, way) for way in ways], spec, raw)
    names = legend.names
    class_of = legend.classes_of(seen.values)
    labels = np.zeros((len(raw.histograms), len(names)), np.float32)
    for row, mask in enumerate(raw.histograms):
        places = class_of[seen.values.searchsorted(mask.values(seen.by_index))]
        is_counted = places != IGNORED
        labels[row] = np.bincount(places[is_counted], mask.pixels[is_counted], len(names))
    if not labels.any():
        raise InputError(f"Every pixel of {raw.source} is ignored. Check DATA.SEG.IGNORE.")
    sizes, order = np.array(raw.sizes), np.arange(len(names))
    masks = Masks(raw.open, raw.location, sizes, raw.turns, legend, seen.by_index, order)
    split = Split(raw.source, raw.store, labels, names, unnamed=0, masks=masks)
    are_numbers = all(map(str.isdecimal, names))
    return replace(split, numbered=are_numbers, nameless=are_numbers)
