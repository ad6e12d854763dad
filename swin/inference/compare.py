"""Runs `swin compare`, which reads run folders and changes nothing in them."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

from swin.config import stored_values
from swin.errors import InputError
from swin.formats import checkpoint
from swin.run.folder import Progress, RunFolder

_NAMES = ("OUTPUT", "TAG", "MODEL.NAME")  # which the folder's path says already
_ARGUMENTS = ("loss", "transform")  # of `swin.train`


def compare_runs(paths: Sequence[Path]) -> list[dict[str, Any]]:
    """Return each run's best scores and time, and its values of the keys that differ."""
    runs = [_read(folder) for path in paths for folder in _runs_in(path)]
    first = runs[0]["keys"]
    differing = [key for key in first if any(run["keys"][key] != first[key] for run in runs)]
    return [{**run, "keys": {key: run["keys"][key] for key in differing}} for run in runs]


def _runs_in(path: Path) -> list[RunFolder]:
    """Return the run at `path`, or else those that lie up to three levels beneath it."""
    if RunFolder(path).checkpoints():
        return [RunFolder(path)]
    configs = sorted(
        file for depth in (1, 2, 3) for file in path.glob("*/" * depth + "config.yaml")
    )
    folders = [RunFolder(config.parent) for config in configs]
    runs = [folder for folder in folders if folder.checkpoints()]
    runs = [run for run in runs if not RunFolder(run.path.parent).checkpoints()]  # not a backup
    if not runs:
        raise InputError(f"{path} holds no run with a checkpoint. Give OUTPUT/MODEL.NAME/TAG.")
    return runs


def _read(folder: RunFolder) -> dict[str, Any]:
    """Return what is shown of a run. `validation` is the fingerprint of the images it scored."""
    stored = checkpoint.read(folder.checkpoints()[0], is_ours=True)
    progress = Progress.of(stored)
    lines = [line for line in folder.read_metrics() if line["split"] == "val"]
    best = next((line for line in lines if line["step"] == progress.best_step), {})
    keys = {name: value for name, value in stored_values(stored).items() if name not in _NAMES}
    return {
        "folder": str(folder.path),
        "scores": {k: v for k, v in best.items() if k not in ("split", "step", "epoch", "images")},
        "best_score": progress.best_score if progress.best_step else None,
        "best_step": progress.best_step or None,
        "steps": progress.step,
        "seconds": folder.seconds(),
        "keys": {**keys, **{f"{name}=": stored["run"].get(name) for name in _ARGUMENTS}},
        "validation": stored["run"]["validation"],
    }
