"""Our checkpoint format. docs/checkpoints.md describes it, and every release must open it."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Dict, Mapping

import torch

from swin.errors import DamagedFile, InputError
from swin.utils import disk
from swin.weights.files import read_file

Checkpoint = Dict[str, Any]

FORMAT_VERSION = 1

_KINDS = {"model": dict, "config": dict, "classes": list, "step": int}
_FOR_RESUMING: dict[str, set[str]] = {
    "config": {"MODEL", "TRAIN"},
    "run": {"device", "global_batch", "held_out", "data", "validation"},
    "progress": {"step", "evaluated_step", "best_step", "best_top1"},
    "backend": set(),
}


def is_checkpoint(content: Any) -> bool:
    return isinstance(content, Mapping) and "format_version" in content


def checked(content: Checkpoint, name: str | Path) -> Checkpoint:
    version = content["format_version"]
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise InputError(
            f"{name} has format_version {version!r}; this release reads versions up to "
            f"{FORMAT_VERSION}. Upgrade swin."
        )
    for key, kind in _KINDS.items():
        if not isinstance(content.get(key), kind):
            raise DamagedFile(f"{name} is damaged: it lacks `{key}`. Use another copy.")
    return content


def read(path: Path, is_ours: bool = False) -> Checkpoint:
    """One that a run wrote. `is_ours`: it lies in the run's own folder."""
    content = read_file(path, is_ours)
    if is_checkpoint(content):
        checked(content, path)
        if all(isinstance(content.get(key), dict) for key in _FOR_RESUMING):
            for section, keys in _FOR_RESUMING.items():
                if lacking := keys - content[section].keys():
                    raise DamagedFile(
                        f"{path} is damaged: it lacks `{section}.{min(lacking)}`. Use another copy."
                    )
            return content
    raise InputError(
        f"{path} holds no training state of ours, so there is nothing to resume. "
        "To start from its weights, pass it as --pretrained."
    )


def state_beside(path: Path) -> Path:
    return path.with_name(f"{path.name}.state")


def read_resumable(path: Path, is_ours: bool = False) -> Checkpoint:
    content, beside = read(path, is_ours), state_beside(path)
    if content["backend"]:
        return content
    if beside.exists() and (whole := read(beside, is_ours))["progress"] == content["progress"]:
        return whole
    raise DamagedFile(
        f"{path} cannot be resumed without the {beside.name} that was written beside it. "
        "To start from its weights, pass it as --pretrained."
    )


def write(checkpoint: Checkpoint, path: Path) -> None:
    with disk.replacing(path) as file:
        torch.save({"format_version": FORMAT_VERSION, **checkpoint}, file)


def first_non_finite(state: Any, name: str = "") -> str | None:
    """The name of a tensor, at any depth, that holds inf or NaN."""
    if isinstance(state, torch.Tensor):
        if not (state.is_floating_point() and state.numel()):
            return None
        # The extremes show any inf or NaN, and need no second tensor of this size.
        return None if torch.stack(state.float().aminmax()).isfinite().all() else name
    if isinstance(state, Mapping):
        for key, value in state.items():
            if found := first_non_finite(value, f"{name}.{key}" if name else str(key)):
                return found
    return None
