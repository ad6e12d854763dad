"""Finds the checkpoint to resume from, and notices when it belongs to another run."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Iterator, Mapping

from swin.config import Config, Layer, Level, stored_values
from swin.config.keys import KEYS, Scope
from swin.engine.devices.base import CAPABILITIES, Device, Precision
from swin.engine.parallel import Layout
from swin.errors import DamagedFile, InputError, some_of
from swin.formats.checkpoint import first_non_finite, read_resumable
from swin.formats.files import without_secrets
from swin.model import SwinTransformer
from swin.run.folder import Progress, ResumePoint, RunFolder
from swin.run.resolve import user_model
from swin.run.resolve.fingerprints import differ
from swin.run.resolve.setup import Setup, can_run
from swin.version import __version__

log = logging.getLogger(__name__)

URL_KEYS = ("MODEL.PRETRAINED", "TRAIN.DISTILL.TEACHER")
_KEEP = "TRAIN.KEEP_CHECKPOINTS"


def find_checkpoint(cfg: Config, folder: RunFolder) -> ResumePoint | None:
    if cfg.model.resume:
        path = Path(cfg.model.resume).expanduser()
        if not path.is_file():
            raise InputError(f"--resume is {path}, which is not a file. Give a run's last.pth.")
        return ResumePoint(path, read_resumable(path))
    if folder.checkpoints() and not cfg.train.auto_resume:
        raise InputError(
            f"{folder.path} holds a run already, and TRAIN.AUTO_RESUME is False. "
            f"Pass --resume {folder.last} to resume, or another --tag to restart."
        )
    return folder.newest()


def stored_layers(cfg: Config, device: Device, point: ResumePoint) -> Iterator[Layer]:
    """Yield the config overrides that keep the resumed checkpoint's settings, such as precision.

    Defaults and bundled configs change between releases, so a run begun by another release keeps
    its stored values, unless the user's files or flags set them. Within one release,
    `check_same_run` reports any difference.
    """
    run = point.checkpoint["run"]
    stored = _public_values(point.checkpoint)
    values = {}
    if run["first_version"] != __version__:
        kept = [key for key in KEYS if _is_our_choice(cfg, key)]
        values = {key: stored[key] for key in kept if stored[key] != cfg.values[key]}
    if changed := [f"{key} {value}" for key, value in values.items() if cfg.origin(key)]:
        log.info(
            f"This run began with swin {run['first_version']}, and keeps its {', '.join(changed)} "
            "although the shipped config differs. To change a key, pass it in --opts."
        )
    # Falling back to a lower default would delete checkpoints that the run was keeping.
    yield Layer.parse(str(point.path), Level.STORED, {**values, _KEEP: stored[_KEEP]})
    if not cfg.fixed_precision and run["device"] == device.name:
        # The default precision depends on the chip, which a run may outlast.
        precision = Precision(*stored["PRECISION"])
        if can_run(cfg, device, precision) and not device.emulates(precision):
            yield Layer(str(point.path), Level.RESOLVED, {"PRECISION": list(precision)})
        else:
            log.info(f"The run's PRECISION {precision} does not suit here; it takes the default.")


def _public_values(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's config values, without any credentials in their URLs."""
    values = stored_values(checkpoint)
    return {**values, **{key: without_secrets(values[key]) for key in URL_KEYS}}


def _is_our_choice(cfg: Config, key: str) -> bool:
    """Return whether swin chose this config key's value, so that a resume keeps the stored one.

    This is False for a value that the user set, or that only concerns this machine.
    """
    scope = KEYS[key].scope
    if Scope.FREE not in scope:
        return cfg.level(key) < Level.USER
    return cfg.level(key) == Level.SHIPPED and not scope & (Scope.LOCAL | Scope.ONE_RUN)


def check_complete(point: ResumePoint, model: SwinTransformer) -> None:
    """Raise DamagedFile if the checkpoint lacks a weight or optimizer state, or has inf or NaN."""
    stored = point.checkpoint
    optimizer = stored["backend"].get("optimizer", {})
    for name, parameter in {**model.state_dict(), **dict(model.named_parameters())}.items():
        value = stored["model"].get(name)
        lacking = None
        if getattr(value, "shape", None) != parameter.shape:
            lacking = f"{name} of shape {list(parameter.shape)}"
        elif parameter.requires_grad and not {name, "ipu_state"} & optimizer.keys():
            lacking = f"the optimizer's state for {name}"
        if lacking:
            raise DamagedFile(f"{point.path} is damaged: it lacks {lacking}. Use another copy.")
    if damaged := first_non_finite(stored["model"]):
        raise DamagedFile(f"{point.path}: {damaged} holds inf or NaN. Use an earlier checkpoint.")


def progress_with_best(
    point: ResumePoint, folder: RunFolder, metadata: Mapping[str, Any]
) -> Progress:
    """Return the resumed checkpoint's progress, with the best score taken from `best.pth`.

    `best.pth` can be newer than the checkpoint. The best score is reset if that file is lost, or if
    the validation images or metric differ from those in `metadata`, which describes this run.
    """
    progress = Progress.of(point.checkpoint)
    best = folder.read_best()
    if best:
        before, now = (stored_values(side)["TRAIN.BEST_METRIC"] for side in (best, metadata))
        if before == now and not _validates_on_other_images(best["run"], metadata["run"]):
            progress.take_best(Progress.of(best))
            return progress
        kept = folder.set_best_aside()
        log.info(f"The validation images or the metric changed, so the old best goes to {kept}.")
    elif progress.best_step:
        log.warning(f"{folder.best} is lost, so the next evaluation starts a new best.")
    progress.take_best(Progress())
    return progress


def check_same_run(setup: Setup, metadata: Mapping[str, Any], point: ResumePoint) -> None:
    """Raise InputError if this run's settings or data differ from the resumed checkpoint's.

    `metadata` describes this run. With an explicit `--resume`, some differences only log a warning.
    """
    stored = point.checkpoint
    path = point.path
    changed = _changed_keys(stored, metadata)
    fixed = [change for key, change in changed.items() if Scope.FIXED in KEYS[key].scope]
    allowed = [change for change in changed.values() if change not in fixed]
    fixed += _fixed_changes(stored, metadata, setup.layout)
    allowed += _allowed_changes(stored["run"], metadata["run"])
    if refused := fixed if setup.cfg.model.resume else fixed + allowed:
        remedy = f"resume under the new ones with --resume {path}"
        if fixed:
            remedy = f"start from its weights under another --tag with --pretrained {path}"
        listed = "".join(f"\n  - {change}" for change in refused)
        raise InputError(
            f"{path} belongs to a run that differs from this one:{listed}\n"
            f"You can restore the earlier settings, {remedy}, or restart under another --tag."
        )
    for change in allowed:
        log.warning(f"Resuming although {change}.")


def state_to_load(point: ResumePoint, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the model and training state to load from the resumed checkpoint `point`.

    The optimizer state is dropped if this run, which `metadata` describes, moves to or from an IPU.
    """
    state = {**point.checkpoint["backend"], "model": point.checkpoint["model"]}
    if _crosses_ipu(point.checkpoint["run"], metadata["run"]):
        del state["optimizer"]
    return state


def _changed_keys(stored: Mapping[str, Any], metadata: Mapping[str, Any]) -> dict[str, str]:
    """Return a message for each result-affecting config key that has changed on resume.

    `stored` is the resumed checkpoint, and `metadata` describes the present run.
    """
    before, now = _public_values(stored), _public_values(metadata)
    return {
        name: f"{name} was {before[name]!r} and is now {now[name]!r}"
        for name, key in KEYS.items()
        if Scope.FREE not in key.scope and before[name] != now[name]
    }


def _fixed_changes(
    stored: Mapping[str, Any], metadata: Mapping[str, Any], layout: Layout
) -> Iterator[str]:
    """Yield a message for each change of model, classes or global batch, which forbids a resume.

    `stored` is the resumed checkpoint, and `metadata` describes the present run.
    """
    models = stored["run"].get("model"), metadata["run"].get("model")
    if change := user_model.change_between(*models):
        yield change
    if stored["classes"] != metadata["classes"]:
        odd = sorted(set(stored["classes"]) ^ set(metadata["classes"]))
        yield f"the dataset's classes differ in {some_of(odd) if odd else 'their order'}"
    before = stored["run"]["global_batch"]
    if before != layout.global_batch:
        per_replica, left_over = divmod(before, layout.dp_size)
        size = max(size for size in range(1, layout.micro_batch + 1) if per_replica % size == 0)
        remedy = f"--batch-size {size} --accumulation-steps {per_replica // size} would restore it"
        if left_over:
            remedy = f"{layout.dp_size} replicas cannot share it evenly"
        yield f"the global batch was {before} and is now {layout.global_batch}; {remedy}"


def _allowed_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """Yield a message for each change of data, code or device that needs an explicit `--resume`.

    `before` and `now` are the `run` metadata of the checkpoint and of the present run.
    """
    is_same_split = all(before[part] == now[part] for part in ("data", "validation"))
    if before["data"] != now["data"]:
        yield "the training data has other images or labels"
    elif is_same_split and differ(before, now, "training_files"):
        yield "a training image has been edited"
    for name, default in (("loss", "the task's own"), ("transform", "none")):
        if before.get(name) != now.get(name):
            yield f"the {name} was {before.get(name, default)} and is now {now.get(name, default)}"
    # A transform is tried on the first training image, so another split changes its results.
    for name in ("loss", "model", "transform") if is_same_split else ("loss", "model"):
        if before.get(name) == now.get(name) and differ(before, now, name):
            yield f"`{name}` gives other results than it did, on the same input"
    if differ(before, now, "pretrained"):
        yield "it began from other pretrained weights than those that are given now"
    if before.get("teacher") != now.get("teacher"):
        yield "TRAIN.DISTILL.TEACHER gives another teacher than it had, or none"
    if _validates_on_other_images(before, now):
        yield (
            "other images are held out now: some may have trained it, which inflates its score"
            if now["held_out"]
            else "the validation data has other images or labels"
        )
    if _crosses_ipu(before, now):
        yield (
            f"it ran on the {before['device']}, and between the IPU and other devices only the "
            "weights carry over: the optimizer restarts"
        )


def _validates_on_other_images(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    return before["validation"] != now["validation"] or differ(before, now, "validation_files")


def _crosses_ipu(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    return len({CAPABILITIES[run["device"]].compiles_ahead for run in (before, now)}) > 1
