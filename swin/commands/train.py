"""`swin train`. Every refusal comes before the first change to the run folder."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from yacs.config import CfgNode

from swin.builders import models
from swin.builders.backends import backend_for
from swin.builders.training import build_schedule, build_trainer, evaluation_epochs, steps_per_epoch
from swin.commands import summary
from swin.commands.probe import fit_head
from swin.config import dump
from swin.devices.base import Device
from swin.devices.opening import open_device
from swin.errors import Stopped
from swin.model import SwinTransformer
from swin.parallel.ranks import Ranks
from swin.resolve import resume
from swin.resolve.layout import build_layout
from swin.resolve.run import Start, TrainArgs, settle
from swin.resolve.setup import choose_precision
from swin.training.folder import RunFolder
from swin.training.logfile import LogFile
from swin.training.progress import Progress
from swin.utils import host
from swin.weights import checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    folder: Path
    best: Path  # exists once there has been an evaluation
    last: Path
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl


def train(cfg: CfgNode, request: TrainArgs) -> Run:
    """Raises `Stopped` after a signal."""
    ranks = Ranks.from_environment()
    device = _open_device(cfg, ranks, request.pipeline)
    folder = RunFolder(
        Path(cfg.OUTPUT).expanduser() / cfg.MODEL.NAME / cfg.TAG, cfg.TRAIN.KEEP_CHECKPOINTS
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(device.configured(cfg.TRAIN.DETERMINISTIC))
        log_file = stack.enter_context(LogFile().listening()) if ranks.is_main else None
        stack.enter_context(ranks.joined(device.collectives))
        ranks.broadcast(lambda: stack.enter_context(folder.locked()))
        start = settle(
            cfg,
            device,
            ranks,
            request,
            ranks.broadcast(lambda: resume.find_checkpoint(cfg, folder)),
        )
        signal = _train(start, folder, log_file)
        metrics = ranks.broadcast(folder.read_metrics)
    host.release_freed_memory()
    if signal:
        raise Stopped(signal)
    return Run(folder.path, folder.best, folder.last, metrics)


def _open_device(cfg: CfgNode, ranks: Ranks, pipeline: bool) -> Device:
    """With the checks that need not wait for the data. Weights may yet decide the architecture."""
    is_settled = not cfg.MODEL.PRETRAINED
    if is_settled and cfg.MODEL.DEVICE != "auto":
        build_layout(cfg, cfg.MODEL.DEVICE, ranks.world_size, pipeline)
    device = open_device(cfg.MODEL.DEVICE, ranks)
    if is_settled:
        build_layout(cfg, device.name, ranks.world_size, pipeline)
    choose_precision(cfg, device)
    return device


def _train(start: Start, folder: RunFolder, log_file: LogFile | None) -> int:
    """Returns the number of the signal that stopped it, or 0."""
    setup, data, request, cfg = start.setup, start.data, start.request, start.setup.cfg
    per_epoch = steps_per_epoch(data.train, setup.layout)
    schedule = build_schedule(cfg, setup.layout, per_epoch)
    ending = summary.Ending(
        cfg, folder, start.objective, schedule.steps, per_epoch * evaluation_epochs(cfg, data)
    )
    if start.point and not start.point.damaged:
        progress = Progress.of(start.point.checkpoint)
        if ending.leaves_nothing_to_do(progress, request.max_steps):
            if not setup.ranks.broadcast(lambda: folder.read_best() is not None):
                progress.take_best(Progress())
            log.info(ending.words(progress, trained=False))
            return 0

    torch.manual_seed(cfg.SEED)
    model = models.build_model(cfg, setup.device.name)
    facts = summary.opening(start, model, schedule)
    if start.pretrained:
        facts["pretrained"] = models.load_pretrained(model, data.train.classes, start.pretrained)
    if start.point:
        resume.check_complete(start.point, model)
    progress = setup.ranks.broadcast(lambda: _claim_folder(start, folder, model))
    if log_file:
        log_file.open(folder.log)
    log.info(summary.aligned({**facts, "run folder": str(folder.path)}))
    summary.warn_of_weak_data(start, ending.steps > ending.period)

    if cfg.TRAIN.PROBE != "none" and not start.point:
        fit_head(setup, model, data.train, request.loss)
        if cfg.TRAIN.PROBE == "only":
            progress.step = schedule.steps  # the fit stands for them all
    with contextlib.closing(backend_for(setup, model, start.objective)) as backend:
        if start.point:
            backend.load(resume.state_to_load(start.point, start.metadata))
        start.point = start.pretrained = None
        host.release_freed_memory()  # of those
        where = schedule, folder, progress, start.metadata
        signal = build_trainer(
            setup,
            data,
            backend,
            *where,
            max_steps=request.max_steps,
            profile=request.profile,
            callbacks=request.callbacks,
        ).run()
    log.info(ending.words(progress, signal))
    return signal


def _claim_folder(start: Start, folder: RunFolder, model: SwinTransformer) -> Progress:
    cfg, point = start.setup.cfg, start.point
    folder.tidy(point.damaged if point else ())
    folder.check_space(_checkpoint_bytes(cfg, model))
    if point and cfg.MODEL.RESUME:
        folder.take_over(point)
    elif point and not folder.last.exists():
        checkpoint.write(point.checkpoint, folder.last)
    folder.write_config(
        dump(start.metadata["config"]), dump(point.checkpoint["config"]) if point else None
    )
    return resume.progress_with_best(point, folder, start.metadata) if point else Progress()


def _checkpoint_bytes(cfg: CfgNode, model: SwinTransformer) -> int:
    slots = 1 if cfg.TRAIN.OPTIMIZER.NAME == "sgd" else 2
    if cfg.TRAIN.EMA_DECAY:
        slots += 1
    return sum(4 * p.numel() * (1 + slots if p.requires_grad else 1) for p in model.parameters())
