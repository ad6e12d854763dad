"""What a model expects of its input, and the evaluation transform."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from swin.architecture.shape import Size
from swin.data.decode import Photo
from swin.data.normalize import Normalize
from swin.data.stores import Arrays, Items, Noise, Store

FILTERS = {filter_.name.lower(): filter_ for filter_ in Image.Resampling}
LARGEST_UNCROPPED = 32  # Microsoft's transform leaves such small images whole
_LONGEST_RESIZE = 2**15  # a sliver of an image would otherwise be enlarged to gigabytes


def as_tensor(image: Image.Image) -> Tensor:
    """uint8 [channels, height, width]"""
    # Pillow separates the channels several times faster than torch does.
    planes = bytearray().join(band.tobytes() for band in image.split())
    return torch.frombuffer(planes, dtype=torch.uint8).reshape(-1, image.height, image.width)


def as_image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).contiguous().numpy())


def as_viewable(pixels: Tensor) -> Image.Image:
    """RGB, from the first three channels or else the first."""
    return as_image(pixels[: 3 if len(pixels) >= 3 else 1]).convert("RGB")


def resize(
    image: Image.Image,
    size: Size,
    interpolation: str,
    box: tuple[float, float, float, float] | None = None,
) -> Image.Image:
    if image.mode in ("LA", "RGBA"):  # Pillow would multiply the other channels by the last
        bands = [resize(band, size, interpolation, box) for band in image.split()]
        return Image.merge(image.mode, bands)
    return image.resize(size[::-1], FILTERS[interpolation], box)


@dataclass(frozen=True)
class Preprocessing:
    size: Size
    channels: int
    mean: tuple[float, ...]  # one for each channel, on a scale of 0 to 1
    std: tuple[float, ...]
    interpolation: str = "bicubic"
    crop_pct: float | None = 0.875  # None resizes the whole image
    exif_rotate: bool = True
    max_pixels: int = 100_000_000

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.channels, *self.size)

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8

    @property
    def evaluation_filter(self) -> str:
        return "bilinear" if self.interpolation == "random" else self.interpolation

    def open(self, store: Store, row: int) -> Photo:
        if isinstance(store, Arrays):
            return Photo(Image.fromarray(store.pixels[row]))
        if isinstance(store, Items):
            return Photo.of(store.dataset[row][0], self.exif_rotate, store.location(row))
        return Photo.open(store.read(row), self.exif_rotate, self.max_pixels)

    def load(self, store: Store, row: int) -> Tensor:
        """An image as the model sees it in evaluation. Raises Unreadable."""
        if isinstance(store, Noise):
            return torch.from_numpy(store.pixels(row, self.shape))
        return self.pixels(self.open(store, row))

    def pixels(self, photo: Photo) -> Tensor:
        return as_tensor(self.fit(photo.decode(self.channels)))

    def transform(self, image: Any) -> Tensor:
        """A PIL image or uint8 array -> the model's input."""
        pixels = self.pixels(Photo.of(image, self.exif_rotate, "The image"))
        return Normalize(self.mean, self.std)(pixels)

    def fit(self, image: Image.Image) -> Image.Image:
        """Rounds as torchvision's Resize and CenterCrop do, to give Microsoft's very pixels."""
        interpolation = self.evaluation_filter
        if self.crop_pct is None:
            return resize(image, self.size, interpolation)
        height, width = (math.floor(side / self.crop_pct) for side in self.size)
        if height * image.width >= width * image.height:
            width = int(height * image.width / image.height)
        else:
            height = int(width * image.height / image.width)
        top, left = round((height - self.size[0]) / 2), round((width - self.size[1]) / 2)
        right, bottom = left + self.size[1], top + self.size[0]
        if max(height, width) > _LONGEST_RESIZE:
            across, down = image.width / width, image.height / height
            box = left * across, top * down, right * across, bottom * down
            return resize(image, self.size, interpolation, box)
        return resize(image, (height, width), interpolation).crop((left, top, right, bottom))

    def load_all(self, store: Arrays) -> Tensor:
        """uint8 [images, channels, height, width], with grey channels sharing their memory."""
        pixels = store.pixels
        if pixels.shape[1:] != self.size or self.crop_pct is not None:
            pixels = np.stack([np.asarray(self.fit(Image.fromarray(image))) for image in pixels])
        return torch.from_numpy(pixels)[:, None].expand(-1, self.channels, -1, -1)
