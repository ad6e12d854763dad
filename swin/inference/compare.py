"""Runs `swin compare`, which reads run folders and changes nothing in them."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

from swin.config import stored_values
from swin.errors import InputError
from swin.formats import checkpoint
from swin.objectives import OBJECTIVES, objective_class
from swin.run.folder import Progress, RunFolder

_NAMES = ("OUTPUT", "TAG", "MODEL.NAME")  # which the folder's path says already
_NOT_SCORES = ("split", "step", "epoch", "images")
_ARGUMENTS = ("loss", "transform")  # of `swin.train`


def compare_runs(paths: Sequence[Path]) -> list[dict[str, Any]]:
    """Return a summary of each training run under `paths`, sorted by task, metric and best score.

    A summary has the best scores, the time, and the config values that differ between the runs.
    """
    runs = [_read(folder) for path in paths for folder in _runs_in(path)]
    runs.sort(key=lambda run: run.pop("rank"))
    first = runs[0]["keys"]
    differing = [key for key in first if any(run["keys"][key] != first[key] for run in runs)]
    return [{**run, "keys": {key: run["keys"][key] for key in differing}} for run in runs]


def _runs_in(path: Path) -> list[RunFolder]:
    """Return the training run in the folder `path`, or else the runs up to three levels below."""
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
    """Return a training run's summary for `swin compare`: best scores, steps, time and config.

    Its `rank` entry is a sort key, and `validation` is a fingerprint of the validation images.
    """
    stored = checkpoint.read(folder.checkpoints()[0], is_ours=True)
    progress = Progress.of(stored)
    lines = [line for line in folder.read_metrics() if line["split"] == "val"]
    best = next((line for line in lines if line["step"] == progress.best_step), {})
    keys = {name: value for name, value in stored_values(stored).items() if name not in _NAMES}
    scores = {k: v for k, v in best.items() if k not in _NOT_SCORES and not isinstance(v, dict)}
    task = keys["MODEL.TASK"]
    metrics = objective_class(task).metrics if task in OBJECTIVES else {}
    name = keys["TRAIN.BEST_METRIC"] or next(iter(metrics), "")
    sign = -1 if name not in metrics or metrics[name].higher_is_better else 1
    return {
        "rank": (not progress.best_step, task, name, sign * progress.best_score),
        "folder": str(folder.path),
        "scores": scores,
        "best_score": progress.best_score if progress.best_step else None,
        "best_step": progress.best_step or None,
        "steps": max([progress.step, *(line["step"] for line in lines)]),
        "seconds": folder.seconds(),
        "keys": {**keys, **{f"{name}=": stored["run"].get(name) for name in _ARGUMENTS}},
        "validation": stored["run"]["validation"],
    }
