"""Convert state dicts between libraries' parameter names. We use Microsoft's, or `official`."""

from __future__ import annotations

import re
from typing import Callable, Dict, Mapping, Sequence, Tuple

import torch
from torch import Tensor

State = Dict[str, Tensor]
# Each pair is a part of our name and the same part of theirs.
Renames = Sequence[Tuple[str, str]]

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_BUFFERS = ("relative_position_index", "attn_mask", "relative_coords_table")
_PARTS = ("query", "key", "value")
_DOWNSAMPLE = r"layers\.(\d+)\.downsample\."

_TIMM: Renames = [("head.", "head.fc.")]
_TORCHVISION: Renames = [
    ("patch_embed.proj.", "features.0.0."),
    ("patch_embed.norm.", "features.0.2."),
    ("mlp.fc1.", "mlp.0."),
    ("mlp.fc2.", "mlp.3."),
]
_HF: Renames = [
    ("patch_embed.proj.", "embeddings.patch_embeddings.projection."),
    ("patch_embed.norm.", "embeddings.norm."),
    ("layers.", "encoder.layers."),
    ("norm1.", "layernorm_before."),
    ("norm2.", "layernorm_after."),
    ("attn.proj.", "attention.output.dense."),
    ("attn.cpb_mlp.", "attention.self.continuous_position_bias_mlp."),
    ("attn.", "attention.self."),
    ("mlp.fc1.", "intermediate.dense."),
    ("mlp.fc2.", "output.dense."),
    ("head.", "classifier."),
]
_MMLAB: Renames = [
    ("patch_embed.proj.", "patch_embed.projection."),
    ("attn.", "attn.w_msa."),
    ("mlp.fc1.", "ffn.layers.0.0."),
    ("mlp.fc2.", "ffn.layers.1."),
]
_SIMMIM: Renames = [("head.proj.", "decoder.0.")]
# Microsoft's SimMIM code has its own name for V2's bias MLP, which fine-tuning keeps.
_SIMMIM_V2: Renames = [("cpb_mlp.", "rpe_mlp.")]
# These pairs are transformers' names for V1 in memory and on disk.
_HF_IN_MEMORY: Renames = [
    *((f"attention.{part[0]}_proj.", f"attention.self.{part}.") for part in _PARTS),
    ("attention.o_proj.", "attention.output.dense."),
    ("attention.relative_position_bias.", "attention.self."),
]


def _substituted(state: State, pattern: str, new: str | Callable[[re.Match[str]], str]) -> State:
    """Apply `re.sub` to every name."""
    return {re.sub(pattern, new, name): value for name, value in state.items()}


def _renamed(state: State, renames: Renames, back: bool = False) -> State:
    """Apply the renames in order, matching whole dotted parts. `back` converts theirs to ours."""
    for ours, theirs in renames:
        old, new = (theirs, ours) if back else (ours, theirs)
        state = _substituted(state, rf"(?<![^.]){re.escape(old)}", new)
    return state


def _renumbered(state: State, pattern: str, prefix: str, times: float, plus: float) -> State:
    """Replace a leading `pattern`, which captures an index n, by `prefix` of `times * n + plus`."""

    def replace(found: re.Match[str]) -> str:
        return prefix.format(int(times * int(found.group(1)) + plus))

    return _substituted(state, f"^{pattern}", replace)


def version_of(state: Mapping[str, Tensor]) -> int:
    """Return 1 for the weights of a Swin V1, and 2 for those of a Swin V2."""
    return 2 if any(name.endswith("logit_scale") for name in state) else 1


def to_official(state: Mapping[str, Tensor]) -> tuple[State, str]:
    """Return the state under Microsoft's names, and the layout found. Unknown names are kept."""
    state = {_WRAPPERS.sub("", k): v for k, v in state.items() if not k.endswith(_BUFFERS)}
    state = _renamed(state, _SIMMIM_V2, back=True)
    if any(".w_msa." in name or name.startswith("backbone.patch_embed.") for name in state):
        return _from_mmlab(state), "mmlab"
    if any(name.endswith("mask_token") for name in state):
        state = _renamed(_substituted(state, r"^encoder\.", ""), _SIMMIM, back=True)
    if any(name.startswith("features.0.0.") for name in state):
        return _from_torchvision(state), "torchvision"
    if any("embeddings.patch_embeddings." in name for name in state):
        return _from_hf(state), "hf"
    merges = [name for name in state if ".downsample." in name]
    is_shifted = merges and not any(name.startswith("layers.0.") for name in merges)
    if is_shifted or "head.fc.weight" in state:
        offset = -1 if is_shifted else 0
        state = _renumbered(state, _DOWNSAMPLE, "layers.{}.downsample.", 1, offset)
        return _renamed(state, _TIMM, back=True), "timm"
    return state, "official"


def to_timm(state: State) -> State:
    return _renamed(_renumbered(state, _DOWNSAMPLE, "layers.{}.downsample.", 1, 1), _TIMM)


def _from_torchvision(state: State) -> State:
    state = _renamed(state, _TORCHVISION, back=True)
    state = _renumbered(state, r"features\.(\d*[13579])\.", "layers.{}.blocks.", 0.5, -0.5)
    state = _renumbered(state, r"features\.(\d*[02468])\.", "layers.{}.downsample.", 0.5, -1)
    if version_of(state) == 2:  # torchvision zeroes the keys' third of the bias on every call
        for attention in _prefixes(state, "qkv.bias"):
            q_bias, _, v_bias = state.pop(f"{attention}qkv.bias").chunk(3)
            state.update({f"{attention}q_bias": q_bias, f"{attention}v_bias": v_bias})
    return state


def to_torchvision(state: State) -> State:
    state = dict(state)
    for attention in _prefixes(state, "q_bias"):
        q_bias, v_bias = state.pop(f"{attention}q_bias"), state.pop(f"{attention}v_bias")
        state[f"{attention}qkv.bias"] = torch.cat([q_bias, torch.zeros_like(q_bias), v_bias])
    state = _renumbered(state, r"layers\.(\d+)\.blocks\.", "features.{}.", 2, 1)
    state = _renumbered(state, _DOWNSAMPLE, "features.{}.", 2, 2)
    return _renamed(state, _TORCHVISION)


def _from_mmlab(whole: State) -> State:
    """Convert a classifier of mmpretrain, or take the backbone out of a detector or segmenter."""
    prefix = "backbone." if any(name.startswith("backbone.") for name in whole) else ""
    state = {k[len(prefix) :]: v for k, v in whole.items() if k.startswith(prefix)}
    head = _renamed(whole, _TIMM, back=True)
    state.update({name: head[name] for name in ("head.weight", "head.bias") if name in head})
    is_unfolded = any(name.startswith("stages.") for name in state)  # else it is Microsoft's fork
    state = _substituted(_renamed(state, _MMLAB, back=True), r"^stages\.", "layers.")
    if not any(name.startswith("layers.0.downsample.") for name in state):  # V2 merges first
        state = _renumbered(state, _DOWNSAMPLE, "layers.{}.downsample.", 1, -1)

    # Each stage that feeds a neck has a norm of its own. The last stage's is our final one.
    stages = {name.split(".")[1] for name in state if name.startswith("layers.")}
    state = _substituted(state, rf"^norm{len(stages) - 1}\.", "norm.")
    state = {name: value for name, value in state.items() if not re.match(r"norm\d", name)}
    if positions := [v for k, v in state.items() if k == "absolute_pos_embed" and v.dim() == 4]:
        state["absolute_pos_embed"] = positions[0].flatten(2).transpose(1, 2)

    before_merging = ("reduction.",) if version_of(state) == 2 else ("reduction.", "norm.")
    for name, value in state.items():
        is_merged = name.partition(".downsample.")[2].startswith(before_merging)
        if is_unfolded and is_merged and value.shape[-1] % 4 == 0:
            # `nn.Unfold` orders by (channel, row, column), and we by (column, row, channel).
            state[name] = value.unflatten(-1, (-1, 2, 2)).transpose(-3, -1).flatten(-3)
    return state


def _from_hf(state: State) -> State:
    state = _substituted(state, r"^swin(v2)?\.", "")
    state = _renamed(_renamed(state, _HF_IN_MEMORY), _HF, back=True)
    state = _substituted(state, r"^layernorm\.", "norm.")
    state = _substituted(state, r"^embeddings\.(?=mask_token)", "")
    for kind in ("weight", "bias"):
        for attention in _prefixes(state, f"query.{kind}"):
            names = [f"{attention}{part}.{kind}" for part in _PARTS]
            if kind == "bias" and version_of(state) == 2 and names[2] in state:
                state[f"{attention}q_bias"] = state.pop(names[0])
                state[f"{attention}v_bias"] = state.pop(names[2])
            elif len({state[name].shape if name in state else None for name in names}) == 1:
                state[f"{attention}qkv.{kind}"] = torch.cat([state.pop(name) for name in names])
    return state


def to_hf(state: State) -> State:
    state = dict(state)
    for kind in ("weight", "bias"):
        for attention in _prefixes(state, f"qkv.{kind}"):
            for part, value in zip(_PARTS, state.pop(f"{attention}qkv.{kind}").chunk(3)):
                state[f"{attention}{part}.{kind}"] = value.clone()
    for attention in _prefixes(state, "q_bias"):
        state[f"{attention}query.bias"] = state.pop(f"{attention}q_bias")
        state[f"{attention}value.bias"] = state.pop(f"{attention}v_bias")
    prefix = "swinv2." if version_of(state) == 2 else "swin."
    state = _substituted(state, r"^norm\.", "layernorm.")
    return {
        name if name.startswith("classifier.") else prefix + name: value
        for name, value in _renamed(state, _HF).items()
    }


def _prefixes(state: State, ending: str) -> list[str]:
    """Return the prefix of each name that ends in `ending`."""
    return [name[: -len(ending)] for name in state if name.endswith(f".{ending}")]
