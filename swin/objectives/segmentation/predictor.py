"""Predicts a mask for an image of any size, one tile at a time, and writes it as a PNG."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from swin.data.io.filenames import without_image_extension
from swin.data.transforms.preprocess import Preprocessing
from swin.engine.base import Infer
from swin.errors import InputError
from swin.model.geometry import Size, ceil_div
from swin.model.heads import resized
from swin.objectives.parts import Predictor
from swin.objectives.segmentation.drawing import colours_of
from swin.utils.outputs import Outputs

_OVERLAP = 0.25  # of a window, at least, that its neighbour covers too
_MOST_VALUES = 2**24  # in the outputs of one strip, or of one batch of windows
_KIND = "predicted mask"


class Tile(NamedTuple):
    """The logits for a rectangle of one image."""

    rows: slice
    columns: slice
    outputs: Tensor  # [classes, height, width]


class MaskPredictor(Predictor):
    """Turns an image into a mask of class indices, at the image's original size."""

    images_at_once = 1
    averages = True

    def predict(
        self, infer: Infer, images: Sequence[Tensor], sizes: Sequence[Size], batch_size: int
    ) -> Iterable[Tensor]:
        dtype = torch.uint8 if len(self.task.classes) <= 256 else torch.int16
        preprocessing = self.task.preprocessing
        for pixels, size in zip(images, sizes):
            mask = torch.empty(size, dtype=dtype)
            for rows, columns, logits in tiles_of(infer, pixels, size, preprocessing, batch_size):
                mask[rows, columns] = logits.max(0).indices
            yield mask

    def postprocess(self, output: Tensor, top_k: int) -> dict[str, Any]:
        return {"mask": output.numpy()}

    def as_row(self, output: Tensor) -> list[tuple[str, Any]]:
        """Return each class's share of the mask's pixels."""
        counts = torch.bincount(output.flatten(), minlength=len(self.task.classes))
        return list(zip(self.task.classes, (counts.double() / output.numel()).tolist()))

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def outputs_for(self, answers: Tensor) -> Tensor:
        return answers.clamp(min=1e-30).log()

    def unflipped(self, answers: Tensor, dimensions: tuple[int, ...]) -> Tensor:
        return answers.flip(dimensions)

    def as_json(self, result: dict[str, Any], output: Tensor, file: str | None) -> dict[str, Any]:
        return {"path": result["path"], "mask": file, "values": dict(self.as_row(output))}

    def file_writer(self, folder: Path, outputs: Outputs) -> Callable[[str, Tensor], str]:
        """Return a function that writes a PNG of class indices, with a palette for viewers."""
        outputs.check(folder / ".png", _KIND)
        palette = colours_of(len(self.task.classes)).numpy().tobytes()
        written: dict[Path, str] = {}

        def write(name: str, output: Tensor) -> str:
            path = folder / f"{without_image_extension(name)}.png"
            if (first := written.setdefault(path, name)) != name:
                raise InputError(f"{first} and {name} would both have the mask {path}. Rename one.")
            mask = output.numpy()
            image = Image.fromarray(mask if mask.dtype == np.uint8 else mask.astype(np.uint16))
            if mask.dtype == np.uint8:
                image.putpalette(palette)
            with outputs.open(path, _KIND) as file:
                image.save(file, "PNG")
            return str(path)

        return write


def tiles_of(
    infer: Infer, pixels: Tensor, size: Size, preprocessing: Preprocessing, batch_size: int
) -> Iterator[Tile]:
    """Yield outputs that cover an image of `size` once. `pixels` is what the model is to see."""
    if preprocessing.slides:
        return _in_windows(infer, pixels, preprocessing, batch_size)
    return _in_strips(infer(pixels[None])[0], size)


def _in_windows(
    infer: Infer, pixels: Tensor, preprocessing: Preprocessing, batch_size: int
) -> Iterator[Tile]:
    """Assign each pixel to the window whose centre is nearest, so that no logits accumulate."""
    window = [max(1, int(side / preprocessing.zoom)) for side in preprocessing.size]
    windows = itertools.product(*map(_spans, pixels.shape[1:], window))
    count = 1  # until an output has shown how large it is
    while batch := list(itertools.islice(windows, count)):
        crops = torch.stack([pixels[:, down[0], across[0]] for down, across in batch])
        outputs = resized(infer(preprocessing.zoomed(crops)), crops.shape[2:])
        count = min(batch_size, max(1, _MOST_VALUES // outputs[0].numel()))
        for output, (down, across) in zip(outputs, batch):
            yield Tile(down[1], across[1], output[:, down[2], across[2]])


def _spans(side: int, window: int) -> list[tuple[slice, slice, slice]]:
    """Return three slices for each window along one side of an image.

    They are the window, the pixels that it predicts, and those same pixels within the window.
    """
    gaps = ceil_div(max(0, side - window), max(1, int(window * (1 - _OVERLAP))))
    starts = [(side - window) * n // gaps for n in range(gaps + 1)] if gaps else [0]
    cuts = [0, *((one + other + window) // 2 for one, other in zip(starts, starts[1:])), side]
    return [
        (slice(start, start + window), slice(first, last), slice(first - start, last - start))
        for start, first, last in zip(starts, cuts, cuts[1:])
    ]


def _in_strips(outputs: Tensor, size: Size) -> Iterator[Tile]:
    """Resize [classes, height, width] bilinearly, a few rows at a time."""
    classes, rows, _ = outputs.shape
    height, width = size
    step = max(1, _MOST_VALUES // (classes * width))
    for top in range(0, height, step):
        bottom = min(height, top + step)
        at = ((torch.arange(top, bottom).double() + 0.5) * rows / height - 0.5).clamp(0, rows - 1)
        above, below = outputs[:, at.floor().long()], outputs[:, at.ceil().long()]
        strip = resized(above.lerp(below, at.frac().float()[:, None])[None], (len(at), width))
        yield Tile(slice(top, bottom), slice(0, width), strip[0])
