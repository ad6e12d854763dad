"""Locates the splits in a data folder, by the config's keys or by their conventional names."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Callable, Iterator, Sequence

from swin.data.errors import NeedsSetting, opts
from swin.data.io.filenames import (
    ANY_SPLIT,
    ARCHIVE,
    TABLE,
    TAR,
    TEST,
    TRAIN,
    VAL,
    matches,
    mentions,
)
from swin.data.io.paths import DataPath
from swin.data.sources.manifest import Manifest
from swin.data.spec import DataSpec, Diagnostics, TargetKind
from swin.data.split import class_name
from swin.data.tables.text import holds_predictions
from swin.errors import InputError, some_of
from swin.utils.text import UndecodableText

TABLE_IN_FOLDER = rf"(metadata|_classes|labels?|val_annotations){TABLE}"

_LIST = r"\.(csv|tsv|txt)"
_META = "meta|metadata|annotations?|labels|lists|splits"
_NOT_A_CLASS = rf"{mentions(ANY_SPLIT)}|(.*[_. -])?(pred\w*|unlabell?ed)|{_META}"
_NOT_LABELS = r"(classes|readme|licen|synset|wnids|words|.*submission).*"
_MAX_TABLES = 50
_KEYS = {TRAIN: "DATA.TRAIN", VAL: "DATA.VAL", TEST: "DATA.VAL"}


class DataRoot:
    """Says which files and folders under a data path stand for each split. It reads no image."""

    def __init__(self, path: Path, prefer_zip: bool = False, spec: DataSpec | None = None) -> None:
        if not path.exists():
            raise InputError(f"The data path {path} does not exist. Give a folder of images.")
        self.path = path
        self.spec = spec or DataSpec()
        self.diagnostics = Diagnostics()
        self.file: DataPath | None = None  # the data path, if it is one split's file
        self.root = DataPath(path, None, self.spec.encoding)
        self._prefer_zip = prefer_zip
        if self.root.is_archive and not label_map_of(self.root):
            self.root = self.root.opened
        elif not path.is_dir():
            self.file = self.root
            self.root = self.file / ".."
        self._top = self.root
        if not (self.file or self.given(TRAIN, strict=False)):
            self.root = self._unwrapped(self.root)

    def _unwrapped(self, folder: DataPath) -> DataPath:
        """Descend through the folders and archives that only enclose the data."""
        inside = folder
        for _ in range(5):
            tables = inside.files(f"(?!readme|lic).*{TABLE}")
            packed = inside.files(f".*{ARCHIVE}")
            is_alone = len(packed) == 1 and not (tables or inside.folders() or inside.has_images())
            if is_alone and not inside.archive and not matches(mentions(ANY_SPLIT), packed[0].stem):
                folder = inside = packed[0].opened
                continue
            if tables or packed or inside.folders(mentions(ANY_SPLIT)):
                return inside
            if len(inside.folders()) != 1 or inside.has_images():
                break
            inside = inside.folders()[0]
            if class_name(inside.name) in self.spec.known_classes:
                break
        return folder

    def has(self, split: str) -> bool:
        return bool(self.given(split) or next(self.candidates(split), None))

    @property
    def is_whole(self) -> bool:
        """Whether DATA.TRAIN says that the folders at the top are classes."""
        given = self.given(TRAIN)
        tops = {self.relative(path).partition("/")[0] for path in given}
        are_classes = len(tops) > 1 and all(p.is_folder and not p.folders() for p in given)
        return are_classes or any(path.path == self.root.path for path in given)

    @property
    def file_split(self) -> str:
        """The split after which the data path is named, if any."""
        return next((s for s in (TRAIN, VAL, TEST) if matches(mentions(s), self.path.stem)), "")

    def given(self, split: str, strict: bool = True) -> list[DataPath]:
        """Return the paths that DATA.TRAIN or DATA.VAL names for a split."""
        key = {TRAIN: "train", VAL: "val"}.get(split)
        pattern = key and getattr(self.spec, key)
        is_inherited = key in self.spec.inherited
        if not pattern or (is_inherited and self.file):
            return []
        found = self.root.glob(pattern) or self._top.glob(pattern)
        if split == TRAIN and len(found) > 1:  # `fold*`, with one of them as DATA.VAL
            taken = {path.path for path in self.given(VAL, strict)}
            found = [path for path in found if path.path not in taken]
        if not found and strict and not is_inherited:
            there = some_of((p.name for p in self.root.folders() + self.root.files()), 10)
            raise InputError(
                f"{_KEYS[split]} is {pattern!r}, which is not in {self.root}. That holds {there}."
            )
        return found

    def candidates(self, split: str) -> Iterator[list[DataPath]]:
        """Yield the paths that could be a split by their names: a table, a folder, an archive."""
        if self.file or self.is_whole or self._splits_are_classes:
            return
        archive = self.only(self.root.files(rf"({split})\.zip"), split)
        if self._prefer_zip:
            if archive:
                yield [archive]
            elif split == TRAIN and not self.has(VAL):
                raise InputError(f"DATA.ZIP_MODE is on, but {self.root} holds no train.zip.")
            return
        if table := self.only(self._tables_of(split, archive), split):
            yield [table]
        if folder := self.only(self.root.folders(split) or self._loosely_named(split), split):
            yield [folder]
        if archive:
            yield [archive]
        yield from self._shards_of(split)
        if not (table or folder or split == TEST or self.root.folders(TRAIN)):
            tables = self.usable(self.root.files(f"(?!.*(split|test)){mentions(split)}{_LIST}"))
            manifest = self.peek(tables[0]) if len(tables) == 1 else None
            if manifest and manifest.columns.others():
                yield tables

    def _tables_of(self, split: str, archive: DataPath | None) -> list[DataPath]:
        named = rf"({split})([_-]?labels)?|labels[_-]({split})"
        lists = rf"({named})({_LIST}|\.jsonl)|.*_map_({split})\.(txt|json)"
        tables = self.usable(self.root.files(lists))
        if not tables and not archive:
            tables = self.root.files(rf"({split})_map\.txt")
        if not tables:
            tables = [table for meta in self.root.folders(_META) for table in meta.files(lists)]
        return tables

    def _shards_of(self, split: str) -> Iterator[list[DataPath]]:
        folders = [self.root, *self.root.folders("data")]
        for extension in (TAR, r"\.parquet"):
            pattern = rf"(.*[_.-])?({split})([_.\d-].*)?{extension}"
            found = [path for folder in folders for path in folder.files(pattern)]
            if found and not (extension == TAR and self._tars_are_classes):
                yield found

    @functools.cached_property
    def _tars_are_classes(self) -> bool:
        """Whether `train.tar` is a class, as it is beside `bus.tar` and `car.tar`."""
        names = [path.stem for path in self.root.files(f".*{TAR}")]
        others = [name for name in names if not matches(f".*({ANY_SPLIT}|dev).*", name)]
        return len(others) > 1 and not any(matches(VAL, name) for name in names)

    def _loosely_named(self, split: str) -> list[DataPath]:
        """Find `seg_train` beside `seg_test`, but not the class `freight_train` beside `bus`."""
        folders = self.root.folders()
        training = self.root.folders(mentions(TRAIN))
        if len(training) != 1 or not all(matches(_NOT_A_CLASS, p.name) for p in folders):
            return []
        if self.spec.known_classes & {class_name(path.name) for path in folders}:
            return []
        found = self.root.folders(mentions(split))
        is_nested = training[0].folders() or training[0].files(TABLE_IN_FOLDER)
        is_listed = self.root.files(f".*{_LIST}") or self.spec.targets is TargetKind.NONE
        return found if (is_nested or is_listed) and len(found) == 1 else []

    @functools.cached_property
    def _splits_are_classes(self) -> bool:
        """Whether a `train/` full of photos is a class, as it is beside `bus/` and `car/`."""
        named = self.root.folders(ANY_SPLIT)
        if not named:
            return False
        if {class_name(path.name) for path in named} <= self.spec.known_classes:
            return True
        classes = self.root.folders(f"(?!({_NOT_A_CLASS})$).*")
        return (
            not self.root.files(f".*({ANY_SPLIT}).*{TABLE}")
            and any(not path.files(f".*{TABLE}") for path in classes)
            and all(p.has_images() and not (p.folders() or p.files(TABLE_IN_FOLDER)) for p in named)
        )

    def folders_of(self, split: str) -> list[DataPath]:
        """Return the folders or zips in which a split's table may expect its images."""
        if not split:
            return []
        named = self.root.folders(split) + self.root.folders(mentions(split))
        zips = [] if self.root.archive else self.root.files(rf"{mentions(split)}\.zip")
        return list({path.name: path for path in named}.values()) or zips

    def tables_near(self, paths: Sequence[DataPath] = ()) -> list[DataPath]:
        """Return the tables at the top, in `meta/` and in `paths` that could hold labels."""
        folders = [self.root, *self.root.folders(_META), *(p for p in paths if p.is_folder)]
        found = {str(table): table for folder in folders for table in folder.files(f".*{TABLE}")}
        if len(found) > _MAX_TABLES:  # a caption or a list of boxes for each image
            named = rf"(?!\D*\d{{2}})({mentions(ANY_SPLIT)}|labels?|metadata){TABLE}"
            found = {path: table for path, table in found.items() if matches(named, table.name)}
        return self.usable([t for t in found.values() if not matches(_NOT_LABELS, t.name)])

    def usable(self, tables: Sequence[DataPath]) -> list[DataPath]:
        """Return the tables, without those that hold swin's own predictions."""
        predictions = list(filter(holds_predictions, tables))
        for table in predictions:
            self.diagnostics.ignore(table, "swin's own predictions")
            if matches(rf"({mentions(ANY_SPLIT)}|labels?)\.csv", table.name):
                self.diagnostics.warn(
                    f"{table} holds swin's own predictions, so it is not read as labels."
                )
        return [table for table in tables if table not in predictions]

    def peek(
        self,
        table: DataPath,
        own: Sequence[DataPath] = (),
        known_ids: Callable[[set[str]], set[str]] | None = None,
    ) -> Manifest | None:
        """Open a table that may be about something else. Return None if it names no images."""
        spec = DataSpec(
            image_dirs=self.spec.image_dirs,
            image_column=self.spec.image_column,
            inherited=self.spec.inherited | {"image_column"},
            peeking=True,
        )
        try:
            return Manifest([table], self.root, own, spec, Diagnostics(), known_ids)
        except UndecodableText:
            if not table.name.lower().endswith(".txt"):
                raise
        except NeedsSetting as error:
            self.diagnostics.warn(f"A table is not read. {error}")
        except InputError:
            pass
        return None

    def class_names(self) -> list[str]:
        """Return the lines of `classes.txt`, which names the classes that a format numbers."""
        folders = [self.root, *self.root.folders(_META)]
        if self.root.archive:
            folders.append(DataPath(self.root.archive.file.path.parent, None, self.spec.encoding))
        for path in (path for folder in folders for path in folder.files(r"classes\.txt")):
            with path.open_text() as file:
                self.diagnostics.note_encoding(path, file.encoding)
                names = [class_name(line) for line in file.read().strip().split("\n")]
            if "" in names:
                raise InputError(f"{path} has an empty line; it needs a name for each class.")
            return names
        return []

    def only(self, found: Sequence[DataPath], split: str) -> DataPath | None:
        """Return the one path that stands for a split, or None. Several are refused."""
        if len(found) > 1:
            raise InputError(
                f"{self.root} holds {some_of(map(self.relative, found))}, which could each be the "
                f"same split. Name one, such as with {opts(_KEYS[split], self.relative(found[0]))}."
            )
        return found[0] if found else None

    def relative(self, path: DataPath) -> str:
        return str(path)[len(str(self.root)) + 1 :] or "."

    def glob_of(self, paths: Sequence[DataPath]) -> str:
        """Return a value of DATA.TRAIN or DATA.VAL that names these paths."""
        names = ",".join(map(self.relative, paths))
        return f"{{{names}}}" if len(paths) > 1 else names


def label_map_of(archive: DataPath) -> DataPath | None:
    """Return Microsoft's `train_map.txt` beside `train.zip`, if it is there."""
    found = (archive / "..").files(re.escape(archive.stem) + r"_map\.txt")
    return found[0] if found and archive.name.lower().endswith(".zip") else None
