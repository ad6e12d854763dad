"""Draws boxes on images, for TensorBoard, the reports and `predict --boxes`."""

from __future__ import annotations

import colorsys
import itertools
from typing import Sequence

from PIL import ImageDraw
from torch import Tensor

from swin.data.transforms.preprocess import as_tensor, as_viewable

_GOLDEN = 0.618034  # of a turn between the hues of neighbouring classes


def colour_of(index: int) -> tuple[int, ...]:
    """Return a class's colour. An object that has no class is white."""
    rgb = colorsys.hsv_to_rgb(index * _GOLDEN % 1, 0.9 if index >= 0 else 0, 1)
    return tuple(round(255 * value) for value in rgb)


def outlined(pixels: Tensor, objects: Tensor, captions: Sequence[str] = ()) -> Tensor:
    """Return the image in RGB, with the rows of x0, y0, x1, y1 and a class drawn on it."""
    image = as_viewable(pixels)
    draw = ImageDraw.Draw(image)
    for (*box, index), caption in itertools.zip_longest(objects[:, :5].tolist(), captions):
        draw.rectangle(box, outline=colour_of(int(index)), width=1 + max(image.size) // 400)
        if caption:
            draw.text(
                (box[0] + 3, box[1] + 2), caption, "white", stroke_width=1, stroke_fill="black"
            )
    return as_tensor(image)
