"""Translate one of transformers' image processors into the config keys that give its pixels."""

from __future__ import annotations

import logging
import re
from typing import Any, Mapping

from swin.errors import InputError

log = logging.getLogger(__name__)

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 5: "hamming"}
# These resize to `size`, then crop to `crop_size`. They differ in what a bare number means.
_TO_A_SQUARE = ("", "ViT", "DeiT", "Beit", "Siglip", "Segformer")
_TO_A_SHORTER_SIDE = ("Bit", "CLIP", "MobileNetV1", "MobileNetV2")
_CONVNEXT_SQUASHES_FROM = 384


def settings_of(processor: Mapping[str, Any], image_size: Any, name: str) -> dict[str, Any]:
    """Return the keys for a preprocessor_config.json, and warn of what they cannot express."""
    try:
        settings = {**_colours(processor), **_geometry(processor, image_size, name)}
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        flaw = f"lacks {error}" if isinstance(error, KeyError) else f"is not valid ({error})"
        raise InputError(
            f"The preprocessor_config.json of {name} {flaw}. Save the processor again with "
            "save_pretrained, or delete the file to use ImageNet's preprocessing."
        ) from None
    return {**settings, "DATA.INTERPOLATION": _PILLOW_FILTERS.get(processor.get("resample", -1))}


def _colours(processor: Mapping[str, Any]) -> dict[str, Any]:
    """Return the mean and the deviation for pixels from 0 to 1, whatever the processor's scale."""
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


def _geometry(processor: Mapping[str, Any], image_size: Any, name: str) -> dict[str, Any]:
    def warn(difference: str) -> None:
        log.warning(f"Our pixels for {name} may differ from its image processor's: {difference}.")

    if processor.get("swin_resize") == "windows":  # our export's own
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
    if image_size and final != (own := _sides(image_size, True)[0]):
        warn("it gives {} x {} pixels, and the model's config says {} x {}".format(*final, *own))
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
        "TEST.CROP_ROUNDING": processor.get("swin_crop_rounding", "down"),  # our export's own
    }


def _sides(size: Any, number_is_square: bool) -> tuple[tuple[int, int], bool]:
    """Return a height and a width, and whether they are exact rather than the shorter side's."""
    if isinstance(size, list):
        height, width = size
        return (int(height), int(width)), True
    if not isinstance(size, Mapping):
        return (int(size), int(size)), number_is_square
    if size.get("shortest_edge"):
        return _sides(size["shortest_edge"], False)
    return (int(size["height"]), int(size["width"])), True
