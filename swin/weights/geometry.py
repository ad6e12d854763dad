"""Where another library would compute something else from the same weights."""

from __future__ import annotations

from typing import Iterator

from swin.spec.architecture import Architecture, Level

LIBRARIES = {
    "official": "Microsoft's model",
    "timm": "timm",
    "torchvision": "torchvision",
    "hf": "transformers",
}


def differences(arch: Architecture, layout: str) -> list[str]:
    """Empty when the library gives our logits."""
    found = list(_options(arch, layout))
    for index, level in enumerate(arch.levels):
        if problem := _windows(arch, level, index == len(arch.depths) - 1, layout):
            height, width = level.size
            found.append(
                f"stage {index} has a {height} x {width} map and a window of {arch.window_size}, "
                f"{problem}"
            )
    return found


def _options(arch: Architecture, layout: str) -> Iterator[str]:
    widths = [level.dim // level.heads for level in arch.levels]
    windows = [(arch.pretrained_window(n), level.window) for n, level in enumerate(arch.levels)]
    lacking = {
        "QK_SCALE": (
            arch.qk_scale is not None and any(arch.qk_scale != width**-0.5 for width in widths),
            ("timm", "torchvision", "hf"),
        ),
        "APE": (arch.ape, ("timm", "torchvision", "hf")),
        "PATCH_NORM False": (not arch.patch_norm, ("timm", "torchvision", "hf")),
        "QKV_BIAS False": (not arch.qkv_bias, ("torchvision",)),
        f"IN_CHANS {arch.in_chans}": (arch.in_chans != 3, ("torchvision",)),
        "PRETRAINED_WINDOW_SIZES": (
            any(before and (before, before) != now for before, now in windows),
            ("torchvision",),
        ),
    }
    for option, (is_used, layouts) in lacking.items():
        if is_used and layout in layouts:
            yield f"it has no option like {option}"
    if any(side % arch.patch_size for side in arch.img_size):
        yield "it rounds down the map of an image that the patch size does not divide"


def _windows(arch: Architecture, level: Level, is_last: bool, layout: str) -> str | None:
    shrunk, padded = level.window != (arch.window_size,) * 2, level.padded != level.size
    shifts = level.depth > 1 and any(level.shift)
    one_axis_only = level.window[0] != level.window[1] or (shifts and not all(level.shift))
    odd = not is_last and any(side % 2 for side in level.size)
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
    if layout != "torchvision" and arch.version == 2 and 1 in level.window:
        return "and its position network gives NaN there"
    return None
