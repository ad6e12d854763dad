"""Resolves a training run into one frozen plan, after which nothing changes its config."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Sequence

from swin.config import Config, flatten, needs, nest
from swin.data.split import Split
from swin.data.transforms.augment import Augmentation, Transform
from swin.engine.devices.base import Device
from swin.engine.parallel import Layout
from swin.engine.parallel.ranks import Ranks
from swin.errors import InputError
from swin.formats import Weights, open_weights
from swin.formats.files import without_secrets
from swin.model import SwinTransformer
from swin.model.geometry import ceil_div
from swin.objectives.base import Objective
from swin.objectives.parts import Loss
from swin.run import build
from swin.run.folder import ResumePoint
from swin.run.loop import Callback
from swin.run.resolve import fingerprints, resume, user_model
from swin.run.resolve.data import Data, training_data
from swin.run.resolve.data_spec import data_path
from swin.run.resolve.fingerprints import check_ranks_agree
from swin.run.resolve.pixels import (
    check_transform,
    check_validation,
    with_pixel_format,
    with_whole_images,
)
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

    @property
    def epochs_per_evaluation(self) -> int:
        # An image costs a third as much to evaluate as to learn, so 0 adds at most a sixth.
        cheap = ceil_div(2 * self.objective.evaluation_cost(self.data.val), len(self.epoch))
        return self.setup.cfg.train.eval_freq or cheap or 1


def resolve_run(
    cfg: Config,
    device: Device,
    ranks: Ranks,
    args: TrainArgs,
    point: ResumePoint | None,
    opened: Weights | None = None,
) -> tuple[RunPlan, Weights | None]:
    """Return the plan, and apart from it any pretrained weights, so that they can be freed.

    `point` is the checkpoint to resume, and `opened` is MODEL.PRETRAINED if the caller opened it.
    """
    if ranks.is_main:
        _check_trackers(cfg)
    needs.check(*needs.features_of(cfg), *(f for f in args.features if f != needs.PIPELINE))
    if args.data is None:
        data_path(cfg)  # a mistyped path is refused before any weights are downloaded
    stored = point.checkpoint if point else None
    weights_name = cfg.model.pretrained if args.model is None else args.model.origin.weights
    teacher_name = cfg.train.distill.teacher
    cfg, pretrained = _merged(cfg, device, args, point, opened)
    cfg = _without_secrets(cfg)

    cfg, data = training_data(cfg, args.data, args.val_data, cfg.target_kind, stored, pretrained)
    cfg = with_pixel_format(cfg, data.train, stored)
    if cfg.data.folds and not data.train.classes:
        raise InputError(
            f"--folds (DATA.FOLDS) scores labels, and MODEL.TASK {cfg.model.task} reads none from "
            f"{data.train.source}. Leave it out."
        )
    has_val_labels = bool(data.val.classes)
    fits_probe = cfg.train.probe != "none" and bool(data.train.classes)
    teacher = open_teacher(teacher_name) if teacher_name else None
    if teacher and cfg.train.distill.weight == 1 and not point:
        _say_what_needs_labels(cfg, args.loss, bool(data.train.classes))
    if teacher and not data.train.classes:
        data = _with_teachers_classes(data, teacher)
        cfg = cfg.with_values({"MODEL.NUM_CLASSES": len(teacher.classes)}, teacher.name)

    classes = list(data.train.classes)
    objective = build.build_objective(cfg, classes, args.loss)
    epoch = objective.epoch_of(data.train)
    setup = resolve_setup(cfg, device, ranks, split=epoch, features=args.features)
    check_validation(cfg, data.val)
    run = {
        **data.identity,
        "images": [len(data.train), len(data.val)],
        "device": device.name,
        "global_batch": setup.layout.global_batch,
        "swin_version": __version__,
        "first_version": stored["run"]["first_version"] if stored else __version__,
    }
    augmentation = cfg.augmentation
    if args.transform is not None:
        check_transform(cfg, data.train, args.transform)
        augmentation = replace(augmentation, transform=args.transform)
        run["transform"] = getattr(args.transform, "__name__", type(args.transform).__name__)
    if args.loss is not None:
        run["loss"] = getattr(args.loss, "__name__", type(args.loss).__name__)
    if args.model is not None:
        user_model.check_trains(args.model, setup, objective)
        run["model"] = user_model.record_of(args.model)
    if teacher:
        objective = with_teacher(cfg, objective, teacher, has_val_labels)
        run["teacher"] = teacher.fingerprint()
    run["fingerprints"] = _code_fingerprints(args, setup, data.train, objective)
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
    plan = RunPlan(args, setup, data, objective, metadata, fits_probe, augmentation, epoch)
    return plan, pretrained


def _merged(
    cfg: Config, device: Device, args: TrainArgs, point: ResumePoint | None, opened: Weights | None
) -> tuple[Config, Weights | None]:
    """Merge the layers of the stored run and of the weights. Also return any weights to load."""
    stored = point.checkpoint if point else None
    cfg = with_whole_images(cfg, stored)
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


def _code_fingerprints(
    args: TrainArgs, setup: Setup, train: Split, objective: Objective
) -> dict[str, Any]:
    """Return a fingerprint of each piece of the user's code that the run calls."""
    cfg = setup.cfg
    results = {}
    if args.loss is not None and cfg.arch.has_linear_head:
        results["loss"] = fingerprints.of_loss(objective, train, setup.device.torch_device)
    if args.transform is not None and not train.store.is_synthetic:
        results["transform"] = fingerprints.of_transform(args.transform, train, cfg.preprocessing)
    if args.model is not None:
        results["model"] = fingerprints.of_model(args.model)
    return results


def _pretrained_checksum(name: str, opened: Weights | None, point: ResumePoint | None) -> Any:
    """Return the checksum of the weights `name`. If they are gone, return the stored checksum."""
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


def check_one_batch(train: Split, layout: Layout) -> None:
    """Refuse a training split that cannot fill one global batch."""
    if len(train) < layout.global_batch:
        size = max(1, min(layout.micro_batch, len(train) // layout.dp_size))
        raise InputError(
            f"{train.source} has {len(train):,} training images, fewer than one global batch of "
            f"{layout.describe_batch()}. Try --batch-size {size} --accumulation-steps 1."
        )


def _check_trackers(cfg: Config) -> None:
    if absent := [name for name in cfg.trackers if not importlib.util.find_spec(name)]:
        raise InputError(f"TRACKERS needs more packages: pip install {' '.join(absent)}")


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


def _say_what_needs_labels(cfg: Config, loss: Loss | None, has_labels: bool) -> None:
    """Name the settings that do nothing in a run that learns from its teacher alone."""
    if cfg.train.probe != "none" and not has_labels:
        log.info("The head is not fitted first (TRAIN.PROBE), as the images have no labels.")
    balance = cfg.train.balance
    unused = {
        "`loss`": loss is not None,
        f"TRAIN.BALANCE {balance}": balance == "loss" or (balance == "sampler" and not has_labels),
    }
    for name, is_unused in unused.items():
        if is_unused:
            log.info(f"{name} has no effect on the updates, as TRAIN.DISTILL.WEIGHT is 1.")


def _with_teachers_classes(data: Data, teacher: OpenedTeacher) -> Data:
    if data.val.classes:
        val = data.val.matched_to(teacher.classes, f"the teacher {teacher.name}")
    else:
        log.info("No image has a label, so the scores compare the student with the teacher.")
        val = replace(data.val, classes=teacher.classes)
    return replace(data, train=replace(data.train, classes=teacher.classes), val=val)
