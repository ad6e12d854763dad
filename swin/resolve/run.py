"""Settles a run: its data, config and objective, and the weights that it starts from."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Any, Sequence

from yacs.config import CfgNode

from swin.builders import models
from swin.builders.objectives import build_objective, targets_of
from swin.config import as_plain, origin_of, with_overrides
from swin.config.load import COMMAND_LINE
from swin.devices.base import Device
from swin.errors import InputError
from swin.objectives.base import Loss, Objective
from swin.parallel.ranks import Ranks
from swin.resolve import resume
from swin.resolve.data import Data, check_unseen, training_data
from swin.resolve.pixels import check_validation
from swin.resolve.setup import Origin, Setup, resolve
from swin.resolve.teacher import OpenedTeacher, build_distillation, open_teacher
from swin.training.folder import ResumePoint
from swin.training.trainer import Callback
from swin.version import __version__
from swin.weights.opened import Weights, open_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainArgs:
    """What is asked for that is no config key."""

    data: Any = None  # a Dataset, in the place of DATA.DATA_PATH
    val_data: Any = None
    loss: Loss | None = None
    callbacks: Sequence[Callback] = ()
    max_steps: int | None = None
    pipeline: bool = False
    profile: bool = False


@dataclass
class Start:
    request: TrainArgs
    setup: Setup
    data: Data
    objective: Objective
    metadata: dict[str, Any]  # what every checkpoint of the run says about it
    point: ResumePoint | None
    pretrained: Weights | None


def settle(
    cfg: CfgNode, device: Device, ranks: Ranks, request: TrainArgs, point: ResumePoint | None
) -> Start:
    stored = point.checkpoint if point else None
    if stored:
        cfg = resume.with_its_own_precision(resume.with_its_own_recipe(cfg, stored), device, stored)
    cfg = models.with_drop_type(cfg, device.name, stored)
    cfg, data = training_data(cfg, request.data, request.val_data, targets_of(cfg), stored)
    teacher = open_teacher(cfg.TRAIN.DISTILL.TEACHER) if cfg.TRAIN.DISTILL.TEACHER else None
    has_val_labels = bool(data.val.classes)
    if teacher and not data.train.classes:
        cfg, data = _with_teachers_classes(cfg, data, teacher)

    origin = pretrained = None
    if cfg.MODEL.PRETRAINED and point:
        origin = Origin(str(point.path), models.stored_settings(point.checkpoint["config"]))
    elif cfg.MODEL.PRETRAINED:
        pretrained = _open_pretrained(cfg)
        origin = Origin(pretrained.name, models.settings_of(pretrained))
        check_unseen(data.val, pretrained.checkpoint, pretrained.name)
    setup = resolve(cfg, device, ranks, origin=origin, split=data.train, pipeline=request.pipeline)
    check_validation(setup.cfg, data.val)

    classes = list(data.train.classes)
    objective = build_objective(setup.cfg, classes, request.loss)
    run = {
        **data.identity,
        "device": device.name,
        "global_batch": setup.layout.global_batch,
        "swin_version": __version__,
    }
    if request.loss is not None:
        run["loss"] = getattr(request.loss, "__name__", type(request.loss).__name__)
    if teacher:
        objective = build_distillation(setup.cfg, teacher, classes, request.loss, has_val_labels)
        run["teacher"] = teacher.fingerprint()
    metadata = {"config": as_plain(setup.as_config()), "classes": classes, "run": run}
    objective.study(data.train.labels)
    if point:
        resume.check_same_run(setup, metadata, point)
        objective.load(point.checkpoint.get("objective", {}))
    return Start(request, setup, data, objective, metadata, point, pretrained)


def _open_pretrained(cfg: CfgNode) -> Weights:
    try:
        return open_weights(cfg.MODEL.PRETRAINED)
    except InputError as error:
        if origin_of(cfg, "MODEL.PRETRAINED") == COMMAND_LINE:
            raise
        raise InputError(
            f"{error} To start from other weights, pass --pretrained with a file, a folder, or a "
            "hub name such as microsoft/swin-tiny-patch4-window7-224."
        ) from None


def _with_teachers_classes(
    cfg: CfgNode, data: Data, teacher: OpenedTeacher
) -> tuple[CfgNode, Data]:
    classes = teacher.classes
    if data.val.classes:
        val = data.val.matched_to(classes, f"the teacher {teacher.name}")
    else:
        log.info("No image has a label, so the scores compare the student with the teacher.")
        val = replace(data.val, classes=classes)
    data = replace(data, train=replace(data.train, classes=classes), val=val)
    return with_overrides(cfg, {"MODEL.NUM_CLASSES": len(classes)}, teacher.name), data
