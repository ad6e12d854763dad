"""Holds images of high bit depth as float bands (channels), scaled from 0 to 255.

It also implements the colour augmentations that Pillow has only for 8-bit images.
"""

from __future__ import annotations

import random
from typing import Any, Callable, Iterable, Sequence, Union

import numpy as np
import torch
from PIL import Image

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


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
        pairs = zip(self.bands, fillcolor)
        return FloatImage(band.rotate(degrees, fillcolor=fill, **options) for band, fill in pairs)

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


def _grey(values: np.ndarray) -> np.ndarray:
    """Convert [bands, height, width] to one grey band: the luma of RGB, or else the mean."""
    if len(values) == 3:
        return (values * _LUMA[:, None, None]).sum(0, keepdims=True)
    return values.mean(0, keepdims=True)


def with_channels(colours: np.ndarray, alpha: np.ndarray | None, channels: int) -> np.ndarray:
    """Convert grey or RGB `colours`, [1 or 3, height, width], to grey, grey+alpha, RGB or RGBA.

    With 1 or 3 `channels`, any `alpha` is used to blend the image onto white.
    """
    if channels < 3:
        colours = _grey(colours)
    elif len(colours) == 1:
        colours = colours.repeat(3, 0)
    if channels in (2, 4):
        return np.concatenate([colours, np.full_like(colours[:1], 255) if alpha is None else alpha])
    return colours if alpha is None else colours + (255 - colours) * (1 - alpha / 255)


def _blend(plain: np.ndarray, values: np.ndarray, factor: float) -> np.ndarray:
    return plain + factor * (values - plain)


def _sharpness(values: np.ndarray, factor: float) -> np.ndarray:
    rows = values[:, :-2] + values[:, 1:-1] + values[:, 2:]
    around = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]
    smooth = values.copy()
    smooth[:, 1:-1, 1:-1] = (around + 4 * values[:, 1:-1, 1:-1]) / 13
    return _blend(smooth, values, factor)


def _auto_contrast(values: np.ndarray) -> np.ndarray:
    low, span = values.min((1, 2), keepdims=True), np.ptp(values, (1, 2), keepdims=True)
    return np.divide(255 * (values - low), span, out=values.copy(), where=span > 0)


def _equalize(values: np.ndarray) -> np.ndarray:
    equalized = values.copy()
    for band in equalized:
        _, level, counts = np.unique(band.ravel(), return_inverse=True, return_counts=True)
        darker = np.cumsum(counts) - counts
        if len(counts) > 1:
            band[:] = (255 * darker / darker[-1])[level].reshape(band.shape)
    return equalized


def _blur(values: np.ndarray, sigma: float) -> np.ndarray:
    from torchvision.transforms.functional import gaussian_blur

    radius = min(int(3 * sigma) + 1, min(values.shape[1:]) - 1)
    return gaussian_blur(torch.from_numpy(values), 2 * radius + 1, sigma).numpy()


def _random_blur(values: np.ndarray, factor: float) -> np.ndarray:
    return _blur(values, max(random.uniform(0.1, 2 * factor), 0.01))


# Each takes and gives [bands, height, width], and follows timm's function of the same name.
COLOUR_OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "auto_contrast": _auto_contrast,
    "brightness": lambda values, factor: values * factor,
    "color": lambda values, factor: _blend(_grey(values), values, factor),
    "contrast": lambda values, factor: _blend(_grey(values).mean(), values, factor),
    "desaturate": lambda values, factor: _blend(_grey(values), values, min(1, max(0, 1 - factor))),
    "equalize": _equalize,
    "gaussian_blur": _blur,
    "gaussian_blur_rand": _random_blur,
    "invert": lambda values: 255 - values,
    "posterize": lambda values, bits: values,  # which would only discard the image's depth
    "sharpness": _sharpness,
    "solarize": lambda values, threshold: np.where(values < threshold, values, 255 - values),
    "solarize_add": lambda values, added: np.where(values < 128, values + added, values),
}
