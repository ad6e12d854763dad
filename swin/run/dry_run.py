"""Tries a config without a run: a few updates on sample images, or a compilation for the IPU."""

from __future__ import annotations

import contextlib
import logging
import time
from dataclasses import replace

import numpy as np
import torch

from swin.config import Config
from swin.data.sources import builtin
from swin.data.spec import TargetKind
from swin.data.split import Split
from swin.engine.base import Outcome
from swin.engine.devices import open_device
from swin.engine.devices.base import CAPABILITIES
from swin.engine.devices.cpu import Cpu
from swin.engine.devices.ipu import Ipu
from swin.engine.ipu import IpuBackend
from swin.engine.parallel.ranks import Ranks
from swin.errors import DeviceMissing, InputError, RunError
from swin.formats import open_weights
from swin.run import build
from swin.run.backends import build_backend
from swin.run.resolve import data
from swin.run.resolve.layout import build_layout, fewest_micro_batches
from swin.run.resolve.plan import TrainArgs, resolve_run
from swin.run.resolve.pretrained import settings_of, with_pretrained_shape, with_weights_settings
from swin.run.resolve.setup import resolve_setup

log = logging.getLogger(__name__)

UPDATES = 3
_LARGEST_MICRO_BATCH = 4


def shrunk(cfg: Config, device: str, pipelined: bool = False) -> Config:
    """Return the config with a tiny global batch for a dry run, keeping the model unchanged."""
    stages = len(build_layout(unsharded(cfg), device, training=False).stages)
    has_pipeline = pipelined or CAPABILITIES[device].compiles_ahead
    values = {
        "DATA.BATCH_SIZE": min(cfg.data.batch_size, _LARGEST_MICRO_BATCH),
        "IPU.NUM_LOCALREPLICA": 1,
        "IPU.DEVICE_ITERATIONS": 1,
        "TRAIN.ACCUMULATION_STEPS": fewest_micro_batches(device, stages) if has_pipeline else 1,
        "TRAIN.PROBE": "none",
        "TRAIN.BALANCE": "none",
    }
    experts = cfg.backbone.experts
    if experts and experts.group_size > 1:
        values["DATA.BATCH_SIZE"] = experts.group_size
    return cfg.with_values(values)


def unsharded(cfg: Config) -> Config:
    return cfg.with_values({"TRAIN.SHARD_SIZE": 0})


def with_made_up_targets(cfg: Config, split: Split) -> Split:
    """Return the sample data set with dummy labels that fit the config's task and class count."""
    labels = split.labels % cfg.model.num_classes
    if cfg.objective_class.targets in (TargetKind.TAGS, TargetKind.NUMBERS):
        labels = (labels[:, None] == np.arange(cfg.model.num_classes)).astype(np.float32)
    return replace(split, labels=labels)


def dry_run(cfg: Config, pipeline: bool) -> None:
    """Smoke-test the config with a few training steps on bundled images, writing no files."""
    ranks = Ranks.from_environment()
    cfg = with_pretrained_shape(cfg)
    try:
        device = open_device(cfg.model.device, ranks)
    except DeviceMissing as error:
        log.info(f"The dry run is on the CPU in float32, as {error.reason}.")
        cfg = cfg.with_values({"MODEL.DEVICE": "cpu", "PRECISION": "float"})
        device = Cpu(ranks)
    if cfg.model.pretrained or cfg.model.resume:
        log.info("It starts from random weights; only a real run loads the ones that you named.")
    features = TrainArgs(pipeline=pipeline).features
    full = build_layout(cfg, device.name, ranks.world_size, features)
    sample = with_made_up_targets(cfg, builtin.fashion(builtin.SAMPLE, training=True))
    cfg = shrunk(cfg, device.name, pipeline)
    setup = resolve_setup(cfg, device, ranks, split=sample, features=features)
    schedule = build.build_schedule(cfg, full, max(1, len(sample) // full.global_batch))

    torch.manual_seed(cfg.seed)
    model = build.model_for(setup)
    global_batch = setup.layout.global_batch
    log.info(
        f"Taking {UPDATES} updates of {global_batch} images from {sample.source}, on "
        f"{device.describe()} in {setup.precision}."
    )
    with device.configured(cfg.train.deterministic), ranks.joined(device.collectives):
        objective = build.build_objective(cfg)
        backend = build_backend(setup, model, objective)
        shard = build.shard_of(backend, 0)
        loader = build.training_loader(cfg, sample, shard, global_batch, objective)
        with contextlib.closing(backend):
            for step, (batch, _) in enumerate(backend.prefetch(loader.batches(range(UPDATES)))):
                start = time.perf_counter()
                (update,) = backend.step(batch, schedule(step))
                seconds = time.perf_counter() - start
                log.info(f"update {step + 1}/{UPDATES}  loss {update.loss:.4f}  {seconds:.1f} s")
                if update.outcome in (Outcome.NOT_FINITE, Outcome.DIVERGED):
                    raise RunError("That update is not finite. `swin check` can show where.")


def compile_for_ipu(cfg: Config) -> None:
    """Compile the model for the IPU and cache the executables. This needs the SDK, but no IPU."""
    if cfg.model.device != "ipu":
        raise InputError(f"--compile-only is for the IPU, and MODEL.DEVICE is {cfg.model.device}.")
    if (replicas := cfg.ipu.num_localreplica) & (replicas - 1):
        raise InputError(
            f"IPU.NUM_LOCALREPLICA is {replicas}. Hardware is reserved in powers of two, so no run "
            "would find what --compile-only builds for that count; make it a power of two."
        )
    if not cfg.ipu.executable_cache:
        log.warning("IPU.EXECUTABLE_CACHE is empty, so the executables will not be kept.")
    device = Ipu(offline=True)
    if data.names_no_data(cfg):
        if cfg.model.pretrained:
            weights = open_weights(cfg.model.pretrained)
            cfg = with_weights_settings(cfg, settings_of(weights), weights.name)
        setup = resolve_setup(cfg, device, Ranks())
        objective = build.build_objective(setup.cfg)
    else:  # the head's size and the classes' weights are part of the executable
        plan, _ = resolve_run(cfg, device, Ranks(), TrainArgs(), None)
        setup = plan.setup
        objective = plan.objective
    backend = build_backend(setup, build.build_model(setup.cfg), objective)
    assert isinstance(backend, IpuBackend)
    with contextlib.closing(backend):
        backend.compile()
    log.info(
        f"Compiled training and evaluation for {setup.cfg.model.num_classes:,} classes and a "
        f"global batch of {setup.layout.describe_batch()}, on IPUs of version {cfg.ipu.version}."
    )
