"""Reads TIFF, PNG and DICOM files that Pillow would round or misread, and huge TIFFs by region."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import io
import logging
import math
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np
from PIL import Image
from PIL import TiffImagePlugin as tiff

from swin.errors import Unreadable

BIG_ENDIAN_BIGTIFF = b"MM\0+"  # Pillow takes it for an ordinary TIFF
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", BIG_ENDIAN_BIGTIFF)
ORIENTATION = 0x0112

_EXTRAS = {"tiff": "tifffile imagecodecs", "heic": "pi-heif", "dicom": "pydicom", "geo": "rasterio"}
_NO_DATA, _PLACING = 42113, (33922, 34264)  # GeoTIFF's tags: GDAL's, the tie point, the matrix
_SCENE_PIXELS = 2**22  # a smaller image is decoded whole
_GDAL_CACHE_MB = 128
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _YCBCR = 0, 1, 2, 6
_JPEG = 7  # whose decoder gives RGB
_STACK_MARKS = ('{"shape"', "ImageJ=", "<?xml")  # of tifffile, ImageJ and OME
_STACK_IN_ONE_DIRECTORY = re.compile(r'^images=(?!1$)|"truncated": true', re.MULTILINE)
_MAX_TILE_PIXELS = 2**24

# These libraries log, for each file, the problems that they then raise or work around.
logging.getLogger("PIL.TiffImagePlugin").addHandler(logging.NullHandler())
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class Unsupported(Unreadable):
    """An image needs a config setting, a package or a conversion before it can be read."""


@dataclass(frozen=True)
class Raster:
    """An upright image of [bands, height, width] that is decoded on demand."""

    shape: tuple[int, int, int]
    read: Callable[[], np.ndarray]
    colours: int  # the first bands are grey (1) or RGB (3); 0: bands with no such meaning
    alpha: bool = False  # the band after the colours
    tile_values: int = 0  # in the tiles of a TIFF, which are decoded whole
    no_data: float | None = None
    # Only a scene has this. Given rows and columns, which may have a step, it decodes just those.
    read_window: Callable[[slice, slice], np.ndarray] | None = None

    @classmethod
    def of(cls, values: np.ndarray) -> Raster:
        """Wrap an array of [height, width, bands], in which a second or fourth band is alpha."""
        height, width, bands = values.shape
        colours = {1: 1, 2: 1, 3: 3, 4: 3}.get(bands, 0)
        shape = bands, height, width
        return cls(shape, lambda: values.transpose(2, 0, 1), colours, alpha=bands in (2, 4))


def from_extra(module: str, extra: str, what: str) -> Any:
    """Import and return an optional module, or raise Unsupported with its pip command.

    `extra` is the package extra that provides the module, and `what` describes the file that needs
    it.
    """
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Unsupported(
            f"it is {what}, which needs the `{extra}` extra: pip install {_EXTRAS[extra]}"
        ) from None


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Rotate and flip [bands, height, width] as its EXIF or TIFF orientation says."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(1, 2)
    if orientation in (2, 3, 6, 7):
        values = values[:, :, ::-1]
    return values[:, ::-1] if orientation in (3, 4, 7, 8) else values


def _tiff_tags(content: bytes) -> Any:
    """Return a TIFF's tags, which Pillow reads even where it cannot read the pixels."""
    if not content.startswith(TIFF_STARTS) or content.startswith(BIG_ENDIAN_BIGTIFF):
        return {}
    tags = tiff.ImageFileDirectory_v2(content[: 16 if content.startswith(b"II+") else 8])
    file = io.BytesIO(content)
    file.seek(tags.next or 0)
    tags.load(file)
    return tags


def declared_no_data(content: bytes) -> float | None:
    """Return the value with which a GeoTIFF marks pixels that have no data, if it has one."""
    value = _tiff_tags(content).get(_NO_DATA)
    return None if value is None else float(value)


def is_georeferenced(content: bytes) -> bool:
    return any(tag in _tiff_tags(content) for tag in _PLACING)


def pillow_misreads(image: Any) -> bool:
    """Return whether Pillow would give wrong pixels for a TIFF that it has opened."""
    tags = image.tag_v2
    bits, samples = tags.get(tiff.BITSPERSAMPLE, (1,))[0], tags.get(tiff.SAMPLESPERPIXEL, 1)
    unsigned = tags.get(tiff.SAMPLEFORMAT, (1,))[0] == 1
    compressed = tags.get(tiff.COMPRESSION, 1) != 1
    description = str(tags.get(tiff.IMAGEDESCRIPTION))
    has_pages = image.is_animated or _STACK_IN_ONE_DIRECTORY.search(description)
    if samples == 1 and has_pages and description.startswith(_STACK_MARKS):
        return True  # it gives the first band
    if bits > 8 and tags.get(tiff.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
        return True  # it gives a negative
    tile_pixels = tags.get(tiff.TILEWIDTH, 0) * tags.get(tiff.TILELENGTH, 0)
    if tile_pixels > max(_MAX_TILE_PIXELS, image.width * image.height):
        return True  # it would allocate the tile without a limit
    if samples > len(image.getbands()) and image.mode != "RGB":
        return True
    if bits <= 8:
        return not unsigned
    if compressed:
        return tags.prefix == b"MM" and not unsigned  # it swaps the bytes twice
    return tags.get(tiff.PLANAR_CONFIGURATION) == 2


def pillow_is_lossy(image: Any, content: bytes) -> bool:
    """Return whether Pillow would decode fewer bits or bands than the file has."""
    if image.format == "PNG":
        return content[24] == 16 and image.mode in ("RGB", "RGBA")
    if image.format != "TIFF" or not image.mode.startswith("RGB"):
        return False
    return hides_bands(image) or image.tag_v2[tiff.BITSPERSAMPLE][0] > 8


def hides_bands(image: Any) -> bool:
    """Return whether a TIFF has bands after RGB that are not alpha, such as near infrared."""
    return image.format == "TIFF" and 0 in image.tag_v2.get(tiff.EXTRASAMPLES, ())


def band_count(image: Any) -> int:
    if hides_bands(image):
        return image.tag_v2[tiff.SAMPLESPERPIXEL]
    return Image.getmodebands(image.mode)


def holds_32_bit_integers(image: Any) -> bool:
    """Return whether the file stores 32-bit integers. Pillow's mode I also covers 16 bits."""
    if image.mode == "I" and image.format == "TIFF":
        return image.tag_v2[tiff.BITSPERSAMPLE][0] == 32
    return image.mode == "I" and image.format is None


def pillow_values(image: Any) -> np.ndarray:
    """Return a PIL image's stored values as [bands, height, width]."""
    values = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    unsigned = image.format == "TIFF" and image.tag_v2.get(tiff.SAMPLEFORMAT, (1,))[0] == 1
    return values.view(np.uint32) if unsigned and image.mode == "I" else values


def read_png(content: bytes, orientation: int) -> Raster:
    values = from_extra("imagecodecs", "tiff", "a 16-bit colour PNG").png_decode(content)
    return Raster.of(upright(values.transpose(2, 0, 1), orientation).transpose(1, 2, 0))


def read_tiff(content: bytes) -> Raster:
    """Read the header of a TIFF with tifffile. The pages of a stack become its bands."""
    if not (content.startswith(BIG_ENDIAN_BIGTIFF) or tiff.IMAGEWIDTH in _tiff_tags(content)):
        raise Image.UnidentifiedImageError  # It is damaged, so installing tifffile would not help.
    what = "a TIFF that Pillow cannot read in full"
    from_extra("imagecodecs", "tiff", what)
    series = from_extra("tifffile", "tiff", what).TiffFile(io.BytesIO(content)).series[0]
    page = series.keyframe
    samples = page.samplesperpixel
    orientation = page.tags.valueof(ORIENTATION, 1)
    source = series if samples == 1 else page
    # Sides of 1 before the last two, as in (1, bands, height, width), say nothing.
    shape = (*(side for side in source.shape[:-2] if side > 1), *source.shape[-2:])
    if len(shape) > 3 or page.dtype.kind not in "uif":
        raise Unsupported(f"it holds {page.dtype} {series.shape}, not one image of real bands")
    is_rgb = page.photometric == _RGB or (page.photometric == _YCBCR and page.compression == _JPEG)
    if not is_rgb and page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO):
        raise Unsupported("its colours are coded in a way that Pillow cannot read; save it as RGB")
    # tifffile saves a bare array of [height, width, bands] as `height` narrow pages.
    narrow_pages = len(shape) == 3 and source.axes.endswith("QYX") and shape[2] < min(shape[:2])
    bands_last = (source.axes.endswith("YXS") and len(shape) == 3) or narrow_pages

    def arranged(values: np.ndarray) -> np.ndarray:
        values = values.transpose(2, 0, 1) if bands_last else values
        return upright(values.reshape(-1, *values.shape[-2:]), orientation)

    def read() -> np.ndarray:
        values = arranged(source.asarray(maxworkers=1).reshape(shape))
        if page.photometric != _WHITE_IS_ZERO:
            return values
        white = {"u": 2**page.bitspersample - 1, "i": -1, "f": 1}[values.dtype.kind]
        return values.dtype.type(white) - values

    bands, height, width = arranged(np.broadcast_to(np.uint8(0), shape)).shape
    colours = 3 if is_rgb else 1
    alpha = bands == colours + 1 and any(page.extrasamples)
    if colours == 1 and bands > 1 + alpha:
        colours = 0
    return Raster((bands, height, width), read, colours, alpha, math.prod(page.chunks))


def read_dicom(content: bytes) -> Raster:
    """Return a single-frame DICOM image in its own units, such as Hounsfield's; high is bright."""
    pydicom = from_extra("pydicom", "dicom", "DICOM")
    try:
        header = pydicom.dcmread(io.BytesIO(content), force=True)
        shape = header.SamplesPerPixel, header.Rows, header.Columns
    except Exception as error:  # pydicom raises almost anything on a damaged header
        raise Unreadable(f"it is DICOM without a readable image ({error})") from None
    if (frames := int(header.get("NumberOfFrames") or 1)) > 1:
        raise Unsupported(f"it is a DICOM volume of {frames} frames; save each as an image")

    def read() -> np.ndarray:
        values = header.pixel_array
        if header.PhotometricInterpretation == "MONOCHROME1":  # whose lowest value is white
            brightest = -1 if header.PixelRepresentation else 2**header.BitsStored - 1
            values = values.dtype.type(brightest) - values
        slope, intercept = header.get("RescaleSlope") or 1, header.get("RescaleIntercept") or 0
        if (slope, intercept) != (1, 0):
            values = values * np.float32(slope) + np.float32(intercept)
        return np.atleast_3d(values).transpose(2, 0, 1)

    return Raster(shape, read, colours=shape[0])


@contextlib.contextmanager
def opened_by_rasterio(path: str, *mode: str, **profile: Any) -> Iterator[Any]:
    """Open a TIFF with rasterio, capping GDAL's cache, which by default takes 5% of the RAM."""
    rasterio = from_extra("rasterio", "geo", "a GeoTIFF")
    with warnings.catch_warnings(), rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_MB * 2**20):
        warnings.simplefilter("ignore")  # of a TIFF that has no place on a map
        with rasterio.open(Path(path), *mode, driver="GTiff", **profile) as file:
            yield file


def open_scene(path: str) -> Raster | None:
    """Open a large GeoTIFF or tiled TIFF so that crops can be decoded without the whole image.

    Return None for any other file, or if rasterio is not installed.
    """
    if not (path.lower().endswith((".tif", ".tiff")) and importlib.util.find_spec("rasterio")):
        return None
    try:
        with opened_by_rasterio(path) as file:
            shape = file.count, file.height, file.width
            meanings = [meaning.name for meaning in file.colorinterp]
            is_scene = (file.crs or file.block_shapes[0][1] < file.width) and not file.subdatasets
            no_data = file.nodata
    except OSError:  # The usual reader says what is wrong with it.
        return None
    if not is_scene or "palette" in meanings or math.prod(shape[1:]) < _SCENE_PIXELS:
        return None

    def read_window(rows: slice, columns: slice) -> np.ndarray:
        spans = range(shape[1])[rows], range(shape[2])[columns]
        window = tuple((span.start, span.stop) for span in spans)
        try:
            with opened_by_rasterio(path) as file:
                return file.read(window=window, out_shape=(shape[0], *map(len, spans)))
        except OSError as error:
            raise Unreadable(str(error)) from None

    colours = 3 if meanings[:3] == ["red", "green", "blue"] else 1
    alpha = meanings[colours:] == ["alpha"]
    if colours == 1 and shape[0] > 1 + alpha:
        colours = 0
    read = functools.partial(read_window, slice(None), slice(None))
    return Raster(shape, read, colours, alpha, 0, no_data, read_window)
