"""Sliding-window segmentation of images of any size, which yields logits in horizontal strips."""

from __future__ import annotations

import itertools
import math
from typing import Iterable, Iterator, NamedTuple

import numpy as np
import torch
from torch import Tensor

from swin.data.images.decode import LazyImage
from swin.data.transforms.preprocess import WINDOW_OVERLAP, Preprocessing
from swin.engine.base import Infer
from swin.model.geometry import Size, ceil_div
from swin.model.heads import resized

_MOST_VALUES = 2**22  # in the outputs of one strip, or of one batch of windows


class MaskView:
    """An image to segment, which gives its preprocessed pixels in horizontal strips.

    With sliding windows, a very large raster (a "scene") is decoded only a strip at a time.
    """

    def __init__(self, preprocessing: Preprocessing, photo: LazyImage) -> None:
        self.preprocessing = preprocessing
        self.photo = photo
        self.size = photo.height, photo.width
        is_lazy = photo.is_scene and preprocessing.slides
        self._pixels = None if is_lazy else preprocessing.pixels(photo)

    def rows(self, rows: slice) -> Tensor:
        """Return a horizontal strip of the preprocessed image, as [channels, rows, width]."""
        if self._pixels is not None:
            return self._pixels[:, rows]
        strip = self.photo.window(rows, slice(None))
        if strip.no_data is not None and math.isnan(strip.no_data) and strip.lacks_data().all():
            return torch.zeros(self.preprocessing.channels, strip.height, strip.width)
        return self.preprocessing.pixels(strip)

    def overview(self) -> Tensor:
        """Return the whole image for display. A very large raster is read at a reduced size."""
        if self._pixels is not None:
            return self._pixels
        return self.preprocessing.pixels(self.photo.overview())

    def lacks_data(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield (slice of pixel rows, boolean mask of its no-data pixels) for each image strip.

        Nothing is yielded if the file declares no no-data value, as a GeoTIFF can.
        """
        step = self.preprocessing.size[0] if self.photo.is_scene else self.size[0]
        if self.photo.no_data is not None:
            for rows in (slice(top, top + step) for top in range(0, self.size[0], step)):
                yield rows, self.photo.window(rows, slice(None)).lacks_data()


def logit_strips(
    infer: Infer, view: MaskView, blends: bool, batch_size: int
) -> Iterator[tuple[slice, Tensor]]:
    """Segment an image, and yield (slice of pixel rows, [classes, rows, width] logits) downwards.

    With sliding-window inference, `blends` averages overlapping crops. Otherwise each pixel takes
    its logits from the crop whose centre is nearest.
    """
    if not view.preprocessing.slides:
        logits = infer(view.rows(slice(None))[None])[0]
        return _enlarged([logits], logits.shape[1], view.size)
    # Where the model sees the image shrunk, its logits are summed at that smaller scale.
    scale = min(1, view.preprocessing.zoom)
    height, width = (max(1, round(side * scale)) for side in view.size)
    return _enlarged(_blended(infer, view, (height, width), blends, batch_size), height, view.size)


class _Span(NamedTuple):
    """One sliding-window crop along one axis: its image pixels, output logits and blend weights."""

    image: slice
    grid: slice
    weights: Tensor


def _spans(side: int, grid: int, window: int, blends: bool) -> list[_Span]:
    """Return the positions and blend weights of overlapping sliding-window crops along one axis.

    The axis has `side` image pixels and `grid` output positions, of which a crop covers `window`.
    Without `blends`, each position takes its whole weight from the nearest crop.
    """
    window = min(window, grid)
    gaps = ceil_div(grid - window, max(1, int(window * (1 - WINDOW_OVERLAP))))
    starts = [(grid - window) * n // gaps for n in range(gaps + 1)] if gaps else [0]
    cuts = [0, *((one + other + window) // 2 for one, other in zip(starts, starts[1:])), grid]
    # A window knows least of the pixels at its edge.
    tent = window / 2 - (torch.arange(window) + 0.5 - window / 2).abs()
    weights = torch.zeros(len(starts), grid)
    for row, start, first, last in zip(weights, starts, cuts, cuts[1:]):
        if blends:
            row[start : start + window] = tent
        else:
            row[first:last] = 1
    weights /= weights.sum(0)
    pixels = round(window * side / grid)
    spans = []
    for start, row in zip(starts, weights):
        corner = min(round(start * side / grid), side - pixels)
        covered = slice(start, start + window)
        spans.append(_Span(slice(corner, corner + pixels), covered, row[covered]))
    return spans


def _blended(
    infer: Infer, view: MaskView, grid: Size, blends: bool, batch_size: int
) -> Iterator[Tensor]:
    """Run sliding-window inference, and yield the merged logits as strips, from top to bottom.

    `grid` is the (height, width) of all logits. A strip is [classes, rows, width], and is yielded
    once no later crop overlaps it. Without `blends`, each pixel uses only the nearest crop.
    """
    preprocessing = view.preprocessing
    window = [max(1, int(side / max(1, preprocessing.zoom))) for side in preprocessing.size]
    rows, columns = (_spans(*sides, blends) for sides in zip(view.size, grid, window))
    count = 1  # until an output has shown how large it is
    carried = None
    for down, end in zip(rows, [*(span.grid.start for span in rows[1:]), grid[0]]):
        pixels = view.rows(down.image)
        strip = None
        waiting = iter(columns)
        while batch := list(itertools.islice(waiting, count)):
            crops = torch.stack([pixels[..., across.image] for across in batch])
            size = len(down.weights), len(batch[0].weights)
            outputs = resized(infer(preprocessing.zoomed(crops)), size)
            count = min(batch_size, max(1, _MOST_VALUES // outputs[0].numel()))
            if strip is None:
                strip = outputs.new_zeros(outputs.shape[1], size[0], grid[1])
            for output, across in zip(outputs, batch):
                strip[..., across.grid] += output * down.weights[:, None] * across.weights
        assert strip is not None
        if carried is not None:
            strip[:, : carried.shape[1]] += carried
        carried = strip[:, end - down.grid.start :].clone()
        yield strip[:, : end - down.grid.start]


def _enlarged(strips: Iterable[Tensor], rows: int, size: Size) -> Iterator[tuple[slice, Tensor]]:
    """Resize an image's logits bilinearly to `size`, and yield (slice of pixel rows, logits).

    The logits arrive as consecutive horizontal `strips`, whose heights add up to `rows`.
    """
    height, width = size
    places = ((torch.arange(height).double() + 0.5) * rows / height - 0.5).clamp(0, rows - 1)
    top = known = 0  # the rows that have been yielded, and those that have come in
    last = None
    for strip in strips:
        known += strip.shape[1]
        if rows != height and last is not None:  # Some rows lie between two strips.
            strip = torch.cat([last, strip], 1)
        last = strip[:, -1:].clone()
        ready = int((places <= known - 1).sum())
        step = max(1, _MOST_VALUES // (len(strip) * width))
        for start in range(top, ready, step):
            at = places[start : min(ready, start + step)] - (known - strip.shape[1])
            above, below = strip[:, at.floor().long()], strip[:, at.ceil().long()]
            part = resized(above.lerp(below, at.frac().float()[:, None])[None], (len(at), width))
            yield slice(start, start + len(at)), part[0]
        top = ready
