"""Describes the input that a model expects, and applies the evaluation transform."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from swin.data.images.decode import MODES, LazyImage
from swin.data.images.floats import AnyImage, FloatImage
from swin.data.images.rasters import Unsupported
from swin.data.io.stores import Store
from swin.errors import InputError, Unreadable
from swin.model.geometry import Size

FILTERS = {filter_.name.lower(): filter_ for filter_ in Image.Resampling}
LARGEST_UNCROPPED = 32  # Microsoft's transform leaves such small images whole
_DIM = 64  # of 255: the top of 14 bits in a file of 16
_LONGEST_RESIZE = 2**15  # a sliver of an image would otherwise be enlarged to gigabytes
WINDOW_OVERLAP = 0.25  # of a sliding window, at least, that its neighbour covers too
_LONGEST_WHOLE = 4  # times `size`; the paper fits its images into 2,048 x 512


def as_tensor(image: AnyImage) -> Tensor:
    """Return [channels, height, width]: float32 for a FloatImage, and otherwise uint8."""
    if isinstance(image, FloatImage):
        return torch.from_numpy(image.values())
    # Pillow separates the channels several times faster than torch does.
    planes = bytearray().join(band.tobytes() for band in image.split())
    return torch.frombuffer(planes, dtype=torch.uint8).reshape(-1, image.height, image.width)


def as_image(pixels: Tensor) -> Image.Image:
    if pixels.is_floating_point():
        pixels = pixels.round().clamp(0, 255).byte()
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).contiguous().numpy())


def as_viewable(pixels: Tensor) -> Image.Image:
    """Return an RGB image of the first three channels, or else of the first."""
    return as_image(pixels[: 3 if len(pixels) >= 3 else 1]).convert("RGB")


def resize(
    image: AnyImage,
    size: Size,
    interpolation: str,
    box: tuple[float, float, float, float] | None = None,
) -> AnyImage:
    if isinstance(image, Image.Image) and image.mode in ("LA", "RGBA"):
        # Pillow would multiply the other channels by the last.
        bands = [band.resize(size[::-1], FILTERS[interpolation], box) for band in image.split()]
        return Image.merge(image.mode, bands)
    return image.resize(size[::-1], FILTERS[interpolation], box)


def each_band(
    image: AnyImage, fills: Sequence[float], change: Callable[[Image.Image, float], Image.Image]
) -> AnyImage:
    """Return a new image made by calling `change(channel, fill)` on each channel separately.

    `fills` has a fill value for each channel. Alpha is treated like any other channel.
    """
    if isinstance(image, FloatImage):
        return FloatImage(map(change, image.bands, fills))
    return Image.merge(image.mode, list(map(change, image.split(), fills)))


@dataclass(frozen=True)
class Preprocessing:
    """Says how an image is decoded, resized and normalized for a model, and does it."""

    size: Size
    channels: int
    mean: tuple[float, ...]  # one for each channel, on a scale of 0 to 1
    std: tuple[float, ...]
    interpolation: str = "bicubic"
    crop_pct: float | None = 0.875  # None resizes the whole image
    exif_rotate: bool = True
    max_pixels: int = 100_000_000
    pixel_range: tuple[float, float] | None = None  # the stored values that mean 0 and 1
    crop_squash: bool = False  # resize both sides before the crop
    crop_rounding: str = "even"  # of the crop's offset; transformers rounds "down"
    pads: bool = False  # keep the whole image's shape, and fill the rest; without `crop_pct`
    # How a model with an output at each pixel scales an uncropped image: a value of DATA.RESIZE,
    # or `windows`. It is empty for other models. Where a fixed size is needed, `fit` squashes.
    # `keep` is for an ONNX graph that resizes by itself, whatever its task.
    whole: str = ""
    zoom: float = 1.0  # by which an image that is read in windows is enlarged
    bands: tuple[int, ...] = ()  # the bands to read, from 1; empty reads all
    rounds_deep: bool = False  # without `pixel_range`, accept a deep image however dark it becomes

    @property
    def slides(self) -> bool:
        return self.whole == "windows"

    @property
    def resize(self) -> str:
        """How an image is fitted to the model's input size: "crop", "pad" or "squash"."""
        if self.crop_pct is not None:
            return "crop"
        return "pad" if self.pads else "squash"

    @property
    def fill(self) -> tuple[int, ...]:
        """The padding colour: the mean, from 0 to 255, which normalizes to nearly 0."""
        return tuple(round(255 * value) for value in self.mean)

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.channels, *self.size)

    @property
    def full_depth(self) -> bool:
        return self.pixel_range is not None or self.channels not in MODES

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.full_depth else torch.uint8

    @property
    def evaluation_filter(self) -> str:
        return "bilinear" if self.interpolation == "random" else self.interpolation

    def open(self, store: Store, row: int) -> LazyImage:
        return store.open(row, self.exif_rotate, self.max_pixels)

    def decode(self, photo: LazyImage, reduction: float = 1) -> AnyImage:
        """Decode an image to the model's channels, with values from 0 to 255, or raise Unreadable.

        For speed, a JPEG may be decoded up to `reduction` times smaller.
        """
        if photo.is_scene and photo.height * photo.width > self.max_pixels:
            raise Unreadable(
                f"it has {photo.width:,} x {photo.height:,} pixels; DATA.MAX_PIXELS allows "
                f"{self.max_pixels:,}, except under TEST.SLIDING_WINDOW"
            )
        if self.bands:
            photo = photo.with_bands(self.bands)
        image: AnyImage
        if self.full_depth:
            image = photo.decode_bands(self.channels, self.pixel_range, reduction)
        else:
            image = photo.decode(self.channels, reduction)
        if self.pixel_range or self.rounds_deep or photo.is_plain:
            return image
        # An image that fills its 16 bits shows its scale, and a darker one could have any.
        if as_tensor(image)[:3].max() < _DIM and (stored := photo.stored()).itemsize > 1:
            raise Unsupported(
                f"it is a deep image with values up to {stored.max():g}, and the model has no "
                "DATA.PIXEL_RANGE for such images. Set that key: [0,4095] for 12 bits"
            )
        return image

    def load(self, store: Store, row: int) -> Tensor:
        """Read image number `row` of `store`, and return it resized for evaluation.

        The result is [channels, height, width], from 0 to 255. A bad file raises Unreadable.
        """
        if store.is_synthetic:
            return torch.from_numpy(store.generate(row, self.shape)).to(self.dtype)
        photo = self.open(store, row)
        if self.whole == "keep":
            return self.pixels(photo)
        return as_tensor(self.fit(self.decode(photo.overview() if self.whole else photo)))

    def pixels(self, photo: LazyImage) -> Tensor:
        """Decode and resize an image for evaluation, without normalizing it.

        The result is [channels, height, width], from 0 to 255. A bad file raises Unreadable.
        """
        image = self.decode(photo)
        if not self.whole:
            image = self.fit(image)
        elif self.whole not in ("windows", "keep"):
            size = self.whole_size(image.height, image.width)
            image = resize(image, size, self.evaluation_filter)
        return as_tensor(image)

    def transform(self, image: Any) -> Tensor:
        """Convert a PIL image or an array to the model's normalized input."""
        try:
            pixels = self.pixels(LazyImage.of(image, self.exif_rotate, "The image"))
        except Unreadable as reason:
            raise InputError(f"The image cannot be read: {reason}.") from None
        return Normalize(self.mean, self.std)(self.zoomed(pixels[None])[0])

    def zoomed(self, windows: Tensor) -> Tensor:
        """Resize a batch of sliding-window crops by `self.zoom`, to avoid zooming a huge image."""
        if self.zoom == 1:
            return windows
        size = self.whole_size(*windows.shape[2:])
        return F.interpolate(windows, size, mode="bilinear", antialias=True)

    def fit(self, image: AnyImage) -> AnyImage:
        """Resize and then centre-crop or pad an image to `self.size`, rounding like torchvision."""
        interpolation = self.evaluation_filter
        height, width = self.resized_size(image.height, image.width)
        if self.crop_pct is None:
            return self.padded(resize(image, (height, width), interpolation))
        rounded = math.floor if self.crop_rounding == "down" else round
        top, left = rounded((height - self.size[0]) / 2), rounded((width - self.size[1]) / 2)
        right, bottom = left + self.size[1], top + self.size[0]
        if max(height, width) > _LONGEST_RESIZE:
            across, down = image.width / width, image.height / height
            box = left * across, top * down, right * across, bottom * down
            return resize(image, self.size, interpolation, box)
        return resize(image, (height, width), interpolation).crop((left, top, right, bottom))

    def resized_size(self, height: int, width: int) -> Size:
        """Return the size to which an image of this size is resized, before any crop or padding."""
        if self.pads:
            scale = max(height / self.size[0], width / self.size[1])
            return max(1, round(height / scale)), max(1, round(width / scale))
        if self.crop_pct is None:
            return self.size
        least_height, least_width = (math.floor(side / self.crop_pct) for side in self.size)
        if self.crop_squash:
            return least_height, least_width
        if least_height * width >= least_width * height:
            return least_height, int(least_height * width / height)
        return int(least_width * height / width), least_width

    def whole_size(self, height: int, width: int) -> Size:
        """Return the size to which a dense-prediction model's uncropped input image is resized."""
        if self.whole == "squash":
            return self.size
        fits, covers = sorted([self.size[0] / height, self.size[1] / width])
        scales = {"windows": self.zoom, "pad": fits, "crop": min(covers, _LONGEST_WHOLE * fits)}
        scale = scales[self.whole]
        return max(1, round(height * scale)), max(1, round(width * scale))

    def padded(self, image: AnyImage) -> AnyImage:
        """Centre an image that is smaller than `size` on the mean colour, as timm does."""
        height, width = self.size
        if image.size == (width, height):
            return image
        corner = (width - image.width) // 2, (height - image.height) // 2

        def centred(band: Image.Image, fill: float) -> Image.Image:
            canvas = Image.new(band.mode, (width, height), fill)
            canvas.paste(band, corner)
            return canvas

        return each_band(image, self.fill, centred)

    def describe(self) -> str:
        """Return a phrase for the log on the resizing, and any unusual channels or pixel range."""
        parts = [self._describe_resizing()]
        if self.bands:
            parts.append(f"in bands {list(self.bands)}")
        elif self.channels not in (1, 3):
            parts.append(f"in {self.channels} bands")
        if self.pixel_range and self.pixel_range != (0, 255):
            parts.append("with deep values from {:g} to {:g}".format(*self.pixel_range))
        return ", ".join(parts)

    def _describe_resizing(self) -> str:
        size = "{} x {} px".format(*self.size)
        if self.slides:
            how = "kept at their own scale" if self.zoom == 1 else f"zoomed {self.zoom:g}x"
            return f"{how}, and read in windows of {size}"
        if self.whole in ("crop", "pad"):
            return f"resized whole to {'cover' if self.whole == 'crop' else 'fit into'} {size}"
        if self.crop_pct is not None:
            how = "squashed" if self.crop_squash else "resized"
            return f"{how}, then cropped to the central {size} ({self.crop_pct:.1%} of a side)"
        if self.pads:
            return f"resized whole, then padded to {size} with the mean colour"
        return f"squashed whole to {size}"

    def load_all(self, pixels: np.ndarray) -> Tensor:
        """Resize grey images, [images, height, width], into a tensor with the model's channels.

        The result is [images, channels, height, width], and its channels share their memory.
        """
        if pixels.shape[1:] != self.size or self.crop_pct is not None:
            pixels = np.stack([np.asarray(self.fit(Image.fromarray(image))) for image in pixels])
        return torch.from_numpy(pixels).to(self.dtype)[:, None].expand(-1, self.channels, -1, -1)


class Normalize(nn.Module):
    """Normalizes pixels of 0 to 255, as bytes or floats, by a mean and a standard deviation."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).reshape(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).reshape(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images.to(self.mean.dtype) / 255 - self.mean) / self.std
