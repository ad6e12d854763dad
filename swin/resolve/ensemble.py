"""Opens the checkpoints of an ensemble, and checks that their answers can be averaged."""

from __future__ import annotations

import copy
from typing import Any, Sequence

from swin.config.load import Opts
from swin.data.split import Split
from swin.errors import InputError, some_of
from swin.inference.averaging import Flips, flips_of
from swin.objectives import objective_class
from swin.resolve.checkpoint import LoadedCheckpoint, load_checkpoint


def load_members(checkpoints: Any, given: Any, opts: Opts, model: Any) -> list[LoadedCheckpoint]:
    """Open one checkpoint, or each of a list of them."""
    names = list(checkpoints) if isinstance(checkpoints, (list, tuple)) else [checkpoints]
    if not names:
        raise InputError("`checkpoint` is an empty list; give at least one.")
    models = [model, *(copy.deepcopy(model) for _ in names[1:])]  # as each holds its own weights
    return [load_checkpoint(name, given, opts, own) for name, own in zip(names, models)]


def check_members(members: Sequence[LoadedCheckpoint]) -> None:
    """Refuse models that differ in their task or classes. The classes' order may differ."""
    first, *others = members
    for other in others:
        pair = f"{first.weights.name} and {other.weights.name} cannot form an ensemble"
        tasks = first.cfg.MODEL.TASK, other.cfg.MODEL.TASK
        if tasks[0] != tasks[1]:
            raise InputError(f"{pair}: their MODEL.TASK is {tasks[0]} and {tasks[1]}.")
        _check_averages(first, "An ensemble")
        if objective_class(tasks[0]).head.per_pixel:
            raise InputError(f"{pair}: MODEL.TASK {tasks[0]} takes one checkpoint at a time.")
        if odd := sorted(set(first.class_names()) ^ set(other.class_names())):
            raise InputError(f"{pair}: only one has {some_of(odd)}. Classes are matched by name.")


def training_flips(members: Sequence[LoadedCheckpoint], tta: bool) -> list[Flips]:
    """Return the further views that each model is to see, which are none without `tta`."""
    if not tta:
        return [() for _ in members]
    _check_averages(members[0], "--tta")
    flips = [flips_of(m.cfg.AUG.HFLIP > 0, m.cfg.AUG.VFLIP > 0) for m in members]
    if not any(flips):
        raise InputError(
            f"--tta averages over the flips that training used, and {members[0].weights.name} has "
            "AUG.HFLIP 0 and AUG.VFLIP 0. Leave it out, or set one of them with --opts."
        )
    return flips


def _check_averages(member: LoadedCheckpoint, what: str) -> None:
    if not objective_class(member.cfg.MODEL.TASK).averages:
        raise InputError(
            f"{what} averages probabilities or numbers, and {member.weights.name} was trained for "
            f"MODEL.TASK {member.cfg.MODEL.TASK}, which has none to average."
        )


def check_held_out_by_all(members: Sequence[LoadedCheckpoint], split: Split) -> None:
    """Refuse to score an ensemble on one member's hold-out, if the others trained on it."""
    first, *others = ((member.weights.checkpoint or {}).get("run", {}) for member in members)
    if not (others and first.get("held_out")):
        return
    has_trained = any(
        run.get("data") == first["data"] and run["validation"] != first["validation"]
        for run in others
    )
    if has_trained and split.fingerprint() == first["validation"]:
        raise InputError(
            f"The images that {members[0].weights.name} held out trained other models of the "
            "ensemble. Pass --data-path with images that none has seen. For the folds of one "
            "cross-validation, `train --folds` prints the out-of-fold scores."
        )
