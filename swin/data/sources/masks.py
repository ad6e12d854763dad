"""Finds each image's mask in a data folder, by the names of the files or by a table."""

from __future__ import annotations

import csv
import fnmatch
import functools
import os
import re
from dataclasses import replace
from typing import Any, Iterator, NamedTuple, Sequence

from swin.data.errors import Unlabelled, opts
from swin.data.io import filenames
from swin.data.io.filenames import ANY_SPLIT, TABLE, TEST, TRAIN, VAL, matches, mentions
from swin.data.io.paths import DataPath
from swin.data.io.stores import EncodedStore, Names
from swin.data.masks import Pair
from swin.data.sources.discover import DataFolder
from swin.data.sources.folders import image_names
from swin.data.sources.found import Found
from swin.data.sources.lookup import store_in
from swin.data.split import class_name, distinct_names, unlabelled_split
from swin.data.tables.label_columns import mask_column
from swin.data.targets.masks import RawMasks, mask_split
from swin.errors import InputError, counted, some_of

_MASKS = "masks?|annotations?|ann_dir|labels?|gt|gtFine|ground_?truths?|Segmentation(Class|s)?"
_IMAGES = "images?|imgs?|img_dir|JPEGImages|leftImg8bit"
_MASK_ENDING = r"(^|[._-])(masks?|seg|labels?|gt|gtFine_label(Train)?Ids)$"
_IMAGE_ENDING = r"(^|[._-])(image|img|sat|leftImg8bit)$"
_NEITHER = r"(.*/)?(SegmentationObject|SegmentationClass\w+|gtCoarse)/.*|.*_gtFine_(color|inst).*"
_CLASS_LISTS = {
    "_classes.csv": "a header, and only rows such as `1,roof`",
    "class_dict.csv": "a header, and only rows such as `roof,255,0,0`",
    "labelmap.txt": "only lines such as `roof:255,0,0::`",
    "objectinfo150.txt": "a header, and a name in the fifth of each row's tabbed columns",
}
_CITYSCAPES = (
    "road=7,sidewalk=8,building=11,wall=12,fence=13,pole=17,traffic light=19,traffic sign=20,"
    "vegetation=21,terrain=22,sky=23,person=24,rider=25,car=26,truck=27,bus=28,train=31,"
    "motorcycle=32,bicycle=33"
)


class _File(NamedTuple):
    name: str  # the path from the data's root
    split: str  # TRAIN, VAL, TEST or empty
    stem: str  # without what marks it as an image or a mask
    folders: tuple[str, ...]  # likewise


def _file(name: str, ending: str) -> _File:
    *folders, last = name.split("/")
    named = (s for part in folders for s in (TRAIN, VAL, TEST) if matches(mentions(s), part))
    stem = re.sub(ending, "", filenames.stem(last), flags=re.IGNORECASE)
    role = rf"(.*[_ -])?({_MASKS}|{_IMAGES})|{mentions(ANY_SPLIT)}"
    return _File(name, next(named, ""), stem, tuple(p for p in folders if not matches(role, p)))


class MaskFolder(DataFolder):
    """Reads the splits under a data path as images with masks."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._raw: dict[Any, tuple[Found, RawMasks]] = {}  # shared with its copies

    def has(self, split: str) -> bool:
        return bool(self._table(split) or self._images(split))

    @property
    def has_table(self) -> bool:
        return bool(self._table(""))

    def discover(self, split: str) -> Found | None:
        return self._typed(split) if self.has(split) else None

    def whole(self) -> Found:
        return self._typed("")

    def _typed(self, split: str) -> Found:
        found, raw = self._surveyed(split)

        def together() -> list[RawMasks]:
            others = (s for s in (TRAIN, VAL) if s != split and self.has(s))
            return [raw, *(self._surveyed(other)[1] for other in others)]

        typed = mask_split(raw, self.spec.masks, list(self._described(raw)), together)
        typed = replace(typed, roles=found.split.roles, groups=found.split.groups)
        return replace(found, split=typed, name=split, by_convention=False)

    def _surveyed(self, split: str) -> tuple[Found, RawMasks]:
        key = split, self.spec.scores_test_rows
        if key not in self._raw:
            if table := self._table(split):
                found = self.manifest(table, self.folders_of(split)).read(list)
            else:
                found = self._paired(split)
            images, masks, spec = found.split.store, found.masks, self.spec.masks
            assert masks is not None

            def open_pair(row: int) -> Pair:
                image, mask = (s.open(row, spec.rotates, spec.max_pixels) for s in (images, masks))
                return image, mask

            raw = RawMasks(found.split.source, images, open_pair, masks.location)
            self._raw[key] = found, raw.surveyed(len(found.split), spec)
        return self._raw[key]

    def _table(self, split: str) -> Sequence[DataPath]:
        """Return the files of the split's table, if it has one with a column of masks."""
        if split:
            choices = [self.given(split)] if self.given(split) else list(self.candidates(split))
        else:
            near = (t for t in self.tables_near() if not matches(mentions(ANY_SPLIT), t.path.stem))
            choices = [[self.file]] if self.file else [[table] for table in near]
        for paths in choices:
            manifest = self.peek(paths[0]) if matches(f".*{TABLE}", paths[0].name) else None
            if manifest and (self.spec.label_columns or mask_column(manifest.columns) is not None):
                return paths
        return []

    @functools.cached_property
    def _files(self) -> tuple[list[_File], list[_File]]:
        """The images and the masks under the root, by convention or by DATA.SEG.MASKS."""
        names = [] if self.file else sorted(image_names(self.root))
        names = [name for name in names if not matches(_NEITHER, name)]
        usual = rf"(.*/)?([^/]*[_ -])?({_MASKS})/.*"
        masks = [n for n in names if matches(usual, n) or _ends_as_mask(n)]
        not_images = set(masks)
        if any("_labelIds" in name for name in masks):  # Cityscapes may have each mask twice.
            masks = [name for name in masks if "_labelTrainIds" not in name]
        ending = _MASK_ENDING
        if given := self._given_masks(names):
            masks = given
            pattern = self.spec.masks.pattern
            tail = filenames.stem(pattern.rpartition("*")[2]) if "*" in pattern else ""
            ending = f"{re.escape(tail)}$" if filenames.has_image_name(pattern) else ending
            not_images.update(given)
        images = [_file(name, _IMAGE_ENDING) for name in names if name not in not_images]
        return images, [_file(name, ending) for name in masks]

    def _given_masks(self, names: Sequence[str]) -> list[str]:
        pattern = self.spec.masks.pattern
        folders = [path for path in self.root.glob(pattern) if path.is_folder] if pattern else []
        found = [
            os.path.relpath(folder.path / name, self.root.path)
            for folder in folders
            for name in image_names(folder)
        ]
        found = found or fnmatch.filter(names, pattern)
        if pattern and not (found or self.spec.masks.inherited):
            raise InputError(f"DATA.SEG.MASKS is {pattern!r}, which no image in {self.root} fits.")
        return found

    def _images(self, split: str) -> list[_File]:
        """Return a split's images: those that a key or VOC's list names, or its folders' own."""
        images = self._files[0]
        lists = self.root.glob("ImageSets/Segmentation/*.txt")
        given = self.given(split) or [path for path in lists if matches(split, path.path.stem)]
        if not given:
            taken = set(self._images(VAL)) if not split and self.given(VAL) else set()
            return [file for file in images if file.split == split and file not in taken]
        starts = tuple(f"{self.relative(path)}/".replace("./", "", 1) for path in given)
        listed = set()
        for path in (path for path in given if not path.is_folder):
            with path.open_text() as lines:
                listed |= {filenames.stem(line.strip()) for line in lines} - {""}
        if missing := listed - {filenames.stem(file.name) for file in images}:
            raise InputError(f"{given[0]} lists images that are not there: {some_of(missing, 3)}.")
        return [f for f in images if f.name.startswith(starts) or filenames.stem(f.name) in listed]

    def _paired(self, split: str) -> Found:
        images = self._images(split)
        candidates: dict[Any, list[str]] = {}
        for mask in self._files[1]:
            for key in (mask[1:], mask[1:3], ("", mask.stem, None) if not mask.split else ()):
                candidates.setdefault(key, []).append(mask.name)
        masks = []
        for image in images:
            keys = image[1:], image[1:3], ("", image.stem, None)
            masks.append(next(filter(None, map(candidates.get, keys)), []))
        source = f"{self.root} ({split.partition('(')[0]})" if split else str(self.root)
        hint = (
            "A mask has its image's name, in a folder such as masks/ or with the ending _mask. "
            f"Name another folder or glob with {opts('DATA.SEG.MASKS', 'FOLDER')}."
        )
        if not any(masks):
            raise Unlabelled(f"MODEL.TASK needs images with masks, and {source} has none", hint)
        if lone := [str(self.root / image.name) for image, own in zip(images, masks) if not own]:
            raise InputError(
                f"{counted(len(lone), 'image')} without a mask: {some_of(lone, 3)}. {hint} An "
                "image with no object needs a mask of background."
            )
        owners: dict[str, str] = {}
        for image, own in zip(images, masks):
            if len(own) > 1 or owners.setdefault(own[0], image.name) != image.name:
                rivals = own if len(own) > 1 else [owners[own[0]], own[0]]
                raise InputError(
                    f"{self.root}: {image.name} does not pair off with one mask of its own; see "
                    f"{some_of(rivals, 3)}. Rename them, or choose with DATA.SEG.MASKS."
                )
        stems = {image.stem for image in self._files[0]}
        if spare := [mask.name for mask in self._files[1] if mask.stem not in stems]:
            self.diagnostics.warn(f"{self.root}: these masks have no image: {some_of(spare, 3)}.")
        if split and (loose := [file.name for file in self._images("")]) and images[0].split:
            self.diagnostics.warn(f"{self.root}: left out, as in no split: {some_of(loose, 3)}.")
        store = self._store([image.name for image in images])
        paired = self._store([own[0] for own in masks])
        return Found(unlabelled_split(source, store, len(images)), masks=paired)

    def _store(self, names: Sequence[str]) -> EncodedStore:
        return store_in(self.root, Names(names))

    def _described(self, raw: RawMasks) -> Iterator[list[str]]:
        """Yield the entries of DATA.SEG.CLASSES that the data set's own files may mean."""
        if "_gtFine_labelIds" in raw.location(0):
            yield [*_CITYSCAPES.split(","), "=other"]
        elif "_gtFine_labelTrainIds" in raw.location(0):
            yield [*re.sub(r"=\d+", "", _CITYSCAPES).split(","), "=255"]
        beside = self.root / os.path.relpath(os.path.dirname(raw.location(0)), self.root.path)
        folders = [beside, self.root] if beside.is_folder else [self.root]
        tables = "|".join(map(re.escape, _CLASS_LISTS))
        for path in [path for folder in folders for path in folder.files(tables)][:1]:
            yield from _legends_in(path)
        if names := self.class_names():
            yield names


def _ends_as_mask(name: str) -> bool:
    return re.search(_MASK_ENDING, filenames.stem(name), re.IGNORECASE) is not None


def _legends_in(path: DataPath) -> Iterator[list[str]]:
    """Read Roboflow's, DeepGlobe's, CVAT's or ADE20K's list of classes."""
    with path.open_text() as file:
        lines = [line for line in map(str.strip, file) if line and not line.startswith("#")]
    kind = path.name.lower()
    try:
        if kind == "objectinfo150.txt":
            names = distinct_names([line.split("\t")[4].split(",")[0] for line in lines[1:]])
            yield [*(f"{name}={value}" for value, name in enumerate(names, 1)), "=0"]
            return
        if kind == "labelmap.txt":
            rows = [[line.split(":")[0], *line.split(":")[1].split(",")] for line in lines]
        else:
            separator = max(",;\t", key=lines[0].count)
            table = csv.reader(lines[1:], delimiter=separator, skipinitialspace=True)
            rows = [list(filter(None, row)) for row in table if any(row)]
        if kind == "_classes.csv":
            yield [f"{class_name(name)}={int(value)}" for value, name in rows]
            return
        yield [f"{class_name(row[0])}=#{bytes(map(int, row[1:])).hex()}" for row in rows]
        yield [class_name(row[0]) for row in rows]  # Masks of one channel hold the rows' numbers.
    except (ValueError, IndexError):
        raise InputError(
            f"{path} begins {lines[:2]}, and must have {_CLASS_LISTS[kind]}. Correct it, or remove "
            "it and name the classes with DATA.SEG.CLASSES."
        ) from None
