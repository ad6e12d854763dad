"""Resolves a training run into one frozen plan, after which nothing changes its config."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Callable, Dict, Sequence

from swin.config import Config, flatten, needs, nest
from swin.data.split import Split
from swin.data.transforms.augment import Augmentation, Transform
from swin.engine.devices.base import Device
from swin.engine.optim import Schedule
from swin.engine.parallel.ranks import Ranks
from swin.errors import InputError
from swin.formats import Weights, open_weights
from swin.formats.files import without_secrets
from swin.model import SwinTransformer
from swin.model.geometry import ceil_div
from swin.objectives.base import Objective
from swin.objectives.parts import Loss
from swin.run import build
from swin.run.folder import Progress, ResumePoint
from swin.run.resolve import fingerprints, pixels, resume, user_model
from swin.run.resolve.data import Data, training_data
from swin.run.resolve.data_spec import data_path
from swin.run.resolve.pretrained import (
    model_settings,
    open_pretrained,
    settings_of,
    with_weights_settings,
)
from swin.run.resolve.setup import Setup, resolve_setup
from swin.run.resolve.teacher import OpenedTeacher, open_teacher, with_teacher
from swin.version import __version__

log = logging.getLogger(__name__)

Callback = Callable[[Dict[str, Any]], object]


@dataclass(frozen=True)
class TrainArgs:
    """The arguments of `swin.train` that are not config keys."""

    data: Any = None  # a Dataset, in the place of DATA.DATA_PATH
    val_data: Any = None
    loss: Loss | None = None
    callbacks: Sequence[Callback] = ()
    max_steps: int | None = None
    pipeline: bool = False
    profile: bool = False
    model: SwinTransformer | None = None  # the user's changed Swin
    transform: Transform | None = None

    @property
    def features(self) -> list[needs.Feature]:
        """The features that these arguments turn on, whose needs the run must meet."""
        is_used = [
            (needs.PIPELINE, self.pipeline),
            (needs.USER_LOSS, self.loss is not None),
            (needs.USER_TRANSFORM, self.transform is not None),
            (needs.TRAINED_USER_MODEL, self.model is not None),
        ]
        return [feature for feature, used in is_used if used]


@dataclass(frozen=True)
class RunPlan:
    """Everything that is decided about a run before its first update."""

    args: TrainArgs
    setup: Setup
    data: Data
    objective: Objective
    metadata: dict[str, Any]  # what every checkpoint of the run says about it
    fits_probe: bool
    augmentation: Augmentation
    epoch: Split  # the training split, with a large image once for each of its crops

    @property
    def steps_per_epoch(self) -> int:
        return len(self.epoch) // self.setup.layout.global_batch

    @cached_property
    def schedule(self) -> Schedule:
        return build.build_schedule(self.setup.cfg, self.setup.layout, self.steps_per_epoch)

    @property
    def last_step(self) -> int:
        """The step at which training stops: the schedule's end, or `max_steps` if lower."""
        return min(self.schedule.steps, self.args.max_steps or self.schedule.steps)

    @cached_property
    def steps_per_evaluation(self) -> int:
        # An image costs a third as much to evaluate as to learn, so 0 adds at most a sixth.
        cheap = ceil_div(2 * self.objective.evaluation_cost(self.data.val), len(self.epoch))
        return self.steps_per_epoch * (self.setup.cfg.train.eval_freq or cheap or 1)

    def awaits_evaluation(self, progress: Progress) -> bool:
        """Return whether validation is due, as it is periodically and after the last step."""
        period = self.steps_per_evaluation
        is_over = progress.evaluated_step < self.schedule.steps <= progress.step
        return is_over or progress.evaluated_step // period < progress.step // period

    def is_out_of_patience(self, progress: Progress) -> bool:
        """Return whether TRAIN.PATIENCE evaluations have passed without a new best."""
        period = self.steps_per_evaluation
        without_gain = progress.evaluated_step // period - progress.best_step // period
        return bool(progress.best_step) and 0 < self.setup.cfg.train.patience <= without_gain


def resolve_run(
    cfg: Config,
    device: Device,
    ranks: Ranks,
    args: TrainArgs,
    point: ResumePoint | None,
    opened: Weights | None = None,
) -> tuple[RunPlan, Weights | None]:
    """Read the data and finalize the config. Return the plan and any pretrained weights to load.

    `point` is the checkpoint to resume, and `opened` is MODEL.PRETRAINED if the caller opened it.
    The weights are not part of the plan, so that they can be freed after loading.
    """
    absent = [name for name in cfg.trackers if not importlib.util.find_spec(name)]
    if absent and ranks.is_main:
        raise InputError(f"TRACKERS needs more packages: pip install {' '.join(absent)}")
    needs.check(*needs.features_of(cfg), *(f for f in args.features if f != needs.PIPELINE))
    if args.data is None:
        data_path(cfg)  # a mistyped path is refused before any weights are downloaded
    stored = point.checkpoint if point else None
    # These URLs may have credentials, which the merged config no longer has.
    weights_name = cfg.model.pretrained if args.model is None else args.model.origin.weights
    teacher_name = cfg.train.distill.teacher
    cfg, pretrained = _merged(cfg, device, args, point, opened)
    cfg = _without_secrets(cfg)

    cfg, data = training_data(cfg, args.data, args.val_data, cfg.target_kind, stored, pretrained)
    cfg = pixels.with_pixel_format(cfg, data.train, stored)
    has_labels, has_val_labels = bool(data.train.classes), bool(data.val.classes)
    if cfg.data.folds and not has_labels:
        raise InputError(
            f"--folds (DATA.FOLDS) scores labels, and MODEL.TASK {cfg.model.task} reads none from "
            f"{data.train.source}. Leave it out."
        )
    teacher = open_teacher(teacher_name) if teacher_name else None
    if teacher and not has_labels:
        data = _with_teachers_classes(data, teacher)
        cfg = cfg.with_values({"MODEL.NUM_CLASSES": len(teacher.classes)}, teacher.name)

    classes = list(data.train.classes)
    objective = build.build_objective(cfg, classes, args.loss)
    epoch = objective.epoch_of(data.train)
    setup = resolve_setup(cfg, device, ranks, split=epoch, features=args.features)
    pixels.check_readable(cfg, data.val)
    run = {
        **data.identity,
        "images": [len(data.train), len(data.val)],
        "device": device.name,
        "global_batch": setup.layout.global_batch,
        "swin_version": __version__,
        "first_version": stored["run"]["first_version"] if stored else __version__,
        **_check_users_code(args, setup, data.train, objective),
    }
    if teacher:
        objective = with_teacher(cfg, objective, teacher, has_val_labels)
        run["teacher"] = teacher.fingerprint()
    if ranks.is_main:  # The other ranks write no checkpoint, so they need not read the files.
        run["fingerprints"].update(
            training_files=fingerprints.of_files(data.train),
            validation_files=fingerprints.of_files(data.val),
            pretrained=_pretrained_checksum(weights_name, pretrained, point),
        )
    metadata = {"config": _config_to_store(setup), "classes": classes, "run": run}
    objective.fit_targets(data.train.labels)
    if point:
        resume.check_same_run(setup, metadata, point)
        objective.load(point.checkpoint.get("objective", {}))
    fits_probe = has_labels and cfg.train.probe != "none" and not point
    augmentation = replace(cfg.augmentation, transform=args.transform)
    plan = RunPlan(args, setup, data, objective, metadata, fits_probe, augmentation, epoch)
    return plan, pretrained


def _merged(
    cfg: Config, device: Device, args: TrainArgs, point: ResumePoint | None, opened: Weights | None
) -> tuple[Config, Weights | None]:
    """Merge in the settings of the resumed checkpoint, the pretrained weights or a user's model.

    Return the config, and the pretrained weights to load or None. `point` is the checkpoint to
    resume, and `opened` is MODEL.PRETRAINED if the caller opened it.
    """
    stored = point.checkpoint if point else None
    cfg = pixels.with_whole_images(cfg, stored)
    layers = list(resume.stored_layers(cfg, device, point)) if point else []
    if args.model is not None:
        cfg = _without_secrets(cfg)  # to compare with the name that the model has recorded
        return user_model.with_model_settings(cfg, args.model, stored, *layers), None
    if not cfg.model.pretrained:
        return cfg.with_layers(*layers), None
    if point:  # whose config has what the weights specified, so they need not be opened again
        settings = model_settings(flatten(point.checkpoint["config"]))
        return with_weights_settings(cfg, settings, str(point.path), *layers), None
    weights = opened or open_pretrained(cfg)
    return with_weights_settings(cfg, settings_of(weights), weights.name), weights


def _without_secrets(cfg: Config) -> Config:
    """Return the config as it may be logged and stored, with no credentials in its URLs."""
    public = {key: without_secrets(cfg.values[key]) for key in resume.URL_KEYS}
    return cfg.with_values({key: url for key, url in public.items() if url != cfg.values[key]})


def _check_users_code(
    args: TrainArgs, setup: Setup, train: Split, objective: Objective
) -> dict[str, Any]:
    """Test the user's transform, model and loss. Return their fingerprints for the checkpoint."""
    cfg = setup.cfg
    results: dict[str, Any] = {}
    record: dict[str, Any] = {"fingerprints": results}
    if (transform := args.transform) is not None:
        pixels.check_transform(cfg, train, transform)
        record["transform"] = getattr(transform, "__name__", type(transform).__name__)
        if not train.store.is_synthetic:
            results["transform"] = fingerprints.of_transform(transform, train, cfg.preprocessing)
    if args.model is not None:
        user_model.check_trains(args.model, setup, objective)
        record["model"] = user_model.record_of(args.model)
        results["model"] = fingerprints.of_model(args.model)
    if args.loss is not None:
        record["loss"] = getattr(args.loss, "__name__", type(args.loss).__name__)
        if cfg.arch.has_linear_head:
            results["loss"] = fingerprints.of_loss(objective, train, setup.device.torch_device)
    return record


def _pretrained_checksum(name: str, opened: Weights | None, point: ResumePoint | None) -> Any:
    """Return a checksum of the pretrained weights at `name`, to detect a change on resume.

    `opened` holds those weights if they are loaded already. If they are missing or need no new
    check, return the checksum in the resumed checkpoint `point`, or None without one.
    """
    stored = None
    if point:
        stored = point.checkpoint["run"].get("fingerprints", {}).get("pretrained")
        # The same hub name or plain URL means the same weights, so a resume needs no network.
        is_same = name == point.checkpoint["config"]["MODEL"]["PRETRAINED"]
        is_remote = not os.path.exists(os.path.expanduser(name))
        # After a run, the user's model names the run's last.pth as its origin.
        is_result = Path(os.path.realpath(name)).parent == point.path.resolve().parent
        if not stored or (is_same and is_remote) or is_result:
            return stored
    with contextlib.suppress(InputError):
        return fingerprints.of_weights(opened or open_weights(name))
    return stored


def check_plan(plan: RunPlan, pretrained: Weights | None) -> None:
    """Raise InputError if the ranks' plans differ, or the data is less than one global batch."""
    setup = plan.setup
    layout = setup.layout
    run = plan.metadata["run"]
    arguments = {
        "max_steps": plan.args.max_steps,
        "pipeline": plan.args.pipeline,
        "loss": run.get("loss"),
        "transform": run.get("transform"),
        "the global batch": run["global_batch"],
        "the precision": str(setup.precision),
    }
    contents = {
        "the training data": (run["data"], plan.metadata["classes"]),
        "the validation data": run["validation"],
        "the teacher": run.get("teacher"),
        "`model`": run.get("model"),
    }
    if layout.is_sharded:  # then only rank 0 has read them
        pretrained = None
    fingerprints.check_ranks_agree(setup.ranks, setup.cfg, pretrained, arguments, contents)
    if not plan.steps_per_epoch:
        size = max(1, min(layout.micro_batch, len(plan.epoch) // layout.dp_size))
        raise InputError(
            f"{plan.epoch.source} has {len(plan.epoch):,} training images, fewer than one global "
            f"batch of {layout.describe_batch()}. Try --batch-size {size} --accumulation-steps 1."
        )


def _config_to_store(setup: Setup) -> dict[str, Any]:
    """Return the config that repeats this run when it is passed as `--cfg`."""
    values = {
        **setup.cfg.values,
        "MODEL.DEVICE": setup.device.name,
        "MODEL.RESUME": "",
        "PRECISION": list(setup.precision),
        "DATA.NUM_WORKERS": setup.workers,
    }
    ignores_replicas = setup.cfg.is_argument("TRAIN.ACCUMULATION_STEPS")
    if ignores_replicas and not setup.device.capabilities.compiles_ahead:
        values["IPU.NUM_LOCALREPLICA"] = 1
    return nest(values)


def _with_teachers_classes(data: Data, teacher: OpenedTeacher) -> Data:
    if data.val.classes:
        val = data.val.matched_to(teacher.classes, f"the teacher {teacher.name}")
    else:
        log.info("No image has a label, so the scores compare the student with the teacher.")
        val = replace(data.val, classes=teacher.classes)
    return replace(data, train=replace(data.train, classes=teacher.classes), val=val)
