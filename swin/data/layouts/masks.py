"""Pairs images with masks by their names, and reads the lists that name the masks' values."""

from __future__ import annotations

import fnmatch
import os
import re
from typing import Any, Iterator, NamedTuple, Sequence

from swin.data.io import filenames
from swin.data.io.filenames import ANY_SPLIT, TEST, TRAIN, VAL, matches, mentions
from swin.data.io.paths import DataPath
from swin.data.io.stores import EncodedStore, Names
from swin.data.layouts.root import DataRoot, Source
from swin.data.sources.folders import image_names, store_in
from swin.data.split import class_name, distinct_names
from swin.data.tables.columns import plain
from swin.data.targets.masks import MAX_CLASSES, numbered_entries
from swin.errors import InputError, Unlabelled, counted, some_of

MASK_FOLDER = r"(.*[_ -])?(masks?|segmentations?|ground[_ -]?truth)"

_MASKS = "masks?|annotations?|ann_dir|labels?|gt|gtFine|ground_?truths?|Segmentation(Class|s)?"
_IMAGES = "images?|imgs?|img_dir|JPEGImages|leftImg8bit"
_MASK_ENDING = r"(^|[._-])(masks?|seg|labels?|gt|gtFine_label(Train)?Ids)$"
_IMAGE_ENDING = r"(^|[._-])(image|img|sat|leftImg8bit)$"
_NEITHER = r"(.*/)?(SegmentationObject|SegmentationClass\w+|gtCoarse)/.*|.*_gtFine_(color|inst).*"
_CLASS_LISTS = r"_classes\.csv|class_dict\.csv|labelmap\.txt|objectinfo150\.txt"
_CITYSCAPES = (
    "road=7,sidewalk=8,building=11,wall=12,fence=13,pole=17,traffic light=19,traffic sign=20,"
    "vegetation=21,terrain=22,sky=23,person=24,rider=25,car=26,truck=27,bus=28,train=31,"
    "motorcycle=32,bicycle=33"
)


class _File(NamedTuple):
    split: str  # TRAIN, VAL, TEST or empty
    stem: str  # without what marks it as an image or a mask
    folders: tuple[str, ...]  # likewise


def _file(name: str, ending: str = _IMAGE_ENDING) -> _File:
    *folders, last = name.split("/")
    named = (s for part in folders for s in (TRAIN, VAL, TEST) if matches(mentions(s), part))
    stem = re.sub(ending, "", filenames.stem(last), flags=re.IGNORECASE)
    role = rf"(.*[_ -])?({_MASKS}|{_IMAGES})|{mentions(ANY_SPLIT)}"
    return _File(next(named, ""), stem, tuple(p for p in folders if not matches(role, p)))


def _files(root: DataRoot) -> tuple[dict[str, _File], dict[str, _File]]:
    """Return the images and the masks by their paths from the root."""
    if "masks" in root.cache:
        return root.cache["masks"]
    names = [] if root.file else sorted(image_names(root.top))
    names = [name for name in names if not matches(_NEITHER, name)]
    usual = rf"(.*/)?([^/]*[_ -])?({_MASKS})/.*"
    masks = [
        name
        for name in names
        if matches(usual, name) or matches(f".*{_MASK_ENDING}", filenames.stem(name))
    ]
    not_images = set(masks)
    if any("_labelIds" in name for name in masks):  # Cityscapes may have each mask twice.
        masks = [name for name in masks if "_labelTrainIds" not in name]
    ending, pattern = _MASK_ENDING, root.spec.masks.pattern
    folders = [path for path in root.top.glob(pattern) if path.is_folder] if pattern else []
    given = [root.relative(folder / name) for folder in folders for name in image_names(folder)]
    if given := given or fnmatch.filter(names, pattern):
        masks = given
        tail = filenames.stem(pattern.rpartition("*")[2]) if "*" in pattern else ""
        ending = f"{re.escape(tail)}$" if filenames.has_image_name(pattern) else ending
        not_images.update(given)
    elif pattern and not root.spec.masks.inherited:
        raise InputError(f"DATA.SEG.MASKS is {pattern!r}, which no image in {root.top} fits.")
    images = {name: _file(name) for name in names if name not in not_images}
    return root.cache.setdefault("masks", (images, {name: _file(name, ending) for name in masks}))


def detect(root: DataRoot, paths: Sequence[DataPath], split: str) -> Source | None:
    """Return a split's images: those that a key or a list names, or those in its folders."""
    is_list = bool(paths) and not (paths[0].is_folder or paths[0].is_archive)
    if root.given(split):
        return Source(split, lists=paths) if is_list else Source(split, paths)
    depths = ("", "*/", "*/*/") if root.spec.follows_lists else ("",)
    voc = [path for at in depths for path in root.top.glob(f"{at}ImageSets/Segmentation/*.txt")]
    lists = [path for path in voc if matches(split, path.path.stem)]
    source = Source(split)
    if not lists and is_list and root.spec.follows_lists:
        lists = [
            path for path in paths if root.peek(path, images_of(root, Source(split, lists=paths)))
        ]
    if lists:
        return Source(split, lists=lists)
    return source if not split or len(images_of(root, source).names) else None


def images_of(root: DataRoot, source: Source) -> EncodedStore:
    """Return the images in a source's folders. Its lists have yet to select among them."""
    images = _files(root)[0]
    starts = tuple(f"{root.relative(path)}/".replace("./", "", 1) for path in source.images)
    if starts:
        names = [name for name in images if name.startswith(starts)]
    else:
        names = [name for name, file in images.items() if file.split == source.split]
    return store_in(root.top, Names(names or (images if source.lists else ())))


def masks_of(root: DataRoot, images: EncodedStore, source: str) -> EncodedStore:
    """Return the mask of each image, refusing an image that has none, or not exactly one."""
    files, mask_files = _files(root)
    candidates: dict[Any, list[str]] = {}
    for name, mask in mask_files.items():
        for key in (mask, mask[:2], ("", mask.stem, None) if not mask.split else ()):
            candidates.setdefault(key, []).append(name)
    paired = {}
    for name in images.names:
        keys = files[name], files[name][:2], ("", files[name].stem, None)
        paired[name] = next(filter(None, map(candidates.get, keys)), [])
    hint = (
        "A mask has its image's name, in a folder such as masks/ or with the ending _mask. "
        "DATA.SEG.MASKS names another folder or glob."
    )
    if not any(paired.values()):
        raise Unlabelled(f"MODEL.TASK needs images with masks, and {source} has none", hint)
    if lone := [str(root.top / name) for name, masks in paired.items() if not masks]:
        raise InputError(
            f"{counted(len(lone), 'image')} without a mask: {some_of(lone, 3)}. {hint} An "
            "image with no object needs a mask of background."
        )
    owners: dict[str, str] = {}
    for name, masks in paired.items():
        if len(masks) > 1 or owners.setdefault(masks[0], name) != name:
            conflicting = masks if len(masks) > 1 else [owners[masks[0]], masks[0]]
            raise InputError(
                f"{root.top}: {name} does not pair off with one mask of its own; see "
                f"{some_of(conflicting, 3)}. Rename them, or choose with DATA.SEG.MASKS."
            )
    stems = {image.stem for image in files.values()}
    if spare := [name for name, mask in mask_files.items() if mask.stem not in stems]:
        root.diagnostics.ignore(some_of(spare, 3), "masks without an image", len(spare))
    return store_in(root.top, Names(owners))


def folders_as_groups(root: DataRoot, images: EncodedStore) -> list[str]:
    """Return each image's folder, without the parts of its path that name a split or a role."""
    return ["/".join(_file(root.name_of(images, n)).folders) for n in range(len(images.names))]


def legends(root: DataRoot, mask: str) -> Iterator[list[str]]:
    """Yield the entries of DATA.SEG.CLASSES that the files near a mask may mean."""
    if "_gtFine_labelIds" in mask:
        yield [*_CITYSCAPES.split(","), "=other"]
    elif "_gtFine_labelTrainIds" in mask:
        yield [*numbered_entries(re.sub(r"=\d+", "", _CITYSCAPES).split(",")), "=255"]
    beside = root.top / os.path.relpath(os.path.dirname(mask), root.top.path)
    folders = [path for path in (beside, beside / "..") if f"{path}/".startswith(f"{root.top}/")]
    folders = [path for path in [*folders, root.top] if path.is_folder]
    first = int(root.spec.masks.reduces_zero)
    for path in [path for folder in folders for path in folder.files(_CLASS_LISTS)][:1]:
        names, values = _class_list(root, path)
        is_ade = path.name.lower() == "objectinfo150.txt"
        names = distinct_names([name.split(",")[0] for name in names]) if is_ade else names
        yield [*map("=".join, zip(names, values)), *["=0"] * is_ade]
        if values[0].startswith("#"):  # Masks of one channel hold the rows' numbers.
            yield numbered_entries(names, first)
    if names := root.class_names():
        yield numbered_entries(names, first)


def _class_list(root: DataRoot, path: DataPath) -> tuple[list[str], list[str]]:
    """Return the names and values in Roboflow's, DeepGlobe's, CVAT's or ADE20K's list."""
    table = root.table(path)
    root.diagnostics.note_encoding(path, table.encoding)
    count = len(table.arrays[0]) if table.arrays else 0
    rows = [table.row(number) for number in range(min(count, 2 * MAX_CLASSES))]
    rows = [row for row in rows if any(row) and not row[0].startswith("#")]
    if path.name.lower() == "labelmap.txt":  # of lines such as `roof:255,0,0::`
        fields = [table.separator.join(row).split(":") + [""] for row in rows]
        rows = [["name", "r", "g", "b"], *([row[0], *row[1].split(",")] for row in fields)]
    # The header is the row above the first that has a number.
    start = next((n for n, row in enumerate(rows) if any(map(str.isdecimal, row))), len(rows))
    columns = list(zip(*rows[start:]))
    titles = [*map(plain, rows[start - 1] if start else ()), *[""] * len(columns)]
    numbers = [n for n, cells in enumerate(columns) if all(map(str.isdecimal, cells))]
    texts = [n for n, cells in enumerate(columns) if n not in numbers and all(cells)]
    names = [n for n in range(len(columns)) if matches("(class|label)?(name)?(?<=.)", titles[n])]
    names = [n for n in names if n in texts] or texts or names
    rgb = [n for key in ("r|red", "g|green", "b|blue") for n in numbers if matches(key, titles[n])]
    ids = [n for n in numbers if matches("(pixel|class|label)?(value|id|idx|index)", titles[n])]
    values = rgb if len(rgb) == 3 else ids or [n for n in numbers if n not in names]
    is_colour = len(values) == 3 and all(int(cell) < 256 for n in values for cell in columns[n])
    if len(names) != 1 or not (len(values) == 1 or is_colour):
        raise InputError(
            f"{path} needs a column of names, and a column of values or three of r, g and b. "
            "Correct it, or remove it and name the classes with DATA.SEG.CLASSES."
        )
    entries = zip(*(columns[n] for n in values))
    written = [f"#{bytes(map(int, entry)).hex()}" if is_colour else entry[0] for entry in entries]
    return list(map(class_name, columns[names[0]])), written
