"""Reads object annotations in the COCO, YOLO, VOC, LabelMe and run-length CSV formats.

Each reader yields an image's path relative to the data root, its data split (or ""), and its
Annotation. Drawing masks and validating boxes happen elsewhere.
"""

from __future__ import annotations

import contextlib
import fnmatch
import json
import posixpath
import re
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence, Tuple
from xml.etree import ElementTree

import numpy as np
import yaml

from swin.data import cells
from swin.data.io.filenames import (
    IMAGE_EXTENSION,
    TEST,
    TRAIN,
    VAL,
    has_image_name,
    matches,
    mentions,
    stem,
    tidy,
    without_image_extension,
)
from swin.data.layouts.root import ByEnding, DataRoot
from swin.data.spec import TargetKind
from swin.data.split import class_name
from swin.data.tables import plain
from swin.data.targets.objects import CROWD, DIFFICULT, ORDINARY, Annotation, Shape
from swin.errors import InputError, opts, some_of
from swin.model.geometry import Size

Entry = Tuple[str, str, Annotation]

_RUNS_DOWN_COLUMNS = "encodedpixels|rlemask"  # Kaggle's titles; others are used both ways
_RUNS = f"{_RUNS_DOWN_COLUMNS}|rle|encoding|segmentation|annotation"
_OTHER_COCO_TASKS = "(captions|person_keypoints|panoptic|stuff)_"
_CIRCLE_CORNERS = 64


def split_of(path: str) -> str:
    """Return TRAIN, VAL or TEST if a folder in `path` is named after that data split, or ""."""
    folders = path.split("/")[:-1]
    endings = {TRAIN: "(images|labels)Tr", VAL: "$^", TEST: "(images|labels)Ts"}  # nnU-Net's
    named = (s for f in folders for s, end in endings.items() if matches(f"{mentions(s)}|{end}", f))
    return next(named, "")


def read_annotations(root: DataRoot, files: Sequence[str], images: Sequence[str]) -> list[Entry]:
    """Return (image path, data split, Annotation) for each of `images` that `files` annotate.

    Paths are relative to the data root. Raise InputError if the files are in several formats,
    unless the glob in DATA.ANNOTATIONS selects one.
    """
    pattern = root.spec.annotations
    chosen = fnmatch.filter(files, pattern) if pattern else files
    if not chosen and pattern and "annotations" not in root.spec.inherited:
        raise InputError(f"DATA.ANNOTATIONS is {pattern!r}, which no file in {root.top} fits.")
    found = _Files(root, chosen or files, images)
    readers = {"*.json": _json, "*.y*ml": _yolo, "*.xml": _voc}
    if root.spec.targets is TargetKind.MASK:
        readers["*.csv"] = _run_lengths
    readings = {glob: list(read(found)) for glob, read in readers.items()}
    readings = {glob: entries for glob, entries in readings.items() if entries}
    if len(readings) > 1:
        choices = " or ".join(opts("DATA.ANNOTATIONS", glob) for glob in readings)
        raise InputError(f"{root.top} has annotations in several formats. Choose with {choices}.")
    entries = next(iter(readings.values()), [])
    files_of: dict[str, str] = {}
    for name, _, annotation in entries:
        if (other := files_of.setdefault(name, annotation.file)) != annotation.file:
            raise InputError(
                f"{other} and {annotation.file} both annotate {name}. Keep one, or choose the "
                "files with a glob in DATA.ANNOTATIONS."
            )
    if entries and (unlisted := [name for name in images if name not in files_of]):
        root.diagnostics.ignore(some_of(unlisted, 3), "in no annotation file", len(unlisted))
    return entries


class _Files:
    """Holds a data set's annotation files and images, and matches the two by name."""

    def __init__(self, root: DataRoot, names: Sequence[str], images: Sequence[str]) -> None:
        self.root = root
        self.names = names
        self.images = images
        self._by_ending = ByEnding(images)

    def matching(self, pattern: str) -> list[str]:
        return [name for name in self.names if matches(f"(.*/)?{pattern}", name)]

    def image(self, typed: str, file: str) -> str:
        """Return the path of the image that the annotation file `file` refers to as `typed`.

        Among equal names, prefer the same data split and then the most shared folders. Raise
        InputError unless exactly one image remains.
        """
        paths = self._by_ending.find(tidy(typed)) or self._by_ending.find(stem(tidy(typed)))
        split = _split_of_file(file)

        def nearness(path: str) -> tuple[bool, int]:
            shared = set(path.split("/")[:-1]) & set(file.split("/")[:-1])
            return split_of(path) == split, len(shared)

        nearest = [path for path in paths if nearness(path) == max(map(nearness, paths))]
        if len(nearest) != 1:
            problem = f"could be {some_of(nearest, 2)}" if nearest else "is not there"
            raise InputError(f"{self.root.top / file} annotates {typed!r}, which {problem}.")
        return nearest[0]

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[bytes]:
        """Yield a file's content as UTF-8, and turn parsing errors into an InputError naming it."""
        path = self.root.top / name
        try:
            yield self.root.text(path)
        except InputError:
            raise
        except Exception as error:  # Three parsers raise their own, as does any missing field.
            problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
            raise InputError(f"{path} cannot be read as annotations: {problem}.") from None


def _split_of_file(name: str) -> str:
    return split_of(f"{posixpath.splitext(name)[0]}/")


def _json(files: _Files) -> Iterator[Entry]:
    for name in files.matching(rf"(?!(.*/)?{_OTHER_COCO_TASKS}).*\.json"):
        with files.reading(name) as content:
            if b'"imagePath"' in content and b'"shapes"' in content:
                yield _labelme(files, name, json.loads(content))
            elif b'"categories"' in content and b'"annotations"' in content:
                yield from _coco(files, name, json.loads(content))


def _coco(files: _Files, name: str, coco: Any) -> Iterator[Entry]:
    file = str(files.root.top / name)
    names = {category["id"]: str(category["name"]) for category in coco["categories"]}
    shapes: dict[Any, list[Shape]] = {image["id"]: [] for image in coco["images"]}
    for number, entry in enumerate(coco["annotations"], 1):
        where = f"{file}, annotation {entry.get('id', number)}"
        for key, known in (("category_id", names), ("image_id", shapes)):
            if entry[key] not in known:
                raise InputError(f"{where} has the {key} {entry[key]!r}, which the file lacks.")
        box = list(map(float, entry.get("bbox") or ()))
        corners = [*box[:2], box[0] + box[2], box[1] + box[3]] if box else []
        kind = CROWD if entry.get("iscrowd") else ORDINARY
        shape = Shape(names[entry["category_id"]], corners, where, entry.get("segmentation"), kind)
        shapes[entry["image_id"]].append(shape)
    for image in coco["images"]:
        path = files.image(image["file_name"], name)
        size = _size(image.get("height"), image.get("width"))
        yield path, _split_of_file(name), Annotation(file, shapes[image["id"]], size)


def _size(height: Any, width: Any) -> Size | None:
    """Return an annotated image size as integer (height, width), or None if one is unset or 0."""
    size = int(float(height or 0)), int(float(width or 0))
    return size if all(size) else None


def _polygon(label: str, points: np.ndarray, where: str) -> Shape:
    return Shape(label, [*points.min(0), *points.max(0)], where, [points.ravel().tolist()])


def _labelme(files: _Files, name: str, content: Any) -> Entry:
    file = str(files.root.top / name)
    shapes = []
    for number, shape in enumerate(content["shapes"], 1):
        where = f"{file}, shape {number}"
        kind = shape.get("shape_type") or "polygon"
        points = np.array(shape["points"], float)
        if kind == "rectangle" and len(points) == 2:
            points = np.column_stack([points[[0, 1, 1, 0], 0], points[[0, 0, 1, 1], 1]])
        elif kind == "circle":
            angles = np.linspace(0, 2 * np.pi, _CIRCLE_CORNERS, endpoint=False)
            radius = np.linalg.norm(points[1] - points[0])
            points = points[0] + radius * np.column_stack([np.cos(angles), np.sin(angles)])
        elif kind not in ("polygon", "rectangle"):
            raise InputError(f"{where} is a {kind}. Polygons, rectangles and circles are read.")
        shapes.append(_polygon(str(shape["label"]), points, where))
    size = _size(content.get("imageHeight"), content.get("imageWidth"))
    # The path in the file is often stale, and its own name is not.
    return files.image(name[: -len(".json")], name), "", Annotation(file, shapes, size)


def _voc(files: _Files) -> Iterator[Entry]:
    """Return (image path, "", Annotation) for each Pascal VOC XML file, with 0-based boxes.

    VOC counts pixels from 1. If any top-left corner is below 1 or fractional, no box is shifted.
    """
    entries = [entry for name in files.matching(r".*\.xml") if (entry := _voc_file(files, name))]
    firsts = [at for *_, each in entries for shape in each.shapes for at in shape.box[:2]]
    origin = int(all(at >= 1 and at == int(at) for at in firsts))
    for *_, annotation in entries:
        for n, shape in enumerate(annotation.shapes):
            x0, y0, x1, y1 = shape.box
            if x0 < x1 and y0 < y1:  # A stray click stays a box without area.
                annotation.shapes[n] = shape._replace(box=[x0 - origin, y0 - origin, x1, y1])
    return iter(entries)


def _voc_file(files: _Files, name: str) -> Entry | None:
    """Return (image path, "", Annotation) for one VOC XML file, or None if it is other XML.

    The boxes keep the coordinates that the file gives.
    """
    file, shapes = str(files.root.top / name), []
    with files.reading(name) as content:
        if b"<annotation" not in content or b"<annotations" in content:
            return None
        tree: Any = ElementTree.fromstring(content.decode())
        for number, entry in enumerate(tree.findall("object"), 1):
            corners = {corner.tag: float(corner.text) for corner in entry.find("bndbox")}
            box = [corners[tag] for tag in ("xmin", "ymin", "xmax", "ymax")]
            kind = DIFFICULT if entry.findtext("difficult", "").strip() == "1" else ORDINARY
            label = entry.find("name").text.strip()
            shapes.append(Shape(label, box, f"{file}, object {number}", kind=kind))
        size = _size(tree.findtext("size/height"), tree.findtext("size/width"))
    return files.image(name[: -len(".xml")], name), "", Annotation(file, shapes, size)


def _yolo(files: _Files) -> Iterator[Entry]:
    described: dict[str, str] = {}
    for name in files.matching(r".*\.ya?ml"):
        with files.reading(name) as content:
            if not re.search(rb"^names:", content, re.M):
                continue
            settings = yaml.load(content, yaml.BaseLoader)  # in which `no` stays a name
            listed = settings["names"]
            pairs = listed.items() if isinstance(listed, dict) else enumerate(listed)
            names = {str(number): class_name(label) for number, label in pairs}
            splits: dict[str, str] = {}
            # An image that several splits list, as in coco128, trains.
            for split, key in ((TEST, "test"), (VAL, "val"), (TRAIN, "train")):
                for place in np.ravel(settings.get(key) or []).tolist():
                    images = _listed(files, name, posixpath.join(settings.get("path", ""), place))
                    splits.update(dict.fromkeys(images, split))
                    if not images:  # Roboflow lists splits that its download lacks.
                        files.root.diagnostics.ignore(f"`{key}` of {name}", "leads to no images", 1)
        if "train" in settings and not splits:
            raise InputError(f"{files.root.top / name}: `train` leads to no images. Correct it.")
        for image in splits or files.images:
            if (other := described.setdefault(image, name)) != name:
                raise InputError(
                    f"{files.root.top}: {other} and {name} both name the classes of {image}. "
                    f"Choose one, as with {opts('DATA.ANNOTATIONS', name)}."
                )
            labels = _yolo_labels(files, image, names, has_keypoints="kpt_shape" in settings)
            yield image, splits.get(image, ""), labels


def _listed(files: _Files, yaml_file: str, place: str) -> list[str]:
    """Return the images in `place`, a folder or .txt list that a YOLO YAML file gives for a split.

    The path may come from another machine, so leading folders are dropped until it is found.
    """
    parts = tidy(place).strip("/").split("/")
    for start in range(len(parts)):
        path = posixpath.normpath(posixpath.join(posixpath.dirname(yaml_file), *parts[start:]))
        if path.endswith(".txt") and not path.startswith("..") and files.root.top.has_file(path):
            with files.reading(path) as content:
                lines = filter(None, map(str.strip, content.decode().splitlines()))
                return [files.image(line, path) for line in lines]
        if images := [name for name in files.images if name.startswith(f"{path}/")]:
            return images
    return []


def _yolo_labels(
    files: _Files, image: str, names: Mapping[str, str], has_keypoints: bool
) -> Annotation:
    beside = f"{without_image_extension(image)}.txt"
    mirrored = "/labels/".join(f"/{beside}".rsplit("/images/", 1))[1:]
    name = next(filter(files.root.top.has_file, (mirrored, beside)), None)
    if name is None:
        return Annotation(image, [], is_relative=True)
    file = str(files.root.top / name)
    shapes = []
    with files.reading(name) as content:
        for number, line in enumerate(content.decode().splitlines(), 1):
            if not (words := line.split()[: 5 if has_keypoints else None]):
                continue
            where = f"{file}, line {number}"
            if (label := names.get(cells.whole(words[0]))) is None:
                raise InputError(f"{where} has the class {words[0]}, which `names` lacks.")
            if len(words) < 5 or len(words) % 2 == 0 or not all(map(cells.is_number, words)):
                raise InputError(f"{where} must be a class, and then a box or a polygon's corners.")
            points = np.array(words[1:], float).reshape(-1, 2)
            if len(points) == 2:
                centre, extent = points
                shapes.append(Shape(label, [*(centre - extent / 2), *(centre + extent / 2)], where))
            else:
                shapes.append(_polygon(label, points, where))
    return Annotation(file, shapes, is_relative=True)


def _run_lengths(files: _Files) -> Iterator[Entry]:
    """Yield (image path, data split, Annotation) from Kaggle-style CSVs of run-length masks.

    A CSV row has an image, an optional class, and pairs of a 1-based start pixel and a length.
    """
    root = files.root
    for name in files.matching(r"(?!.*submission).*\.csv"):
        with (root.top / name).open() as start:
            titles = list(map(plain, start.readline(2**16).decode("utf-8", "replace").split(",")))
        runs = next((n for n, title in enumerate(titles) if n and matches(_RUNS, title)), None)
        if runs is None:
            continue
        table = root.table(root.top / name)
        columns = [list(table.cells(n, 1)) for n in range(len(titles))]
        if any(map(has_image_name, columns[runs])):  # It lists files of masks.
            continue
        order = root.spec.masks.run_order
        if not (order or matches(_RUNS_DOWN_COLUMNS, titles[runs])):
            raise InputError(
                f"{table.path} holds run lengths. If they go down the columns, pass "
                f"{opts('DATA.SEG.RUN_ORDER', 'columns')}; if along the rows, "
                f"{opts('DATA.SEG.RUN_ORDER', 'rows')}."
            )
        named = [c for c, t in zip(columns, titles) if matches("(class|label|category)(id)?", t)]
        by_image: dict[str, list[Shape]] = {}
        for row, (typed, text) in enumerate(zip(columns[0], columns[runs])):
            if not typed:
                continue
            joined = re.fullmatch(rf"(.*{IMAGE_EXTENSION})_(.+)", typed)  # as in `a.jpg_Fish`
            label = joined[2] if joined else named[0][row] if named else "object"
            shapes = by_image.setdefault(files.image(joined[1] if joined else typed, name), [])
            if text not in (*cells.NULLS, "-1"):
                outline = {"runs": text, "order": "C" if order == "rows" else "F"}
                shapes.append(Shape(label, [], f"{table.path}, line {row + 2}", outline))
        for image, shapes in by_image.items():
            yield image, _split_of_file(name), Annotation(str(table.path), shapes)


def coco_ids(folder: Path) -> dict[str, tuple[Any, dict[str, Any]]]:
    """Return {image file name: (COCO image id, {class name: category id})} for an image folder.

    The ids come from COCO files in `folder`, its parent, or an `annotations` folder near it.
    """
    ids = {}
    split = split_of(f"{folder.name}/")
    places = [above / "annotations" for above in (folder.parent.parent, folder.parent)]
    places += [folder.parent, folder]
    for path in (path for place in places for path in sorted(place.glob("*.json"))):
        is_other_split = split and _split_of_file(path.name) not in ("", split)
        if is_other_split or matches(f"{_OTHER_COCO_TASKS}.*", path.name):
            continue
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            coco = json.loads(path.read_bytes())
            categories = {class_name(each["name"]): each["id"] for each in coco["categories"]}
            for image in coco["images"]:
                ids[posixpath.basename(tidy(image["file_name"]))] = image["id"], categories
    return ids
