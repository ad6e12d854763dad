"""Reads annotated objects as detection targets, and checks each box against its image.

A data split keeps an [objects, 6] array for each image: the corners x0, y0, x1 and y1, in pixels
after EXIF rotation; the kind (ORDINARY, CROWD or DIFFICULT); and the class index.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from swin.data.images.decode import LazyImage
from swin.data.io.stores import Store
from swin.data.spec import Diagnostics, MaskSpec
from swin.data.split import Split, class_name
from swin.data.targets.masks import Orientations
from swin.errors import InputError, Unlabelled, Unreadable
from swin.model.geometry import Size

ORDINARY, CROWD, DIFFICULT = range(3)

_SLACK = 0.01  # of a side, beyond one pixel, by which rounding may push a box out of its image


class Shape(NamedTuple):
    """One annotated object: its class label and its box or outline, as its file gives them."""

    label: str
    box: Sequence[float]  # x0, y0, x1, y1; empty if the format gives only the outline
    where: str  # its file, and its line or number in that
    outline: Any = None  # polygons of [x, y, x, y, ...], or run lengths in COCO's form
    kind: int = ORDINARY


class Annotation(NamedTuple):
    """The objects of one image."""

    file: str
    shapes: list[Shape]
    size: Size | None = None  # of the image on which they were drawn, if the file states it
    is_relative: bool = False  # coordinates run from 0 to 1, over the image as it is shown


def torchvision_annotation(target: Any, names: Sequence[str], where: str) -> Annotation:
    """Convert a torchvision detection target, a dict of `boxes` and `labels`, to an Annotation.

    `names` are the class names for integer labels, or empty. `where` names the sample in errors.
    """
    if not (isinstance(target, Mapping) and {"boxes", "labels"} <= target.keys()):
        raise InputError(f"{where} needs a target that is a dict of `boxes` and `labels`.")
    boxes = target["boxes"]
    if (form := getattr(getattr(boxes, "format", None), "name", "XYXY")) != "XYXY":
        raise InputError(f"{where} has boxes in the format {form}; convert them to XYXY.")
    corners = np.asarray(boxes, float).reshape(-1, 4).tolist()
    labels = np.asarray(target["labels"]).tolist()
    if len(labels) != len(corners):
        raise InputError(f"{where} has {len(corners)} boxes, but {len(labels)} labels.")
    shapes = []
    for box, label, is_crowd in zip(corners, labels, target.get("iscrowd", [0] * len(labels))):
        if names and not isinstance(label, str):
            if label not in range(len(names)):
                raise InputError(f"{where} has the label {label}, but {len(names)} `classes`.")
            label = names[int(label)]
        shapes.append(Shape(str(label), box, where, kind=CROWD if is_crowd else ORDINARY))
    return Annotation(where, shapes)


def object_split(
    source: str,
    store: Store,
    rows: int,
    annotated: Callable[[int], tuple[LazyImage, Annotation]],
    spec: MaskSpec,
    diagnostics: Diagnostics,
    classes: Iterable[str] = (),
) -> Split:
    """Return a detection data split, with boxes and with object counts by class as `labels`.

    `annotated(i)` gives image i of `store` and its annotation, for each i below `rows`. The class
    list is the sorted union of `classes` and the objects' labels.
    """
    orientations = Orientations()
    read = []
    for row in range(rows):
        name = store.location(row)
        try:
            image, annotation = annotated(row)
        except Unreadable as reason:
            raise InputError(f"{name} cannot be read: {reason}. Fix or remove it.") from None
        if not annotation.is_relative:
            orientations.add(row, image, annotation.size, annotation.file, name)
        read.append((annotation, (image.height, image.width)))
    turns = orientations.turns(spec, store)
    labels = {shape.label for each, _ in read for shape in each.shapes}
    if not labels:
        raise Unlabelled(f"No image of {source} has an object")
    names = sorted(set(map(class_name, {*labels, *classes})))
    index_of = {name: index for index, name in enumerate(names)}
    objects = [_rows(*each, turns.get(row, 1), index_of) for row, each in enumerate(read)]
    if flat := sum(len(each.shapes) for each, _ in read) - sum(map(len, objects)):
        diagnostics.ignore(source, "boxes with no area", flat)
    counts = [np.bincount(each[:, 5].astype(int), minlength=len(names)) for each in objects]
    return Split(source, store, np.array(counts, np.float32), names, unnamed=0, objects=objects)


def _rows(
    annotation: Annotation, shown: Size, orientation: int, index_of: Mapping[str, int]
) -> np.ndarray:
    """Return an image's boxes as [objects, 6]: x0, y0, x1, y1, kind (such as CROWD), class index.

    Boxes are rotated by the EXIF `orientation`, after which the image's (height, width) is `shown`.
    Boxes with no area are dropped, and those that are reversed or out of bounds raise InputError.
    """
    height, width = shown[::-1] if orientation > 4 else shown
    limits = np.array([width, height] * 2, float)
    slack = 1 + _SLACK * limits
    rows = []
    for shape in annotation.shapes:
        if len(shape.box) != 4:
            raise InputError(f"{shape.where} has no box.")
        box = np.array(shape.box, float) * (limits if annotation.is_relative else 1)
        is_inside = np.all((-slack <= box) & (box <= limits + slack))
        if not (is_inside and np.all(box[:2] <= box[2:])):
            raise InputError(
                f"{shape.where}: the box from ({box[0]:g}, {box[1]:g}) to ({box[2]:g}, {box[3]:g}) "
                f"is reversed, or outside its image of {width} x {height} px. Correct it."
            )
        # Rounding makes the rows the same in whichever format they were written.
        box = _turned(box.clip(0, limits).round(2), orientation, shown)
        if np.all(box[:2] < box[2:]):
            rows.append((*box, shape.kind, index_of[class_name(shape.label)]))
    return np.array(sorted(rows), float).reshape(-1, 6)


def _turned(box: np.ndarray, orientation: int, shown: Size) -> np.ndarray:
    """Apply an EXIF orientation to an XYXY box. `shown` is the rotated image's (height, width)."""
    x0, y0, x1, y1 = box[[1, 0, 3, 2]] if orientation > 4 else box
    if orientation in (2, 3, 6, 7):
        x0, x1 = shown[1] - x1, shown[1] - x0
    if orientation in (3, 4, 7, 8):
        y0, y1 = shown[0] - y1, shown[0] - y0
    return np.array([x0, y0, x1, y1])
