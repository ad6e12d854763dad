"""Augments the colours of float bands, as timm's own operations work only on bytes."""

from __future__ import annotations

import functools
import random
from typing import Any, Callable

import numpy as np

from swin.data.images.floats import FloatImage, grey

# Each operation takes and gives [bands, height, width], and follows Pillow's of the same name.


def _brightness(values: np.ndarray, factor: float) -> np.ndarray:
    return values * factor


def _contrast(values: np.ndarray, factor: float) -> np.ndarray:
    return _blend(grey(values).mean(), values, factor)


def _color(values: np.ndarray, factor: float) -> np.ndarray:
    return _blend(grey(values), values, factor)


def _desaturate(values: np.ndarray, factor: float) -> np.ndarray:
    return _color(values, min(1, max(0, 1 - factor)))


def _sharpness(values: np.ndarray, factor: float) -> np.ndarray:
    rows = values[:, :-2] + values[:, 1:-1] + values[:, 2:]
    around = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]
    smooth = values.copy()
    smooth[:, 1:-1, 1:-1] = (around + 4 * values[:, 1:-1, 1:-1]) / 13
    return _blend(smooth, values, factor)


def _blend(plain: np.ndarray, values: np.ndarray, factor: float) -> np.ndarray:
    return plain + factor * (values - plain)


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


def _invert(values: np.ndarray) -> np.ndarray:
    return 255 - values


def _solarize(values: np.ndarray, threshold: float) -> np.ndarray:
    return np.where(values < threshold, values, 255 - values)


def _solarize_add(values: np.ndarray, added: float) -> np.ndarray:
    return np.where(values < 128, values + added, values)


def _posterize(values: np.ndarray, bits: int) -> np.ndarray:
    """Leave the image as it is, as posterizing would only discard its depth."""
    return values


def _gaussian_blur(values: np.ndarray, sigma: float) -> np.ndarray:
    import torch
    from torchvision.transforms.functional import gaussian_blur

    radius = min(int(3 * sigma) + 1, min(values.shape[1:]) - 1)
    return gaussian_blur(torch.from_numpy(values), 2 * radius + 1, sigma).numpy()


def _gaussian_blur_rand(values: np.ndarray, factor: float) -> np.ndarray:
    return _gaussian_blur(values, max(random.uniform(0.1, 2 * factor), 0.01))


# The keys are the names of timm's functions. Its geometric ones work on `FloatImage` as they are.
OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "auto_contrast": _auto_contrast,
    "brightness": _brightness,
    "color": _color,
    "contrast": _contrast,
    "desaturate": _desaturate,
    "equalize": _equalize,
    "gaussian_blur": _gaussian_blur,
    "gaussian_blur_rand": _gaussian_blur_rand,
    "invert": _invert,
    "posterize": _posterize,
    "sharpness": _sharpness,
    "solarize": _solarize,
    "solarize_add": _solarize_add,
}


def for_bands(policy: Any) -> Callable[[FloatImage], FloatImage]:
    """Make timm's RandAugment or AutoAugment use these operations. It still makes the draws."""
    for op in policy.ops if hasattr(policy, "ops") else sum(policy.policy, []):
        for name, value in list(vars(op).items()):  # timm does not say which holds the function
            if operation := OPERATIONS.get(getattr(value, "__name__", "")):
                setattr(op, name, functools.partial(_apply, operation))
    return policy


def _apply(
    operation: Callable[..., np.ndarray], image: FloatImage, *level: float, **_: Any
) -> FloatImage:
    return FloatImage.of(operation(image.values(), *level))


def jitter(strength: float, image: FloatImage) -> FloatImage:
    """Jitter colours as torchvision's ColorJitter does, for any number of bands."""
    for operation in random.sample([_brightness, _contrast, _color], 3):
        image = _apply(operation, image, random.uniform(1 - strength, 1 + strength))
    return image
