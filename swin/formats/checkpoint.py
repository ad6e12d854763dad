"""Read and write our checkpoint format, which docs/checkpoints.md describes."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any, Dict, Mapping

import torch

from swin.engine.parallel.ranks import outline
from swin.errors import DamagedFile, InputError
from swin.formats.files import read_file
from swin.utils import disk

Checkpoint = Dict[str, Any]

FORMAT_VERSION = 1

_USE_WEIGHTS = "To start from its weights, pass it as --pretrained."
_TYPES = {"model": dict, "config": dict, "classes": list, "step": int}
_FIRST_METRICS = {"classification": "top1", "multilabel": "map", "regression": "mae"}
_FOR_RESUMING: dict[str, set[str]] = {
    "config": {"MODEL", "TRAIN"},
    "run": {"device", "global_batch", "held_out", "data", "validation"},
    "progress": {"step", "evaluated_step", "best_step", "best_top1"},
    "backend": set(),
}


def is_checkpoint(content: Any) -> bool:
    return isinstance(content, Mapping) and "format_version" in content


def checked(content: Checkpoint, name: str | Path) -> Checkpoint:
    """Validate a loaded checkpoint's version and entries, and return it in the current layout.

    `name` is what error messages call the file.
    """
    version = content["format_version"]
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise InputError(
            f"{name} has format_version {version!r}; this release reads versions up to "
            f"{FORMAT_VERSION}. Upgrade swin."
        )
    for key, kind in _TYPES.items():
        if not isinstance(content.get(key), kind):
            raise DamagedFile(f"{name} is damaged: it lacks `{key}`", "Use another copy.")
    return upgrade(content)


def upgrade(checkpoint: Checkpoint) -> Checkpoint:
    """Return a checkpoint from any release of swin, converted to the current release's layout.

    Only this function knows about earlier releases, and it does not change its argument. A config
    key that a checkpoint lacks gets today's default, so when a default changes, set the old one
    here.
    """
    run = checkpoint.get("run")
    if not isinstance(run, dict) or "first_version" in run:
        return checkpoint
    config = copy.deepcopy(checkpoint["config"])
    version = run.get("swin_version", "0.1.0")
    upgraded = {**checkpoint, "config": config, "run": {**run, "first_version": version}}

    config.setdefault("DATA", {}).setdefault("COPIES", "keep")  # no earlier run looked for them
    config["DATA"].setdefault("ROUND_TO_8_BITS", True)  # nor measured a range or bands

    # Before 0.4.0, a segmenter did not blend its windows, and wrote masks of class indices.
    if config.get("MODEL", {}).get("TASK") == "segmentation":
        config["TEST"].update(BLEND=False, MASK_FILES="indices")

    # Before 0.4.0, only a key gave groups, a table beside folders divided nothing, and a labelled
    # test split validated where there was no other.
    config["DATA"]["GROUP_COLUMN"] = config["DATA"].get("GROUP_COLUMN") or "none"
    rules = {"follows_lists": False, "test_validates": not run.get("held_out")}
    upgraded["run"]["spec"] = {"rules": rules}

    # Before 0.3.0, and in any run begun then, AUG.CROP_RATIO was relative to the image's shape.
    is_relative = run.get("augmentation_rules") == 1 or version.startswith(("0.1.", "0.2."))
    size = config["DATA"].get("IMG_SIZE")
    if is_relative and isinstance(size, list) and config["AUG"]["CROP_RATIO"]:
        config["AUG"]["CROP_RATIO"] = [r * size[1] / size[0] for r in config["AUG"]["CROP_RATIO"]]

    # Before 0.3.0, the only score that a checkpoint kept was its run's best.
    progress = checkpoint.get("progress", {})
    if "scores" not in checkpoint and 0 < progress.get("best_step", 0) == checkpoint["step"]:
        usual = _FIRST_METRICS.get(config["MODEL"].get("TASK", "classification"), "loss")
        upgraded["scores"] = {config["TRAIN"].get("BEST_METRIC") or usual: progress["best_top1"]}

    # In 0.2.0, a sampled head did not record the last update that used each row.
    backend = checkpoint.get("backend", {})
    rows = backend.get("optimizer", {}).get("head.bias", {})
    if "steps" in rows and "last_update" not in rows:
        rows = {**rows, "last_update": torch.full_like(rows["steps"], backend["updates"])}
        upgraded["backend"] = {**backend, "optimizer": {**backend["optimizer"], "head.bias": rows}}
    return upgraded


def read(path: Path, is_ours: bool = False) -> Checkpoint:
    """Load and validate a training run's checkpoint, raising an InputError for any other file.

    `is_ours` marks a file in a run's own folder, which is trusted enough to unpickle on old torch.
    """
    content = read_file(path, is_ours)
    content = checked(content, path) if is_checkpoint(content) else {}
    if not all(isinstance(content.get(key), dict) for key in _FOR_RESUMING):
        raise InputError(
            f"{path} holds no training state of ours, so there is nothing to resume. {_USE_WEIGHTS}"
        )
    for section, keys in _FOR_RESUMING.items():
        if missing := keys - content[section].keys():
            reason = f"{path} is damaged: it lacks `{section}.{min(missing)}`"
            raise DamagedFile(reason, "Use another copy.")
    return content


def state_beside(path: Path) -> Path:
    """Return the path of the `.state` file that holds the training state of a `best.pth`."""
    return path.with_name(f"{path.name}.state")


def read_resumable(path: Path, is_ours: bool = False) -> Checkpoint:
    """Load a checkpoint with the optimizer state for resuming, from `<path>.state` if need be.

    `is_ours` marks a file in a run's own folder, which is trusted enough to unpickle on old torch.
    """
    content = read(path, is_ours)
    if content["backend"]:
        return content
    beside = state_beside(path)
    if beside.exists() and (full := read(beside, is_ours))["progress"] == content["progress"]:
        return full
    reason = f"{path} cannot be resumed without the {beside.name} that was written beside it"
    raise DamagedFile(reason, _USE_WEIGHTS)


def write(checkpoint: Checkpoint, path: Path) -> None:
    with disk.replacing(path) as file:
        torch.save({"format_version": FORMAT_VERSION, **checkpoint}, file)


def outlined(checkpoint: Checkpoint) -> Checkpoint:
    """Return a copy of the checkpoint with its model and optimizer tensors on the meta device."""
    heavy = [key for key in ("model", "backend") if key in checkpoint]
    return {**checkpoint, **{key: outline(checkpoint[key]) for key in heavy}}


def first_non_finite(state: Any, name: str = "") -> str | None:
    """Return the dotted name of the first tensor in `state` that holds inf or NaN, or None."""
    if isinstance(state, torch.Tensor):
        if state.is_meta or not (state.is_floating_point() and state.numel()):
            return None
        # The minimum and maximum reveal any inf or NaN, without allocating a mask.
        return None if torch.stack(state.float().aminmax()).isfinite().all() else name
    if isinstance(state, Mapping):
        for key, value in state.items():
            if found := first_non_finite(value, f"{name}.{key}" if name else str(key)):
                return found
    return None
