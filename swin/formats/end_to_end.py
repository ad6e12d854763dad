"""Wraps a model with its preprocessing and postprocessing, as torch code that ONNX can hold.

Resizing is two matmuls with weights that the graph computes. ONNX's own Resize would not do, as
some runtimes ignore its antialiasing, and it lacks some of Pillow's filters.
"""

from __future__ import annotations

import math
from typing import Callable

import torch
from torch import Tensor, nn

from swin.data.transforms.preprocess import WINDOW_OVERLAP, Normalize
from swin.objectives.base import Objective


def _sinc(x: Tensor) -> Tensor:
    x = math.pi * x.clamp(min=1e-6)
    return x.sin() / x


def _bicubic(x: Tensor) -> Tensor:
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


# Each of Pillow's filters, with the distance at which it ends
_FILTERS: dict[str, tuple[Callable[[Tensor], Tensor], int]] = {
    "bilinear": (lambda x: 1 - x, 1),
    "hamming": (lambda x: _sinc(x) * (0.54 + 0.46 * (math.pi * x).cos()), 1),
    "bicubic": (_bicubic, 2),
    "lanczos": (lambda x: _sinc(x) * _sinc(x / 3), 3),
}


def _resampling(pixels: Tensor, resized: Tensor, wanted: Tensor, filter_: str) -> Tensor:
    """Return the [wanted, pixels] weights that resize one side of an image to `resized`.

    `pixels` and `wanted` are indices, before and after. One beyond the image gets no weight.
    """
    step = (pixels[-1] + 1) / resized
    centres = (wanted[:, None] + 0.5) * step
    if filter_ == "nearest":
        weights = (pixels == centres.floor()).float()
    else:
        kernel, support = _FILTERS[filter_]
        distances = (pixels + 0.5 - centres).abs() / step.clamp(min=1)
        weights = kernel(distances) * (distances < support)
    is_inside = ((wanted >= 0) & (wanted < resized))[:, None]
    return weights * is_inside / weights.sum(1, keepdim=True).clamp(min=1e-6)


class EndToEnd(nn.Module):
    """Takes one uint8 image of [height, width, channels], and returns what `predict` reports."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self.reported = objective.reported
        self.preprocessing = preprocessing = objective.task.preprocessing
        self.normalize = Normalize(preprocessing.mean, preprocessing.std)

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        preprocessing = self.preprocessing
        pixels = image.permute(2, 0, 1).float()
        # Counting gives the sides as tensors, whose arithmetic stays in the graph.
        indices = [torch.ones_like(side).cumsum(0) - 1 for side in (pixels[0, :, 0], pixels[0, 0])]
        source = torch.stack([side[-1] + 1 for side in indices])
        if preprocessing.slides:
            zoomed = (source * preprocessing.zoom).round().clamp(min=1)
            starts = [self._starts(axis, image.shape[axis], zoomed[axis]) for axis in (0, 1)]
            filter_ = "bilinear"
        else:
            zoomed, corner = self._placement(source)
            starts = list(corner[:, None])
            filter_ = preprocessing.evaluation_filter
        # The model's inputs are laid side by side, as one mosaic of the resized image's pixels.
        height, width = preprocessing.size
        offsets = torch.arange(height), torch.arange(width)
        wanted = [(starts[axis][:, None] + offsets[axis]).flatten() for axis in (0, 1)]
        down, across = (
            _resampling(indices[axis], zoomed[axis], wanted[axis], filter_) for axis in (0, 1)
        )
        # Pillow rounds to bytes after each of its two passes.
        mosaic = (down @ (pixels @ across.T).round().clamp(0, 255)).round().clamp(0, 255)
        is_image = (down.sum(1, keepdim=True) > 0.5) & (across.sum(1) > 0.5)
        fill = torch.tensor(preprocessing.fill).float()[:, None, None]
        mosaic = self.normalize(torch.where(is_image, mosaic, fill))
        counts = starts[0].shape[0], starts[1].shape[0]
        inputs = mosaic.reshape(len(mosaic), counts[0], height, counts[1], width)
        outputs = self.model(inputs.permute(1, 3, 0, 2, 4).flatten(0, 1))
        if outputs.dim() < 4:
            return self.reported(outputs[0], source, zoomed)
        # Maps of logits go back to the image's own pixels.
        logits = outputs.unflatten(0, counts).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
        down, across = (
            _blending(indices[axis], zoomed[axis], starts[axis], offsets[axis]) for axis in (0, 1)
        )
        return self.reported(down @ logits @ across.T, source, zoomed)

    def _starts(self, axis: int, pixels: int, zoomed: Tensor) -> Tensor:
        """Return where the sliding windows begin along one side of the zoomed image."""
        side = self.preprocessing.size[axis]
        window = max(1, int(side / self.preprocessing.zoom))
        stride = max(1, int(window * (1 - WINDOW_OVERLAP)))
        gaps = (torch.sym_max(pixels, window) - window + stride - 1) // stride
        steps = torch.arange(gaps + 1)
        return ((zoomed - side).clamp(min=0) * steps / steps[-1].clamp(min=1)).floor()

    def _placement(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """Return the resized image's size, and where the model's input begins in that."""
        preprocessing = self.preprocessing
        size = torch.tensor(preprocessing.size).float()
        how = preprocessing.whole or preprocessing.resize
        if how == "squash":
            return size, 0 * size
        if how == "pad":
            zoomed = torch.minimum(size, (source * size.flip(0) / source.flip(0)).round()).clamp(
                min=1
            )
            return zoomed, 0 * size if preprocessing.whole else -((size - zoomed) / 2).floor()
        assert preprocessing.crop_pct is not None
        zoomed = torch.tensor(
            [math.floor(side / preprocessing.crop_pct) for side in preprocessing.size]
        ).float()
        if not preprocessing.crop_squash:
            zoomed = torch.maximum(zoomed, (source * zoomed.flip(0) / source.flip(0)).floor())
        margins = (zoomed - size) / 2
        return zoomed, margins.floor() if preprocessing.crop_rounding == "down" else margins.round()


def _blending(pixels: Tensor, zoomed: Tensor, starts: Tensor, offsets: Tensor) -> Tensor:
    """Return the weights that interpolate and blend the windows' logits at each of the `pixels`."""
    places = ((pixels + 0.5) * zoomed / (pixels[-1] + 1) - 0.5).clamp(min=0).minimum(zoomed - 1)
    logits = (starts[:, None] + offsets).flatten()
    taper = torch.minimum(offsets, offsets.flip(0)) + 0.5  # A window knows least of its edge.
    taper = (0 * starts[:, None] + taper).flatten()
    shares = taper / ((logits[:, None] == logits) * taper).sum(1)
    return (1 - (places[:, None] - logits).abs()).clamp(min=0) * shares
