"""Calls a user's own augmentation: a function, or a pipeline of torchvision or albumentations."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
from PIL import Image

from swin.data.images.decode import LazyImage
from swin.errors import InputError
from swin.utils.seeding import seed_libraries

Transform = Callable[..., Any]


def transformed(transform: Transform, image: Any, seed: int) -> LazyImage:
    """Return what `transform` makes of a PIL image, with its draws following from `seed`."""
    seed_libraries(seed)
    if _is_of_albumentations(transform):
        # Versions without this method draw from the global generators.
        if hasattr(transform, "set_random_seed"):
            transform.set_random_seed(seed)
        result = transform(image=np.array(image))["image"]
    else:
        result = transform(image.copy())  # a Dataset may hand out the same object in each epoch
    is_bytes = isinstance(result, np.ndarray) and result.dtype == np.uint8
    if not (is_bytes or isinstance(result, Image.Image)):
        dtype = f" of {result.dtype}" if hasattr(result, "dtype") else ""
        raise InputError(
            f"`transform` returned a {type(result).__name__}{dtype}; it must return a PIL image or "
            "a uint8 array. Leave out ToTensor, ToImage and Normalize, as swin normalizes."
        )
    return LazyImage.of(result, False, "The result of `transform`")


def _is_of_albumentations(transform: Transform) -> bool:
    return any(kind.__module__.startswith("albumentations.") for kind in type(transform).__mro__)
