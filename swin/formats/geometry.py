"""Find where another library would compute different outputs from the same weights."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator

from swin.model.architecture import SHIPPED, Architecture, BlockSpecMlp
from swin.model.geometry import StageShape, shift_for
from swin.utils import compat

LIBRARIES = {
    "official": "Microsoft's model",
    "timm": "timm",
    "torchvision": "torchvision",
    "hf": "transformers",
    "mmlab": "mmpretrain",
}


def differences(arch: Architecture, layout: str) -> list[str]:
    """List why the library of `layout` would not give our logits. It is empty if it would."""
    found = list(_unsupported_options(arch, layout))
    if arch.head.per_pixel:  # A dense backbone treats every map alike.
        return found
    for index, stage in enumerate(arch.stages):
        if problem := _window_difference(arch, index, layout):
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
    uses["EXTRA_NORM_PERIOD"] = layout != "mmlab" and any(
        map(arch.has_extra_norm, range(max(arch.depths)))
    )
    uses["MODEL.STEM conv"] = arch.stem == "conv"
    if arch.head.per_pixel:
        uses["MODEL.ALWAYS_SHIFT False"] = not arch.always_shift
        uses["a Swin V2 under UperNet"] = arch.version == 2
        uses["UperNet on fewer than three stages"] = len(arch.depths) < 3
    else:
        uses["MODEL.ALWAYS_SHIFT"] = arch.stages != replace(arch, always_shift=False).stages
    uses["a registered block"] = arch.block not in SHIPPED
    uses["MODEL.TYPE swin_mlp"] = arch.block is BlockSpecMlp and layout != "official"
    if layout == "official" and arch.experts and not arch.experts.eval_capacity:
        yield "it drops the tokens that overflow an expert, as MODEL.SWIN_MOE.EVAL_CAPACITY would"
    for option, is_used in uses.items():
        if is_used:
            yield f"it has no option like {option}"
    if any(side % arch.patch_size for side in arch.img_size) and not arch.head.per_pixel:
        yield "it rounds down the map of an image that the patch size does not divide"


def _window_difference(arch: Architecture, index: int, layout: str) -> str | None:
    stage = arch.stages[index]
    is_last = index == len(arch.depths) - 1
    shrunk = stage.window != (arch.window_size,) * 2
    padded = stage.padded != stage.size
    shifts = stage.depth > 1 and any(stage.shift)
    one_axis_only = stage.window[0] != stage.window[1] or (shifts and not all(stage.shift))
    odd = not is_last and any(side % 2 for side in stage.size)
    if layout == "torchvision" and shrunk:
        return "and it pads the map where we shrink the window"
    if layout in ("hf", "mmlab") and shrunk and arch.version == 1:
        return "and it cannot shrink its position table with the window"
    if layout in ("official", "hf", "mmlab") and one_axis_only:
        return "and it shrinks or shifts both axes alike"
    if layout == "official" and (padded or odd):
        return "and it cannot pad"
    if layout == "timm" and shifts and not _pads_whole_shifts(stage):
        return "and it rolls before it pads, where we pad first"
    if layout == "timm" and compat.timm_takes_odd_maps():
        return None
    if layout == "timm" and (odd or (padded and shifts)):
        return "and before version 1.0.31 it misjudges the size of an odd or padded map"
    if layout == "hf" and arch.version == 2 and _changes_if_rounded_down(arch, index):
        return "and it rounds that size down, which gives it another window or shift"
    if layout != "torchvision" and arch.version == 2 and 1 in stage.window:
        return "and its position network gives NaN there"
    return None


def _pads_whole_shifts(stage: StageShape) -> bool:
    """Return whether each axis lacks half a window or nothing, so timm's windows are ours."""
    return all(2 * (side % window) in (0, window) for side, window in zip(stage.size, stage.window))


def _changes_if_rounded_down(arch: Architecture, index: int) -> bool:
    stage = arch.stages[index]
    height, width = (side // arch.stride(index) for side in arch.img_size)
    window = min(height, arch.window_size), min(width, arch.window_size)
    return (window, shift_for((height, width), window)) != (stage.window, stage.shift)
