"""Runs `swin train`. Every refusal comes before the first change to the run folder."""

from __future__ import annotations

import contextlib
import functools
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from yacs.config import CfgNode

from swin.builders import models
from swin.builders.backends import backend_for
from swin.builders.training import build_schedule, build_trainer
from swin.commands import summary
from swin.commands.plan import advising_on_memory
from swin.commands.probe import fit_head
from swin.config import dump
from swin.engine.devices import open_device
from swin.engine.devices.base import Device
from swin.engine.parallel.ranks import Ranks
from swin.errors import Stopped
from swin.formats import checkpoint
from swin.formats.fitting import head_rows
from swin.formats.opened import Weights, open_weights
from swin.model import SwinTransformer
from swin.model.borrowing import borrowed
from swin.resolve import resume
from swin.resolve.checkpoint import from_weights
from swin.resolve.data import Data
from swin.resolve.layout import build_layout
from swin.resolve.pretrained import load_pretrained, open_pretrained
from swin.resolve.run import RunPlan, TrainArgs, check_one_batch, check_same_plan, resolve_run
from swin.resolve.setup import choose_precision
from swin.training.folder import ResumePoint, RunFolder
from swin.training.logfile import LogFile
from swin.training.progress import Progress
from swin.utils import host

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """What `swin.train` returns: the paths and the metrics of a run."""

    folder: Path
    best: Path  # exists once there has been an evaluation
    last: Path
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl
    best_score: float | None = None  # of TRAIN.BEST_METRIC, once there has been an evaluation


def train(cfg: CfgNode, args: TrainArgs) -> Run:
    """Train or resume the run. After a signal, save and raise `Stopped`."""
    return train_keeping_data(cfg, args)[0]


def train_keeping_data(cfg: CfgNode, args: TrainArgs) -> tuple[Run, Data]:
    """Train as `train` does, and also return the splits that the run read."""
    ranks = Ranks.from_environment()
    device = _open_device(cfg, ranks, args)
    folder = RunFolder(
        Path(cfg.OUTPUT).expanduser() / cfg.MODEL.NAME / cfg.TAG, cfg.TRAIN.KEEP_CHECKPOINTS
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(device.configured(cfg.TRAIN.DETERMINISTIC))
        log_file = stack.enter_context(LogFile().listening()) if ranks.is_main else None
        stack.enter_context(ranks.joined(device.collectives))
        ranks.broadcast(lambda: stack.enter_context(folder.locked()))
        with borrowed(args.model):
            signal, progress, data = _train(cfg, device, ranks, args, folder, log_file)
        if args.model is not None and not signal:
            _load_result(args.model, folder, ranks)
        metrics = ranks.broadcast(folder.read_metrics)
    host.release_freed_memory()
    if signal:
        raise Stopped(signal)
    best_score = progress.best_score if progress.best_step else None
    return Run(folder.path, folder.best, folder.last, metrics, best_score), data


def _open_device(cfg: CfgNode, ranks: Ranks, args: TrainArgs) -> Device:
    """Open the device, first making the checks that need not wait for the data."""
    pipeline = args.pipeline
    # Weights or a user's model may yet decide the architecture.
    knows_shape = not cfg.MODEL.PRETRAINED and args.model is None
    if knows_shape and cfg.MODEL.DEVICE != "auto":
        build_layout(cfg, cfg.MODEL.DEVICE, ranks.world_size, pipeline)
    device = open_device(cfg.MODEL.DEVICE, ranks)
    if knows_shape:
        build_layout(cfg, device.name, ranks.world_size, pipeline)
    choose_precision(cfg, device)
    return device


def _train(
    cfg: CfgNode,
    device: Device,
    ranks: Ranks,
    args: TrainArgs,
    folder: RunFolder,
    log_file: LogFile | None,
) -> tuple[int, Progress, Data]:
    """Resolve the run and train it. Return any signal that stopped it or 0, and its state."""
    point, pretrained = _open_files(cfg, ranks, args, folder)
    plan, pretrained = ranks.each(
        functools.partial(resolve_run, cfg, device, ranks, args, point, pretrained)
    )
    check_same_plan(plan, pretrained)
    setup = plan.setup
    cfg = setup.cfg
    train_split = plan.data.train
    check_one_batch(plan.epoch, setup.layout)
    schedule = build_schedule(cfg, setup.layout, plan.steps_per_epoch)
    period = plan.steps_per_epoch * plan.epochs_per_evaluation
    ending = summary.Ending(cfg, folder, plan.objective, schedule.steps, period)
    if point and not point.damaged:
        progress = Progress.of(point.checkpoint)
        if ending.leaves_nothing_to_do(progress, args.max_steps):
            if not ranks.broadcast(lambda: folder.read_best() is not None):
                progress.take_best(Progress())
            log.info(ending.final_message(progress, trained=False))
            return 0, progress, plan.data

    torch.manual_seed(cfg.SEED)
    model = _model(plan)
    facts = summary.opening(plan, model, schedule)
    if pretrained:
        facts["pretrained"] = ranks.each(functools.partial(_start_from, pretrained, plan, model))
    if point:
        ranks.each(functools.partial(resume.check_complete, point, model))
        facts["resuming"] = f"{point.path}, after step {point.checkpoint['step']}"
    progress = ranks.broadcast(lambda: _claim_folder(plan, point, folder, model))
    if log_file:
        log_file.open(folder.log)
    log.info(summary.aligned({**facts, "run folder": str(folder.path)}))
    summary.warn_of_weak_data(plan, schedule.steps > period)

    if plan.fits_probe and not point:
        fit_head(setup, model, train_split, args.loss, is_own=args.model is not None)
        if cfg.TRAIN.PROBE == "only":
            progress.step = schedule.steps  # the fit stands for them all
    with contextlib.ExitStack() as stack:
        stack.enter_context(advising_on_memory(setup))
        backend = stack.enter_context(contextlib.closing(backend_for(setup, model, plan.objective)))
        if point:
            backend.load(resume.state_to_load(point, plan.metadata))
        point = pretrained = None  # each may hold gigabytes
        host.release_freed_memory()
        signal = build_trainer(
            setup,
            plan.epoch,
            plan.data.val,
            backend,
            schedule,
            folder,
            progress,
            plan.metadata,
            plan.augmentation,
            eval_epochs=plan.epochs_per_evaluation,
            max_steps=args.max_steps,
            profile=args.profile,
            callbacks=args.callbacks,
        ).run()
    log.info(ending.final_message(progress, signal))
    return signal, progress, plan.data


def _open_files(
    cfg: CfgNode, ranks: Ranks, args: TrainArgs, folder: RunFolder
) -> tuple[ResumePoint | None, Weights | None]:
    """Return the checkpoint to resume and, when sharding, any weights to start from.

    When sharding, only rank 0 gets their values, and the other ranks their shapes.
    """
    is_sharded = cfg.TRAIN.SHARD_SIZE not in (0, 1)

    def outlined(point: ResumePoint) -> ResumePoint:
        return point._replace(checkpoint=checkpoint.outlined(point.checkpoint))

    def pretrained() -> Weights | None:
        is_needed = is_sharded and cfg.MODEL.PRETRAINED and not point and args.model is None
        return open_pretrained(cfg) if is_needed else None

    find = functools.partial(resume.find_checkpoint, cfg, folder)
    point = ranks.broadcast(find, outlined if is_sharded else None)
    return point, ranks.broadcast(pretrained, Weights.outlined)


def _start_from(pretrained: Weights, plan: RunPlan, model: SwinTransformer) -> str:
    """Load the weights where this rank holds any, and return the summary's line on them."""
    if not plan.setup.holds_weights:
        return ""
    classes = plan.data.train.classes
    line = load_pretrained(model, classes, pretrained)
    plan.objective.adopt_rows(model.head, head_rows(pretrained, classes), pretrained.objective)
    return line


def _model(plan: RunPlan) -> SwinTransformer:
    setup = plan.setup
    model = plan.args.model
    if model is None:
        return models.model_for(setup)
    # Each rank has made its own, perhaps from another seed.
    model.load_state_dict(setup.ranks.broadcast(lambda: dict(model.state_dict())))
    names = zip(getattr(model, "classes", ()), plan.data.train.classes)
    is_trained = bool(model.origin.objective)  # though bare weights do not name their outputs
    kept = {n: n for n, (old, new) in enumerate(names) if is_trained or old == new != str(n)}
    plan.objective.adopt_rows(model.head, kept, model.origin.objective)
    return models.adapt_model(model, setup.cfg, setup.device.name)


def _load_result(model: SwinTransformer, folder: RunFolder, ranks: Ranks) -> None:
    """Leave the user's model as `load_model` gives the run's last checkpoint."""
    weights = ranks.broadcast(lambda: open_weights(str(folder.last)))
    from_weights(weights, None, (), model).standalone_model()


def _claim_folder(
    plan: RunPlan, point: ResumePoint | None, folder: RunFolder, model: SwinTransformer
) -> Progress:
    """Ready the run folder for this run, and return where the run stands."""
    cfg = plan.setup.cfg
    folder.tidy(point.damaged if point else ())
    folder.check_space(_checkpoint_bytes(cfg, model))
    if point and cfg.MODEL.RESUME:
        folder.take_over(point)
    elif point and not folder.last.exists():
        checkpoint.write(point.checkpoint, folder.last)
    folder.write_config(
        dump(plan.metadata["config"]), dump(point.checkpoint["config"]) if point else None
    )
    return resume.progress_with_best(point, folder, plan.metadata) if point else Progress()


def _checkpoint_bytes(cfg: CfgNode, model: SwinTransformer) -> int:
    slots = 1 if cfg.TRAIN.OPTIMIZER.NAME == "sgd" else 2
    if cfg.TRAIN.EMA_DECAY:
        slots += 1
    return sum(4 * p.numel() * (1 + slots if p.requires_grad else 1) for p in model.parameters())
