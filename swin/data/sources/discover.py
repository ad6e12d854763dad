"""Works out where each split of a data folder is, from the keys or by convention, and reads it."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Iterator, Sequence

from swin.data import targets
from swin.data.audit import folder_names, leftovers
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
from swin.data.io.paths import Place
from swin.data.sources.folders import read_folders
from swin.data.sources.manifest import LabelList
from swin.data.spec import Description, Unlabelled, opts
from swin.data.split import Split, class_name
from swin.errors import InputError, some_of

__all__ = ["TEST", "TRAIN", "VAL", "DataFolder", "is_table"]

_LIST = r"\.(csv|tsv|txt)"
_META = "meta|metadata|annotations?|labels|lists|splits"
_IN_FOLDER = rf"(metadata|_classes|labels?|val_annotations){TABLE}"
_NOT_A_CLASS = rf"{mentions(ANY_SPLIT)}|(.*[_. -])?(pred\w*|unlabell?ed)|{_META}"
_MOST_TABLES = 50
_KEYS = {TRAIN: "DATA.TRAIN", VAL: "DATA.VAL", TEST: "DATA.VAL"}


def is_table(path: Path) -> bool:
    return matches(f".*{TABLE}", path.name) and not path.is_dir()


class DataFolder:
    def __init__(self, path: Path, prefer_zip: bool = False, said: Description | None = None):
        if not path.exists():
            raise InputError(f"The data path {path} does not exist. Give a folder of images.")
        self.path, self.said, self._prefer_zip = path, said or Description(), prefer_zip
        self.hold_out_warning = ""
        self._file: Place | None = None  # where the data path is one split's file
        self.root = Place(path, None, self.said.encoding)
        if not path.is_dir():
            file = self.root
            if file.is_archive and not self._map_of(file):
                self.root = file.opened
            else:
                self._file, self.root = file, file / ".."
        self._top = self.root
        if not (self._file or self._given(TRAIN, strict=False)):
            self.root = self._unwrapped(self.root)

    def _unwrapped(self, folder: Place) -> Place:
        """Goes down through folders that only enclose the data."""
        inside = folder
        for _ in range(5):
            tables = [
                p for p in inside.files(f".*{TABLE}") if not matches("(readme|lic).*", p.name)
            ]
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
            if class_name(inside.name) in self.said.known_classes:
                break
        return folder

    def find(self, split: str) -> Split | None:
        """`split` is TRAIN, VAL or TEST. A list wins over a folder, and that over an archive."""
        if given := self._given(split):
            return self._read(given, split)
        unlabelled = None
        for places in self._locate(split):
            try:
                return self._by_convention(places, split)
            except Unlabelled as error:
                unlabelled = unlabelled or error
        if unlabelled:
            raise unlabelled
        return None

    def has(self, split: str) -> bool:
        return bool(self._given(split) or next(self._locate(split), None))

    @property
    def is_whole(self) -> bool:
        """Whether DATA.TRAIN says that the folders at the top are classes."""
        given = self._given(TRAIN)
        tops = {self.relative(place).partition("/")[0] for place in given}
        are_classes = len(tops) > 1 and all(p.is_folder and not p.folders() for p in given)
        return are_classes or any(place.path == self.root.path for place in given)

    @property
    def has_table(self) -> bool:
        """Whether one table labels all the data, whatever the folders are called."""
        return bool(self.root.files(rf"labels?{TABLE}"))

    @property
    def file_split(self) -> str:
        """The split after which the data path is named, if any."""
        return next((s for s in (TRAIN, VAL, TEST) if matches(mentions(s), self.path.stem)), "")

    def whole(self) -> Split:
        """Data that has no splits: class folders, one table, or shards."""
        if self._file:
            return self._read([self._file], self.file_split)
        if table := self._only(self._usable(self.root.files(rf"labels?{TABLE}")), TRAIN):
            return self._read([table], "")
        packed = self.root.files(f".*{ARCHIVE}") or self.root.files(r".*\.parquet")
        if packed and not (self.root.folders() or self.root.has_images()):
            return self._by_convention(packed, "")
        return self._by_convention([self.root], "")

    def _given(self, split: str, strict: bool = True) -> list[Place]:
        key = {TRAIN: "train", VAL: "val"}.get(split)
        pattern = key and getattr(self.said, key)
        is_inherited = key in self.said.inherited
        if not pattern or (is_inherited and self._file):
            return []
        found = self.root.glob(pattern) or self._top.glob(pattern)
        if split == TRAIN and len(found) > 1:  # `fold*`, with one of them as DATA.VAL
            taken = {place.path for place in self._given(VAL, strict)}
            found = [place for place in found if place.path not in taken]
        if not found and strict and not is_inherited:
            there = some_of((p.name for p in self.root.folders() + self.root.files()), 10)
            raise InputError(
                f"{_KEYS[split]} is {pattern!r}, which is not in {self.root}. That holds {there}."
            )
        return found

    def _locate(self, split: str) -> Iterator[list[Place]]:
        """The ways in which convention gives the split, the best first."""
        root = self.root
        if self._file or self.is_whole or self._splits_are_classes:
            return
        archive = self._only(root.files(rf"({split})\.zip"), split)
        if self._prefer_zip:
            if archive:
                yield [archive]
            elif split == TRAIN and not self.has(VAL):
                raise InputError(f"DATA.ZIP_MODE is on, but {root} holds no train.zip.")
            return
        named = rf"({split})([_-]?labels)?|labels[_-]({split})"
        lists = rf"({named})({_LIST}|\.jsonl)|.*_map_({split})\.(txt|json)"
        tables = self._usable(root.files(lists))
        if not tables and not archive:
            tables = root.files(rf"({split})_map\.txt")
        if not tables and self.said.conventions > 1:
            tables = [table for meta in root.folders(_META) for table in meta.files(lists)]
        if table := self._only(tables, split):
            yield [table]
        if folder := self._only(root.folders(split) or self._named_loosely(split), split):
            yield [folder]
        if archive:
            yield [archive]
        shards = rf"(.*[_.-])?({split})([_.\d-].*)?"
        data = [root, *root.folders("data")]
        for pattern in (shards + TAR, shards + r"\.parquet"):
            found = [place for folder in data for place in folder.files(pattern)]
            if found and not (found[0].is_archive and self._tars_are_classes):
                yield found
        if not (table or folder) and split != TEST:
            loose = self._usable(root.files(f"{mentions(split)}{_LIST}"))
            loose = [table for table in loose if not matches(".*(split|test).*", table.name)]
            if len(loose) == 1 and not root.folders(TRAIN) and leftovers.is_list(loose[0], self):
                yield loose

    @functools.cached_property
    def _tars_are_classes(self) -> bool:
        """`train.tar` beside `bus.tar` and `car.tar`."""
        names = [place.stem for place in self.root.files(f".*{TAR}")]
        others = [name for name in names if not matches(f".*({ANY_SPLIT}|dev).*", name)]
        return len(others) > 1 and not any(matches(VAL, name) for name in names)

    def _named_loosely(self, split: str) -> list[Place]:
        """`seg_train` is a split beside `seg_test`; `freight_train` is a class beside `bus`."""
        folders, training = self.root.folders(), self.root.folders(mentions(TRAIN))
        if len(training) != 1 or not all(matches(_NOT_A_CLASS, p.name) for p in folders):
            return []
        if self.said.known_classes & {class_name(place.name) for place in folders}:
            return []
        found = self.root.folders(mentions(split))
        is_nested = training[0].folders() or training[0].files(_IN_FOLDER)
        is_listed = self.root.files(f".*{_LIST}") or self.said.targets == "none"
        return found if (is_nested or is_listed) and len(found) == 1 else []

    @functools.cached_property
    def _splits_are_classes(self) -> bool:
        """Beside `bus/` and `car/`, a `train/` full of photos is a class."""
        named, folders = self.root.folders(ANY_SPLIT), self.root.folders()
        if named and {class_name(place.name) for place in named} <= self.said.known_classes:
            return True
        return (
            0 < len(named) < len(folders)
            and not all(matches(_NOT_A_CLASS, place.name) for place in folders)
            and not self.root.files(f".*({ANY_SPLIT}).*{TABLE}")
            and all(p.has_images() and not p.folders() and not p.files(_IN_FOLDER) for p in named)
            and any(
                not matches(_NOT_A_CLASS, p.name) and not p.files(f".*{TABLE}") for p in folders
            )
        )

    def _by_convention(self, places: Sequence[Place], split: str) -> Split:
        """Where folders give the labels, nothing else may claim to."""
        if any(matches(rf".*({TABLE}|\.json)", p.name) and not p.is_folder for p in places):
            return self._read(places, split)
        found = self._read(places, split)
        if self.said.targets != "none" and found.source not in self.said.findings.tables:
            leftovers.check_tables(found, self, places, split)
            if split in ("", TRAIN):
                folder_names.check(found, self, places)
        return found

    def _read(self, places: Sequence[Place], split: str) -> Split:
        first = places[0]
        if len(places) == 1 and first.is_archive and (label_map := self._map_of(first)):
            inside = first.opened
            return self.read_table([label_map], [inside, *inside.folders(re.escape(first.stem))])
        if not (first.is_folder or first.is_archive):
            if not matches(rf".*({TABLE}|\.json)", first.name):
                raise InputError(
                    f"{first} is not a folder, a table (.csv, .tsv, .txt, .jsonl, .parquet), "
                    "a .zip or a .tar. Save a spreadsheet as CSV."
                )
            return self.read_table(places, self.folders_of(split))
        if len(places) > 1 and not all(place.is_folder or place.is_archive for place in places):
            raise InputError(f"{some_of(map(str, places))} mix folders and other files.")
        if len(places) == 1:
            places = [inner := first.opened]
            if [place.name for place in inner.folders()] == [first.stem] and not inner.files():
                inner = inner.folders()[0]  # a doubled folder
            if table := self._table_in(inner, split):
                return self.read_table([table], [inner])
            packed = inner.files(f".*{ARCHIVE}") or inner.files(r".*\.parquet")
            if packed and not inner.folders() and not inner.has_images():
                return self._read(packed, split)
        return self._read_folders(places)

    def _table_in(self, folder: Place, split: str) -> Place | None:
        """Among class folders, a table gives the labels only if it says that it has some."""
        table = self._only(self._usable(folder.files(_IN_FOLDER)), split or TRAIN)
        if table is None or len(folder.folders()) < 2 or self.said.label_columns:
            return table
        is_labels = self.said.conventions > 1 and leftovers.has_label_column(table, self)
        return table if is_labels else None

    def _read_folders(self, places: Sequence[Place]) -> Split:
        said = self.said
        try:
            if said.targets == "numbers":
                raise Unlabelled(f"{places[0]} has no table, and folders give no numbers.")
            found = read_folders(places, said, self._class_names)
        except Unlabelled:
            if listed := self._by_any_table(places):
                return listed
            raise
        if len(found.classes) == 1 and (listed := self._by_any_table(places)):  # such as images/
            return listed
        if not found.sampled_files():
            raise InputError(f"{found.source} holds no image that can be read.")
        if said.targets == "tags":
            targets.check_size(found.source, len(found), len(found.classes))
            return found.one_hot()
        return found

    def _by_any_table(self, places: Sequence[Place]) -> Split | None:
        """For images that have no class folders, the one table that labels them."""
        tables = [t for t in self.tables_near(places) if leftovers.is_list(t, self, places)]
        if len(tables) > 1:
            raise Unlabelled(
                f"{some_of(map(str, tables))} could each label {places[0]}. Name the one, "
                f"such as with {opts('DATA.TRAIN', self.relative(tables[0]))}."
            )
        is_part = len(places) == 1 and places[0].path != self.root.path
        return self.read_table(tables, places, places[0] if is_part else None) if tables else None

    def read_table(
        self, places: Sequence[Place], own: Sequence[Place], within: Place | None = None
    ) -> Split:
        listed = LabelList(places, self.root, own, self.said)
        found = listed.read(self._class_names, within)
        self.said.findings.tables.add(found.source)
        self.hold_out_warning = self.hold_out_warning or listed.hold_out_warning()
        if not found.sampled_files():
            raise InputError(f"{found.source} holds no image that can be read.")
        return found

    def folders_of(self, split: str) -> list[Place]:
        """Where a split's table may expect its images."""
        if not split:
            return []
        named = self.root.folders(split) + self.root.folders(mentions(split))
        zips = [] if self.root.archive else self.root.files(rf"{mentions(split)}\.zip")
        return list({place.name: place for place in named}.values()) or zips

    def tables_near(self, places: Sequence[Place] = ()) -> list[Place]:
        """Those that could hold labels."""
        folders = [self.root, *self.root.folders(_META), *(p for p in places if p.is_folder)]
        found = {str(table): table for folder in folders for table in folder.files(f".*{TABLE}")}
        if len(found) > _MOST_TABLES:  # a caption or a list of boxes for each image
            named = rf"(?!\D*\d{{2}})({mentions(ANY_SPLIT)}|labels?|metadata){TABLE}"
            found = {path: table for path, table in found.items() if matches(named, table.name)}
        harmless = r"(classes|readme|licen|synset|wnids|words|.*submission).*"
        return self._usable([t for t in found.values() if not matches(harmless, t.name)])

    def relative(self, place: Place) -> str:
        return str(place)[len(str(self.root)) + 1 :] or "."

    def glob_of(self, places: Sequence[Place]) -> str:
        names = ",".join(map(self.relative, places))
        return f"{{{names}}}" if len(places) > 1 else names

    def _usable(self, tables: Sequence[Place]) -> list[Place]:
        return [table for table in tables if not leftovers.holds_predictions(table, self.said)]

    def _map_of(self, archive: Place) -> Place | None:
        """Microsoft's `train_map.txt` beside `train.zip`."""
        found = (archive / "..").files(re.escape(archive.stem) + r"_map\.txt")
        return found[0] if found and archive.name.lower().endswith(".zip") else None

    def _class_names(self) -> list[str]:
        """For formats that number their classes, `classes.txt` may name them, one to a line."""
        folders = [self.root, *self.root.folders(_META)]
        if self.root.archive:
            folders.append(Place(self.root.archive.file.path.parent))
        for path in (path for folder in folders for path in folder.files(r"classes\.txt")):
            with path.open_text(self.said) as file:
                names = [class_name(line) for line in file.read().strip().split("\n")]
            if len(set(filter(None, names))) < len(names):
                raise InputError(
                    f"{path} has an empty or repeated line; it needs a name per class."
                )
            return names
        return []

    def _only(self, found: Sequence[Place], split: str) -> Place | None:
        if len(found) > 1:
            raise InputError(
                f"{self.root} holds {some_of(map(self.relative, found))}, which could each be the "
                f"same split. Name one, such as with {opts(_KEYS[split], self.relative(found[0]))}."
            )
        return found[0] if found else None
