"""Holds images at full depth, as float bands on the same scale of 0 to 255 as bytes."""

from __future__ import annotations

from typing import Any, Iterable, Sequence, Union

import numpy as np
from PIL import Image

LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class FloatImage:
    """An image of float bands with a PIL image's geometric methods.

    Pillow holds floats only in images of one band, so each band is a PIL image.
    """

    def __init__(self, bands: Iterable[Image.Image]) -> None:
        self.bands = list(bands)
        self.size = self.width, self.height = self.bands[0].size

    @classmethod
    def of(cls, values: np.ndarray) -> FloatImage:
        """Wrap an array of [bands, height, width]."""
        return cls(Image.fromarray(np.ascontiguousarray(band, np.float32)) for band in values)

    def values(self) -> np.ndarray:
        """Return float32 [bands, height, width], clipped because cubic filters overshoot."""
        return np.stack([np.asarray(band) for band in self.bands]).clip(0, 255)

    def resize(self, *arguments: Any) -> FloatImage:
        return FloatImage(band.resize(*arguments) for band in self.bands)

    def crop(self, box: tuple[int, int, int, int]) -> FloatImage:
        return FloatImage(band.crop(box) for band in self.bands)

    def transpose(self, method: Image.Transpose) -> FloatImage:
        return FloatImage(band.transpose(method) for band in self.bands)

    def rotate(self, degrees: float, fillcolor: Sequence[float], **options: Any) -> FloatImage:
        return FloatImage(
            band.rotate(degrees, fillcolor=fill, **options)
            for band, fill in zip(self.bands, fillcolor)
        )

    def transform(self, *arguments: Any, fillcolor: Sequence[float], **options: Any) -> FloatImage:
        return FloatImage(
            band.transform(*arguments, **{**options, "fillcolor": fill})
            for band, fill in zip(self.bands, fillcolor)
        )


AnyImage = Union[Image.Image, FloatImage]


def scaled(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map `low` to 0 and `high` to 255, in float32. Other values are clipped, and NaN is 0."""
    exact = values.astype(np.result_type(values.dtype, np.float32)).clip(low, high)
    exact -= low
    exact *= 255 / (high - low)
    return np.nan_to_num(exact, copy=False).astype(np.float32, copy=False)


def grey(values: np.ndarray) -> np.ndarray:
    """Reduce [bands, height, width] to [1, height, width]."""
    if len(values) == 3:
        return (values * LUMA[:, None, None]).sum(0, keepdims=True)
    return values.mean(0, keepdims=True)


def with_channels(colours: np.ndarray, alpha: np.ndarray | None, channels: int) -> np.ndarray:
    """Convert grey or RGB values to 1 to 4 channels, by the rules for 8-bit images."""
    if channels < 3:
        colours = grey(colours)
    elif len(colours) == 1:
        colours = colours.repeat(3, 0)
    if channels in (2, 4):
        return np.concatenate([colours, np.full_like(colours[:1], 255) if alpha is None else alpha])
    return colours if alpha is None else colours + (255 - colours) * (1 - alpha / 255)
