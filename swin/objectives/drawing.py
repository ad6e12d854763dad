"""Draws masks and boxes on images, for TensorBoard, the reports and the predicted files."""

from __future__ import annotations

import colorsys
import itertools
from typing import Sequence

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from swin.data.masks import IGNORED
from swin.data.transforms.preprocess import as_tensor, as_viewable
from swin.model.geometry import Size

DRAWN = 32  # images of a training batch that TensorBoard shows
_GOLDEN = 0.618034  # of a turn between the hues of neighbouring classes


def mask_colours(classes: int) -> Tensor:
    """Return a colour for each class, as uint8 [classes, 3]. The first is black."""
    hues = (colorsys.hsv_to_rgb(n * _GOLDEN % 1, 0.8, 1 - n % 3 / 8) for n in range(classes - 1))
    return (255 * torch.tensor([(0, 0, 0), *hues])).byte()


def shrunk(mask: Tensor, size: Size) -> Tensor:
    """Resize a [height, width] mask of class indices to `size`, by nearest-neighbour sampling."""
    rows, columns = (
        ((torch.arange(n) + 0.5) * side / n).long() for n, side in zip(size, mask.shape)
    )
    return mask[rows][:, columns]


def overlaid(pixels: Tensor, mask: Tensor, strength: float = 0.45) -> Tensor:
    """Return the image blended with the class colours of a segmentation mask, as uint8 RGB.

    `strength` is the opacity of the colours. Pixels with the ignore label are tinted white.
    """
    image = as_tensor(as_viewable(pixels))
    mask = shrunk(mask, (image.shape[1], image.shape[2])).long()
    tints = mask_colours(max(1, int(mask.max()) + 1))[mask.clamp(min=0)]
    tints[mask == IGNORED] = 255
    return image.float().lerp(tints.permute(2, 0, 1).float(), strength).round().byte()


def box_colour(index: int) -> tuple[int, ...]:
    """Return the RGB colour for boxes of class `index`. A negative index (no class) is white."""
    rgb = colorsys.hsv_to_rgb(index * _GOLDEN % 1, 0.9 if index >= 0 else 0, 1)
    return tuple(round(255 * value) for value in rgb)


def outlined(pixels: Tensor, objects: Tensor, captions: Sequence[str] = ()) -> Tensor:
    """Return the image in RGB with boxes drawn on it. `objects` is [N, (x0, y0, x1, y1, class)]."""
    image = as_viewable(pixels)
    draw = ImageDraw.Draw(image)
    for (*box, index), caption in itertools.zip_longest(objects[:, :5].tolist(), captions):
        draw.rectangle(box, outline=box_colour(int(index)), width=1 + max(image.size) // 400)
        if caption:
            write_on(image, (box[0] + 3, box[1] + 2), caption)
    return as_tensor(image)


def write_on(image: Image.Image, corner: tuple[float, float], text: str) -> None:
    """Draw white text with a black outline on the image, in place, from the top-left `corner`."""
    ImageDraw.Draw(image).text(corner, text, "white", stroke_width=1, stroke_fill="black")
