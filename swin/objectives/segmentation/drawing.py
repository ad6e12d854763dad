"""Draws masks in colour, for TensorBoard, the reports and the predicted files."""

from __future__ import annotations

import colorsys

import torch
from torch import Tensor

from swin.data.masks import IGNORED
from swin.data.transforms.preprocess import as_tensor, as_viewable
from swin.model.geometry import Size

_GOLDEN = 0.618034  # of a turn between the hues of neighbouring classes


def colours_of(classes: int) -> Tensor:
    """Return a colour for each class, as uint8 [classes, 3]. The first is black."""
    hues = (colorsys.hsv_to_rgb(n * _GOLDEN % 1, 0.8, 1 - n % 3 / 8) for n in range(classes - 1))
    return (255 * torch.tensor([(0, 0, 0), *hues])).byte()


def shrunk(mask: Tensor, size: Size) -> Tensor:
    """Resize [height, width] of classes by the nearest pixel."""
    rows, columns = (
        ((torch.arange(n) + 0.5) * side / n).long() for n, side in zip(size, mask.shape)
    )
    return mask[rows][:, columns]


def overlaid(pixels: Tensor, mask: Tensor, strength: float = 0.45) -> Tensor:
    """Tint an image with its classes' colours, and what is ignored with white."""
    image = as_tensor(as_viewable(pixels))
    mask = shrunk(mask, (image.shape[1], image.shape[2])).long()
    tints = colours_of(max(1, int(mask.max()) + 1))[mask.clamp(min=0)]
    tints[mask == IGNORED] = 255
    return image.float().lerp(tints.permute(2, 0, 1).float(), strength).round().byte()
