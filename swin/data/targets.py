"""Turns a table's cells into classes, tags or numbers."""

from __future__ import annotations

import re
from typing import Callable, Sequence

import numpy as np

from swin.data.errors import Unlabelled, opts
from swin.data.io.stores import Store
from swin.data.spec import DataSpec, Diagnostics
from swin.data.split import Column, Split, class_name, named_split
from swin.errors import InputError, some_of

ClassNames = Callable[[], Sequence[str]]  # called only where it matters

ITEM = "\x1f"  # between the items of a list in JSON or Parquet
MAX_CLASSES = 10_000_000
MAX_TARGETS = 2**30  # images x labels, at four bytes each

_SPARSE_CLASSES = 2**20  # a few numbers that reach beyond are names, such as product codes
_WHOLE_DECIMAL = re.compile(r"(\d+)[.,]0{1,2}")  # how spreadsheets may save the class 3
_EXPONENT = re.compile(r"[0-9]\.[0-9]+[eE]\+0[0-6]")  # and how numpy.savetxt does
_PLACE = re.compile(r"0|[1-9][0-9]{0,17}")
_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none")
FLAGS = {"0": 0, "1": 1, "false": 0, "true": 1, "no": 0, "yes": 1}


def whole(text: str) -> str:
    if _EXPONENT.fullmatch(text) and float(text).is_integer():
        return str(int(float(text)))
    found = _WHOLE_DECIMAL.fullmatch(text)
    return found.group(1) if found else text


def is_flag(text: str) -> bool:
    return whole(text).lower() in FLAGS or text.lower() in _MISSING


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None or text.lower() in _MISSING


def _bad_cell(source: str, store: Store, column: Column, value: str, why: str) -> InputError:
    image = store.location(column.first_row(value))
    title = "label" if column.title.isdecimal() or not column.title else repr(column.title)
    return InputError(f"{source}: the {title} of {image} is {value.replace(ITEM, ', ')!r}{why}")


def _column_keys(columns: Sequence[Column]) -> list[str]:
    titles = ",".join(column.title for column in columns)
    return ["DATA.LABEL_COLUMNS", titles] if titles else []


def class_split(
    source: str,
    store: Store,
    column: Column,
    class_names: ClassNames,
    spec: DataSpec,
    diagnostics: Diagnostics,
    by_folder: bool = False,
) -> Split:
    """A number is a place in `class_names`. Without those, `by_folder` lets its folder name it."""
    values = [whole(value) for value in column.values]
    if set(values) <= {"", "-1"}:
        raise Unlabelled(f"{source} has no labels: {column.title!r} is empty or -1 throughout")
    if "" in values:
        raise _bad_cell(source, store, column, "", ". Give each image a class, or remove its row.")
    are_places = all(map(_PLACE.fullmatch, values))
    if "-1" in values and all(map(_PLACE.fullmatch, set(values) - {"-1"})) and class_names():
        raise _bad_cell(source, store, column, "-1", ", which marks no label. Remove its row.")
    if are_places:
        return _numbered_split(source, store, column, class_names(), spec, by_folder)
    problem = _not_single_labels(source, store, column, spec)
    if problem and not set(map(class_name, values)) <= {*class_names(), *spec.known_classes}:
        raise problem
    if "-1" in values and all(map(_PLACE.fullmatch, set(values) - {"-1"})) and len(values) > 3:
        diagnostics.warn(
            f"{source}: -1 is taken as a class. If it marks no label, remove its rows."
        )
    return named_split(source, store, values, column.codes)


def _numbered_split(
    source: str, store: Store, column: Column, names: Sequence[str], spec: DataSpec, by_folder: bool
) -> Split:
    values = [whole(value) for value in column.values]
    numbers = np.array([int(value) for value in values])
    if names and numbers.max() >= len(names):
        why = f"; with {len(names):,} class names, it must be from 0 to {len(names) - 1:,}."
        if numbers.min() == 1 and numbers.max() == len(names):
            why += " For numbers that start at 1, begin classes.txt with a line such as `none`."
        raise _bad_cell(source, store, column, column.values[numbers.argmax()], why)
    most = max(_SPARSE_CLASSES, 2 * len(values), len(names), len(spec.known_classes))
    if numbers.max() < min(most, MAX_CLASSES):
        labels = numbers.astype(np.int32)[column.codes]
        folders = _folder_names(store, labels) if by_folder and not names else {}
        classes = list(names) or [folders.get(n, str(n)) for n in range(numbers.max() + 1)]
        return Split(source, store, labels, classes, numbered=True)
    used, places = np.unique(numbers, return_inverse=True)
    classes = [names[number] if names else str(number) for number in used.tolist()]
    return Split(source, store, places.astype(np.int32)[column.codes], classes)


def _folder_names(store: Store, labels: np.ndarray) -> dict[int, str]:
    """Where each number has a folder of its own, the folder names the class."""
    found: dict[int, str] = {}
    for name, label in zip(store.names, labels.data):
        folder = name.rpartition("/")[0].rpartition("/")[2]
        if not folder or folder.isdecimal() or found.setdefault(label, folder) != folder:
            return {}
    found = {label: class_name(folder) for label, folder in found.items()}
    return found if len(set(found.values())) == len(found) > 1 else {}


def _not_single_labels(
    source: str, store: Store, column: Column, spec: DataSpec
) -> InputError | None:
    keys, values = _column_keys([column]), column.values
    otherwise = "If these are the names of classes, list them in classes.txt, one to a line."
    reals = [v for v in values if _NUMBER.fullmatch(v) and not whole(v).lstrip("+-").isdecimal()]
    several = _several_labels(values, spec.label_separator)
    offers = []
    if reals and all(map(is_number, values)):
        offers.append(f"To predict numbers, pass {opts('MODEL.TASK', 'regression', *keys)}.")
    if several:
        if several[0] != ITEM:
            keys += ["DATA.LABEL_SEPARATOR", several[0].replace(" ", "space")]
        offers.append(f"For several labels, pass {opts('MODEL.TASK', 'multilabel', *keys)}.")
    if offers:
        example = several[1] if several else reals[0]
        why = f", which is not one class. {' '.join(offers)} {otherwise}"
        return _bad_cell(source, store, column, example, why)
    return None


def _several_labels(values: Sequence[str], given: str) -> tuple[str, str] | None:
    """A separator and a cell that shows it. `polar bear` and `tench, Tinca tinca` are classes."""
    alone = set(values)
    for separator in filter(None, (given, ITEM, "|", ";", ",", " ")):
        cells = {value: _items(value, separator) for value in values if separator in value}
        cells = {value: items for value, items in cells.items() if len(items) > 1}
        for value, items in cells.items():
            if separator in (given, ITEM, "|", ";") or value.startswith("["):
                return separator, value
            if all(item in alone for item in items) or all(map(str.isdecimal, items)):
                return separator, value
        words = {item for items in cells.values() for item in items}
        if len(words) < len(cells) and len(set(map(len, cells.values()))) > 1:
            return separator, next(iter(cells))
    return None


def _items(cell: str, separator: str) -> list[str]:
    items = cell.split(separator)
    if cell.startswith("[") and cell.endswith("]"):  # a list, as pandas saves one
        items = [item.strip().strip("'\"") for item in cell[1:-1].split(separator)]
    return [class_name(item) for item in items if item.strip()]


def check_size(source: str, images: int, labels: int) -> None:
    if images * labels > MAX_TARGETS:
        raise InputError(
            f"{source} has {images:,} images and {labels:,} labels; their product may be "
            f"{MAX_TARGETS:,}. Check DATA.LABEL_COLUMNS and DATA.LABEL_SEPARATOR."
        )


def _flags(source: str, store: Store, columns: Sequence[Column]) -> np.ndarray:
    """float32 [images, columns] of 0, 1 and NaN."""
    found = []
    for column in columns:
        for value in column.values:
            if not is_flag(value):
                regression = opts("MODEL.TASK", "regression", *_column_keys(columns))
                why = f"; with several label columns it must be 0 or 1. For numbers: {regression}."
                raise _bad_cell(source, store, column, value, why)
        flags = [FLAGS.get(whole(value).lower(), np.nan) for value in column.values]
        found.append(np.array(flags, np.float32)[column.codes])
    return np.stack(found, axis=1)


def one_hot_split(source: str, store: Store, columns: Sequence[Column]) -> Split:
    is_set = _flags(source, store, columns) == 1
    counts = is_set.sum(axis=1)
    if not counts.any():
        raise Unlabelled(f"{source} has no labels: no row has a 1")
    if (counts != 1).any():
        row = int((counts != 1).argmax())
        raise InputError(
            f"{source}: {store.location(row)} has a 1 in {counts[row]} columns; one-hot classes "
            "need exactly one. For several labels or none, pass "
            f"{opts('MODEL.TASK', 'multilabel', *_column_keys(columns))}."
        )
    used, codes = np.unique(is_set.argmax(axis=1), return_inverse=True)
    return named_split(source, store, [columns[index].title for index in used], codes)


def tag_split(
    source: str, store: Store, columns: Sequence[Column], names: Sequence[str], spec: DataSpec
) -> Split:
    column, separator = columns[0], spec.label_separator
    if len(columns) > 1 or not (separator or names or not all(map(is_flag, column.values))):
        titles = [class_name(column.title) for column in columns]
        return Split(source, store, _flags(source, store, columns), titles)
    several = _several_labels(column.values, separator)
    if several and several[0] != ITEM and not separator:
        keys = opts("DATA.LABEL_SEPARATOR", several[0].replace(" ", "space"))
        raise _bad_cell(source, store, column, several[1], f". To separate labels, pass {keys}.")
    cells = [_items(v, ITEM if ITEM in v else separator or ITEM) for v in column.values]
    cells = [[whole(tag) for tag in cell] for cell in cells]
    tags = sorted({tag for cell in cells for tag in cell})
    if not tags:
        raise Unlabelled(f"{source} has no labels: {column.title!r} is empty throughout")
    numbered = all(map(_PLACE.fullmatch, tags))
    if numbered and max(map(int, tags)) < (len(names) or 2 * len(tags) + 10):
        tags = [str(number) for number in range(len(names) or max(map(int, tags)) + 1)]
    elif numbered and names:
        raise InputError(
            f"{source} has labels up to {max(map(int, tags))}, but {len(names)} names."
        )
    else:
        numbered = False
    check_size(source, len(column.codes), len(tags))
    place = {tag: index for index, tag in enumerate(tags)}
    table = np.zeros((len(cells), len(tags)), np.float32)
    for row, cell in enumerate(cells):
        table[row, [place[tag] for tag in cell]] = 1
    classes = list(names) if numbered and names else tags
    return Split(source, store, table[column.codes], classes, numbered, unnamed=0)


def number_split(source: str, store: Store, columns: Sequence[Column], separator: str) -> Split:
    """`separator` is the table's: where it is a semicolon, `1.234` may be a thousand and more."""
    labels = np.stack([_numbers(source, store, c, separator)[c.codes] for c in columns], axis=1)
    titles = [class_name(column.title) for column in columns]
    if np.isnan(labels).all():
        raise Unlabelled(f"{source} has no labels: there is no number in {some_of(titles)}")
    return Split(source, store, labels, titles)


def _numbers(source: str, store: Store, column: Column, separator: str) -> np.ndarray:
    plain = ". Write numbers such as 1234.5, without units or thousands separators."
    values = column.values
    for value in values:
        if not is_number(value):
            raise _bad_cell(source, store, column, value, f", which is not a number{plain}")
    commas, points = ([value for value in values if mark in value] for mark in ",.")
    doubtful = commas or (points if separator == ";" else [])
    if (commas and points) or (doubtful and all(map(_THOUSANDS.fullmatch, doubtful))):
        why = f", whose mark could separate decimals or thousands{plain}"
        raise _bad_cell(source, store, column, doubtful[0], why)
    numbers = np.array(
        [np.nan if v.lower() in _MISSING else float(v.replace(",", ".")) for v in values]
    )
    if (too_large := np.abs(numbers) > np.finfo(np.float32).max).any():
        raise _bad_cell(source, store, column, values[too_large.argmax()], ", which is too large.")
    return numbers.astype(np.float32)
