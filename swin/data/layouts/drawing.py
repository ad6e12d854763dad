"""Draws masks from annotated polygons and run lengths, with pycocotools."""

from __future__ import annotations

import functools
import importlib.util
import math
import warnings
from typing import Any, Mapping, Sequence

import numpy as np

from swin.data import cells
from swin.data.images.decode import LazyImage
from swin.data.images.rasters import Raster
from swin.data.io.stores import EncodedStore
from swin.data.masks import Pair
from swin.data.spec import MaskSpec
from swin.data.split import class_name
from swin.data.targets.masks import RawMasks, numbering
from swin.data.targets.objects import Annotation, Shape
from swin.errors import InputError
from swin.model.geometry import Size

_BACKGROUND = "background"


def drawn_masks(
    source: str, images: EncodedStore, annotations: Mapping[str, Annotation], spec: MaskSpec
) -> RawMasks:
    """Return segmentation masks that are drawn on demand from each image's annotated shapes.

    By default 0 is the background and the classes follow in sorted order. `annotations` is keyed by
    image name, and `source` names the data in messages.
    """
    labels = {class_name(shape.label) for each in annotations.values() for shape in each.shapes}
    values = numbering([_BACKGROUND, *sorted(labels - {_BACKGROUND})], spec)

    def open_pair(row: int) -> Pair:
        image = images.open(row, spec.rotates, spec.max_pixels)
        annotation = annotations[images.names[row]]
        size = annotation.size or (image.height, image.width)
        return image, LazyImage(
            Raster((1, *size), functools.partial(_draw, annotation, size, values), colours=1)
        )

    raw = RawMasks(source, images, open_pair, lambda row: annotations[images.names[row]].file)
    raw.legends = [[f"{name}={value}" for name, value in values.items()]]
    return raw


def _draw(annotation: Annotation, size: Size, values: Mapping[str, int]) -> np.ndarray:
    """Return a [1, height, width] mask of an image's objects, with smaller objects drawn on top.

    `values` maps each class name to its pixel value; the background is 0.
    """
    mask = np.zeros(size, np.min_scalar_type(max(values.values())))
    scale = size[::-1] if annotation.is_relative else (1, 1)
    objects = [(_pixels(shape, size, scale), shape.label) for shape in annotation.shapes]
    for pixels, label in sorted(objects, key=lambda pair: -len(pair[0][0])):
        mask[pixels] = values[class_name(label)]
    return mask[None]


def _pixels(shape: Shape, size: Size, scale: Sequence[int]) -> Any:
    """Return the (y, x) index arrays of the pixels that an object's polygons or run lengths cover.

    `size` is the image's (height, width), and `scale` multiplies polygon (x, y) into pixels.
    """
    outline = shape.outline
    if not outline:
        raise InputError(f"{shape.where} has no polygon or run lengths, so it gives no mask.")
    if "runs" in outline:
        return np.unravel_index(_run_pixels(shape, size), size, outline["order"])
    if not importlib.util.find_spec("pycocotools"):
        raise InputError(f"{shape.where} needs the `coco` extra: pip install pycocotools")
    from pycocotools import mask as coco

    try:
        if isinstance(outline, list):
            corners = [np.reshape(polygon, (-1, 2)) * scale for polygon in outline]
            # pycocotools takes memory for every pixel of an edge, however far outside it lies.
            if not all((np.abs(each) <= 2 * max(size)).all() for each in corners):
                raise ValueError("a corner lies far outside the image")
            polygons = [each.ravel().tolist() for each in corners if len(each) > 2]
            if not polygons:
                return np.zeros(0, int), np.zeros(0, int)
            outline = coco.merge(coco.frPyObjects(polygons, *size))
        elif tuple(outline["size"]) != size:
            raise ValueError(f"its run lengths are for the size {outline['size']}")
        elif isinstance(outline["counts"], list):
            outline = coco.frPyObjects(outline, *size)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of its use of NumPy
            return np.nonzero(coco.decode(outline))
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{shape.where} cannot be drawn: {error}.") from None


def _run_pixels(shape: Shape, size: Size) -> np.ndarray:
    """Decode an object's run lengths (1-based `start length` pairs) to flat pixel indices."""
    words = shape.outline["runs"].split()
    if len(words) % 2 == 0 and all(map(cells.is_index, words)):
        starts, lengths = np.array(words, np.int64).reshape(-1, 2).T
        ends = starts + lengths
        if starts[0] >= 1 and (starts[1:] >= ends[:-1]).all() and ends[-1] - 1 <= math.prod(size):
            return np.arange(lengths.sum()) + (ends - 1 - lengths.cumsum()).repeat(lengths)
    raise InputError(
        f"{shape.where}: run lengths must be pairs of a start and a length, in ascending order, "
        f"within the image's {math.prod(size):,} pixels, which count from 1."
    )
