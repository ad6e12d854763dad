"""What the formats share: the `Format` record, renaming of tensors, and writing of files."""

from __future__ import annotations

import json
import logging
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Callable, Dict, Iterable, Iterator, Mapping, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor

from swin.data.transforms.preprocess import Preprocessing
from swin.errors import InputError, some_of
from swin.model import SwinTransformer
from swin.model.architecture import BLOCKS, SHIPPED, Architecture
from swin.objectives.base import Objective
from swin.utils.outputs import Outputs
from swin.utils.text import printable
from swin.version import __version__

log = logging.getLogger(__name__)

State = Dict[str, Tensor]
Settings = Dict[str, Any]  # config values by dotted key, such as DATA.IMG_SIZE
# Each pair is a part of our parameter name, and the same part in another library's name.
Renames = Sequence[Tuple[str, str]]

DOWNSAMPLE = r"layers\.(\d+)\.downsample\."
WEIGHTS_FILE = "model.safetensors"
_CLASSES_ON_A_CARD = 50


class Metadata(NamedTuple):
    """What was stored with a state dict. Each part is empty if the weights came without it."""

    name: str  # of the weights, as the user typed it
    config: Mapping[str, Any]  # the folder's config.json
    preprocessor: Mapping[str, Any]  # the folder's preprocessor_config.json
    training_file: Mapping[str, Any]  # the dict that holds the state dict as one of its entries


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
    # Returns None unless this library wrote the metadata.
    read_settings: Callable[[Metadata, State], Settings | None] = lambda metadata, state: None
    write: Callable[[Exported, Destination], None] | None = None
    # Returns the files that an export creates in this folder, or none if the path names a file.
    folder_files: Callable[[Path], Sequence[str]] = lambda path: ()


def needs_of(arch: Architecture) -> dict[str, str]:
    """Return the features of `arch` that some libraries lack, each with its wording for users."""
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
    """Yield each way in which a library treats this model's feature maps unlike us.

    `of_stage(arch, index)` returns what the library does differently in one stage, or None.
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


def square_window_difference(arch: Architecture, index: int) -> str | None:
    """Return how a library whose windows and shifts are always square differs in one stage."""
    stage = arch.stages[index]
    shifts_one_axis = stage.depth > 1 and any(stage.shift) and not all(stage.shift)
    if stage.window[0] != stage.window[1] or shifts_one_axis:
        return "it gives both axes the same window and shift, and we fit each axis separately"
    return unit_window_difference(arch, index)


def unit_window_difference(arch: Architecture, index: int) -> str | None:
    """Return a reason if Microsoft's formula for V2's position bias divides by zero in a stage."""
    if arch.version == 2 and 1 in arch.stages[index].window:
        return "its position bias is NaN, as the window shrinks to one token"
    return None


def version_of(state: Mapping[str, Tensor]) -> int:
    """Return 1 for the weights of a Swin V1, and 2 for those of a Swin V2."""
    return 2 if any(name.endswith("logit_scale") for name in state) else 1


def type_of(state: State) -> str:
    """Return the MODEL.TYPE of these weights."""
    if any(".spatial_mlp." in key for key in state):
        return "swin_mlp"
    if version_of(state) == 2:
        return "swinv2"
    return "swin_moe" if any(".cpb_mlp." in key for key in state) else "swin"


def section_of(state: State) -> str:
    """Return the config section that sizes this type of Swin, such as MODEL.SWINV2."""
    return BLOCKS[type_of(state)].section


def substituted(state: State, pattern: str, new: str | Callable[[re.Match[str]], str]) -> State:
    """Return the state dict with `re.sub(pattern, new, name)` applied to every name."""
    return {re.sub(pattern, new, name): value for name, value in state.items()}


def renamed(state: State, renames: Renames, back: bool = False) -> State:
    """Convert our parameter names to another library's, or the reverse if `back` is set.

    The renames apply in order, and each matches only at the start of a dotted part.
    """
    for ours, theirs in renames:
        old, new = (theirs, ours) if back else (ours, theirs)
        state = substituted(state, rf"(?<![^.]){re.escape(old)}", new)
    return state


def renumbered(state: State, pattern: str, prefix: str, times: float, plus: float) -> State:
    """Rename the tensors whose names begin with `pattern`, which captures a stage's number n.

    The matched text becomes `prefix.format(times * n + plus)`.
    """

    def new_prefix(match: re.Match[str]) -> str:
        return prefix.format(int(times * int(match.group(1)) + plus))

    return substituted(state, f"^{pattern}", new_prefix)


def prefixes(state: State, ending: str) -> list[str]:
    """Return the path of each module that has a tensor called `ending`, with its final dot."""
    return [name[: -len(ending)] for name in state if name.endswith(f".{ending}")]


def look_up(config: Any, key: str) -> Any:
    """Return the value at a dotted key of nested mappings, or None if it is absent."""
    for part in key.split("."):
        config = config.get(part) if isinstance(config, Mapping) else None
    return config


def without_none(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if value is not None}


@dataclass(frozen=True)
class History:
    """How a model was trained, for its model card. `data` and `scores` map titles to values."""

    name: str = "Swin Transformer"
    data: Mapping[str, Any] = field(default_factory=dict)
    scores: Mapping[str, str] = field(default_factory=dict)
    recipe: Mapping[str, Any] = field(default_factory=dict)  # the config keys that were set


@dataclass(frozen=True)
class Exported:
    """A model to export, with the metadata that is written beside its weights."""

    model: SwinTransformer
    classes: list[str]
    preprocessing: Preprocessing
    config: Mapping[str, Any]  # as plain values
    task: Mapping[str, Any]  # how to read the outputs: `problem_type`, `thresholds`, `mask_values`
    history: History
    objective: Objective | None = None  # if the graph is to hold all that `predict` does


@dataclass(frozen=True)
class Destination:
    """The file or folder that an export goes to, with the guard against overwriting."""

    path: Path
    format: Format
    outputs: Outputs

    @property
    def kind(self) -> str:
        return f"{self.format.name} export"

    def check(self) -> None:
        """Raise an InputError if the export may not write one of its files."""
        names = self.format.folder_files(self.path)
        inputs = [Path(name).resolve() for name in self.outputs.inputs]
        if names and self.path.resolve() in inputs:
            raise InputError(f"{self.path} is an input of this command. Give another path.")
        for path in [self.path / name for name in names] or [self.path]:
            self.outputs.check(path, self.kind)


def write_folder(
    state: State,
    source: Exported,
    out: Destination,
    *,
    json_files: Mapping[str, Any],
    pipeline_tag: str,
    usage: str,
    caveat: str | None = None,
) -> None:
    """Write a folder for the Hugging Face hub: the weights, JSON files by name, and a model card.

    `caveat` says how the library's preprocessing differs from ours. `usage` is code for the card.
    """
    library = out.format.library
    if source.preprocessing.pixel_range or source.preprocessing.bands:
        raise InputError(
            f"The preprocessing of {library} cannot apply DATA.PIXEL_RANGE or DATA.BANDS. "
            "Use --format onnx, whose metadata describes this model's input."
        )
    write_state_dict(state, out.path / WEIGHTS_FILE, out)
    for name, content in json_files.items():
        out.outputs.write_text(out.path / name, out.kind, json.dumps(content, indent=2))
    if caveat:
        log.warning(caveat)
    header = f"---\nlibrary_name: {library}\npipeline_tag: {pipeline_tag}\ntags: [swin]\n---\n\n"
    card = header + _model_card(source, usage, caveat)
    try:
        out.outputs.write_text(out.path / "README.md", out.kind, card)
    except InputError as error:  # such as a card that the user has edited
        log.info(f"No model card was written. {error}")


def write_state_dict(state: State, path: Path, out: Destination) -> None:
    """Write a state dict as safetensors if `path` ends that way, and otherwise as a pickle."""
    with out.outputs.open(path, out.kind) as file:
        if path.suffix == ".safetensors":
            from safetensors.torch import save

            file.write(save({k: v.contiguous() for k, v in state.items()}, {"format": "pt"}))
        else:
            torch.save(state, file)


def _model_card(source: Exported, usage: str, caveat: str | None) -> str:
    """Return the Markdown that describes an exported model's input, data, scores and recipe."""
    history, preprocessing = source.history, source.preprocessing
    inputs = {
        "Fitting": preprocessing.describe(),
        "Filter": preprocessing.evaluation_filter,
        "Mean": list(preprocessing.mean),
        "Standard deviation": list(preprocessing.std),
    }
    recipe = "\n".join(f"{key}: {json.dumps(value)}" for key, value in history.recipe.items())
    parts = [
        f"# {_escaped(history.name)}",
        f"Exported by swin {__version__}. Its {len(source.classes):,} outputs are "
        f"{_escaped(some_of(source.classes, _CLASSES_ON_A_CARD))}.",
        f"```python\n{usage}\n```",
        "## Input",
        _table(inputs),
        caveat,
        "## Data",
        _table(history.data) or "The weights do not record their data.",
        "## Scores",
        _table(history.scores) or "No evaluation of these very weights is recorded.",
    ]
    if history.scores:
        parts.append(
            "They are on the run's validation images, which may have chosen these weights. "
            "Any brackets hold 95% confidence intervals."
        )
    if recipe:
        parts += ["## Recipe", "The keys that differ from swin's defaults:", f"```\n{recipe}\n```"]
    return "\n\n".join(filter(None, parts)) + "\n"


def _table(rows: Mapping[str, Any]) -> str:
    lines = [f"| {title} | {_escaped(str(value))} |" for title, value in rows.items()]
    return "\n".join(["| | |", "|---|---|", *lines]) if lines else ""


def _escaped(text: str) -> str:
    """Escape text, so that Markdown shows it as it is, on one line."""
    return re.sub(r"[\\`*_\[\]<>|&~$#@]|:(?=/)", r"\\\g<0>", printable(text))
