"""Opens a data path, reads each of its tables and folders once, and finds a table's images."""

from __future__ import annotations

import functools
import os
import posixpath
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence

import numpy as np

from swin.data.io import DataPath, filenames
from swin.data.io.filenames import (
    ANY_SPLIT,
    ARCHIVE,
    IMAGE_EXTENSION,
    TABLE,
    TRAIN,
    VAL,
    matches,
    mentions,
    tidy,
)
from swin.data.io.stores import EncodedStore, Names
from swin.data.sources.folders import Listing
from swin.data.spec import DataSpec, Diagnostics
from swin.data.split import class_name
from swin.data.tables import NoImages, Table, read_table
from swin.data.tables.columns import Columns
from swin.data.tables.parquet import ParquetStore
from swin.errors import InputError, opts, some_of

META = "meta|metadata|annotations?|labels|lists|splits"

_NOT_LABELS = r"(classes|readme|licen|synset|wnids|words|.*submission).*"
_ANNOTATIONS = r"data(set)?\.ya?ml|.*(annotations|instances|coco).*\.json"
_MAX_TABLES = 50
_SAMPLED_NAMES = 256


@dataclass(frozen=True)
class Source:
    """The folders, archives and tables that make up one data split, as layout detection found."""

    split: str  # TRAIN, VAL or TEST; empty for data that has no splits
    images: Sequence[DataPath] = ()  # folders, archives or shards; a table's images may be there
    tables: Sequence[DataPath] = ()  # which name the images and give their labels
    lists: Sequence[DataPath] = ()  # tables that only select, divide or group the images
    is_part: bool = False  # the tables also have rows for images that are not in `images`
    columns: Mapping[str, Any] = field(default_factory=dict)  # DataSpec's fields, once known


class DataRoot:
    """An opened data path, which caches the tables and folder listings that are read from it.

    `top` is the data's root folder, found by descending through wrapper folders and archives.
    """

    def __init__(self, path: Path, spec: DataSpec, prefer_zip: bool = False) -> None:
        if not path.exists():
            raise InputError(f"The data path {path} does not exist. Give a folder of images.")
        self.path = path
        self.spec = spec
        self.prefer_zip = prefer_zip
        self.diagnostics = Diagnostics()
        self.file: DataPath | None = None  # the data path, if it is one split's file
        self.top = DataPath(path, None, spec.encoding)
        self.cache: dict[Any, Any] = {}  # tables, listings and annotations, each read once
        if self.top.is_archive and not self.top.label_map:
            self.top = self.top.opened
        elif not path.is_dir():
            self.file = self.top
            self.top = self.file / ".."
        self._outermost = self.top
        if not (self.file or (spec.train and self.top.glob(spec.train))):
            self.top = self._unwrapped(self.top)

    def _unwrapped(self, folder: DataPath) -> DataPath:
        """Return the data's root folder, by descending through wrapper folders and archives.

        The descent stops at tables or split folders. Without any, only wrapper archives are
        entered.
        """
        inside = folder
        for _ in range(5):
            tables = inside.files(f"(?!readme|lic).*{TABLE}")
            packed = inside.files(f".*{ARCHIVE}")
            is_alone = len(packed) == 1 and not (tables or inside.folders() or inside.has_images())
            if is_alone and not inside.archive and not matches(mentions(ANY_SPLIT), packed[0].stem):
                folder = inside = packed[0].opened
                continue
            is_described = self.spec.targets.is_spatial and inside.files(_ANNOTATIONS)
            if tables or packed or is_described or inside.folders(mentions(ANY_SPLIT)):
                return inside
            if len(inside.folders()) != 1 or inside.has_images():
                break
            inside = inside.folders()[0]
            if class_name(inside.name) in self.spec.known_classes:
                break
        return folder

    def given(self, split: str) -> list[DataPath]:
        """Return the paths that DATA.TRAIN or DATA.VAL names for a data split, or [] if unset."""
        key = {TRAIN: "train", VAL: "val"}.get(split, "")
        pattern, is_inherited = getattr(self.spec, key, ""), key in self.spec.inherited
        if not pattern or (is_inherited and self.file):
            return []
        paths = self.top.glob(pattern) or self._outermost.glob(pattern)
        if split == TRAIN and len(paths) > 1:  # `fold*`, with one of them as DATA.VAL
            taken = {path.path for path in self.given(VAL)}
            paths = [path for path in paths if path.path not in taken]
        if not paths and not is_inherited:
            there = some_of((p.name for p in self.top.folders() + self.top.files()), 10)
            raise InputError(
                f"DATA.{key.upper()} is {pattern!r}, which is not in {self.top}. "
                f"That holds {there}."
            )
        return paths

    def relative(self, *paths: DataPath) -> str:
        """Return `paths` relative to the data root, as `{a,b}` if several, as DATA.TRAIN takes."""
        names = ",".join(os.path.relpath(path.path, self.top.path) for path in paths)
        return f"{{{names}}}" if len(paths) > 1 else names

    def name_of(self, store: EncodedStore, row: int) -> str:
        """Return the path of image number `row` in `store`, relative to the data root."""
        return store.location(row).replace(f"{self.top}/", "", 1)

    def table(self, path: DataPath) -> Table:
        if str(path) not in self.cache:
            self.cache[str(path)] = read_table(path)
        return self.cache[str(path)]

    def listing(self, paths: Sequence[DataPath]) -> Listing:
        key = tuple(map(str, paths))
        if key not in self.cache:
            self.cache[key] = Listing(paths, self.spec, self.diagnostics)
        return self.cache[key]

    def folders_of(self, split: str) -> list[DataPath]:
        """Return the top-level folders, or else zip files, that are named after a data split."""
        if not split:
            return []
        named = self.top.folders(split) + self.top.folders(mentions(split))
        zips = [] if self.top.archive else self.top.files(rf"{mentions(split)}\.zip")
        return list({path.name: path for path in named}.values()) or zips

    def tables_near(self, paths: Sequence[DataPath] = ()) -> list[DataPath]:
        """Return possible label tables in the data root, folders like `meta/`, and `paths`."""
        folders = [self.top, *self.top.folders(META), *(p for p in paths if p.is_folder)]
        tables = [*{str(t): t for folder in folders for t in folder.files(f".*{TABLE}")}.values()]
        if len(tables) > _MAX_TABLES:  # a caption or a list of boxes for each image
            named = rf"(?!\D*\d{{2}})({mentions(ANY_SPLIT)}|labels?|metadata){TABLE}"
            tables = [table for table in tables if matches(named, table.name)]
        return [table for table in tables if not matches(_NOT_LABELS, table.name)]

    def peek(self, path: DataPath, store: EncodedStore | None = None) -> Columns | None:
        """Return the columns of the table at `path`, or None if it is not a table of images.

        With `store`, image ids are looked up only among its images, which avoids listing folders.
        """
        try:
            columns = self.columns([path], self.spec.leniently(), store)
            return columns if columns.length and not columns.table.holds_predictions else None
        except NoImages:
            return None
        except InputError:  # Only a table that mentions images is worth stopping for.
            with path.open() as file:
                start = file.read(2**16).decode("latin-1")
            if matches(r".*\.txt", path.name) or not matches(f".*{IMAGE_EXTENSION}.*", start):
                return None
            raise

    def columns(
        self, paths: Sequence[DataPath], spec: DataSpec, store: EncodedStore | None
    ) -> Columns:
        """Read the tables at `paths` as one table, and return its columns.

        Image ids are looked up in `store`, or among all the data set's images if `store` is None.
        """
        tables = list(map(self.table, paths))
        if store is None:
            return Columns(tables, spec, Lookup(self, paths[0]).knows)
        ids = {filenames.stem(tidy(cell)) for t in tables for row in t.head for cell in row}
        ids.intersection_update(map(filenames.stem, store.names))
        return Columns(tables, spec, lambda cell: filenames.stem(tidy(cell)) in ids)

    def open_tables(self, source: Source, spec: DataSpec) -> tuple[Columns, Lookup]:
        """Return the columns of `source.tables`, and a Lookup that finds the images they name."""
        lookup = Lookup(self, source.tables[0], source.images)
        tables = list(map(self.table, source.tables))
        for table in tables:
            self.diagnostics.note_encoding(table.path, table.encoding)
        return Columns(tables, spec, lookup.knows), lookup

    def rows_of(self, store: EncodedStore, names: Iterable[str]) -> np.ndarray:
        """Return, for each image in `store`, the index of the entry of `names` that refers to it.

        An image without an entry gets -1. An entry that matches several images is ignored.
        """
        names = list(names)
        stems = set(map(filenames.stem, names))
        named = (row for row, name in enumerate(store.names) if filenames.stem(name) in stems)
        row_of = {self.name_of(store, row): row for row in named}
        index, rows = ByEnding(row_of), np.full(len(store.names), -1)
        for place, name in enumerate(names):
            if len(paths := index.find(name)) == 1:
                rows[row_of[paths[0]]] = place
        return rows

    def class_names(self) -> list[str]:
        """Return the class names in `classes.txt`, in label order, or [] without such a file."""
        folders = [self.top, *self.top.folders(META)]
        if self.top.archive:
            folders.append(DataPath(self.top.archive.file.path.parent, None, self.spec.encoding))
        paths = [path for folder in folders for path in folder.files(r"classes\.txt")]
        return self.lines(paths[0]) if paths else []

    def text(self, path: DataPath) -> bytes:
        """Return a text file's content as UTF-8."""
        with path.open_utf8() as (file, encoding):
            self.diagnostics.note_encoding(path, encoding)
            return file.read()

    def lines(self, path: DataPath) -> list[str]:
        """Return the class names in a file of one per line. A blank line raises InputError."""
        names = [class_name(line.decode()) for line in self.text(path).strip().splitlines()]
        if not names or "" in names:
            raise InputError(f"{path} has an empty line; it needs a name for each class.")
        return names


class ByEnding:
    """Finds images by the end of their paths, with or without the extension."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_stem: dict[str, list[str]] = {}
        for path in dict.fromkeys(paths):
            *folders, stem = filenames.without_image_extension(path).split("/")
            for key in (stem, *(f"{folder}/{stem}" for folder in folders[-1:])):
                self._by_stem.setdefault(key, []).append(path)

    def find(self, name: str) -> list[str]:
        """Return the image paths that end in `name`, or that `name` ends in."""
        stem = filenames.without_image_extension(name)
        paths = self._by_stem.get("/".join(stem.split("/")[-2:]), [])
        ends = paths if stem != name else map(filenames.without_image_extension, paths)
        pairs = zip(paths, ends)
        return [p for p, end in pairs if f"/{end}".endswith(f"/{name}") or name.endswith(f"/{end}")]


class _Folders:
    """Some folders in which to look for images, all on disk or all in one archive."""

    def __init__(self, paths: Sequence[DataPath]) -> None:
        self.paths = paths
        self.top = DataPath(Path(os.path.commonpath([p.path for p in paths])), paths[0].archive)

    @functools.cached_property
    def _index(self) -> ByEnding:
        return ByEnding(
            posixpath.normpath(f"{self.top.name}/{os.path.relpath(p.path, self.top.path)}/{name}")
            for p in self.paths
            for name in p.image_names()
        )

    def find(self, name: str) -> list[str]:
        """Return the paths, relative to `self.top`, of the images that `name` could refer to."""
        return [path.partition("/")[2] for path in self._index.find(name)]


class Lookup:
    """Finds the image files that a label table refers to by path or by id.

    It searches DATA.IMAGE_DIRS if that is set. Otherwise it tries beside the table, in the folders
    or archives `near`, and then anywhere in the data set.
    """

    def __init__(self, root: DataRoot, table: DataPath, near: Sequence[DataPath] = ()) -> None:
        self.top, self.table = root.top, table
        is_inherited = "image_dirs" in root.spec.inherited
        given: list[DataPath] = []
        for name in () if near and is_inherited else root.spec.image_dirs:
            folders = [path.opened for path in self.top.glob(name) if path.opened.is_folder]
            if not (folders or is_inherited):
                raise InputError(
                    f"DATA.IMAGE_DIRS names {name!r}, which is not a folder in {self.top}. "
                    f"That holds {some_of(path.name for path in self.top.folders()) or 'none'}."
                )
            given += folders
        # With both train_images/ and val_images/ given, an id means the one of the table's split.
        if shared := {path.path for path in near} & {path.path for path in given}:
            given = [p for p in given if p.path in shared or not _is_of_a_split(p)]
        if len({id(folder.archive) for folder in given}) > 1:
            raise InputError("DATA.IMAGE_DIRS must lie all on disk, or all in one archive.")
        self._given, self._near = given, near
        # The table's names may be paths from one of these, as they are written.
        bases = [table / "..", self.top, *(folder.opened for folder in near)]
        self._bases = [] if len(given) > 1 else given or bases

    @functools.cached_property
    def _searched(self) -> list[_Folders]:
        zips = [path for path in self._near if path.is_archive]
        if not (self.top.archive or self._near):
            zips = self.top.files(r"(.*[_-])?(images?|imgs?|photos)\.(zip|tar)")
        choices = [
            [path for path in self._near if path.is_folder],
            *([path.opened] for path in zips),
            [path for path in self.top.folders() if not _is_of_a_split(path)],
            [self.top],
        ]
        return [_Folders(paths) for paths in ([self._given] if self._given else choices) if paths]

    def knows(self, cell: str) -> bool:
        """Return whether a table cell's text is the path or the id of an existing image."""
        name = tidy(cell)
        is_file = any(base.has_file(name) and base.is_image(name) for base in self._bases)
        return is_file or any(folders.find(name) for folders in self._searched)

    def images_in(self, columns: Columns, column: int) -> EncodedStore:
        """Return the images that table column number `column` names or embeds, one per row.

        A name without a file is kept, and counts as an unreadable image when it is loaded.
        """
        names = columns.paths(column)
        if not names:
            raise InputError(f"{columns.source} has no rows.")
        if leaf := next(filter(None, (t.embedded.get(column) for t in columns.tables)), None):
            paths, counts = [t.path for t in columns.tables], list(map(len, columns.tables))
            return ParquetStore(paths, counts, leaf, names)
        sample = [names[row] for row in range(0, len(names), -(-len(names) // _SAMPLED_NAMES))]
        most, base, best = 0, self.top, None
        for folder in self._bases:
            if most < len(sample) and (count := sum(map(folder.has_file, sample))) > most:
                most, base = count, folder
        for folders in [] if most == len(sample) or (most and "/" in sample[0]) else self._searched:
            if most < len(sample) and (count := sum(bool(folders.find(n)) for n in sample)) > most:
                most, best = count, folders
        if not most:
            raise InputError(
                f"{self.table} lists files that are not there, such as {names[0]!r}. Its paths "
                f"must be relative to {self.top}, or to a folder in DATA.IMAGE_DIRS."
            )
        if best is None:
            return base.store(names)
        last = names[len(names) - 1]
        if not (filenames.has_image_name(last) or best.find(last)):
            raise InputError(f"{self.table} ends in {last!r}, which is no image. Remove it.")
        return best.top.store(Names(self._resolved(name, best) for name in names))

    def _resolved(self, name: str, folders: _Folders) -> str:
        paths = folders.find(name) or [name]
        if len(paths) == 1:
            return paths[0]
        one, other = (os.path.relpath(folders.top.path / p, self.top.path) for p in paths[:2])
        is_apart = os.path.dirname(one) != os.path.dirname(other)
        keys = opts("DATA.IMAGE_DIRS", os.path.dirname(one) or ".")
        raise InputError(
            f"{self.table}: {name!r} could be {one} or {other}. Write the whole path"
            + (f", or say where the images are, such as {keys}." if is_apart else ".")
        )


def _is_of_a_split(folder: DataPath) -> bool:
    return matches(mentions(ANY_SPLIT), folder.stem)
