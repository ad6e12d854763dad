"""Bytes -> an upright 8-bit image with the model's number of channels."""

from __future__ import annotations

import contextlib
import io
import math
import warnings
from typing import Any, Iterator

import numpy as np
from PIL import Image, ImageOps

from swin.data.stores import Unreadable
from swin.errors import InputError

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}

# Others are rare, and some hand the file to another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM", "TGA")
_ORIENTATION = 0x0112


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Pillow's decoders raise almost any exception on a damaged file."""
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None  # we apply our own
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (Unreadable, MemoryError):
        raise
    except Image.UnidentifiedImageError:
        raise Unreadable("it is not an image in a format that Pillow reads") from None
    except Exception as error:
        raise Unreadable(str(error) or type(error).__name__) from None
    finally:
        Image.MAX_IMAGE_PIXELS = limit


class Photo:
    """An image whose size is known before any pixel is decoded."""

    def __init__(self, image: Image.Image, exif_rotate: bool = False) -> None:
        self._image = image
        # Pillow turns a TIFF itself.
        turns = exif_rotate and image.format != "TIFF"
        self._orientation = image.getexif().get(_ORIENTATION, 1) if turns else 1
        sideways = self._orientation in (5, 6, 7, 8)
        self.width, self.height = image.size[::-1] if sideways else image.size

    @classmethod
    def open(cls, content: bytes, exif_rotate: bool, max_pixels: int) -> Photo:
        if not content:
            raise Unreadable("it is empty")
        with _reading():
            Image.init()
            image = Image.open(
                io.BytesIO(content), formats=[f for f in _FORMATS if f in Image.OPEN]
            )
            if image.width * image.height > max_pixels:
                raise Unreadable(
                    f"it has {image.width:,} x {image.height:,} pixels; "
                    f"DATA.MAX_PIXELS allows {max_pixels:,}"
                )
            return cls(image, exif_rotate)

    @classmethod
    def of(cls, image: Any, exif_rotate: bool, name: str) -> Photo:
        """From a PIL image or a uint8 array that a user holds in memory."""
        if isinstance(image, Image.Image):
            with _reading():
                image.load()  # or a reduced decode would shrink the user's own object
            return cls(image, exif_rotate)
        if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.size:
            pixels = image[..., 0] if image.shape[2:] == (1,) else image
            if pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in MODES):
                return cls(Image.fromarray(pixels))
        found = f" of {image.dtype} {tuple(image.shape)}" if hasattr(image, "dtype") else ""
        raise InputError(
            f"{name} is a {type(image).__name__}{found}. Give a PIL image, or a uint8 array of "
            "[height, width] or [height, width, channels]; swin resizes and normalises it."
        )

    def decode(self, channels: int, reduction: float = 1) -> Image.Image:
        """A JPEG may come back smaller by a power of two that is at most `reduction`."""
        image = self._image
        with _reading():
            if reduction >= 2:
                wanted = math.ceil(image.width / reduction), math.ceil(image.height / reduction)
                image.draft(None, wanted)
            image.load()
            if self._orientation != 1:
                image = ImageOps.exif_transpose(image)
            return _with_channels(_eight_bits(image), channels)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    top = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= top:
        raise Unreadable(
            f"its values run from {values.min()} to {values.max()}, and we know no scale for "
            f"those; they must lie from 0 to {top:,}"
        )
    scaled = np.rint(values * np.float32(255 / top)).astype(np.uint8)
    if "transparency" in image.info:
        scaled[values == image.info["transparency"]] = 255
    return Image.fromarray(scaled)


def _with_channels(image: Image.Image, channels: int) -> Image.Image:
    """With 2 or 4 channels alpha is data. Otherwise what is transparent becomes white."""
    transparent = image.mode in ("RGBA", "RGBa", "LA", "La", "PA") or "transparency" in image.info
    if transparent and channels in (1, 3):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == MODES[channels] else image.convert(MODES[channels])
