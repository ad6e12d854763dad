"""Tries a config without a run: the rehearsal, and compiling for the IPU."""

from __future__ import annotations

import contextlib
import logging
import time

import torch
from yacs.config import CfgNode

from swin.builders import loaders, models
from swin.builders.backends import backend_for
from swin.builders.training import build_schedule
from swin.data.sources import builtin
from swin.engine.base import Outcome
from swin.engine.devices import open_device
from swin.engine.devices.cpu import Cpu
from swin.engine.devices.ipu import Ipu
from swin.engine.ipu.backend import IpuBackend
from swin.engine.parallel.ranks import Ranks
from swin.errors import DeviceMissing, InputError, RunError
from swin.formats.opened import open_weights
from swin.resolve import data
from swin.resolve.layout import build_layout
from swin.resolve.pretrained import settings_of, with_pretrained_shape, with_weights_settings
from swin.resolve.run import TrainArgs, checked_objective, resolve_run
from swin.resolve.setup import resolve
from swin.resolve.trials import UPDATES, on_the_cpu, shrunk, with_made_up_targets

log = logging.getLogger(__name__)


def rehearse(cfg: CfgNode, pipeline: bool) -> None:
    """Make a few real updates on the bundled sample, and write nothing."""
    ranks = Ranks.from_environment()
    cfg = with_pretrained_shape(cfg)
    try:
        device = open_device(cfg.MODEL.DEVICE, ranks)
    except DeviceMissing as error:
        log.info(f"The rehearsal runs on the CPU in float32, as {error.reason}.")
        cfg = on_the_cpu(cfg)
        device = Cpu(ranks)
    if cfg.MODEL.PRETRAINED or cfg.MODEL.RESUME:
        log.info("It starts from random weights; only a real run loads the ones that you named.")
    full = build_layout(cfg, device.name, ranks.world_size, pipeline)
    sample = with_made_up_targets(cfg, builtin.fashion(builtin.SAMPLE, training=True))
    cfg = shrunk(cfg, device.name, pipeline)
    setup = resolve(cfg, device, ranks, split=sample, pipeline=pipeline)
    schedule = build_schedule(cfg, full, max(1, len(sample) // full.global_batch))

    torch.manual_seed(cfg.SEED)
    model = models.model_for(setup)
    global_batch = setup.layout.global_batch
    log.info(
        f"Taking {UPDATES} updates of {global_batch} images from {sample.source}, on "
        f"{device.describe()} in {setup.precision}."
    )
    with device.configured(cfg.TRAIN.DETERMINISTIC), ranks.joined(device.collectives):
        backend = backend_for(setup, model, checked_objective(cfg))
        loader = loaders.training_loader(cfg, sample, loaders.shard_of(backend, 0), global_batch)
        with contextlib.closing(backend):
            for step, (batch, _) in enumerate(backend.prefetch(loader.batches(range(UPDATES)))):
                start = time.perf_counter()
                (update,) = backend.step(batch, schedule(step))
                seconds = time.perf_counter() - start
                log.info(f"update {step + 1}/{UPDATES}  loss {update.loss:.4f}  {seconds:.1f} s")
                if update.outcome in (Outcome.NOT_FINITE, Outcome.DIVERGED):
                    raise RunError("That update is not finite. `swin check` can show where.")


def compile_for_ipu(cfg: CfgNode) -> None:
    """Fill the executable cache. This needs the SDK, but no IPU."""
    if cfg.MODEL.DEVICE != "ipu":
        raise InputError(f"--compile-only is for the IPU, and MODEL.DEVICE is {cfg.MODEL.DEVICE}.")
    if (replicas := cfg.IPU.NUM_LOCALREPLICA) & (replicas - 1):
        raise InputError(
            f"IPU.NUM_LOCALREPLICA is {replicas}. Hardware is reserved in powers of two, so no run "
            "would find what --compile-only builds for that count; make it a power of two."
        )
    if not cfg.IPU.EXECUTABLE_CACHE:
        log.warning("IPU.EXECUTABLE_CACHE is empty, so the executables will not be kept.")
    device = Ipu(offline=True)
    if data.names_no_data(cfg):
        if cfg.MODEL.PRETRAINED:
            weights = open_weights(cfg.MODEL.PRETRAINED)
            cfg = with_weights_settings(cfg, settings_of(weights), weights.name)
        setup = resolve(cfg, device, Ranks())
        objective = checked_objective(setup.cfg)
    else:  # the head's size and the classes' weights are part of the executable
        plan, _ = resolve_run(cfg, device, Ranks(), TrainArgs(), None)
        setup = plan.setup
        objective = plan.objective
    backend = backend_for(setup, models.build_model(setup.cfg), objective)
    assert isinstance(backend, IpuBackend)
    with contextlib.closing(backend):
        backend.compile()
    log.info(
        f"Compiled training and evaluation for {setup.cfg.MODEL.NUM_CLASSES:,} classes and a "
        f"global batch of {setup.layout.describe_batch()}, on IPUs of version {cfg.IPU.VERSION}."
    )
