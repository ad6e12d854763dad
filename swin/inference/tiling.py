"""Gives an output for each pixel of an image of any size, a piece at a time."""

from __future__ import annotations

import itertools
from typing import Iterator

import torch
from torch import Tensor

from swin.data.transforms.preprocess import Preprocessing
from swin.engine.base import Infer
from swin.model.geometry import Size, ceil_div
from swin.model.heads import resized
from swin.objectives.base import Piece

_OVERLAP = 0.25  # of a window, at least, that its neighbour covers too
_MOST_VALUES = 2**24  # in the outputs of one strip, or of one batch of windows


def pieces_of(
    infer: Infer, pixels: Tensor, size: Size, preprocessing: Preprocessing, batch_size: int
) -> Iterator[Piece]:
    """Yield outputs that cover an image of `size` once. `pixels` is what the model is to see."""
    if preprocessing.slides:
        return _in_windows(infer, pixels, preprocessing, batch_size)
    return _in_strips(infer(pixels[None])[0], size)


def _in_windows(
    infer: Infer, pixels: Tensor, preprocessing: Preprocessing, batch_size: int
) -> Iterator[Piece]:
    """Take each pixel from the window that sees most around it, so nothing waits to be averaged."""
    window = [max(1, int(side / preprocessing.zoom)) for side in preprocessing.size]
    windows = itertools.product(*map(_spans, pixels.shape[1:], window))
    count = 1  # until an output has shown how large it is
    while batch := list(itertools.islice(windows, count)):
        crops = torch.stack([pixels[:, down[0], across[0]] for down, across in batch])
        outputs = resized(infer(preprocessing.zoomed(crops)), crops.shape[2:])
        count = min(batch_size, max(1, _MOST_VALUES // outputs[0].numel()))
        for output, (down, across) in zip(outputs, batch):
            yield Piece(down[1], across[1], output[:, down[2], across[2]])


def _spans(side: int, window: int) -> list[tuple[slice, slice, slice]]:
    """Return each window along a side, and the part that it answers for: in the image and in it."""
    gaps = ceil_div(max(0, side - window), max(1, int(window * (1 - _OVERLAP))))
    starts = [(side - window) * n // gaps for n in range(gaps + 1)] if gaps else [0]
    cuts = [0, *((one + other + window) // 2 for one, other in zip(starts, starts[1:])), side]
    return [
        (slice(start, start + window), slice(first, last), slice(first - start, last - start))
        for start, first, last in zip(starts, cuts, cuts[1:])
    ]


def _in_strips(outputs: Tensor, size: Size) -> Iterator[Piece]:
    """Resize [classes, height, width] bilinearly, a few rows at a time."""
    classes, rows, _ = outputs.shape
    height, width = size
    step = max(1, _MOST_VALUES // (classes * width))
    for top in range(0, height, step):
        bottom = min(height, top + step)
        at = ((torch.arange(top, bottom).double() + 0.5) * rows / height - 0.5).clamp(0, rows - 1)
        above, below = outputs[:, at.floor().long()], outputs[:, at.ceil().long()]
        strip = resized(above.lerp(below, at.frac().float()[:, None])[None], (len(at), width))
        yield Piece(slice(top, bottom), slice(0, width), strip[0])
