"""Runs `swin train`. All input is validated before the run folder is first changed."""

from __future__ import annotations

import contextlib
import functools
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from swin.config import Config, dump
from swin.engine.devices import open_device
from swin.engine.devices.base import Device
from swin.engine.parallel.ranks import Ranks
from swin.errors import Stopped
from swin.formats import Weights, checkpoint, open_weights
from swin.formats.fitting import head_rows
from swin.model import SwinTransformer
from swin.model.changes import temporarily_loaded
from swin.run import build
from swin.run.backends import build_backend
from swin.run.folder import Progress, ResumePoint, RunFolder
from swin.run.loop import Trainer
from swin.run.monitor import closing_message, opening_summary
from swin.run.probe import fit_head
from swin.run.records import LogFile
from swin.run.resolve import resume
from swin.run.resolve.checkpoint import from_weights
from swin.run.resolve.data import Data
from swin.run.resolve.layout import build_layout, sharding_advice
from swin.run.resolve.plan import RunPlan, TrainArgs, check_plan, resolve_run
from swin.run.resolve.pretrained import load_pretrained, open_pretrained
from swin.run.resolve.setup import choose_precision
from swin.utils import disk, host

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """What `swin.train` returns: the paths and the metrics of a run."""

    folder: Path
    best: Path  # exists once there has been an evaluation
    last: Path
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl
    best_score: float | None = None  # of TRAIN.BEST_METRIC, once there has been an evaluation


def train(cfg: Config, args: TrainArgs) -> tuple[Run, Data]:
    """Train or resume a run, and return its result and its training and validation data.

    Raise `Stopped` if an OS signal, such as SIGTERM, ends the run early.
    """
    ranks = Ranks.from_environment()
    device = _open_device(cfg, ranks, args)
    folder = RunFolder(Path(cfg.output).expanduser() / cfg.model.name / cfg.tag)
    with contextlib.ExitStack() as stack:
        stack.enter_context(device.configured(cfg.train.deterministic))
        log_file = stack.enter_context(LogFile().listening()) if ranks.is_main else None
        stack.enter_context(ranks.joined(device.collectives))
        ranks.broadcast(lambda: stack.enter_context(folder.locked()))
        with temporarily_loaded(args.model):
            signal, progress, data = _train(cfg, device, ranks, args, folder, log_file)
        if args.model is not None and not signal:
            # The user's model is left as `load_model` would give the last checkpoint.
            weights = ranks.broadcast(lambda: open_weights(str(folder.last)))
            from_weights(weights, None, (), args.model).standalone_model()
        metrics = ranks.broadcast(folder.read_metrics)
    host.release_freed_memory()
    if signal:
        raise Stopped(signal)
    best_score = progress.best_score if progress.best_step else None
    return Run(folder.path, folder.best, folder.last, metrics, best_score), data


def _open_device(cfg: Config, ranks: Ranks, args: TrainArgs) -> Device:
    """Open and return the device, and check early that the parallel layout and precision fit."""
    # Weights or a user's model may yet decide the architecture.
    knows_shape = not cfg.model.pretrained and args.model is None
    if knows_shape and cfg.model.device != "auto":
        build_layout(cfg, cfg.model.device, ranks.world_size, args.features)
    device = open_device(cfg.model.device, ranks)
    if knows_shape:
        build_layout(cfg, device.name, ranks.world_size, args.features)
    choose_precision(cfg, device)
    return device


def _train(
    cfg: Config,
    device: Device,
    ranks: Ranks,
    args: TrainArgs,
    folder: RunFolder,
    log_file: LogFile | None,
) -> tuple[int, Progress, Data]:
    """Resolve the config and train. Return the stop signal's number (or 0), progress and data."""
    point, pretrained = _open_files(cfg, ranks, args, folder)
    plan, pretrained = ranks.each(
        functools.partial(resolve_run, cfg, device, ranks, args, point, pretrained)
    )
    check_plan(plan, pretrained)
    setup = plan.setup
    if point and not point.damaged:
        progress = Progress.of(point.checkpoint)
        is_over = progress.step >= plan.last_step or plan.is_out_of_patience(progress)
        if is_over and not plan.awaits_evaluation(progress):
            if not ranks.broadcast(lambda: folder.read_best() is not None):
                progress.take_best(Progress())
            log.info(closing_message(plan, folder, progress, trained=False))
            return 0, progress, plan.data

    torch.manual_seed(setup.cfg.seed)
    model = build.model_for(setup) if args.model is None else _prepared(args.model, plan)
    facts = {}
    if pretrained:
        facts["pretrained"] = ranks.each(functools.partial(_start_from, pretrained, plan, model))
    if point:
        ranks.each(functools.partial(resume.check_complete, point, model))
        facts["resuming"] = f"{point.path}, after step {point.checkpoint['step']}"
    # This comes first, as describing the kernels may refuse them.
    summary = opening_summary(plan, model, {**facts, "run folder": str(folder.path)})
    progress = ranks.broadcast(lambda: _claim_folder(plan, point, folder, model))
    if log_file:
        log_file.open(folder.log)
    log.info(summary)

    if plan.fits_probe:
        fit_head(plan, model)
        if setup.cfg.train.probe == "only":
            progress.step = plan.schedule.steps  # The fit takes the place of every update.
    try:
        with contextlib.closing(build_backend(setup, model, plan.objective)) as backend:
            if point:
                backend.load(resume.state_to_load(point, plan.metadata))
            point = pretrained = None  # each may hold gigabytes
            host.release_freed_memory()
            signal = Trainer(plan, backend, folder, progress).run()
    except Exception as error:  # The command line shows this advice if memory has run out.
        advice = sharding_advice(setup.cfg, setup.layout, ranks.world_size)
        error.memory_advice = advice  # type: ignore[attr-defined]
        raise
    log.info(closing_message(plan, folder, progress, signal))
    return signal, progress, plan.data


def _open_files(
    cfg: Config, ranks: Ranks, args: TrainArgs, folder: RunFolder
) -> tuple[ResumePoint | None, Weights | None]:
    """Return the checkpoint to resume and the pretrained weights, each None if not needed.

    Pretrained weights are opened here only for sharded training. In sharded training, rank 0 gets
    the tensors' values, and the other ranks get tensors on the meta device.
    """
    is_sharded = cfg.train.shard_size not in (0, 1)

    def on_meta_device(point: ResumePoint) -> ResumePoint:
        return point._replace(checkpoint=checkpoint.outlined(point.checkpoint))

    def pretrained() -> Weights | None:
        is_needed = is_sharded and cfg.model.pretrained and not point and args.model is None
        return open_pretrained(cfg) if is_needed else None

    find = functools.partial(resume.find_checkpoint, cfg, folder)
    point = ranks.broadcast(find, on_meta_device if is_sharded else None)
    return point, ranks.broadcast(pretrained, Weights.outlined)


def _start_from(pretrained: Weights, plan: RunPlan, model: SwinTransformer) -> str:
    """Load the pretrained weights into the model, and return a log line on what was loaded.

    In sharded training, ranks other than 0 load nothing and return "".
    """
    if not plan.setup.holds_weights:
        return ""
    classes = plan.data.train.classes
    line = load_pretrained(model, classes, pretrained)
    plan.objective.adopt_rows(model.head, head_rows(pretrained, classes), pretrained.objective)
    return line


def _prepared(model: SwinTransformer, plan: RunPlan) -> SwinTransformer:
    """Return a user's model ready to train, with rank 0's weights and the config's settings."""
    setup = plan.setup
    # Each rank has built the model itself, perhaps from another seed.
    model.load_state_dict(setup.ranks.broadcast(lambda: dict(model.state_dict())))
    # A row of the head counts as trained if it has its class's name, or the task fitted anything.
    names = zip(getattr(model, "classes", ()), plan.data.train.classes)
    is_trained = bool(model.origin.objective)
    kept = {n: n for n, (old, new) in enumerate(names) if is_trained or old == new != str(n)}
    plan.objective.adopt_rows(model.head, kept, model.origin.objective)
    return build.adapt_model(model, setup.cfg, setup.device.name)


def _claim_folder(
    plan: RunPlan, point: ResumePoint | None, folder: RunFolder, model: SwinTransformer
) -> Progress:
    """Prepare the run folder, and return the progress from which the run continues."""
    cfg = plan.setup.cfg
    folder.tidy(point.damaged if point else ())
    folder.check_space(_checkpoint_bytes(cfg, model), cfg.train.keep_checkpoints)
    if point and cfg.model.resume:
        folder.take_over(point)
    elif point and not folder.last.exists():
        checkpoint.write(point.checkpoint, folder.last)
    folder.write_config(
        dump(plan.metadata["config"]), dump(point.checkpoint["config"]) if point else None
    )
    if plan.data.split_table:
        with disk.replacing(folder.path / "split.csv") as file:
            for block in plan.data.split_table.blocks():
                file.write(block.encode("utf-8", "backslashreplace"))
    return resume.progress_with_best(point, folder, plan.metadata) if point else Progress()


def _checkpoint_bytes(cfg: Config, model: SwinTransformer) -> int:
    slots = 1 if cfg.train.optimizer.name == "sgd" else 2
    if cfg.train.ema_decay:
        slots += 1
    return sum(4 * p.numel() * (1 + slots if p.requires_grad else 1) for p in model.parameters())
