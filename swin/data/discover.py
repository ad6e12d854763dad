"""Works out how a data folder is laid out, and reads the split that is asked for."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from pathlib import Path

from swin.data import archives, folders, lists
from swin.data.split import Split, class_name
from swin.data.stores import Encoded, Files, Unreadable
from swin.errors import InputError, some_of
from swin.text import open_text

log = logging.getLogger(__name__)

TRAIN, VAL, TEST = "train(ing)?", "val(id|idation)?", "test(ing)?"
_ANY_SPLIT = f"{TRAIN}|{VAL}|{TEST}"
_LIST, _TAR = r"\.(csv|tsv|txt)", r"\.(tar(\.\w+)?|tgz)"
_COMPARED_PAIRS = 200


class DataFolder:
    def __init__(self, path: Path, prefer_zip: bool = False) -> None:
        if not path.exists():
            raise InputError(f"The data path {path} does not exist. Give a folder of images.")
        self.path = path
        self.root = path if path.is_dir() else path.parent
        self._prefer_zip = prefer_zip
        self._entries = folders.entries(self.root)

    def find(self, split: str) -> Split | None:
        """`split` is TRAIN, VAL or TEST. A list wins over a folder, and that over an archive."""
        found = self._locate(split)
        return self._read(found, self._only(split, folder=True)) if found else None

    def has(self, split: str) -> bool:
        return bool(self._locate(split))

    def whole(self) -> Split:
        """Data that has no splits: class folders, one list, or shards."""
        if self.path.is_file():
            return self._read([self.path], None)
        label_list = self._only(f"labels?{_LIST}")
        shards = self._all(f".*{_TAR}") if not self._all(".*", folder=True) else []
        return self._read([label_list] if label_list else shards or [self.path], None)

    def _locate(self, split: str) -> list[Path]:
        if self.path.is_file() or self._splits_are_classes():
            return []
        archive = self._only(rf"({split})\.zip")
        if self._prefer_zip:
            if not archive and split == TRAIN and not self.has(VAL):
                raise InputError(f"DATA.ZIP_MODE is on, but {self.root} holds no train.zip.")
            return [archive] if archive else []
        found = (
            self._only(rf"({split})([_-]labels)?{_LIST}|.*_map_({split})\.(txt|json)")
            or (not archive and self._only(rf"({split})_map\.txt"))
            or self._only(split, folder=True)
            or archive
        )
        return [found] if found else self._all(rf"(.*[_.-])?({split})([_.\d-].*)?{_TAR}")

    def _splits_are_classes(self) -> bool:
        """Beside `bus/` and `car/`, a `train/` full of photos is a class."""
        named = self._all(_ANY_SPLIT, folder=True)
        return (
            0 < len(named) < len(self._all(".*", folder=True))
            and not self._all(f".*({_ANY_SPLIT}).*{_LIST}")
            and all(any(map(folders.is_image, folders.entries(path))) for path in named)
            and not any(entry.is_dir() for path in named for entry in folders.entries(path))
        )

    def _read(self, paths: list[Path], beside: Path | None) -> Split:
        path = paths[0]
        if path.is_dir():
            inside = folders.entries(path)
            shards = [Path(e) for e in inside if re.fullmatch(f".*{_TAR}", e.name, re.I)]
            if not shards or any(entry.is_dir() for entry in inside):
                return folders.read_class_folders(path)
            split = archives.read_tars(shards, self._class_names())
        elif re.fullmatch(f".*{_TAR}", path.name, re.I):
            split = archives.read_tars(paths, self._class_names())
        elif path.suffix.lower() == ".zip":
            label_map = self._only(re.escape(path.stem) + r"_map\.txt")
            split = archives.read_zip(path, label_map, self._class_names())
        elif re.fullmatch(rf".*({_LIST}|\.json)", path.name, re.I):
            names = self._class_names() if "_map" in path.stem.lower() else None
            split = lists.read_list(path, self.root, beside, names)
        else:
            raise InputError(
                f"The data path {path} is not a folder, a label list (.csv, .tsv, .txt), "
                "a .zip or a .tar. Save a spreadsheet as CSV."
            )
        if not split.sampled_files():
            raise InputError(f"{split.source} holds no image that can be read.")
        return split

    def _class_names(self) -> list[str]:
        """For formats that number their classes, `classes.txt` may name them, one to a line."""
        path = self._only(r"classes\.txt")
        if not path:
            return []
        with open_text(path) as file:
            names = [class_name(line) for line in file.read().strip().splitlines()]
        if len(set(filter(None, names))) < len(names):
            raise InputError(f"{path} has an empty or repeated line; it needs one name per class.")
        return names

    def _all(self, pattern: str, folder: bool = False) -> list[Path]:
        return [
            Path(entry)
            for entry in self._entries
            if entry.is_dir() == folder and re.fullmatch(pattern, entry.name, re.IGNORECASE)
        ]

    def _only(self, pattern: str, folder: bool = False) -> Path | None:
        found = self._all(pattern, folder)
        if len(found) > 1:
            raise InputError(
                f"{self.root} holds {some_of(path.name for path in found)}, "
                "which could each be the same split. Keep one, or rename the others."
            )
        return found[0] if found else None


def find_validation(folder: DataFolder) -> Split | None:
    split = folder.find(VAL)
    if split is None and (split := folder.find(TEST)) is not None:
        log.warning(f"{folder.root} has no validation split, so {split.source} serves as one.")
    return split


def check_apart(train: Split, val: Split) -> None:
    """Refuses a file that is in both splits, and warns of copies under the same name."""
    if not (isinstance(train.store, Encoded) and isinstance(val.store, Encoded)):
        return
    by_name: dict[str, dict[int, int]] = {}  # file name -> class -> row
    for row, name in enumerate(val.store.names):
        by_name.setdefault(name.rpartition("/")[2], {})[int(val.labels[row])] = row
    same_root = isinstance(val.store, Files) and val.store.root == getattr(
        train.store, "root", None
    )
    listed = set(val.store.names) if same_root else set()

    compared, copies = 0, []
    for row, name in enumerate(train.store.names):
        twin = by_name.get(name.rpartition("/")[2], {}).get(train.labels[row])
        compares = twin is not None and compared < _COMPARED_PAIRS
        if name in listed or (
            compares and _is_one_file(train.location(row), val.location(twin or 0))
        ):
            raise InputError(
                f"{train.location(row)} is in both {train.source} and {val.source}, so accuracy "
                "would be measured on training images. Keep the splits apart, or remove the "
                "validation split to have one held out."
            )
        if compares and twin is not None:
            compared += 1
            with contextlib.suppress(Unreadable):
                if train.store.read(row) == val.store.read(twin):
                    copies.append(val.location(twin))
    if copies:
        log.warning(
            "These validation images are copies of training images, so accuracy will look "
            f"better than it is: {some_of(copies, 3)}."
        )


def _is_one_file(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)
