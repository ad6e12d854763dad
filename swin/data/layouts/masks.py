"""Finds segmentation and detection labels: mask files by name, or else annotation files."""

from __future__ import annotations

import contextlib
import fnmatch
import itertools
import json
import os
import posixpath
import re
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from swin.data.images.decode import LazyImage
from swin.data.images.rasters import Raster
from swin.data.io import DataPath, filenames
from swin.data.io.filenames import ANY_SPLIT, UNREAD_FORMAT, matches, mentions
from swin.data.io.stores import EncodedStore, Names
from swin.data.layouts.annotations import read_annotations, split_of
from swin.data.layouts.drawing import drawn_masks
from swin.data.layouts.root import DataRoot, Source
from swin.data.masks import Pair, stored_values
from swin.data.spec import MaskSpec, TargetKind
from swin.data.split import Split, class_name, distinct_names
from swin.data.tables import plain
from swin.data.targets.masks import MAX_CLASSES, RawMasks, numbered_entries, numbering
from swin.data.targets.objects import Annotation, object_split
from swin.errors import InputError, Unlabelled, Unreadable, counted, some_of

MASK_FOLDER = r"(.*[_ -])?(masks?|segmentations?|ground[_ -]?truth)"

# These tell masks from images. Which mask belongs to which image follows from `_paired`.
_MASKS = (
    r"masks?|annotations?|ann_dir|labels?(Tr|Ts)?|gt|gtFine|ground_?truths?|\d\w\w_manual"
    "|Segmentation(Class|s)?"
)
_IMAGES = "images?(Tr|Ts)?|imgs?|img_dir|JPEGImages|leftImg8bit"
_MASK_WORD = r"((^|[._-])(masks?|seg|segmentation|labels?|gt|gtFine_label(Train)?Ids)|_mask_\d)$"
_NEITHER = (
    r"(.*/)?(SegmentationObject\w*|SegmentationClass\w+|gtCoarse|Visualization)/.*"
    r"|.*_gtFine_(color|inst).*|.*[_.-](viz|overlay|preview|superpixels)\.\w+"
)
_CLASS_LISTS = r"_classes\.csv|class_dict\.csv|labelmap\.txt|objectinfo150\.txt"
_CITYSCAPES = (
    "road=7,sidewalk=8,building=11,wall=12,fence=13,pole=17,traffic light=19,traffic sign=20,"
    "vegetation=21,terrain=22,sky=23,person=24,rider=25,car=26,truck=27,bus=28,train=31,"
    "motorcycle=32,bicycle=33"
)


class _File(NamedTuple):
    """The parsed path of an image or a mask file, used to pair images with their masks."""

    split: str  # TRAIN, VAL, TEST or empty
    folders: tuple[str, ...]  # without those that name a split, or images or masks
    roles: tuple[str, ...]  # those that name images or masks
    words: tuple[str, ...]  # of its name


def _file(name: str, split: str = "") -> _File:
    *folders, last = name.split("/")
    roles = tuple(f for f in folders if matches(rf"(.*[_ -])?({_MASKS}|{_IMAGES})|input|data", f))
    others = tuple(f for f in folders if f not in roles and not matches(mentions(ANY_SPLIT), f))
    stem = re.sub(_MASK_WORD, "", filenames.stem(last), flags=re.IGNORECASE)
    return _File(split or split_of(name), others, roles, tuple(re.split(r"[._ -]", stem)))


class _Files(NamedTuple):
    """A data set's images, with either its masks or its annotations, keyed by relative path."""

    images: dict[str, _File]
    masks: dict[str, _File]
    annotations: dict[str, Annotation]
    others: Sequence[str]


def _files(root: DataRoot) -> _Files:
    """Return the data set's files sorted into images, masks and others, and cache the result.

    Annotation files (such as COCO's) are read for detection, if there are no masks, or on request.
    """
    if "masks" in root.cache:
        return root.cache["masks"]
    if root.file and matches(r".*\.ya?ml", root.file.name):
        raise InputError(f"The data path is {root.path}. Give the folder that holds it.")
    listed = [] if root.file else sorted(root.top.file_names())
    is_image = {name: root.top.is_image(name) for name in listed}
    others = [name for name in listed if not is_image[name]]
    names = [name for name in listed if is_image[name] and not matches(_NEITHER, name)]
    usual = rf"(.*/)?([^/]*[_ -])?({_MASKS})/.*"
    masks = [n for n in names if matches(usual, n) or matches(f".*{_MASK_WORD}", filenames.stem(n))]
    not_images = set(masks)
    if any("_labelIds" in name for name in masks):  # Cityscapes may have each mask twice.
        masks = [name for name in masks if "_labelTrainIds" not in name]
    pattern = root.spec.masks.pattern
    folders = [path for path in root.top.glob(pattern) if path.is_folder] if pattern else []
    given = [root.relative(folder / name) for folder in folders for name in folder.image_names()]
    if given := given or fnmatch.filter(names, pattern):
        masks = given
        not_images.update(given)
    elif pattern and not root.spec.masks.inherited:
        raise InputError(f"DATA.SEG.MASKS is {pattern!r}, which no image in {root.top} fits.")
    images = [name for name in names if name not in not_images]
    entries = []
    if root.spec.annotations or not (masks and images and root.spec.targets is TargetKind.MASK):
        pictures = [name for name in names if not matches(r"(.*/)?SegmentationClass/.*", name)]
        entries = read_annotations(root, others, pictures)
    if entries:
        annotated = dict(sorted((name, _file(name, split)) for name, split, _ in entries))
        files = _Files(annotated, {}, {name: each for name, _, each in entries}, others)
    else:
        files = _Files({n: _file(n) for n in images}, {n: _file(n) for n in masks}, {}, others)
    return root.cache.setdefault("masks", files)


def detect(root: DataRoot, paths: Sequence[DataPath], split: str) -> Source | None:
    """Return the Source of a segmentation or detection data split, or None if it has no images.

    `paths` are the folders or the image list found for the split. VOC's ImageSets are searched too.
    """
    is_list = bool(paths) and not (paths[0].is_folder or paths[0].is_archive)
    if root.given(split):
        return Source(split, lists=paths) if is_list else Source(split, paths)
    depths = ("", "*/", "*/*/") if root.spec.follows_lists else ("",)
    task = "Segmentation" if root.spec.targets is TargetKind.MASK else "Main"
    voc = [path for at in depths for path in root.top.glob(f"{at}ImageSets/{task}/*.txt")]
    lists = [path for path in voc if matches(split, path.path.stem)]
    if not lists and is_list and root.spec.follows_lists:
        images = images_of(root, Source(split, lists=paths))
        lists = [path for path in paths if root.peek(path, images)]
    source = Source(split, lists=lists)
    return source if lists or not split or images_of(root, source).names else None


def images_of(root: DataRoot, source: Source) -> EncodedStore:
    """Return the images in the folders of `source`, before `source.lists` filters them."""
    images = _files(root).images
    starts = tuple(f"{root.relative(path)}/".replace("./", "", 1) for path in source.images)
    if starts:
        names = [name for name in images if name.startswith(starts)]
    else:
        names = [name for name, file in images.items() if file.split == source.split]
    return root.top.store(Names(names or (images if source.lists else ())))


def annotation_files(root: DataRoot) -> set[str]:
    """Return the paths of the annotation files that have been read."""
    files = root.cache.get("masks")
    return {each.file for each in files.annotations.values()} if files else set()


def objects_of(root: DataRoot, images: EncodedStore, source: str, spec: MaskSpec) -> Split:
    """Return a detection Split of `images`, with the objects from the data's annotation files.

    `source` names the data in messages. Raise Unlabelled if there are no annotations.
    """
    annotations = _files(root).annotations
    if not annotations:
        raise Unlabelled(
            f"MODEL.TASK needs annotated objects, and {source} has none",
            "swin reads COCO's JSON, YOLO's text files with data.yaml, VOC's XML and LabelMe.",
        )

    def annotated(row: int) -> tuple[LazyImage, Annotation]:
        return images.open(row, spec.rotates, spec.max_pixels), annotations[images.names[row]]

    # A rare class may have objects in another split only.
    classes = {shape.label for each in annotations.values() for shape in each.shapes}
    rows = len(images.names)
    return object_split(source, images, rows, annotated, spec, root.diagnostics, classes)


def masks_of(
    root: DataRoot, images: EncodedStore, listed: EncodedStore | None, source: str, spec: MaskSpec
) -> RawMasks:
    """Return the segmentation masks of `images`, to be opened on demand.

    `listed` holds the masks that a table names, one for each image. If it is None, masks are drawn
    from annotations or paired by file name. `source` names the data in messages.
    """
    options = spec.rotates, spec.max_pixels
    if not listed and (annotations := _files(root).annotations):
        return drawn_masks(source, images, annotations, spec)
    paths = [] if listed else _mask_files(root, images, source)
    store = listed or root.top.store(Names(itertools.chain.from_iterable(paths)))
    starts = np.cumsum([0, *map(len, paths)]) if paths else range(len(images.names) + 1)
    # LabelMe numbers the classes anew for each mask, in a file beside it.
    lists = [posixpath.join(posixpath.dirname(own[0]), "label_names.txt") for own in paths]
    has_lists = lists and all(map(root.top.has_file, lists))
    own_names = [root.lines(root.top / name) for name in lists] if has_lists else []
    names = dict.fromkeys(name for own in own_names for name in own[:1])
    value_of = numbering([*names, *sorted({n for own in own_names for n in own[1:]})], spec)

    def open_pair(row: int) -> Pair:
        mask, *more = (store.open(n, *options) for n in range(starts[row], starts[row + 1]))
        if more or own_names:
            values = _merged(list(map(stored_values, [mask, *more])))
            if own_names:
                if values.max() >= len(own_names[row]):
                    raise Unreadable(f"it has the value {values.max()}, which {lists[row]} lacks")
                values = np.array([value_of[name] for name in own_names[row]])[values]
            mask = LazyImage(Raster.of(values[..., None]))
        return images.open(row, *options), mask

    raw = RawMasks(source, images, open_pair, lambda row: store.location(starts[row]))
    named = [f"{name}={value}" for name, value in value_of.items()]
    raw.legends = [named] if own_names else list(_legends(root, raw.location(0)))
    return raw


def _merged(masks: Sequence[np.ndarray]) -> np.ndarray:
    """Merge several masks of one image, in each of which 0 is the background."""
    if len({mask.shape for mask in masks}) > 1:
        raise Unreadable("its several masks differ in size")
    merged = np.max(masks, axis=0)
    if any(((mask != merged) & (mask != 0)).any() for mask in masks):
        raise Unreadable("its several masks give one pixel two classes")
    return merged


def _mask_files(root: DataRoot, images: EncodedStore, source: str) -> list[list[str]]:
    """Return the mask paths of each image. Raise InputError if any are missing or ambiguous."""
    files = _files(root)
    if "pairs" not in root.cache:
        root.cache["pairs"] = _paired(files)
    paired = {name: root.cache["pairs"].get(name, []) for name in images.names}
    if spare := sorted(files.masks.keys() - set(itertools.chain(*root.cache["pairs"].values()))):
        root.diagnostics.ignore(some_of(spare, 3), "masks without an image", len(spare))
    hint = (
        "A mask has its image's name, but for words that all masks or all images share, and lies "
        "in a folder such as masks/ or ends in _mask. DATA.SEG.MASKS names another folder or glob."
    )
    if lone := [name for name, masks in paired.items() if not masks]:
        unpaired = f"{some_of(lone, 3)}; masks without an image: {some_of(spare, 3) or 'none'}"
        if len(lone) == len(paired):
            raise Unlabelled(
                f"MODEL.TASK needs images with masks, and {source} has none for {unpaired}", hint
            )
        raise InputError(
            f"{root.top} has {counted(len(lone), 'image')} without a mask: {unpaired}. {hint} An "
            "image with no object needs a mask of background."
        )
    if not paired:
        unread = some_of((name for name in files.others if matches(UNREAD_FORMAT, name)), 3)
        hint = f"Volumes and other formats, such as {unread}, are not read." if unread else hint
        raise Unlabelled(f"MODEL.TASK needs images with masks, and {source} has none", hint)
    owners: dict[str, str] = {}
    for name, masks in paired.items():
        are_parts = len({re.sub(r"_\d(?=\.\w+$)", "", mask) for mask in masks}) == 1
        if not are_parts or owners.setdefault(masks[0], name) != name:
            conflicting = [owners[masks[0]], masks[0]] if are_parts else masks
            raise InputError(
                f"{root.top}: {name} does not pair off with one mask of its own; see "
                f"{some_of(conflicting, 3)}. Rename them, or choose with DATA.SEG.MASKS."
            )
    return list(paired.values())


def _paired(files: _Files) -> dict[str, list[str]]:
    """Return the mask paths for each image path, matching them by file name.

    Words shared by all image names or all mask names may be dropped, as few as pair the most
    images: `a_0000` pairs with `a`, and `21_training` with `21_manual1`. Folders tell equal names
    apart.
    """
    pairs: dict[str, list[str]] = {}
    for images, masks in itertools.product(_kinds(files.images), _kinds(files.masks)):
        if masks.split not in ("", images.split):
            continue
        best: dict[str, list[str]] = {}
        for image_words, mask_words in itertools.product(images.shortened, masks.shortened):
            by_key: dict[Any, list[str]] = {}
            for name, words in mask_words.items():
                by_key.setdefault((words, files.masks[name].folders), []).append(name)
                by_key.setdefault(words or None, []).append(name)
            found = {
                name: own
                for name, words in image_words.items()
                if (own := by_key.get((words, files.images[name].folders)) or by_key.get(words))
            }
            best = max(best, found, key=len)
            if len(best) == len(image_words):
                break
        for name, own in best.items():
            if masks.split == images.split or name not in pairs:
                pairs.setdefault(name, []).extend(own)
    return _with_closest_images(files, pairs)


def _with_closest_images(files: _Files, pairs: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Return `pairs` (image to masks), keeping each mask only for its most similarly named images.

    For example, the mask `train_1` stays with the image `train_1`, and is taken from `test_1`.
    """

    def words(file: _File) -> set[str]:
        return {*file.words, *re.split(r"[._ -]", " ".join(file.roles))} - {""}

    shared = {
        (image, mask): len(words(files.images[image]) & words(files.masks[mask]))
        for image, masks in pairs.items()
        for mask in masks
    }
    most: dict[str, int] = {}
    for (_, mask), count in shared.items():
        most[mask] = max(most.get(mask, 0), count)
    return {
        image: [mask for mask in masks if shared[image, mask] == most[mask]]
        for image, masks in pairs.items()
    }


class _Kind(NamedTuple):
    """A group of image or mask files with the same data split and folder type, such as `masks/`."""

    split: str
    shortened: list[dict[str, tuple[str, ...]]]  # their words, without more and more shared ones


def _kinds(files: Mapping[str, _File]) -> list[_Kind]:
    """Group files by data split and folder type (such as `masks/`), to pair images with masks.

    Each group lists its file names with every amount of their common first and last words removed.
    """
    groups: dict[Any, dict[str, tuple[str, ...]]] = {}
    for name, file in files.items():
        groups.setdefault((file.split, file.roles), {})[name] = file.words
    kinds = []
    for (split, _), group in sorted(groups.items(), reverse=True):  # Those of no split come last.
        # One name shares all its words with itself, so the other splits' names decide.
        names: Any = list(group.values() if len(group) > 1 else (f.words for f in files.values()))
        first, last = (len(os.path.commonprefix([n[::way] for n in names])) for way in (1, -1))
        cuts = [(start, end) for start in range(first + 1) for end in range(last + 1)]
        shortened = [
            {name: words[start : len(words) - end] for name, words in group.items()}
            for start, end in sorted(cuts, key=sum)
        ]
        kinds.append(_Kind(split, shortened))
    return kinds


def folders_as_groups(root: DataRoot, images: EncodedStore) -> list[str]:
    """Return each image's folder as its group id, omitting folders such as `train` and `images`."""
    return ["/".join(_file(root.name_of(images, n)).folders) for n in range(len(images.names))]


def _legends(root: DataRoot, mask: str) -> Iterator[list[str]]:
    """Yield candidate label maps for the mask at the path `mask`, from its name or nearby files.

    Each is a list of `name=value` entries, in the format of DATA.SEG.CLASSES.
    """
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
    for path in [path for folder in folders for path in folder.files(r"dataset\.json")][:1]:
        yield from _nnunet_legend(path)
    listed = [path for folder in folders for path in folder.files(r"class_names\.txt")]
    if names := root.class_names() or (root.lines(listed[0]) if listed else []):
        yield numbered_entries(names, first)


def _nnunet_legend(path: DataPath) -> Iterator[list[str]]:
    """Yield the `labels` of nnU-Net's dataset.json as one list of `name=value` entries.

    Yield nothing if the file is malformed, or if its labels are regions of several pixel values.
    """
    errors = ValueError, KeyError, TypeError, AttributeError, RecursionError
    with path.open() as file, contextlib.suppress(*errors):
        labels = json.load(file)["labels"].items()
        pairs = [(a, b) if isinstance(b, int) else (b, int(a)) for a, b in labels]
        yield [f"{'' if name == 'ignore' else name}={value}" for name, value in pairs]


def _class_list(root: DataRoot, path: DataPath) -> tuple[list[str], list[str]]:
    """Return the class names and their mask values (numbers or `#rrggbb`) from a label map file.

    The formats of Roboflow, DeepGlobe, CVAT and ADE20K are read.
    """
    table = root.table(path)
    root.diagnostics.note_encoding(path, table.encoding)
    rows = [table.row(number) for number in range(min(len(table), 2 * MAX_CLASSES))]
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
