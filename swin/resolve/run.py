"""Resolves a training run into one frozen plan, after which nothing changes its config."""

from __future__ import annotations

import importlib.util
import logging
from dataclasses import dataclass, replace
from typing import Any, Sequence

from yacs.config import CfgNode

from swin.builders.objectives import build_objective, target_kind, training_target_kind
from swin.builders.pixels import build_augmentation, build_preprocessing
from swin.builders.setup import Setup
from swin.config import as_plain, with_overrides
from swin.data.audit.geometry import check_crop
from swin.data.split import Split
from swin.data.target_kind import TargetKind
from swin.data.transforms.augment import Augmentation
from swin.data.transforms.own import Transform
from swin.data.transforms.paired import with_enough_crops
from swin.engine.devices.base import Device
from swin.engine.parallel.layout import Layout
from swin.engine.parallel.ranks import Ranks
from swin.errors import InputError
from swin.formats.opened import Weights
from swin.model import SwinTransformer
from swin.model.geometry import ceil_div
from swin.objectives.base import Loss, Objective
from swin.resolve import own_model, resume
from swin.resolve.agreement import check_ranks_agree
from swin.resolve.data import Data, check_unseen, training_data
from swin.resolve.layout import sets_own_accumulation
from swin.resolve.migrations.augmentation import as_begun, augmentation_rules, with_stored_defaults
from swin.resolve.migrations.config import with_drop_type, with_stored_choices
from swin.resolve.migrations.objective import objective_state
from swin.resolve.pixels import check_transform, check_validation, with_whole_images
from swin.resolve.pretrained import (
    open_pretrained,
    settings_of,
    stored_settings,
    with_weights_settings,
)
from swin.resolve.setup import resolve
from swin.resolve.teacher import OpenedTeacher, open_teacher, with_teacher
from swin.training.folder import ResumePoint
from swin.training.trainer import Callback
from swin.version import __version__

log = logging.getLogger(__name__)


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
    model: SwinTransformer | None = None  # the user's own
    transform: Transform | None = None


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

    @property
    def epochs_per_evaluation(self) -> int:
        # An image costs a third as much to evaluate as to learn, so 0 adds at most a sixth.
        val = with_enough_crops(self.data.val, build_preprocessing(self.setup.cfg))
        passes = len(val) if val is self.data.val else 2 * len(val)  # as windows overlap
        cheap = ceil_div(2 * passes, len(self.epoch))
        return self.setup.cfg.TRAIN.EVAL_FREQ or cheap or 1


def resolve_run(
    cfg: CfgNode,
    device: Device,
    ranks: Ranks,
    args: TrainArgs,
    point: ResumePoint | None,
    opened: Weights | None = None,
) -> tuple[RunPlan, Weights | None]:
    """Return the plan, and apart from it any pretrained weights, so that they can be freed.

    The stored run, the data, the weights and the device complete the config, in that order.
    `opened` is MODEL.PRETRAINED, if the caller has opened it.
    """
    if ranks.is_main:
        _check_trackers(cfg)
    stored = point.checkpoint if point else None
    if stored:
        cfg = with_stored_choices(cfg, device, stored)
    cfg = with_drop_type(cfg, device.name, stored)
    cfg = with_whole_images(with_stored_defaults(cfg, stored), stored)

    cfg, data = training_data(cfg, args.data, args.val_data, training_target_kind(cfg), stored)
    teacher = open_teacher(cfg.TRAIN.DISTILL.TEACHER) if cfg.TRAIN.DISTILL.TEACHER else None
    if cfg.DATA.FOLDS and not data.train.classes:
        raise InputError(
            f"--folds (DATA.FOLDS) scores labels, and MODEL.TASK {cfg.MODEL.TASK} reads none from "
            f"{data.train.source}. Leave it out."
        )
    has_val_labels = bool(data.val.classes)
    fits_probe = cfg.TRAIN.PROBE != "none" and bool(data.train.classes)
    if teacher and cfg.TRAIN.DISTILL.WEIGHT == 1 and not point:
        _say_what_needs_labels(cfg, args.loss, bool(data.train.classes))
    if teacher and not data.train.classes:
        data = _with_teachers_classes(data, teacher)
        cfg = with_overrides(cfg, {"MODEL.NUM_CLASSES": len(teacher.classes)}, teacher.name)

    pretrained = None
    if args.model is not None:
        cfg = own_model.with_model_settings(cfg, args.model, stored)
    elif cfg.MODEL.PRETRAINED and point:
        settings = stored_settings(point.checkpoint["config"])
        cfg = with_weights_settings(cfg, settings, str(point.path))
    elif cfg.MODEL.PRETRAINED:
        pretrained = opened or open_pretrained(cfg)
        check_unseen(data.val, pretrained.checkpoint, pretrained.name)
        cfg = with_weights_settings(cfg, settings_of(pretrained), pretrained.name)

    epoch = with_enough_crops(data.train, build_preprocessing(cfg))
    setup = resolve(cfg, device, ranks, split=epoch, pipeline=args.pipeline)
    check_validation(setup.cfg, data.val)
    check_crop(data.train, build_preprocessing(setup.cfg))
    classes = list(data.train.classes)
    objective = checked_objective(setup.cfg, classes, args.loss)
    run = {
        **data.identity,
        "images": [len(data.train), len(data.val)],
        "device": device.name,
        "global_batch": setup.layout.global_batch,
        "swin_version": __version__,
        "augmentation_rules": augmentation_rules(stored),
    }
    augmentation = as_begun(build_augmentation(setup.cfg), setup.cfg, stored)
    if args.transform is not None:
        check_transform(setup.cfg, data.train, args.transform)
        augmentation = replace(augmentation, transform=args.transform)
        run["transform"] = getattr(args.transform, "__name__", type(args.transform).__name__)
    if args.loss is not None:
        run["loss"] = getattr(args.loss, "__name__", type(args.loss).__name__)
    if args.model is not None:
        own_model.check_trains(args.model, setup, objective)
        run["model"] = own_model.record_of(args.model)
    if teacher:
        objective = with_teacher(setup.cfg, objective, teacher, has_val_labels)
        run["teacher"] = teacher.fingerprint()
    metadata = {"config": as_plain(_config_to_store(setup)), "classes": classes, "run": run}
    objective.fit_targets(data.train.labels)
    if point:
        resume.check_same_run(setup, metadata, point)
        objective.load(objective_state(point.checkpoint))
    plan = RunPlan(args, setup, data, objective, metadata, fits_probe, augmentation, epoch)
    return plan, pretrained


def check_same_plan(plan: RunPlan, pretrained: Weights | None) -> None:
    """Refuse the run unless every rank has resolved the same one."""
    run = plan.metadata["run"]
    arguments = {
        "max_steps": plan.args.max_steps,
        "pipeline": plan.args.pipeline,
        "loss": run.get("loss"),
        "transform": run.get("transform"),
        "the global batch": run["global_batch"],
        "the precision": str(plan.setup.precision),
    }
    contents = {
        "the training data": (run["data"], plan.metadata["classes"]),
        "the validation data": run["validation"],
        "the teacher": run.get("teacher"),
        "`model`": run.get("model"),
    }
    if plan.setup.layout.is_sharded:  # then only rank 0 has read them
        pretrained = None
    check_ranks_agree(plan.setup.ranks, plan.setup.cfg, pretrained, arguments, contents)


def checked_objective(
    cfg: CfgNode, classes: Sequence[str] | None = None, loss: Loss | None = None
) -> Objective:
    """Build the training objective, refusing a loss or a TRAIN.BEST_METRIC that it cannot use."""
    refusal = "`loss` cannot be used, as {}. Leave one of them out."
    if loss is not None and target_kind(cfg) is TargetKind.NONE:
        raise InputError(refusal.format(f"MODEL.TASK {cfg.MODEL.TASK} has no targets"))
    if loss is not None and cfg.MODEL.HEAD.SAMPLED_CLASSES:
        raise InputError(refusal.format("MODEL.HEAD.SAMPLED_CLASSES gives only some logits"))
    if loss is not None and target_kind(cfg) is TargetKind.MASK and cfg.TRAIN.BALANCE == "loss":
        raise InputError(refusal.format("TRAIN.BALANCE loss weighs pixels, and it gives none"))
    objective = build_objective(cfg, classes, loss)
    if cfg.TRAIN.BEST_METRIC not in ("", *objective.metrics):
        raise InputError(
            f"TRAIN.BEST_METRIC is {cfg.TRAIN.BEST_METRIC!r}; for this task it must be one of "
            f"{', '.join(objective.metrics)}."
        )
    return objective


def check_one_batch(train: Split, layout: Layout) -> None:
    """Refuse a training split that cannot fill one global batch."""
    if len(train) < layout.global_batch:
        size = max(1, min(layout.micro_batch, len(train) // layout.dp_size))
        raise InputError(
            f"{train.source} has {len(train):,} training images, fewer than one global batch of "
            f"{layout.describe_batch()}. Try --batch-size {size} --accumulation-steps 1."
        )


def _check_trackers(cfg: CfgNode) -> None:
    if absent := [name for name in cfg.TRACKERS if not importlib.util.find_spec(name)]:
        raise InputError(f"TRACKERS needs more packages: pip install {' '.join(absent)}")


def _config_to_store(setup: Setup) -> CfgNode:
    """Return the config that repeats this run when it is passed as `--cfg`."""
    values = {
        "MODEL.DEVICE": setup.device.name,
        "MODEL.RESUME": "",
        "PRECISION": list(setup.precision),
        "DATA.NUM_WORKERS": setup.workers,
    }
    if sets_own_accumulation(setup.cfg) and not setup.device.capabilities.compiles_ahead:
        values["IPU.NUM_LOCALREPLICA"] = 1
    return with_overrides(setup.cfg, values, "this run")


def _say_what_needs_labels(cfg: CfgNode, loss: Loss | None, has_labels: bool) -> None:
    """Name the settings that do nothing in a run that learns from its teacher alone."""
    if cfg.TRAIN.PROBE != "none" and not has_labels:
        log.info("The head is not fitted first (TRAIN.PROBE), as the images have no labels.")
    balance = cfg.TRAIN.BALANCE
    unused = {
        "`loss`": loss is not None,
        f"TRAIN.BALANCE {balance}": balance == "loss" or (balance == "sampler" and not has_labels),
    }
    for name, is_unused in unused.items():
        if is_unused:
            log.warning(f"{name} has no effect on the updates, as TRAIN.DISTILL.WEIGHT is 1.")


def _with_teachers_classes(data: Data, teacher: OpenedTeacher) -> Data:
    if data.val.classes:
        val = data.val.matched_to(teacher.classes, f"the teacher {teacher.name}")
    else:
        log.info("No image has a label, so the scores compare the student with the teacher.")
        val = replace(data.val, classes=teacher.classes)
    return replace(data, train=replace(data.train, classes=teacher.classes), val=val)
