"""Decodes bytes into an upright image with the model's channels, in 8 bits or at full depth."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import re
import warnings
from typing import Any, Iterator, Sequence

import numpy as np
import torch
from PIL import Image, ImageOps, ImageSequence

from swin.data.images import rasters
from swin.data.images.floats import FloatImage, scaled, with_channels
from swin.data.images.rasters import ORIENTATION, Raster, Unsupported
from swin.errors import InputError, Unreadable

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}

# Other formats are rare, and some hand the file to another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM", "TGA")
_HEIC = re.compile(rb".{4}ftyp(hei[cxms]|hev[cx]|m[is]f1(?!.{0,24}avi[fs]))", re.DOTALL)
_PNG_TAGS = (b"eXIf", b"Xtexif", b"Raw profile type", b"XML:com.adobe.xmp")
_BARE_DICOM = re.compile(rb"[\x02\x08]\0[\0-\x16]\0", re.DOTALL)  # without the usual preamble
_OVERVIEW_SIDE = 1024


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Turn the many exceptions that Pillow raises on a damaged file into Unreadable."""
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None  # DATA.MAX_PIXELS replaces it
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (Unreadable, InputError, MemoryError):
        raise
    except Image.UnidentifiedImageError:
        raise Unreadable("it is not an image in a format that Pillow reads") from None
    except Exception as error:
        raise Unreadable(str(error) or type(error).__name__) from None
    finally:
        Image.MAX_IMAGE_PIXELS = limit


class LazyImage:
    """An image whose size and number of bands (channels) are known before it is decoded.

    It wraps a Raster, or a PIL image together with its file's bytes (`content`), if there are any.
    """

    def __init__(
        self, image: Image.Image | Raster, exif_rotate: bool = False, content: bytes = b""
    ) -> None:
        self._image, self._content = image, content
        self._refusal = ""  # why a model without DATA.PIXEL_RANGE cannot take this array
        self.orientation = 1  # of EXIF, if the image must still be turned
        self.is_plain = False  # Pillow's 8-bit decode loses nothing of it
        self.is_scene = False  # `window` decodes only the pixels that it returns
        if isinstance(image, Raster):
            self.bands, self.height, self.width = image.shape
            self.is_scene = image.read_window is not None
            self.has_alpha = self.has_doubtful_alpha = image.alpha
            self.has_bands_beyond_rgb = self.bands != 3 and self.bands > image.colours + image.alpha
            return
        # Pillow decodes a whole PNG to look for its tags.
        is_untagged = image.format == "PNG" and content and not any(t in content for t in _PNG_TAGS)
        is_tiff = image.format == "TIFF"
        if exif_rotate and not is_untagged and not is_tiff:  # Pillow turns a TIFF itself.
            self.orientation = image.getexif().get(ORIENTATION, 1)
        sideways = self.orientation in (5, 6, 7, 8)
        self.width, self.height = image.size[::-1] if sideways else image.size
        self.bands = rasters.band_count(image)
        self._lossy_in_pillow = bool(content) and rasters.pillow_is_lossy(image, content)
        self.is_plain = not (self._lossy_in_pillow or _is_deep(image))
        self.has_alpha = image.mode.endswith(("A", "a"))
        # Such alpha may be data, as GDAL and tifffile mark any fourth band as alpha.
        self.has_doubtful_alpha = image.mode == "RGBA" and (self._lossy_in_pillow or is_tiff)
        self.has_bands_beyond_rgb = self._lossy_in_pillow and rasters.hides_bands(image)

    @classmethod
    def open(cls, content: bytes, exif_rotate: bool, max_pixels: int) -> LazyImage:
        """Read an image file's header. Raise Unreadable if it is damaged or too large."""
        if not content:
            raise Unreadable("it is empty")
        with _reading():
            source = _identify(content)
            if isinstance(source, Raster) and source.tile_values > 4 * max_pixels:
                raise Unreadable(
                    f"its tiles have {source.tile_values:,} values; DATA.MAX_PIXELS allows "
                    f"{max_pixels:,} pixels"
                )
            bands, height, width = (
                source.shape if isinstance(source, Raster) else (1, source.height, source.width)
            )
            if width * height * max(1, bands / 4) > max_pixels:
                many = f" in {bands:,} bands, of which four count as one" if bands > 4 else ""
                raise Unreadable(
                    f"it has {width:,} x {height:,} pixels{many}; "
                    f"DATA.MAX_PIXELS allows {max_pixels:,}"
                )
            return cls(source, exif_rotate, content)

    @classmethod
    def of_scene(cls, path: str) -> LazyImage | None:
        """Open a large GeoTIFF or tiled TIFF for reading by region. Other files give None."""
        raster = rasters.open_scene(path)
        return cls(raster) if raster else None

    @classmethod
    def of(cls, image: Any, exif_rotate: bool, name: str) -> LazyImage:
        """Wrap a user's PIL image, array or tensor. `name` identifies it in error messages."""
        if isinstance(image, Image.Image):
            with _reading():
                image.load()  # or a reduced decode would shrink the user's object
            return cls(image, exif_rotate)
        if isinstance(image, torch.Tensor) and image.dtype == torch.uint8 and image.ndim in (2, 3):
            # A tensor has its channels first, unless only its last side can be channels.
            is_first = image.ndim == 3 and (image.shape[0] in MODES or image.shape[2] not in MODES)
            image = (image.permute(1, 2, 0) if is_first else image).cpu().numpy()
        is_array = isinstance(image, np.ndarray) and image.size > 0 and image.ndim in (2, 3)
        if is_array and image.dtype == np.uint8 and np.atleast_3d(image).shape[2] in MODES:
            return cls(Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image))
        kind = f" of {image.dtype} {tuple(image.shape)}" if hasattr(image, "dtype") else ""
        refusal = (
            f"{name} is a {type(image).__name__}{kind}. Give a PIL image, a uint8 array of "
            "[height, width] or [height, width, channels], or a uint8 tensor of [channels, height, "
            "width]; swin resizes and normalizes it. Other types of array need DATA.PIXEL_RANGE."
        )
        if not (is_array and image.dtype.kind in "uif"):
            raise InputError(refusal)
        lazy = cls(Raster.of(np.atleast_3d(image)))
        lazy._refusal = refusal
        return lazy

    @functools.cached_property
    def palette(self) -> np.ndarray | None:
        """The colours of an indexed image, as [3, 256]."""
        image = self._image
        if isinstance(image, Raster) or image.mode not in ("P", "PA"):
            return None
        with _reading():
            return np.array([*(image.getpalette() or ()), *[0] * 768][:768]).reshape(256, 3).T

    @property
    def is_georeferenced(self) -> bool:
        """Whether the file has geographic coordinates. A TIFF read by region always counts."""
        return self.is_scene or rasters.is_georeferenced(self._content)

    @functools.cached_property
    def no_data(self) -> float | None:
        """The value that the file declares for pixels without data, if it declares one."""
        if isinstance(self._image, Raster) and not self._content:
            return self._image.no_data
        with _reading():
            return rasters.declared_no_data(self._content)

    def lacks_data(self) -> np.ndarray:
        """Return a boolean [height, width] array of where all bands equal `self.no_data`."""
        assert self.no_data is not None
        values = self.stored()
        return (np.isnan(values) if math.isnan(self.no_data) else values == self.no_data).all(0)

    @property
    def pages(self) -> int:
        """The number of full-size pages in a TIFF, such as a volume's slices; otherwise 1."""
        if isinstance(self._image, Raster) or self._image.format != "TIFF" or not self._content:
            return 1
        count = 0
        with _reading(), Image.open(io.BytesIO(self._content)) as file:
            with contextlib.suppress(SyntaxError):  # Pillow's error for GDAL's page of validity
                for page in ImageSequence.Iterator(file):
                    count += page.size == self._image.size
        return count

    def window(self, rows: slice, columns: slice) -> LazyImage:
        """Return a crop of these pixel rows and columns as a new image with the same bands."""
        raster = self._raster()
        read = raster.read_window
        values = read(rows, columns) if read else self.stored()[:, rows, columns]
        part = Raster(values.shape, lambda: values, raster.colours, raster.alpha, 0, self.no_data)
        return LazyImage(part)

    def overview(self) -> LazyImage:
        """Subsample a huge TIFF to at most 1,024 px a side. Other images are returned as is."""
        spaced = slice(None, None, math.ceil(max(self.height, self.width) / _OVERVIEW_SIDE))
        return self.window(spaced, spaced) if self.is_scene else self

    def decode(self, channels: int, reduction: float = 1) -> Image.Image:
        """Decode to an 8-bit PIL image with that many `channels`.

        For speed, a JPEG may be decoded smaller, by a power of two that is at most `reduction`.
        """
        image = self._image
        if self._refusal:
            raise InputError(self._refusal)
        if isinstance(image, Raster) or (channels == 4 and self.has_bands_beyond_rgb):
            values = np.rint(self._channels(channels, None)).astype(np.uint8)
            return Image.fromarray(values[0] if channels == 1 else values.transpose(1, 2, 0))
        with _reading():
            if reduction >= 2:
                wanted = math.ceil(image.width / reduction), math.ceil(image.height / reduction)
                image.draft(None, wanted)
            image.load()
            is_wide = rasters.holds_32_bit_integers(image)
            if self.orientation != 1:
                image = ImageOps.exif_transpose(image)
            return _with_channels(_eight_bits(image, is_wide), channels)

    def decode_bands(
        self, channels: int, pixel_range: Sequence[float] | None, reduction: float = 1
    ) -> FloatImage:
        """Decode to float channels from 0 to 255, without rounding to 8 bits.

        `pixel_range` gives the stored values that map to 0 and 255, except in uint8 images. A JPEG
        may be decoded up to `reduction` times smaller.
        """
        if self.is_plain and channels in MODES:
            bands = self.decode(channels, reduction).split()
            return FloatImage(band.convert("F") for band in bands)
        return FloatImage.of(self._channels(channels, pixel_range))

    def stored(self) -> np.ndarray:
        """Return the file's pixel values, unscaled, as [bands, height, width]."""
        raster = self._raster()
        with _reading():
            return raster.read()

    def with_bands(self, bands: Sequence[int]) -> LazyImage:
        """Return an image of only these channels, counted from 1, treating none as alpha."""
        image = self._image
        if isinstance(image, Image.Image) and self.is_plain and image.mode not in MODES.values():
            return LazyImage(self.decode(3)).with_bands(bands)  # such as a palette's indices
        if max(bands) > self.bands:
            raise Unsupported(f"it has {self.bands} band(s), but DATA.BANDS is {list(bands)}")
        indices = [band - 1 for band in bands]
        shape = len(bands), self.height, self.width
        colours = len(bands) if len(bands) in (1, 3) else 0
        raster = Raster(shape, lambda: self.stored()[indices], colours, no_data=self.no_data)
        selected = LazyImage(raster)
        selected._refusal = self._refusal
        return selected

    def _raster(self) -> Raster:
        image = self._image
        if isinstance(image, Raster):
            return image
        with _reading():
            if self._lossy_in_pillow and image.format == "PNG":
                return rasters.read_png(self._content, self.orientation)
            if self._lossy_in_pillow:
                return rasters.read_tiff(self._content)
            values = rasters.upright(rasters.pillow_values(image), self.orientation)
            return Raster.of(values.transpose(1, 2, 0))

    def _channels(self, channels: int, pixel_range: Sequence[float] | None) -> np.ndarray:
        """Decode to float32 [channels, height, width], scaling `pixel_range` to 0 to 255."""
        raster = self._raster()
        bands, colours = raster.shape[0], raster.colours
        hides_bands = bands > colours + raster.alpha
        converts = colours and channels in ((1, 3) if hides_bands else MODES)
        if bands != channels and not converts:
            if self._refusal:
                raise InputError(f"{self._refusal} The model has {channels} channels.")
            raise Unsupported(
                f"it has {self.bands} band(s), but the model's IN_CHANS is {channels}. Make the "
                "two agree, or choose bands with DATA.BANDS"
            )
        with _reading():
            stored = raster.read()
        if pixel_range is None and self._refusal and stored.dtype != np.uint8:
            raise InputError(self._refusal)
        _check_has_values(stored)
        if pixel_range is None or stored.dtype == np.uint8:
            pixel_range = _default_range(stored, stored.itemsize >= 4)
        values = scaled(stored, *pixel_range)
        if bands == channels:
            return values
        alpha = scaled(stored[colours:], 0, opaque(stored)) if raster.alpha else None
        return with_channels(values[:colours], alpha, channels)


def opaque(values: np.ndarray) -> int:
    """Return the alpha value that means fully opaque for this array's type."""
    return np.iinfo(values.dtype).max if values.dtype.kind in "ui" else 1


def _default_range(values: np.ndarray, is_wide: bool) -> tuple[int, int]:
    """Return the pixel values that mean black and white when DATA.PIXEL_RANGE is not set.

    Raise Unsupported if the dtype's usual range does not suit `values`. `is_wide` says that the
    file stores 32 bits or more per value.
    """
    if values.itemsize == 1:
        return (-128, 127) if values.dtype.kind == "i" else (0, 255)
    _check_has_values(values)
    top, low, high = 1 if values.dtype.kind == "f" else 65535, values.min(), values.max()
    comes_out_black = is_wide and top > 1 and 0 < high <= 255
    if comes_out_black or not 0 <= low <= high <= top:
        span = "include NaN" if np.isnan(low) else f"run from {low:g} to {high:g}"
        raise Unsupported(f"its values {span}, which have no scale without DATA.PIXEL_RANGE")
    return 0, top


def _check_has_values(values: np.ndarray) -> None:
    if values.dtype.kind == "f" and not np.isfinite(values).any():
        raise Unsupported("it holds only NaN or infinity")


def _identify(content: bytes) -> Image.Image | Raster:
    if content.startswith(rasters.BIG_ENDIAN_BIGTIFF):
        return rasters.read_tiff(content)
    if content[128:132] == b"DICM":  # Its preamble may look like a TIFF's header.
        return rasters.read_dicom(content)
    if _HEIC.match(content) and "HEIF" not in Image.OPEN:
        rasters.from_extra("pi_heif", "heic", "a HEIC photo").register_heif_opener()
    Image.init()
    try:
        image = Image.open(io.BytesIO(content), formats=[f for f in _FORMATS if f in Image.OPEN])
    except (OSError, ValueError):
        if content.startswith(rasters.TIFF_STARTS):
            return rasters.read_tiff(content)
        if _BARE_DICOM.match(content):
            return rasters.read_dicom(content)
        if _HEIC.match(content):
            raise Unsupported(
                "it is a HEIC photo that pi-heif cannot open. Copy it again from its source, or "
                "convert it to JPEG"
            ) from None
        raise
    if image.format == "TIFF" and rasters.pillow_misreads(image):
        return rasters.read_tiff(content)
    return image


def _is_deep(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _eight_bits(image: Image.Image, is_wide: bool) -> Image.Image:
    """Scale a 16-bit, 32-bit or float image to 8 bits, where Pillow's conversion would clip.

    `is_wide` says that the file stores 32-bit integers.
    """
    if not _is_deep(image):
        return image
    values = np.asarray(image)
    _, top = _default_range(values, is_wide)
    rounded = np.rint(values * np.float32(255 / top)).astype(np.uint8)
    if "transparency" in image.info:
        rounded[values == image.info["transparency"]] = 255
    return Image.fromarray(rounded)


def _with_channels(image: Image.Image, channels: int) -> Image.Image:
    """Convert an image to 1 to 4 channels. With 1 or 3, transparent pixels become white."""
    transparent = image.mode in ("RGBA", "RGBa", "LA", "La", "PA") or "transparency" in image.info
    if transparent and channels in (1, 3):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == MODES[channels] else image.convert(MODES[channels])
