"""Find where another library would compute different outputs from the same weights."""

from __future__ import annotations

from typing import Iterator

from swin.architecture.geometry import StageShape
from swin.architecture.shape import Architecture

LIBRARIES = {
    "official": "Microsoft's model",
    "timm": "timm",
    "torchvision": "torchvision",
    "hf": "transformers",
}


def differences(arch: Architecture, layout: str) -> list[str]:
    """List why the library of `layout` would not give our logits. It is empty if it would."""
    found = list(_unsupported_options(arch, layout))
    for index, stage in enumerate(arch.stages):
        if problem := _window_difference(arch, stage, index == len(arch.depths) - 1, layout):
            height, width = stage.size
            found.append(
                f"stage {index} has a {height} x {width} map and a window of {arch.window_size}, "
                f"{problem}"
            )
    return found


def _unsupported_options(arch: Architecture, layout: str) -> Iterator[str]:
    widths = [stage.dim // stage.heads for stage in arch.stages]
    windows = [(arch.pretrained_window(n), stage.window) for n, stage in enumerate(arch.stages)]
    uses = {}
    if layout in ("timm", "torchvision", "hf"):
        uses["QK_SCALE"] = any(arch.qk_scale not in (None, width**-0.5) for width in widths)
        uses["APE"] = arch.ape
        uses["PATCH_NORM False"] = not arch.patch_norm
    if layout == "torchvision":
        uses["QKV_BIAS False"] = not arch.qkv_bias
        uses[f"IN_CHANS {arch.in_chans}"] = arch.in_chans != 3
        uses["PRETRAINED_WINDOW_SIZES"] = any(old and (old, old) != new for old, new in windows)
    uses["a registered block"] = arch.custom_block is not None
    for option, is_used in uses.items():
        if is_used:
            yield f"it has no option like {option}"
    if any(side % arch.patch_size for side in arch.img_size):
        yield "it rounds down the map of an image that the patch size does not divide"


def _window_difference(
    arch: Architecture, stage: StageShape, is_last: bool, layout: str
) -> str | None:
    shrunk = stage.window != (arch.window_size,) * 2
    padded = stage.padded != stage.size
    shifts = stage.depth > 1 and any(stage.shift)
    one_axis_only = stage.window[0] != stage.window[1] or (shifts and not all(stage.shift))
    odd = not is_last and any(side % 2 for side in stage.size)
    if layout == "torchvision" and shrunk:
        return "and it pads the map where we shrink the window"
    if layout == "hf" and shrunk and arch.version == 1:
        return "and it cannot shrink its position table with the window"
    if layout in ("official", "hf") and one_axis_only:
        return "and it shrinks or shifts both axes alike"
    if layout == "official" and (padded or odd):
        return "and it cannot pad"
    if layout == "timm" and padded and shifts:
        return "and it rolls before it pads, where we pad first"
    if layout in ("timm", "hf") and odd:
        return "and it rounds the size of the next map down"
    if layout != "torchvision" and arch.version == 2 and 1 in stage.window:
        return "and its position network gives NaN there"
    return None
