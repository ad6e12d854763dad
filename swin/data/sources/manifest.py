"""Reads a manifest, which is a table of images and their labels, as a split."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import re
from dataclasses import replace
from typing import Callable, Iterator, Sequence

import numpy as np

from swin.data import targets
from swin.data.errors import Unlabelled, opts
from swin.data.io import filenames
from swin.data.io.filenames import ANY_SPLIT, PART, TEST, TRAIN, VAL, has_image_name, matches
from swin.data.io.paths import DataPath, describe
from swin.data.io.stores import EncodedStore, Names
from swin.data.sources.found import Found
from swin.data.sources.lookup import Lookup, tidy
from swin.data.spec import DataSpec, Diagnostics
from swin.data.split import (
    LEFT_OUT,
    TRAINS,
    VALIDATES,
    Column,
    Split,
    named_split,
    unlabelled_split,
)
from swin.data.tables.columns import GROUP, IS_TRAINING, IS_VALIDATION, Columns, plain
from swin.data.tables.label_columns import choose_label_columns
from swin.data.tables.parquet import ParquetTable
from swin.data.tables.text import Table, TextTable, holds_predictions
from swin.data.target_kind import TargetKind
from swin.errors import InputError, counted, some_of

log = logging.getLogger(__name__)

COMPARED_ROWS = 20_000  # of a table that is only peeked at
_BLOCK = 256  # rows; more would outlive the garbage collector's youngest generation


def open_table(paths: Sequence[DataPath]) -> Table:
    if all(path.name.lower().endswith(".parquet") for path in paths):
        return ParquetTable(paths)
    if len(paths) > 1:
        raise InputError(f"{some_of(map(str, paths))}: a split is one table. Name one of them.")
    return TextTable(paths[0])


class Manifest:
    """A table of images. `own` are the folders and archives that are named after its split."""

    def __init__(
        self,
        paths: Sequence[DataPath],
        root: DataPath,
        own: Sequence[DataPath],
        spec: DataSpec,
        diagnostics: Diagnostics,
        known_ids: Callable[[set[str]], set[str]] | None = None,
    ) -> None:
        self.spec = spec
        self.diagnostics = diagnostics
        self.table = open_table(paths)
        diagnostics.note_encoding(paths[0], self.table.encoding)
        self._known_ids = known_ids
        self.source = describe(paths)
        self.lookup = Lookup(paths[0], root, own, spec, diagnostics)
        self.embedded = self.table.image_titles if isinstance(self.table, ParquetTable) else []
        tests = [_is_local_image, self._is_known_id if known_ids else self.lookup.knows]
        self.columns = Columns(self.table, spec, tests, self.embedded)

    def _is_known_id(self, cell: str) -> bool:
        return filenames.stem(tidy(cell)) in self._ids_in_head

    @functools.cached_property
    def _ids_in_head(self) -> set[str]:
        assert self._known_ids
        return self._known_ids({filenames.stem(tidy(c)) for row in self.table.head for c in row})

    def first_rows(self) -> list[tuple[str, list[str]]]:
        """Return the image's name and the cells of the first rows, up to any that is malformed."""
        found = []
        with contextlib.suppress(InputError):
            for _, row in itertools.islice(self.rows(), COMPARED_ROWS):
                found.append((tidy(row[self.columns.image]), row))
        return found

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each image's line number and cells."""
        columns, head = self.columns, self.table.head
        image, width, above = columns.image, len(columns.titles), head[: columns.start]
        rows = enumerate(
            itertools.islice(self.table.rows(), columns.start, None), columns.start + 1
        )
        if self.embedded:
            yield from rows
            return
        for number, row in enumerate(above, 1):
            words = re.split(r'[\s;,|"]+', " ".join(row))
            if row and not row[0].startswith("#") and any(map(has_image_name, words)):
                raise self._bad_row(number, row)
        by_name = any(map(has_image_name, columns.cells(image)))
        for number, row in rows:
            if not (len(row) == width and has_image_name(row[image])):
                if not any(row) or row in above:
                    continue
                cells = row + [""] * (width - len(row))
                is_image = has_image_name(cells[image]) or self.lookup.is_file(cells[image])
                if row[0].startswith("#") and not is_image:
                    continue
                if any(row[width:]) or not (is_image or (cells[image] and not by_name)):
                    raise self._bad_row(number, row)
                row = cells
            yield number, row

    def _bad_row(self, number: int, row: Sequence[str]) -> InputError:
        separator = self.table.separator
        return InputError(
            f"{self.table.path}, line {number}: found {separator.join(row)[:120]!r}; expected an "
            f"image and its label, in {len(self.columns.titles)} cells separated by {separator!r}. "
            "Quote a value that contains the separator."
        )

    def store(self, names: Names) -> EncodedStore:
        if not len(names):
            raise InputError(f"{self.source} has no rows.")
        if isinstance(self.table, ParquetTable) and self.embedded:
            return self.table.store(self.columns.titles[self.columns.image], names)
        return self.lookup.store(names)

    def read(self, class_names: targets.ClassNames, within: DataPath | None = None) -> Found:
        """Read the table as a split. `within` keeps only the rows whose images lie there."""
        columns = self.columns
        is_bare = len(columns.titles) == 1 and not columns.has_header
        by_folder = is_bare and self.spec.targets is TargetKind.CLASS
        chosen = [] if by_folder else self._label_columns()
        store, cells, blank_lines = self._read_columns(chosen)

        roles = np.full(len(store.names), TRAINS, np.int8)
        if columns.split is not None:
            roles = self._roles(cells[columns.split], [cells[n] for n in chosen], store)
        test_rows = np.flatnonzero(roles == LEFT_OUT).tolist()
        test_images = frozenset(filenames.stem(store.names[row]) for row in test_rows)
        is_kept = self._kept(store, roles, within, blank_lines)
        if not is_kept.all():
            rows = np.flatnonzero(is_kept)
            store = store.only(rows.tolist())
            cells = {n: column.only(rows) for n, column in cells.items()}
            roles = roles[rows]

        if by_folder:
            split = self._by_folder(store)
        else:
            split = self._labelled(store, [cells[n] for n in chosen], class_names)
        if roles.min() < roles.max():
            split = replace(split, roles=roles)
        if columns.group is not None:
            split = replace(split, groups=self._groups(cells[columns.group], store))
        if not self.embedded:
            self._check_repeats(split, store)
        return Found(
            split,
            table=str(self.table.path),
            label_columns=[columns.titles[n] for n in chosen] if columns.has_header else (),
            test_images=test_images,
            hold_out_warning=self._hold_out_warning(),
        )

    def _label_columns(self) -> list[int]:
        if self.spec.targets is TargetKind.NONE:
            return []
        if holds_predictions(self.table.path):
            raise InputError(
                f"{self.source} holds swin's own predictions, which are not labels. If you have "
                "checked them, remove the column `probability`."
            )
        return choose_label_columns(self.columns, self.diagnostics)

    def _read_columns(
        self, chosen: list[int]
    ) -> tuple[EncodedStore, dict[int, Column], dict[int, int]]:
        columns = self.columns
        wanted = [*chosen, *(n for n in (columns.split, columns.group) if n is not None)]
        cells = {n: Column(title=columns.titles[n]) for n in wanted}
        names = Names()
        blanks = {}
        unread = self.rows()
        while block := list(itertools.islice(unread, _BLOCK)):
            if self.spec.targets is TargetKind.CLASS and len(chosen) == 1:
                numbered = enumerate(block, len(names))
                blanks.update({at: line for at, (line, row) in numbered if not row[chosen[0]]})
            names.extend([tidy(row[columns.image]) for _, row in block])
            for n, column in cells.items():
                column.extend([row[n] for _, row in block])
        return self.store(names), cells, blanks

    def _kept(
        self,
        store: EncodedStore,
        roles: np.ndarray,
        within: DataPath | None,
        blanks: dict[int, int],
    ) -> np.ndarray:
        is_kept = roles != LEFT_OUT
        if within:
            is_kept &= [store.location(row).startswith(f"{within}/") for row in range(len(roles))]
        if not is_kept.any():
            raise Unlabelled(f"{self.source} has no labels for {within or 'any training image'}")
        blank_lines = [line for row, line in blanks.items() if is_kept[row]]
        if 0 < len(blank_lines) < is_kept.sum():
            raise InputError(
                f"{self.source}, line {blank_lines[0]}: the image has no class. Give it one, or "
                f"remove the row ({counted(len(blank_lines), 'row')} in all)."
            )
        return is_kept

    def _by_folder(self, store: EncodedStore) -> Split:
        """A bare list such as Food-101's, of `apple_pie/1005649`."""
        folders = Column(name.rpartition("/")[0].rpartition("/")[2] for name in store.names)
        no_class = rf"\d*|{PART}|{ANY_SPLIT}|images?[_-]?\d*"
        if len(folders.values) < 2 or any(matches(no_class, name) for name in folders.values):
            raise Unlabelled(f"{self.source} names images, but has no labels for them")
        log.info(f"{self.source} has no labels, so its images' folders give the classes.")
        return named_split(self.source, store, folders.values, folders.codes)

    def _labelled(
        self, store: EncodedStore, labels: Sequence[Column], names: targets.ClassNames
    ) -> Split:
        source, spec = self.source, self.spec
        if not labels:
            return unlabelled_split(source, store, len(store.names))
        if labels[0].title in self.table.class_names:
            names = self.table.class_names[labels[0].title].copy
        elif "_map" not in self.table.path.name:
            names = functools.partial(_unless_numbers, names)
        targets.check_size(source, len(store.names), len(labels))
        if spec.targets is TargetKind.NUMBERS:
            return targets.number_split(source, store, labels, self.table.separator)
        if spec.targets is TargetKind.TAGS:
            return targets.tag_split(source, store, labels, names(), spec)
        if len(labels) > 1:
            return targets.one_hot_split(source, store, labels)
        is_list = not self.columns.has_header or "_map" in self.table.path.name
        return targets.class_split(
            source, store, labels[0], names, spec, self.diagnostics, by_folder=is_list
        )

    def _roles(self, column: Column, labels: Sequence[Column], store: EncodedStore) -> np.ndarray:
        values = [targets.whole(value).lower() for value in column.values]
        wanted, title = targets.whole(self.spec.val_value).lower(), plain(column.title)
        flags = [targets.FLAGS.get(value) for value in values]
        if wanted in values and wanted:
            validates = [value == wanted for value in values]
        elif wanted and "val_value" not in self.spec.inherited:
            raise InputError(
                f"DATA.VAL_VALUE is {self.spec.val_value!r}, but the column {column.title!r} of "
                f"{self.source} holds {some_of(column.values, 10)}."
            )
        elif matches(f"{IS_VALIDATION}|{IS_TRAINING}", title) and None not in flags:
            validates = [flag == matches(IS_VALIDATION, title) for flag in flags]
        elif all(matches(f"{TRAIN}|{VAL}|dev|.*{TEST}", value) for value in values):
            validates = [matches(f"{VAL}|dev", value) for value in values]
            if not any(validates):
                validates = [
                    _is_test(value) and _has_labels(labels, column.codes == code)
                    for code, value in enumerate(values)
                ]
                if any(validates) and not all(validates):
                    self.diagnostics.warn(
                        f"{self.source} has no validation rows, so its test rows serve as those."
                    )
        else:
            keys = opts("DATA.SPLIT_COLUMN", column.title, "DATA.VAL_VALUE", column.values[-1])
            raise InputError(
                f"{self.source}: the column {column.title!r} holds {some_of(column.values, 10)}. "
                f"Say which rows validate, such as with {keys}."
            )
        table = [
            VALIDATES if validate else LEFT_OUT if _is_test(value) else TRAINS
            for value, validate in zip(values, validates)
        ]
        roles = np.array(table, np.int8)[column.codes]
        if rows := np.flatnonzero(roles == LEFT_OUT).tolist():
            self.diagnostics.ignore(f"{self.source}: test rows", "kept for a test", len(rows))
        return roles

    def _groups(self, column: Column, store: EncodedStore) -> np.ndarray:
        if "" in column.values:
            raise InputError(
                f"{self.source}: {store.location(column.first_row(''))} has no {column.title!r}, "
                "which is DATA.GROUP_COLUMN. Give it one."
            )
        return column.codes

    def _hold_out_warning(self) -> str:
        """What to say if images are held out at random, although a column suggests otherwise."""
        for title in self.columns.unused_split_columns():
            keys = ["DATA.GROUP_COLUMN", title]
            if not matches(GROUP, plain(title)):
                value = self.columns.cells(self.columns.titles.index(title))[-1]
                keys = ["DATA.SPLIT_COLUMN", title, "DATA.VAL_VALUE", value]
            return (
                f"{self.source}: the column {title!r} is ignored, and images are held out at "
                f"random. To go by it, pass {opts(*keys)}."
            )
        return ""

    def _check_repeats(self, split: Split, store: EncodedStore) -> None:
        hashes = np.fromiter(map(hash, store.names), np.int64, len(split))
        hashes.sort()
        repeated = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
        firsts: dict[str, int] = {}
        repeats = 0
        for row, name in enumerate(store.names if repeated else ()):
            if hash(name) in repeated and (first := firsts.setdefault(name, row)) != row:
                repeats += 1
                if split.labels[first].tobytes() != split.labels[row].tobytes():
                    raise InputError(f"{self.source} lists {name!r} {_twice(split, first, row)}")
        if repeats:
            self.diagnostics.warn(
                f"{self.source} repeats {repeats:,} rows, such as {next(iter(firsts))!r}. "
                "Each repeat counts as an image."
            )


def _twice(split: Split, first: int, second: int) -> str:
    if split.labels.ndim > 1:
        return "twice, with different labels. Give each image one row."
    keys = opts("MODEL.TASK", "multilabel", "DATA.LABEL_SEPARATOR", "|")
    one, other = (split.classes[split.labels[row]] for row in (first, second))
    return (
        f"as {one!r} and as {other!r}. An image has one class; keep one row. For several labels, "
        f"put them in one cell and pass {keys}."
    )


def _unless_numbers(class_names: targets.ClassNames) -> Sequence[str]:
    """A classes.txt of 1, 2 and 3 lists the labels themselves, so the label 1 is not its `2`."""
    names = class_names()
    return [] if all(map(str.isdecimal, names)) else names


def _is_local_image(cell: str) -> bool:
    return has_image_name(cell) and "://" not in cell


def _is_test(value: str) -> bool:
    return matches(f".*{TEST}", value)


def _has_labels(labels: Sequence[Column], rows: np.ndarray) -> bool:
    found = {cells.values[code] for cells in labels for code in np.unique(cells.codes[rows])[:3]}
    return not labels or not found <= {"", "-1"}
