"""Reads a split of a data folder with the source that suits its files."""

from __future__ import annotations

import copy
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Sequence

from swin.data.errors import Unlabelled, opts
from swin.data.io.filenames import ARCHIVE, TABLE, TEST, TRAIN, VAL, matches, mentions
from swin.data.io.paths import DataPath
from swin.data.sources.folders import read_folders
from swin.data.sources.found import Found
from swin.data.sources.manifest import Manifest
from swin.data.sources.root import TABLE_IN_FOLDER, DataRoot, label_map_of
from swin.data.spec import TargetKind
from swin.errors import InputError, some_of

__all__ = ["TEST", "TRAIN", "VAL", "DataFolder", "is_table"]


def is_table(path: Path) -> bool:
    return matches(f".*{TABLE}", path.name) and not path.is_dir()


class DataFolder(DataRoot):
    """Reads the splits under a data path, from tables, class folders or shards."""

    def with_spec(self, **changes: Any) -> DataFolder:
        """Return this folder with some fields of its spec changed, sharing its diagnostics."""
        changed = copy.copy(self)
        changed.spec = replace(self.spec, **changes)
        return changed

    def discover(self, split: str) -> Found | None:
        """Read the paths that a key gives for a split, or else the first labelled candidate."""
        if given := self.given(split):
            return self._found(given, split, by_convention=False)
        unlabelled = None
        for paths in self.candidates(split):
            try:
                return self._found(paths, split)
            except Unlabelled as error:
                unlabelled = unlabelled or error
        if unlabelled:
            raise unlabelled
        return None

    @property
    def has_table(self) -> bool:
        """Whether one table labels all the data, whatever the folders are called."""
        return bool(self.root.files(rf"labels?{TABLE}"))

    def whole(self) -> Found:
        """Read data that has no splits: class folders, one table, or shards."""
        if self.file:
            return self._found([self.file], self.file_split, by_convention=False)
        if table := self.only(self.usable(self.root.files(rf"labels?{TABLE}")), TRAIN):
            return self._found([table], "")
        return self._found(_packed_in(self.root) or [self.root], "")

    def _found(self, paths: Sequence[DataPath], split: str, by_convention: bool = True) -> Found:
        found = self._read(paths, split)
        if not found.split.sampled_files():
            raise InputError(f"{found.split.source} holds no image that can be read.")
        return replace(
            found, paths=paths, files=found.files or paths, name=split, by_convention=by_convention
        )

    def _read(self, paths: Sequence[DataPath], split: str) -> Found:
        first = paths[0]
        if not (first.is_folder or first.is_archive):
            if not matches(rf".*({TABLE}|\.json)", first.name):
                raise InputError(
                    f"{first} is not a folder, a table (.csv, .tsv, .txt, .jsonl, .parquet), "
                    "a .zip or a .tar. Save a spreadsheet as CSV."
                )
            return self.manifest(paths, self.folders_of(split)).read(self.class_names)
        if not all(path.is_folder or path.is_archive for path in paths):
            raise InputError(f"{some_of(map(str, paths))} mix folders and other files.")
        if len(paths) > 1:
            return self._read_folders(paths)
        folder = inner = first.opened
        if first.is_archive and (label_map := label_map_of(first)):
            own = [folder, *folder.folders(re.escape(first.stem))]
            return self.manifest([label_map], own).read(self.class_names)
        if [path.name for path in folder.folders()] == [first.stem] and not folder.files():
            inner = folder.folders()[0]  # as in seg_train/seg_train
        if table := self._table_in(inner, split):
            return self.manifest([table], [inner]).read(self.class_names)
        if packed := _packed_in(inner):
            return replace(self._read(packed, split), files=packed)
        return self._read_folders([folder])

    def manifest(self, tables: Sequence[DataPath], own: Sequence[DataPath]) -> Manifest:
        return Manifest(tables, self.root, own, self.spec, self.diagnostics)

    def _table_in(self, folder: DataPath, split: str) -> DataPath | None:
        """Find a folder's own table. Among class folders, it needs a column titled as labels."""
        table = self.only(self.usable(folder.files(TABLE_IN_FOLDER)), split or TRAIN)
        if table is None or len(folder.folders()) < 2 or self.spec.label_columns:
            return table
        manifest = self.peek(table)
        if manifest and (manifest.columns.titled("labels?|class") or "_classes" in table.name):
            return table
        return None

    def _read_folders(self, paths: Sequence[DataPath]) -> Found:
        """Read class folders or shards, unless they give no labels and a table does."""
        try:
            found = read_folders(paths, self.spec, self.diagnostics, self.class_names)
        except Unlabelled:
            if listed := self._read_any_table(paths):
                return listed
            raise
        # One folder, such as images/, is no class, and numbered folders may be batches.
        is_doubtful = len(found.split.classes) == 1 or self.spec.targets is TargetKind.NUMBERS
        return (is_doubtful and not found.label_columns and self._read_any_table(paths)) or found

    def _read_any_table(self, paths: Sequence[DataPath]) -> Found | None:
        """Read the one table that labels images which have no class folders."""
        tables = [table for table in self.tables_near(paths) if self._labels(table, paths)]
        if len(tables) > 1:
            raise Unlabelled(
                f"{some_of(map(str, tables))} could each label {paths[0]}",
                f"Name the one, such as with {opts('DATA.TRAIN', self.relative(tables[0]))}.",
            )
        if not tables:
            return None
        is_part = len(paths) == 1 and paths[0].path != self.root.path
        return self.manifest(tables, paths).read(self.class_names, paths[0] if is_part else None)

    def _labels(self, table: DataPath, paths: Sequence[DataPath]) -> bool:
        """Return whether a table has labels for images in `paths`."""
        others = [s for s in (TRAIN, VAL, TEST) if not matches(mentions(s), paths[0].stem)]
        is_of_another_split = any(matches(mentions(s), table.path.stem) for s in others)
        if is_of_another_split and paths[0].path != self.root.path:
            return False
        manifest = self.peek(table, paths)
        if manifest is None or manifest.embedded or not manifest.columns.others():
            return False
        return any(manifest.lookup.is_within(name, paths) for name, _ in manifest.first_rows())


def _packed_in(folder: DataPath) -> list[DataPath]:
    """Return a folder's archives or Parquet files, if it has no folders or images beside them."""
    packed = folder.files(f".*{ARCHIVE}") or folder.files(r".*\.parquet")
    return packed if packed and not (folder.folders() or folder.has_images()) else []
