"""Microsoft's format, whose parameter names are also ours and Graphcore's.

Its Swin-MoE checkpoints have a file for each rank, with that rank's experts; we join them.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor

from swin.errors import InputError
from swin.formats import base
from swin.formats.base import Exported, Format, Renames, Settings, State
from swin.formats.files import read_file
from swin.model import SwinTransformer
from swin.model.architecture import Architecture
from swin.model.attention import WindowAttention
from swin.model.blocks.v2 import CosineAttention

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_BUFFERS = ("relative_position_index", "attn_mask", "relative_coords_table")
_SIMMIM: Renames = [("head.proj.", "decoder.0.")]
# Microsoft's SimMIM code has another name for V2's position bias MLP, which fine-tuning keeps.
_SIMMIM_V2: Renames = [("cpb_mlp.", "rpe_mlp.")]
_ROUTING = ("TOP_VALUE", "CAPACITY_FACTOR", "NORMALIZE_GATE", "USE_BPR")
_RANK_FILE = re.compile(r"(.+)\.(rank\d+|master)")
_EXPERTS = "._moe_layer.experts."
_LAST_BIAS = "batched_fc2_bias"


def unwrapped(state: Mapping[str, Tensor]) -> State:
    """Return the state dict without derived buffers or DDP, compile and SimMIM name prefixes."""
    state = {_WRAPPERS.sub("", k): v for k, v in state.items() if not k.endswith(_BUFFERS)}
    state = base.renamed(state, _SIMMIM_V2, back=True)
    if any(name.endswith("mask_token") for name in state):
        state = base.renamed(base.substituted(state, r"^encoder\.", ""), _SIMMIM, back=True)
    return state


def settings_from_shapes(state: State, name: str) -> Settings:
    """Return the architecture's config values, by dotted key, inferred from the tensors' shapes.

    Shapes do not show the image size, or the window size of a V2. `name` is for error messages.
    """
    blocks = [re.match(r"layers\.(\d+)\.blocks\.(\d+)\.", key) for key in state]
    indices = {(int(match[1]), int(match[2])) for match in blocks if match}
    blocks_in_stage = Counter(stage for stage, _ in indices)
    depths = [blocks_in_stage[stage] for stage in range(len(blocks_in_stage))]
    kind = base.type_of(state)
    try:
        stem, width, channels, patch = _stem(state)
        stacked = state.get("layers.0.blocks.0.mlp._moe_layer.experts.batched_fc1_w")
        hidden = len(state["layers.0.blocks.0.mlp.fc1.weight"] if stacked is None else stacked[0])
        heads, windows = zip(*(_heads_and_window(state, kind, n) for n in range(len(depths))))
    except (KeyError, ValueError, IndexError, ZeroDivisionError) as error:
        flaw = f"it lacks {error}" if isinstance(error, KeyError) else "its shapes are not a Swin's"
        raise InputError(
            f"{name} is not a Swin V1 or V2 in Microsoft's, timm's, torchvision's, "
            f"OpenMMLab's or Hugging Face's format: {flaw}."
        ) from None
    shape = {
        "PATCH_SIZE": patch,
        "IN_CHANS": channels,
        "EMBED_DIM": width,
        "DEPTHS": depths,
        "NUM_HEADS": list(heads),
        "MLP_RATIO": hidden / width,
        "QKV_BIAS": any(key.endswith(("qkv.bias", "q_bias")) for key in state),
        "APE": "absolute_pos_embed" in state,
        "PATCH_NORM": "patch_embed.norm.weight" in state,
    }
    if windows[0]:
        shape["WINDOW_SIZE"] = windows[0]
    if kind == "swin_mlp":
        del shape["QKV_BIAS"]
    if kind == "swin_moe":
        shape.update(_expert_settings(state, depths))
    normed = [int(match[2]) for match in blocks if match and ".norm3." in match.string]
    if kind == "swinv2" and normed:
        shape["EXTRA_NORM_PERIOD"] = min(normed) + 1
    settings = {f"{base.section_of(state)}.{key}": value for key, value in shape.items()}
    return {"MODEL.TYPE": kind, "MODEL.STEM": stem, **settings}


def _heads_and_window(state: State, kind: str, stage: int) -> tuple[int, int | None]:
    """Infer a stage's (attention heads, window size) from the state dict of MODEL.TYPE `kind`.

    The window size is None for swinv2 and swin_moe, whose tensor shapes do not depend on it.
    """
    block = f"layers.{stage}.blocks.0"
    if kind == "swin_mlp":
        rows, tokens, _ = state[f"{block}.spatial_mlp.weight"].shape
        return rows // tokens, math.isqrt(tokens)
    if kind == "swin_moe":
        return len(state[f"{block}.attn.cpb_mlp.2.weight"]), None
    if kind == "swinv2":
        return state[f"{block}.attn.logit_scale"].shape[0], None
    offsets, heads = state[f"{block}.attn.relative_position_bias_table"].shape
    return heads, (math.isqrt(offsets) + 1) // 2


def _stem(state: State) -> tuple[str, int, int, int]:
    """Return the kind of stem, the embedding width, the input channels and the patch size."""
    count = sum(bool(re.fullmatch(r"patch_embed\.convs\.\d+\.weight", key)) for key in state)
    if count:
        first, last = (state[f"patch_embed.convs.{index}.weight"] for index in (0, count - 1))
        return "conv", len(last), first.shape[1], 2**count
    width, channels, patch, _ = state["patch_embed.proj.weight"].shape
    return "patch", width, channels, patch


def _expert_settings(state: State, depths: list[int]) -> Settings:
    """Return a Swin-MoE's config values, such as NUM_EXPERTS, inferred from its state dict."""
    counts = [
        [_count_experts(state, f"layers.{stage}.blocks.{index}.mlp") for index in range(depth)]
        for stage, depth in enumerate(depths)
    ]
    settings = {
        "MOE_BLOCKS": [[n for n, count in enumerate(stage) if count] or [-1] for stage in counts],
        "NUM_EXPERTS": max(map(max, counts)),
        "MLP_FC2_BIAS": any(key.endswith(("fc2.bias", "fc2_bias")) for key in state),
    }
    if widths := [len(value) for key, value in state.items() if key.endswith(".sim_matrix")]:
        settings.update(COSINE_ROUTER=True, COSINE_ROUTER_DIM=widths[0])
    return settings


def read_settings(config: Mapping[str, Any], state: State) -> Settings:
    """Return the window, MoE routing and preprocessing settings in a checkpoint's saved config.

    `config` is from Microsoft's or Graphcore's trainer, and `state` tells the type of Swin. The
    result is by dotted config key, with None for a setting that `config` lacks.
    """
    model = ("WINDOW_SIZE", "QK_SCALE", "PRETRAINED_WINDOW_SIZES", *_ROUTING)
    data = ("IMG_SIZE", "RESIZE", "INTERPOLATION", "MEAN", "STD", "EXIF_ROTATE", "PIXEL_RANGE")
    keys = [f"{base.section_of(state)}.{key}" for key in model]
    keys += [f"DATA.{key}" for key in (*data, "BANDS")]
    keys += ["TEST.CROP", "TEST.CROP_PCT", "TEST.CROP_SQUASH", "TEST.CROP_ROUNDING"]
    return {key: base.look_up(config, key) for key in keys}


def read_joined(path: Path) -> Any:
    """Load a weights file. Given one rank's file of a Swin-MoE, merge the experts of all ranks."""
    named = _RANK_FILE.fullmatch(path.name)
    if not named:
        return read_file(path)
    stem = named[1]
    numbers = (
        re.fullmatch(rf"{re.escape(stem)}\.rank(\d+)", p.name) for p in path.parent.iterdir()
    )
    ranks = 1 + max((int(match[1]) for match in numbers if match), default=0)
    paths = [path.with_name(f"{stem}.rank{rank}") for rank in range(ranks)]
    content = read_file(paths[0])
    parts: list[State] = []
    for part in paths:
        stored = _state_in(read_file(part) if parts else content, part)
        parts.append({name: value for name, value in stored.items() if _EXPERTS in name})
        first, latest = ({k: v.shape for k, v in parts[n].items()} for n in (0, -1))
        if latest != first:
            raise InputError(f"{part} has other experts than {stem}.rank0. Use one run's files.")
    state = dict(content["model"])
    if (master := path.with_name(f"{stem}.master")).is_file():
        state = {**_state_in(read_file(master), master), **state}
    for name in parts[0]:
        state[name] = _joined(name, [part[name] for part in parts], state, path.with_name(stem))
    return {**content, "model": state}


def _state_in(content: Any, path: Path) -> Mapping[str, Tensor]:
    if not (isinstance(content, Mapping) and isinstance(content.get("model"), Mapping)):
        raise InputError(
            f"{path} is named like one rank's file of a Swin-MoE, but has no `model` entry. "
            "Rename it if it holds other weights."
        )
    return content["model"]


def _joined(name: str, parts: list[Tensor], state: Mapping[str, Tensor], path: Path) -> Tensor:
    """Concatenate the Swin-MoE expert tensor `name` from each rank's piece into [experts, ...].

    With more ranks than experts, each rank holds a slice of one expert. The router in `state` gives
    the number of experts. `path`, the files' name without `.rankN`, is for error messages.
    """
    layer = name.partition(_EXPERTS)[0]
    experts = _count_experts(state, layer)
    if not experts:
        raise InputError(f"{path}.rank0 has no router for {layer}. Put {path}.master beside it.")
    sharing, left_over = divmod(len(parts) * len(parts[0]), experts)
    channels = state[f"{layer}{_EXPERTS}batched_fc1_w"].shape[-1]
    # If half of the files are missing, only the width of each rank's slice of this bias shows it.
    bias = state.get(f"{layer}{_EXPERTS}{_LAST_BIAS}")
    lacks_pieces = bias is not None and bias.shape[-1] * sharing < channels
    if left_over or not sharing or lacks_pieces:
        raise InputError(
            f"{path}.rank0 to .rank{len(parts) - 1} do not make the {experts} experts of {layer}. "
            "Put the files of all ranks in that folder."
        )
    if name.endswith("bias"):
        joined = torch.cat([part.flatten(1) for part in parts]).reshape(experts, -1)
        return joined[:, :channels] if name.endswith(_LAST_BIAS) else joined
    return torch.cat(parts).reshape(experts, -1, channels)


def _count_experts(state: Mapping[str, Tensor], layer: str) -> int:
    """Return the number of experts that a layer's router scores, or 0 if it has no router."""
    router = f"{layer}._moe_layer.gates.0"
    if f"{router}.wg.weight" in state:
        return len(state[f"{router}.wg.weight"])
    return state[f"{router}.sim_matrix"].shape[1] if f"{router}.sim_matrix" in state else 0


def without_tutel_constants(state: State) -> State:
    """Return the state dict without the constants that Microsoft's MoE library, Tutel, saves.

    Those are the number of experts, and the experts' output bias if it is frozen at zero.
    """
    dense = [name for name in state if name.endswith("mlp.fc2.weight")]
    is_unbiased = bool(dense) and dense[0].replace("weight", "bias") not in state
    kept = {}
    for name, value in state.items():
        is_frozen = is_unbiased and name.endswith(_LAST_BIAS) and not value.any()
        if not (is_frozen or name.endswith("._num_global_experts")):
            # Old files store a bias as [experts, 1, width].
            is_bias = _EXPERTS in name and name.endswith("bias")
            kept[name] = value.flatten(1) if is_bias else value
    return kept


def _differences(arch: Architecture) -> Iterator[str]:
    if arch.experts and not arch.experts.eval_capacity:
        yield "it drops the tokens that overflow an expert, as MODEL.SWIN_MOE.EVAL_CAPACITY would"
    yield from base.size_differences(arch, _stage_difference)


def _stage_difference(arch: Architecture, index: int) -> str | None:
    stage = arch.stages[index]
    if stage.padded != stage.size or base.merges_odd_map(arch, index):
        return "it cannot pad the feature map"
    return base.square_window_difference(arch, index)


def derived_buffers(model: SwinTransformer) -> State:
    """Return the index, coordinate and mask buffers that Microsoft's model saves and ours omits."""
    buffers = {}
    for name, module in model.named_modules():
        if isinstance(module, WindowAttention):
            buffers[f"{name}.relative_position_index"] = module.relative_position_index
            if isinstance(module, CosineAttention):
                sides = (2 * side - 1 for side in module.windows.window)
                table = module.relative_coords_table.reshape(1, *sides, 2)
                buffers[f"{name}.relative_coords_table"] = table
            if module.windows.mask is not None:
                buffers[f"{name}_mask"] = module.windows.mask
    return buffers


def _write(source: Exported, path: Path) -> dict[str, Any]:
    model = source.model
    state = {**model.state_dict(), **derived_buffers(model)}
    if path.suffix == ".safetensors":
        return state
    return {"model": state, "config": source.config, "classes": model.classes, **source.task}


# The options of Microsoft's SwinTransformer and SwinTransformerV2
OPTIONS = frozenset({"absolute_positions", "any_channels", "pretrained_windows", "qk_scale"})
OPTIONS |= {"no_patch_norm", "no_qkv_bias"}
FORMAT = Format(
    name="official",
    library="Microsoft's model",
    offers=OPTIONS | {"spatial_mlp"},
    differences=_differences,
    matches=lambda state: True,
    write=_write,
)
