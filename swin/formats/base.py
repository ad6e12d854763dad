"""Shared code of the weight formats: their records, compatibility checks and tensor renaming."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable, Dict, Iterable, Iterator, Mapping, NamedTuple, Sequence, Tuple

from torch import Tensor

from swin.data.transforms.preprocess import Preprocessing
from swin.model import SwinTransformer
from swin.model.architecture import BLOCKS, SHIPPED, Architecture
from swin.objectives.base import Objective

State = Dict[str, Tensor]
Settings = Dict[str, Any]  # config values by dotted key, such as DATA.IMG_SIZE
# Each pair is a part of our parameter name, and the same part in another library's name.
Renames = Sequence[Tuple[str, str]]


class Exported(NamedTuple):
    """A model to export, with the metadata that is written beside its weights."""

    model: SwinTransformer
    preprocessing: Preprocessing
    config: Mapping[str, Any]  # as plain values
    task: Mapping[str, Any]  # how to read the outputs: `problem_type`, `thresholds`, `mask_values`
    objective: Objective | None = None  # if the graph is to hold all that `predict` does


class Folder(NamedTuple):
    """An export as a Hugging Face hub folder: weights, JSON files and text for the model card."""

    state: State
    json_files: Mapping[str, Any]  # by file name
    usage: str  # Python code that loads the folder
    pipeline_tag: str = "image-classification"
    caveat: str | None = None  # how the library's preprocessing differs from ours


@dataclass(frozen=True)
class Format:
    """How one library stores a Swin, and which models that library can run.

    In memory, weights always have Microsoft's parameter names, which `read` converts to.
    """

    name: str  # the value of --format
    library: str  # what messages call the library
    offers: frozenset[str]  # the features that the format can hold; see `needs_of`
    # Yields each reason why the library would compute other outputs at this model's sizes.
    differences: Callable[[Architecture], Iterable[str]] = lambda arch: ()
    matches: Callable[[State], bool] = lambda state: False
    read: Callable[[State], State] = dict
    # Returns what an export to this path holds: a folder, a dict to save, or a file's bytes.
    write: Callable[[Exported, Path], Folder | dict[str, Any] | bytes] | None = None


def needs_of(arch: Architecture) -> dict[str, str]:
    """Return the options of `arch` that some libraries lack, as {feature name: text for errors}.

    A format can store the model only if its `Format.offers` has all of these feature names.
    """
    scales = [(stage.dim // stage.heads) ** -0.5 for stage in arch.stages]
    windows = [(arch.pretrained_window(n), stage.window) for n, stage in enumerate(arch.stages)]
    other_scale = any(arch.qk_scale not in (None, scale) for scale in scales)
    other_windows = any(side and (side, side) != window for side, window in windows)
    shifts_more = arch.stages != replace(arch, always_shift=False).stages
    has_extra_norms = any(map(arch.has_extra_norm, range(max(arch.depths))))
    features = [
        ("custom_model", "a registered block", arch.block not in SHIPPED),
        ("spatial_mlp", "MODEL.TYPE swin_mlp", SHIPPED.get(arch.block) == "swin_mlp"),
        ("conv_stem", "MODEL.STEM conv", arch.stem == "conv"),
        ("extra_norms", "EXTRA_NORM_PERIOD", has_extra_norms),
        ("qk_scale", "QK_SCALE", other_scale),
        ("absolute_positions", "APE", arch.ape),
        ("no_patch_norm", "PATCH_NORM False", not arch.patch_norm),
        ("no_qkv_bias", "QKV_BIAS False", not arch.qkv_bias),
        ("any_channels", f"IN_CHANS {arch.in_chans}", arch.in_chans != 3),
        ("pretrained_windows", "PRETRAINED_WINDOW_SIZES", other_windows),
        ("always_shift", "MODEL.ALWAYS_SHIFT", shifts_more and not arch.head.per_pixel),
    ]
    return {name: wording for name, wording, is_used in features if is_used}


def size_differences(
    arch: Architecture, of_stage: Callable[[Architecture, int], str | None]
) -> Iterator[str]:
    """Yield a phrase for each way that another library's outputs differ at this model's sizes.

    `of_stage(arch, index)` returns a phrase for how the library differs in that stage, or None.
    """
    if any(side % arch.patch_size for side in arch.img_size):
        yield "it drops the edge of an image that the patch size does not divide, and we pad it"
    for index, stage in enumerate(arch.stages):
        if difference := of_stage(arch, index):
            height, width = stage.size
            yield (
                f"in stage {index}, with a {height} x {width} feature map and a window of "
                f"{arch.window_size}, {difference}"
            )


def merges_odd_map(arch: Architecture, index: int) -> bool:
    """Return whether the patch merging after stage `index` has to pad an odd height or width."""
    return index < len(arch.depths) - 1 and any(side % 2 for side in arch.stages[index].size)


def fixed_table_difference(arch: Architecture, index: int) -> str | None:
    """Return why another library would compute stage `index` unlike swin, or None if it agrees.

    This is for libraries whose attention windows are always square, and whose V1 position bias
    table cannot shrink when the feature map is smaller than the window.
    """
    if arch.version == 1 and arch.stages[index].window != (arch.window_size,) * 2:
        return "it cannot shrink its position table with the window"
    return square_window_difference(arch, index)


def square_window_difference(arch: Architecture, index: int) -> str | None:
    """Return why another library would compute stage `index` unlike swin, or None if it agrees.

    This is for libraries that use one attention window size and one shift for both axes.
    """
    stage = arch.stages[index]
    shifts_one_axis = stage.depth > 1 and any(stage.shift) and not all(stage.shift)
    if stage.window[0] != stage.window[1] or shifts_one_axis:
        return "it gives both axes the same window and shift, and we fit each axis separately"
    return unit_window_difference(arch, index)


def unit_window_difference(arch: Architecture, index: int) -> str | None:
    """Return a phrase for an error if stage `index` of a V2 has a window side of 1, or else None.

    Other libraries' formula for V2's position bias divides by zero for such an attention window.
    """
    if arch.version == 2 and 1 in arch.stages[index].window:
        return "its position bias is NaN, as the window shrinks to one token"
    return None


def shape_arguments(arch: Architecture) -> dict[str, Any]:
    """Return the keyword arguments, such as `depths`, common to timm's and transformers' Swin."""
    names = ("patch_size", "embed_dim", "depths", "num_heads", "window_size", "mlp_ratio")
    arguments = {name: getattr(arch, name) for name in (*names, "qkv_bias")}
    if arch.version == 2:
        stages = range(len(arch.depths))
        arguments["pretrained_window_sizes"] = [arch.pretrained_window(stage) for stage in stages]
    return arguments


def version_of(state: Mapping[str, Tensor]) -> int:
    """Return 1 for the weights of a Swin V1, and 2 for those of a Swin V2."""
    return 2 if any(name.endswith("logit_scale") for name in state) else 1


def type_of(state: State) -> str:
    """Infer MODEL.TYPE from a state dict's names: swin, swinv2, swin_mlp or swin_moe."""
    if any(".spatial_mlp." in key for key in state):
        return "swin_mlp"
    if version_of(state) == 2:
        return "swinv2"
    return "swin_moe" if any(".cpb_mlp." in key for key in state) else "swin"


def section_of(state: State) -> str:
    """Return the name of the config section for this state dict's model, such as MODEL.SWINV2."""
    return BLOCKS[type_of(state)].section


def count_stages(state: State) -> int:
    return len({name.split(".")[1] for name in state if name.startswith("layers.")})


def substituted(state: State, pattern: str, new: str | Callable[[re.Match[str]], str]) -> State:
    """Return the state dict with `re.sub(pattern, new, name)` applied to every name."""
    return {re.sub(pattern, new, name): value for name, value in state.items()}


def renamed(state: State, renames: Renames, back: bool = False) -> State:
    """Return the state dict with swin's names changed to another library's, or reversed if `back`.

    `renames` are (swin's text, the library's text) pairs. They apply in order, and each matches
    only at the start of a name or after a dot.
    """
    for ours, theirs in renames:
        old, new = (theirs, ours) if back else (ours, theirs)
        state = substituted(state, rf"(?<![^.]){re.escape(old)}", new)
    return state


def with_merges_moved(state: State, stages: int) -> State:
    """Return the state dict with each `layers.N.downsample` renamed to layer N + `stages`.

    timm puts patch merging at the start of a stage, and swin at the end of the previous stage.
    """
    pattern = r"^layers\.(\d+)(?=\.downsample\.)"
    return substituted(state, pattern, lambda match: f"layers.{int(match[1]) + stages}")


def prefixes(state: State, ending: str) -> list[str]:
    """Return what precedes `ending` in each tensor name that ends in it, including the dot.

    For the ending `qkv.bias`, one result is `layers.0.blocks.0.attn.`.
    """
    return [name[: -len(ending)] for name in state if name.endswith(f".{ending}")]


def look_up(config: Any, key: str) -> Any:
    """Return the value at a dotted key of nested mappings, or None if it is absent."""
    for part in key.split("."):
        config = config.get(part) if isinstance(config, Mapping) else None
    return config


def without_none(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if value is not None}
