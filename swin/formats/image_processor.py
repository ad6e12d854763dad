"""Converts between our preprocessing and the preprocessor_config.json of transformers."""

from __future__ import annotations

import logging
import math
import re
from typing import Any, Mapping

from PIL import Image

from swin.data.transforms.preprocess import Preprocessing
from swin.errors import InputError

log = logging.getLogger(__name__)

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 5: "hamming"}
# Image processors resize to `size`, then crop to `crop_size`. They differ in whether a single
# number as `size` means a square or the shorter side.
_TO_A_SQUARE = ("", "ViT", "DeiT", "Beit", "Siglip", "Segformer")
_TO_A_SHORTER_SIDE = ("Bit", "CLIP", "MobileNetV1", "MobileNetV2")
_CONVNEXT_SQUASHES_FROM = 384


def read_settings(processor: Mapping[str, Any], image_size: Any, name: str) -> dict[str, Any]:
    """Return the swin config values that preprocess images as a transformers processor does.

    `processor` is its preprocessor_config.json. `image_size`, the model's input size, and `name`,
    the model's name, are used only for warnings and errors.
    """
    try:
        settings = {**_normalization(processor), **_resizing(processor, image_size, name)}
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        flaw = f"lacks {error}" if isinstance(error, KeyError) else f"is not valid ({error})"
        raise InputError(
            f"The preprocessor_config.json of {name} {flaw}. Save the processor again with "
            "save_pretrained, or delete the file to use ImageNet's preprocessing."
        ) from None
    return {**settings, "DATA.INTERPOLATION": _PILLOW_FILTERS.get(processor.get("resample", -1))}


def _normalization(processor: Mapping[str, Any]) -> dict[str, Any]:
    """Return DATA.MEAN and DATA.STD, rescaled from the processor's pixel range to [0, 1]."""
    normalizes = processor.get("do_normalize", True)
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    white = round(255 * factor, 6)
    settings = {}
    for key, theirs, neutral in (("DATA.MEAN", "image_mean", 0), ("DATA.STD", "image_std", 1)):
        values = processor.get(theirs) if normalizes else neutral
        if values is not None:
            values = values if isinstance(values, list) else [values]
            settings[key] = [value / white for value in values]
    return settings


def _resizing(processor: Mapping[str, Any], image_size: Any, name: str) -> dict[str, Any]:
    """Return the swin config values that match a transformers image processor's resize and crop.

    Logs a warning that names the model `name` if swin cannot reproduce them exactly, or if they do
    not give the model's input size, `image_size`.
    """

    def warn(difference: str) -> None:
        log.warning(f"Our pixels for {name} may differ from its image processor's: {difference}.")

    if processor.get("swin_resize") == "windows":  # only our exports have it
        return {"TEST.SLIDING_WINDOW": True, "DATA.ZOOM": processor["swin_zoom"]}
    if processor.get("swin_resize"):
        return {"DATA.RESIZE": processor["swin_resize"]}
    kind = processor.get("image_processor_type") or processor.get("feature_extractor_type") or ""
    family = re.sub("(ImageProcessor|FeatureExtractor).*", "", kind)
    if family not in (*_TO_A_SQUARE, *_TO_A_SHORTER_SIDE, "ConvNext"):
        warn(f"{kind} is taken to resize to `size` and crop to `crop_size`")
    crops = processor.get("do_center_crop") or family == "ConvNext"
    if not processor.get("do_resize", True):
        warn("it does not resize, and we resize each whole image to the model's size")
        return {"TEST.CROP": False}
    if not crops and "size" not in processor:
        return {"TEST.CROP": False}

    resized, squashes = _sides(processor["size"], family in _TO_A_SQUARE)
    final = resized
    if family == "ConvNext":
        squashes = resized[0] >= _CONVNEXT_SQUASHES_FROM
        if not squashes:
            side = int(resized[0] / (processor.get("crop_pct") or 0.875))
            resized = side, side
    elif crops:
        final, _ = _sides(processor["crop_size"], True)
    elif not squashes:
        warn("it keeps each image's shape, and we resize each whole image to the model's size")
        return {"TEST.CROP": False}
    if image_size and final != (expected := _sides(image_size, True)[0]):
        warn("it gives {} x {} pixels, and the model takes {} x {}".format(*final, *expected))
    if squashes and resized == final:
        return {"TEST.CROP": False}

    if final[0] > resized[0]:
        warn("it pads the image for its crop, and we enlarge it")
    # Adding 0.5 stops the later division by CROP_PCT from rounding down a pixel.
    fraction = min(1.0, max(final) / (max(resized) + 0.5))
    if squashes and tuple(int(side / fraction) for side in final) != resized:
        warn("it crops other fractions of the height and the width")
    return {
        "TEST.CROP": True,
        "TEST.CROP_PCT": fraction if squashes else min(1.0, min(final) / (resized[0] + 0.5)),
        "TEST.CROP_SQUASH": squashes,
        "TEST.CROP_ROUNDING": processor.get("swin_crop_rounding", "down"),  # from our exports
    }


def _sides(size: Any, number_is_square: bool) -> tuple[tuple[int, int], bool]:
    """Parse an image processor's `size` entry into ((height, width), is_exact).

    If not exact, the size is for the shorter side and the aspect ratio is kept. `number_is_square`
    says whether a bare number counts as exact.
    """
    if isinstance(size, list):
        height, width = size
        return (int(height), int(width)), True
    if not isinstance(size, Mapping):
        return (int(size), int(size)), number_is_square
    if size.get("shortest_edge"):
        return _sides(size["shortest_edge"], False)
    return (int(size["height"]), int(size["width"])), True


def config_of(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the preprocessor_config.json that describes this preprocessing to transformers.

    Its `swin_*` entries are read only by swin, when the export is loaded again.
    """
    height, width = preprocessing.size
    size = {"height": height, "width": width}
    preprocessor = {
        "image_processor_type": "BitImageProcessor",  # ViTImageProcessor cannot crop
        "size": size,
        "do_center_crop": preprocessing.crop_pct is not None,
        "crop_size": size,
        "do_convert_rgb": preprocessing.channels == 3,
        "resample": int(Image.Resampling[preprocessing.evaluation_filter.upper()]),
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }
    if preprocessing.crop_pct:
        resized = {name: math.floor(side / preprocessing.crop_pct) for name, side in size.items()}
        shorter = {"shortest_edge": min(resized.values())}
        preprocessor["size"] = resized if preprocessing.crop_squash else shorter
        preprocessor["swin_crop_rounding"] = preprocessing.crop_rounding
    if preprocessing.pads:
        preprocessor["swin_resize"] = preprocessing.resize
    if preprocessing.whole:
        preprocessor.update(swin_resize=preprocessing.whole, swin_zoom=preprocessing.zoom)
        # The pipeline needs a processor that can turn logits into masks.
        preprocessor["image_processor_type"] = "SegformerImageProcessor"
        preprocessor["do_resize"] = not preprocessing.slides
    return preprocessor


def caveat_of(preprocessing: Preprocessing) -> str | None:
    """Return a warning's text if transformers cannot reproduce this preprocessing, or else None."""
    height, width = preprocessing.size
    if preprocessing.whole in ("crop", "pad") or preprocessing.zoom != 1:
        return (
            f"This model's images are {preprocessing.describe()}, which transformers' image "
            "processor cannot express. Scale them yourself, and pass do_resize=False."
        )
    if preprocessing.pads:
        return (
            "transformers' image processors cannot express DATA.RESIZE pad, and would squash an "
            f"image. First pad it to the shape of {height} x {width} with the colour "
            f"{preprocessing.fill}, or use the timm format, which pads."
        )
    if preprocessing.resize == "crop" and height != width and not preprocessing.crop_squash:
        return (
            f"transformers' image processors cannot resize an image to cover {height} x {width}, "
            "so they crop or pad it otherwise. With TEST.CROP_SQUASH True or DATA.RESIZE squash, "
            "they can give our pixels."
        )
    return None
