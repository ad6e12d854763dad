"""Ways to try a config without a run: the rehearsal, and compiling for the IPU."""

from __future__ import annotations

import contextlib
import logging
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from yacs.config import CfgNode

from swin.backends.base import Outcome
from swin.backends.ipu import IpuBackend
from swin.builders import loaders, models
from swin.builders.backends import backend_for
from swin.builders.objectives import targets_of
from swin.builders.training import build_schedule
from swin.config import with_overrides
from swin.config.load import COMMAND_LINE
from swin.data.sources import builtin
from swin.data.split import Split
from swin.devices.capabilities import CAPABILITIES
from swin.devices.cpu import Cpu
from swin.devices.ipu import Ipu
from swin.devices.opening import open_device
from swin.errors import DeviceMissing, InputError, RunError
from swin.parallel.ranks import Ranks
from swin.resolve import data
from swin.resolve.layout import build_layout, fewest_micro_batches
from swin.resolve.run import TrainArgs, settle
from swin.resolve.setup import Origin, resolve
from swin.weights.opened import open_weights

log = logging.getLogger(__name__)

UPDATES = 3
_LARGEST_MICRO_BATCH = 4


def shrunk(cfg: CfgNode, device: str, pipelined: bool = False) -> CfgNode:
    """The same model and split, with the smallest global batch that will do."""
    stages = len(build_layout(cfg, device, training=False).stages)
    values: dict[str, Any] = {
        "DATA.BATCH_SIZE": min(cfg.DATA.BATCH_SIZE, _LARGEST_MICRO_BATCH),
        "IPU.NUM_LOCALREPLICA": 1,
        "IPU.DEVICE_ITERATIONS": 1,
        "TRAIN.ACCUMULATION_STEPS": (
            fewest_micro_batches(device, stages)
            if pipelined or CAPABILITIES[device].compiles_ahead
            else 1
        ),
    }
    return with_overrides(
        cfg, {**values, "TRAIN.PROBE": "none", "TRAIN.BALANCE": "none"}, COMMAND_LINE
    )


def with_made_up_targets(cfg: CfgNode, split: Split) -> Split:
    """From its classes, in the form that the task takes."""
    labels = split.labels % cfg.MODEL.NUM_CLASSES
    if targets_of(cfg) in ("tags", "numbers"):
        labels = (labels[:, None] == np.arange(cfg.MODEL.NUM_CLASSES)).astype(np.float32)
    return replace(split, labels=labels)


def rehearse(cfg: CfgNode, pipeline: bool) -> None:
    """A few real updates on the bundled sample. Writes nothing."""
    ranks = Ranks.from_environment()
    try:
        device = open_device(cfg.MODEL.DEVICE, ranks)
    except DeviceMissing as error:
        log.info(f"The rehearsal runs on the CPU in float32, as {error.reason}.")
        cfg = with_overrides(cfg, {"MODEL.DEVICE": "cpu", "PRECISION": "float"}, "the rehearsal")
        device = Cpu(ranks)
    if cfg.MODEL.PRETRAINED or cfg.MODEL.RESUME:
        log.info("It starts from random weights; only a real run opens the ones that you named.")
    full = build_layout(cfg, device.name, ranks.world_size, pipeline)
    sample = with_made_up_targets(cfg, builtin.fashion(builtin.SAMPLE, training=True))
    cfg = shrunk(cfg, device.name, pipeline)
    setup = resolve(cfg, device, ranks, split=sample, pipeline=pipeline)
    schedule = build_schedule(cfg, full, max(1, len(sample) // full.global_batch))

    torch.manual_seed(cfg.SEED)
    model, global_batch = models.build_model(cfg, device.name), setup.layout.global_batch
    log.info(
        f"Taking {UPDATES} updates of {global_batch} images from {sample.source}, on "
        f"{device.describe()} in {setup.precision}."
    )
    with device.configured(cfg.TRAIN.DETERMINISTIC), ranks.joined(device.collectives):
        backend = backend_for(setup, model)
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
    """Fills the executable cache. It needs the SDK, but no IPU."""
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
        weights = open_weights(cfg.MODEL.PRETRAINED) if cfg.MODEL.PRETRAINED else None
        origin = Origin(weights.name, models.settings_of(weights)) if weights else None
        setup, objective = resolve(cfg, device, Ranks(), origin=origin), None
    else:  # the head's size and the classes' weights are part of the executable
        start = settle(cfg, device, Ranks(), TrainArgs(), None)
        setup, objective = start.setup, start.objective
    backend = backend_for(setup, models.build_model(setup.cfg), objective)
    assert isinstance(backend, IpuBackend)
    with contextlib.closing(backend):
        backend.compile()
    log.info(
        f"Compiled training and evaluation for {setup.cfg.MODEL.NUM_CLASSES:,} classes and a "
        f"global batch of {setup.layout.describe_batch()}, on IPUs of version {cfg.IPU.VERSION}."
    )
