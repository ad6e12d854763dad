"""Joins the files in which Microsoft's Swin-MoE keeps each rank's experts."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Mapping

import torch
from torch import Tensor

from swin.errors import InputError
from swin.formats.files import read_file
from swin.formats.layouts import State

_PART = re.compile(r"(.+)\.(rank\d+|master)")
_EXPERTS = "._moe_layer.experts."
_LAST_BIAS = "batched_fc2_bias"


def first_part(path: Path) -> Path | None:
    """Return a file of the checkpoint that Microsoft's commands call `path`, if there is one."""
    parts = (Path(f"{path}.{ending}") for ending in ("rank0", "global"))
    return next((part for part in parts if part.is_file()), None)


def read_joined(path: Path) -> Any:
    """Read a weights file. If it is one rank's, return the whole that it and its siblings make."""
    named = _PART.fullmatch(path.name)
    if not named:
        return read_file(path)
    stem = named[1]
    numbers = (
        re.fullmatch(rf"{re.escape(stem)}\.rank(\d+)", p.name) for p in path.parent.iterdir()
    )
    ranks = 1 + max((int(found[1]) for found in numbers if found), default=0)
    content = read_file(path.with_name(f"{stem}.rank0"))
    parts = [_experts_in(content, path.with_name(f"{stem}.rank0"))]
    for rank in range(1, ranks):
        part = path.with_name(f"{stem}.rank{rank}")
        parts.append(_experts_in(read_file(part), part))
        if _shapes(parts[-1]) != _shapes(parts[0]):
            raise InputError(f"{part} has other experts than {stem}.rank0. Use one run's files.")
    state = dict(content["model"])
    if (master := path.with_name(f"{stem}.master")).is_file():
        state = {**_state_in(read_file(master), master), **state}
    for name in parts[0]:
        state[name] = _joined(name, [part[name] for part in parts], state, path.with_name(stem))
    return {**content, "model": state}


def _state_in(content: Any, path: Path) -> Mapping[str, Tensor]:
    if not (isinstance(content, Mapping) and isinstance(content.get("model"), Mapping)):
        raise InputError(f"{path} is named like a part of a Swin-MoE, but has no `model`.")
    return content["model"]


def _experts_in(content: Any, path: Path) -> State:
    return {name: value for name, value in _state_in(content, path).items() if _EXPERTS in name}


def _shapes(state: State) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in state.items()}


def _joined(name: str, parts: list[Tensor], state: Mapping[str, Tensor], path: Path) -> Tensor:
    """Join along the experts, and along each one's width where several ranks share it."""
    layer = name.partition(_EXPERTS)[0]
    experts = count_in(state, layer)
    if not experts:
        raise InputError(f"{path}.rank0 has no router for {layer}. Put {path}.master beside it.")
    sharing, left_over = divmod(len(parts) * len(parts[0]), experts)
    channels = state[f"{layer}{_EXPERTS}batched_fc1_w"].shape[-1]
    # Half of the files may look like all of them, but for the width of a rank's piece of this bias.
    bias = state.get(f"{layer}{_EXPERTS}{_LAST_BIAS}")
    lacks_pieces = bias is not None and bias.shape[-1] * sharing < channels
    if left_over or not sharing or lacks_pieces:
        raise InputError(
            f"{path}.rank0 to .rank{len(parts) - 1} do not make the {experts} experts of {layer}. "
            "Put the files of all ranks in that folder."
        )
    if name.endswith("bias"):
        whole = torch.cat([part.flatten(1) for part in parts]).reshape(experts, -1)
        return whole[:, :channels] if name.endswith(_LAST_BIAS) else whole
    return torch.cat(parts).reshape(experts, -1, channels)


def count_in(state: Mapping[str, Tensor], layer: str) -> int:
    """Return the number of experts that a layer's router scores, or 0 if it has no router."""
    router = f"{layer}._moe_layer.gates.0"
    if f"{router}.wg.weight" in state:
        return len(state[f"{router}.wg.weight"])
    return state[f"{router}.sim_matrix"].shape[1] if f"{router}.sim_matrix" in state else 0


def without_leftovers(state: State) -> State:
    """Drop what Tutel stores but does not learn: its count of experts, and a bias frozen at 0."""
    dense = [name for name in state if name.endswith("mlp.fc2.weight")]
    is_unbiased = bool(dense) and dense[0].replace("weight", "bias") not in state
    kept = {}
    for name, value in state.items():
        is_frozen = is_unbiased and name.endswith(_LAST_BIAS) and not value.any()
        if not (is_frozen or name.endswith("._num_global_experts")):
            is_bias = _EXPERTS in name and name.endswith("bias")  # once with a middle axis of 1
            kept[name] = value.flatten(1) if is_bias else value
    return kept
