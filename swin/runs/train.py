"""`swin train`. Every refusal comes before the first change to the run folder."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Sequence

import torch
from yacs.config import CfgNode

from swin import disk, host
from swin.builders import models
from swin.builders.backends import backend_for
from swin.builders.data import Data, check_unseen, training_data
from swin.builders.layout import build_layout
from swin.builders.objectives import build_objective
from swin.builders.resolve import Origin, Setup, choose_precision, resolve
from swin.builders.training import build_schedule, build_trainer, steps_per_epoch
from swin.config import as_plain, dump
from swin.devices.base import Device
from swin.devices.opening import open_device
from swin.errors import Stopped
from swin.model import SwinTransformer
from swin.objectives.base import Loss
from swin.parallel.ranks import Ranks
from swin.runs import resume, summary
from swin.training.folder import ResumePoint, RunFolder
from swin.training.logfile import LogFile
from swin.training.progress import Progress
from swin.training.trainer import Callback
from swin.version import __version__
from swin.weights.opened import Weights, open_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """What is asked for that is no config key."""

    data: Any = None  # a Dataset, in the place of DATA.DATA_PATH
    val_data: Any = None
    loss: Loss | None = None
    callbacks: Sequence[Callback] = ()
    max_steps: int | None = None
    pipeline: bool = False
    profile: bool = False


@dataclass(frozen=True)
class Run:
    folder: Path
    best: Path  # exists once there has been an evaluation
    last: Path
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl


def train(cfg: CfgNode, request: Request) -> Run:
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
        cfg, data = training_data(cfg, request.data, request.val_data)
        ranks.broadcast(lambda: stack.enter_context(folder.locked()))
        signal = _train(_Start.find(cfg, data, device, ranks, folder, request), log_file)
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


@dataclass
class _Start:
    """A settled run, and the weights or the checkpoint that it starts from."""

    request: Request
    setup: Setup
    data: Data
    folder: RunFolder
    metadata: dict[str, Any]  # what every checkpoint of the run says about it
    point: ResumePoint | None
    pretrained: Weights | None

    @classmethod
    def find(
        cls,
        cfg: CfgNode,
        data: Data,
        device: Device,
        ranks: Ranks,
        folder: RunFolder,
        request: Request,
    ) -> _Start:
        point = ranks.broadcast(lambda: resume.find_checkpoint(cfg, folder))
        origin = pretrained = None
        if cfg.MODEL.PRETRAINED and point:
            origin = Origin(str(point.path), models.stored_settings(point.checkpoint["config"]))
        elif cfg.MODEL.PRETRAINED:
            pretrained = open_weights(cfg.MODEL.PRETRAINED)
            origin = Origin(pretrained.name, models.settings_of(pretrained))
            check_unseen(data.val, pretrained.checkpoint, pretrained.name)
        setup = resolve(
            cfg, device, ranks, origin=origin, split=data.train, pipeline=request.pipeline
        )
        run = {
            **data.identity,
            "device": device.name,
            "global_batch": setup.layout.global_batch,
            "swin_version": __version__,
        }
        if request.loss is not None:
            run["loss"] = getattr(request.loss, "__name__", type(request.loss).__name__)
        config, classes = as_plain(setup.as_config()), list(data.train.classes)
        metadata = {"config": config, "classes": classes, "run": run}
        if point:
            resume.check_same_run(setup, metadata, point)
        return cls(request, setup, data, folder, metadata, point, pretrained)

    def claim_folder(self, model: SwinTransformer) -> Progress:
        cfg, folder, point = self.setup.cfg, self.folder, self.point
        folder.tidy(point.damaged if point else ())
        folder.check_space(_checkpoint_bytes(cfg, model))
        if point and cfg.MODEL.RESUME:
            folder.take_over(point)
        elif point and not folder.last.exists():
            disk.copy(point.path, folder.last)
        disk.write_text(folder.config, dump(self.setup.as_config()))
        progress = Progress.of(point.checkpoint) if point else Progress()
        if point and resume.validates_on_other_images(point.checkpoint, self.metadata):
            folder.set_best_aside()
            progress.forget_best()
        return progress


def _train(start: _Start, log_file: LogFile | None) -> int:
    """Returns the number of the signal that stopped it, or 0."""
    setup, data, folder, request = start.setup, start.data, start.folder, start.request
    per_epoch = steps_per_epoch(data.train, setup.layout)
    schedule = build_schedule(setup.cfg, setup.layout, per_epoch)
    objective = build_objective(setup.cfg, data.train.classes, request.loss)
    if start.point and not start.point.damaged:
        progress = Progress.of(start.point.checkpoint)
        is_evaluated = progress.evaluated_step // per_epoch == progress.step // per_epoch
        if is_evaluated and progress.step >= min(
            schedule.steps, request.max_steps or schedule.steps
        ):
            log.info(summary.closing(folder, progress, schedule.steps, objective, trained=False))
            return 0

    torch.manual_seed(setup.cfg.SEED)
    model = models.build_model(setup.cfg, setup.device.name)
    facts = summary.opening(setup, model, data, schedule)
    if request.loss is not None:
        facts["loss"] = f"{start.metadata['run']['loss']}, without MODEL.LABEL_SMOOTHING"
    if start.pretrained:
        facts["pretrained"] = models.load_pretrained(model, data.train.classes, start.pretrained)
    if start.point:
        facts["resuming"] = f"{start.point.path}, after step {start.point.checkpoint['step']}"
    progress = setup.ranks.broadcast(lambda: start.claim_folder(model))
    if log_file:
        log_file.open(folder.log)
    log.info(summary.aligned({**facts, "run folder": str(folder.path)}))

    with contextlib.closing(backend_for(setup, model, objective)) as backend:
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
    log.info(summary.closing(folder, progress, schedule.steps, objective, signal))
    return signal


def _checkpoint_bytes(cfg: CfgNode, model: SwinTransformer) -> int:
    slots = 1 if cfg.TRAIN.OPTIMIZER.NAME == "sgd" else 2
    if cfg.TRAIN.EMA_DECAY:
        slots += 1
    return sum(4 * p.numel() * (1 + slots if p.requires_grad else 1) for p in model.parameters())
