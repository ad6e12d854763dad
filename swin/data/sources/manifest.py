"""Reads a manifest, which is a table of images and their labels, as a split."""

from __future__ import annotations

import functools
import hashlib
import itertools
import logging
from dataclasses import replace
from typing import Callable, Hashable, Iterable, Sequence

import numpy as np

from swin.data import cells
from swin.data.cells import Column
from swin.data.errors import Unlabelled, Unreadable, label_column_keys, opts
from swin.data.io import filenames
from swin.data.io.filenames import ANY_SPLIT, PART, matches
from swin.data.io.paths import DataPath, describe
from swin.data.io.stores import EncodedStore, Names
from swin.data.sources.found import Found
from swin.data.sources.lookup import Lookup, tidy
from swin.data.sources.roles import hold_out_warning, row_roles
from swin.data.spec import DataSpec, Diagnostics, TargetKind
from swin.data.split import LEFT_OUT, TRAINS, Split, unlabelled_split
from swin.data.tables import label_columns
from swin.data.tables.columns import Columns
from swin.data.tables.parquet import ParquetTable
from swin.data.tables.text import Table, TextTable, holds_predictions
from swin.data.targets import RawLabels, make_split
from swin.data.targets.raw import ClassNames
from swin.errors import InputError, some_of

log = logging.getLogger(__name__)

COMPARED_ROWS = 20_000  # of a table that is only peeked at


def _open_table(paths: Sequence[DataPath]) -> Table:
    if all(path.name.lower().endswith(".parquet") for path in paths):
        return ParquetTable(paths)
    if len(paths) > 1:
        raise InputError(f"{some_of(map(str, paths))}: a split is one table. Name one of them.")
    return TextTable(paths[0])


class Manifest:
    """A table of images. `own` are the folders and archives that are named after its split.

    `known_ids` picks the images' ids out of some cells, which spares a listing of the folders.
    """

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
        self.source = describe(paths)
        self.table = _open_table(paths)
        diagnostics.note_encoding(paths[0], self.table.encoding)
        self.lookup = Lookup(paths[0], root, own, spec, diagnostics)
        self._known_ids = known_ids
        is_id = self._is_known_id if known_ids else self.lookup.knows
        self.columns = Columns(self.table, spec, is_id, self.lookup.is_file)
        self.embedded = self.columns.image in self.table.embedded

    def _is_known_id(self, cell: str) -> bool:
        return filenames.stem(tidy(cell)) in self._ids_in_head

    @functools.cached_property
    def _ids_in_head(self) -> set[str]:
        assert self._known_ids
        return self._known_ids({filenames.stem(tidy(c)) for row in self.table.head for c in row})

    def first_rows(self) -> list[tuple[str, Sequence[str]]]:
        """Return the image's name and the cells of the first rows."""
        blocks = self.columns.blocks(range(len(self.columns.titles)))
        rows = itertools.islice((row for block in blocks for row in zip(*block)), COMPARED_ROWS)
        return [(tidy(row[self.columns.image]), row) for row in rows]

    def store(self, names: Names) -> EncodedStore:
        if not names:
            raise InputError(f"{self.source} has no rows.")
        if self.embedded:
            return self.table.store(self.columns.image, names)
        return self.lookup.store(names)

    def read(self, class_names: ClassNames, within: DataPath | None = None) -> Found:
        """Read the table as a split. `within` keeps only the rows whose images lie there."""
        columns = self.columns
        labels, presence = self._label_columns()
        store, read = self._read_columns([*labels, presence, columns.split, columns.group])

        roles = np.full(len(store.names), TRAINS, np.int8)
        if columns.split is not None:
            given = [read[n] for n in labels]
            roles = row_roles(self.source, read[columns.split], given, self.spec, self.diagnostics)
        test_rows = np.flatnonzero(roles == LEFT_OUT).tolist()
        test_images = frozenset(filenames.stem(store.names[row]) for row in test_rows)
        kept = self._kept_rows(store, roles, within)
        if kept is not None:
            store = store.only(kept.tolist())
            read = {n: column.only(kept) for n, column in read.items()}
            roles = roles[kept]

        def position(row: int) -> str:
            return columns.position(row if kept is None else int(kept[row]))

        masks = self._masks(store, kept) if self.spec.targets is TargetKind.MASK else None
        if self.spec.targets in (TargetKind.NONE, TargetKind.MASK):
            split = unlabelled_split(self.source, store, len(roles))
        else:
            raw = self._raw_labels(store, [read[n] for n in labels], class_names)
            raw = replace(raw, position=position, presence=read.get(presence))
            raw = replace(raw, first_rows=self._first_rows(store, raw, roles))
            split = make_split(raw, self.spec, self.diagnostics)
        if split.rows is not None and presence is None:
            self._warn_of_denials(labels)
        return Found(
            self._with_roles_and_groups(split, store, roles, read.get(columns.group)),
            table=str(self.table.path),
            label_columns=[columns.titles[n] for n in labels] if columns.has_header else (),
            test_images=test_images,
            hold_out_warning=hold_out_warning(self.source, columns),
            masks=masks,
        )

    def _masks(self, images: EncodedStore, kept: np.ndarray | None) -> EncodedStore:
        column = label_columns.mask_column(self.columns)
        if column is None:
            raise InputError(f"{self.source} has no column of masks. Set DATA.LABEL_COLUMNS.")
        names = Names(tidy(cell) for (block,) in self.columns.blocks([column]) for cell in block)
        is_embedded = column in self.table.embedded
        masks = self.table.store(column, names) if is_embedded else self.lookup.store(names)
        masks = masks if kept is None else masks.only(kept.tolist())
        if not is_embedded and masks.location(0) == images.location(0):
            raise InputError(f"{self.source} gives {images.location(0)} as its own mask.")
        return masks

    def _label_columns(self) -> tuple[list[int], int | None]:
        """Return the label columns, and the one that affirms or denies a tag, if there is one."""
        is_bare = len(self.columns.titles) == 1 and not self.columns.has_header
        if is_bare or self.spec.targets in (TargetKind.NONE, TargetKind.MASK):
            return [], None
        if holds_predictions(self.table.path):
            raise InputError(
                f"{self.source} holds swin's own predictions, which are not labels. If you have "
                "checked them, remove the column `probability`."
            )
        labels = label_columns.choose_label_columns(self.columns, self.diagnostics)
        if self.spec.targets is TargetKind.TAGS:
            presence = label_columns.presence_column(self.columns, labels)
            return [n for n in labels if n != presence], presence
        confidence = [n for n in self.columns.titled("confidence") if n not in labels]
        if self.spec.targets is TargetKind.CLASS and label_columns.denying(
            self.columns, confidence
        ):
            self.diagnostics.warn(
                f"{self.source}: rows with a confidence of 0 count as their class too. If they "
                "deny it, remove them, or set MODEL.TASK multilabel."
            )
        return labels, None

    def _read_columns(
        self, wanted: Sequence[int | None]
    ) -> tuple[EncodedStore, dict[int | None, Column]]:
        indices = [n for n in dict.fromkeys(wanted) if n is not None]
        read = [Column(title=self.columns.titles[n]) for n in indices]
        names = Names()
        for images, *others in self.columns.blocks([self.columns.image, *indices]):
            names.extend(list(map(tidy, images)))
            for column, block in zip(read, others):
                column.extend(block)
        return self.store(names), dict(zip(indices, read))

    def _kept_rows(
        self, store: EncodedStore, roles: np.ndarray, within: DataPath | None
    ) -> np.ndarray | None:
        is_kept = roles != LEFT_OUT
        if within:
            is_kept &= [store.location(row).startswith(f"{within}/") for row in range(len(roles))]
        if not is_kept.any():
            raise Unlabelled(f"{self.source} has no labels for {within or 'any training image'}")
        return None if is_kept.all() else np.flatnonzero(is_kept)

    def _raw_labels(
        self, store: EncodedStore, labels: list[Column], class_names: ClassNames
    ) -> RawLabels:
        if not labels:
            return RawLabels(self.source, store, [self._folders(store)], are_names=True)
        if len(labels) > 1 or self.spec.targets is TargetKind.NUMBERS:
            labels = list(map(self._by_schema, labels))
        is_map = "_map" in self.table.path.name  # Microsoft's lists
        if labels[0].title in self.table.class_names:
            class_names = self.table.class_names[labels[0].title].copy
        elif not is_map:
            class_names = functools.partial(_unless_numbers, class_names)
        has_titles = self.columns.has_header or label_columns.given_label_columns(self.columns)
        positional = len(labels) > 1 and not has_titles
        titles = [column.title for column in labels]
        return RawLabels(
            self.source,
            store,
            labels,
            class_names,
            keys=() if positional or len(set(titles)) < len(titles) else label_column_keys(titles),
            positional=positional,
            named_by_folder=is_map or not self.columns.has_header,
            point_may_group=self.table.separator == ";",
        )

    def _by_schema(self, column: Column) -> Column:
        """Put a ClassLabel's names in the place of its indices, if they are flags or numbers."""
        names = self.table.class_names.get(column.title, ())
        is_value = cells.is_number if self.spec.targets is TargetKind.NUMBERS else cells.is_flag
        if not (names and all(map(is_value, names))):
            return column
        name_of = {"-1": "", **{str(index): name for index, name in enumerate(names)}}
        return column.replaced(name_of.get(value, value) for value in column.values)

    def _folders(self, store: EncodedStore) -> Column:
        """Return the images' folders, for a bare list such as Food-101's `apple_pie/1005649`."""
        folders = Column(name.rpartition("/")[0].rpartition("/")[2] for name in store.names)
        no_class = rf"\d*|{PART}|{ANY_SPLIT}|images?[_-]?\d*"
        are_classes = len(folders.values) > 1 and self.spec.targets is not TargetKind.NUMBERS
        if not are_classes or any(matches(no_class, name) for name in folders.values):
            raise Unlabelled(f"{self.source} names images, but has no labels for them")
        log.info(f"{self.source} has no labels, so its images' folders give the classes.")
        return folders

    def _first_rows(
        self, store: EncodedStore, raw: RawLabels, roles: np.ndarray
    ) -> np.ndarray | None:
        """Return the first row of each row's image in its split, or None if no image repeats."""
        if self.embedded:  # Its names need not be unique, and its bytes are slow to compare.
            is_name = [v[:1] != "[" and not cells.is_flag(v) for v in raw.columns[0].values]
            if self.spec.targets is not TargetKind.TAGS or not (raw.presence or any(is_name)):
                return None
        hashes = np.fromiter(map(hash, store.names), np.int64, len(roles))
        hashes.sort()
        repeated = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
        if not repeated:
            return None
        first_rows = np.arange(len(roles))
        seen: dict[Hashable, int] = {}
        for row, name in enumerate(store.names):
            if hash(name) in repeated:
                content = _content_hash(store, row) if self.embedded else None
                first_rows[row] = seen.setdefault((name, roles[row], content), row)
        return first_rows if (first_rows != np.arange(len(roles))).any() else None

    def _warn_of_denials(self, labels: Sequence[int]) -> None:
        if label_columns.given_label_columns(self.columns):
            return
        unread = [n for n in self.columns.others() if n not in labels]
        for column in label_columns.denying(self.columns, unread)[:1]:
            titles = [self.columns.titles[n] for n in (labels[0], column)]
            self.diagnostics.warn(
                f"{self.source}: each row gives its image a tag, and {titles[1]!r} is ignored. If "
                f"its 0 denies the tag, pass {opts(*label_column_keys(titles))}."
            )

    def _with_roles_and_groups(
        self, split: Split, store: EncodedStore, roles: np.ndarray, groups: Column | None
    ) -> Split:
        if groups and "" in groups.values:
            raise InputError(
                f"{self.source}: {store.location(groups.first_row(''))} has no {groups.title!r}, "
                "which is DATA.GROUP_COLUMN. Give it one."
            )
        rows = slice(None) if split.rows is None else split.rows
        return replace(
            split,
            store=store if split.rows is None else store.only(split.rows.tolist()),
            rows=None,
            roles=roles[rows] if roles.min() < roles.max() else None,
            groups=groups.codes[rows] if groups else None,
        )

    def image_ids(self) -> Iterable[str]:
        return (cell for (block,) in self.columns.blocks([self.columns.image]) for cell in block)


def _content_hash(store: EncodedStore, row: int) -> Hashable:
    try:
        return hashlib.sha256(store.read(row)).digest()
    except Unreadable:
        return row


def _unless_numbers(class_names: ClassNames) -> Sequence[str]:
    """Drop a classes.txt of 1, 2 and 3, which lists the labels and does not name them."""
    names = class_names()
    return [] if all(map(str.isdecimal, names)) else names
