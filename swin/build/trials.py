"""Ways to try a config without a run: the rehearsal, and compiling for the IPU."""

from __future__ import annotations

import contextlib
import logging
import time
from dataclasses import replace
from typing import Any

import torch
from yacs.config import CfgNode

from swin.backends.base import Outcome
from swin.backends.devices import Cpu
from swin.backends.ipu import IpuBackend
from swin.backends.ipu_options import Ipu
from swin.backends.ranks import Ranks
from swin.build import backends, data, models
from swin.build.layout import build_layout, fewest_micro_batches
from swin.build.training import build_schedule
from swin.config import amended
from swin.config.load import COMMAND_LINE
from swin.data import builtin
from swin.errors import DeviceMissing, InputError, RunError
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
            fewest_micro_batches(device, stages) if pipelined or device == "ipu" else 1
        ),
    }
    return amended(cfg, values, COMMAND_LINE)


def rehearse(cfg: CfgNode, pipeline: bool) -> None:
    """A few real updates on the bundled sample. Writes nothing."""
    ranks = Ranks.from_environment()
    try:
        device = backends.open_device(cfg.MODEL.DEVICE, ranks)
    except DeviceMissing as error:
        log.info(f"The rehearsal runs on the CPU in float32, as {error.reason}.")
        cfg = amended(cfg, {"MODEL.DEVICE": "cpu", "PRECISION": "float"}, "the rehearsal")
        device = Cpu(ranks)
    if cfg.MODEL.PRETRAINED or cfg.MODEL.RESUME:
        log.info("It starts from random weights; only a real run opens the ones that you named.")
    full = build_layout(cfg, device.name, ranks.count, pipeline)
    cfg = shrunk(cfg, device.name, pipeline)
    layout = build_layout(cfg, device.name, ranks.count, pipeline)
    precision = backends.choose_precision(cfg, device)
    sample = builtin.fashion(builtin.SAMPLE, training=True)
    sample = replace(sample, labels=sample.labels % cfg.MODEL.NUM_CLASSES)
    data.check_channels(cfg, sample, training=True)
    schedule = build_schedule(cfg, full, max(1, len(sample) // full.global_batch))

    torch.manual_seed(cfg.SEED)
    model = models.build_model(cfg, device.name)
    log.info(
        f"Taking {UPDATES} updates of {layout.global_batch} images from {sample.source}, on "
        f"{device.describe()} in {precision}."
    )
    with ranks.joined(device.collectives):
        backend = backends.build_backend(cfg, model, device, ranks, layout, precision)
        loader = data.training_loader(cfg, sample, data.share_of(backend, 0), layout.global_batch)
        with contextlib.closing(backend):
            for step, (batch, _) in enumerate(backend.prefetch(loader.batches(range(UPDATES)))):
                start = time.perf_counter()
                (update,) = backend.step(batch, schedule(step))
                seconds = time.perf_counter() - start
                log.info(f"update {step + 1}/{UPDATES}  loss {update.loss:.4f}  {seconds:.1f} s")
                if update.outcome in (Outcome.NOT_FINITE, Outcome.SPOILED):
                    raise RunError("That update is not finite. `swin check` can show where.")


def compile_for_ipu(cfg: CfgNode) -> None:
    """Fills the executable cache. It needs the SDK, but no IPU."""
    if cfg.MODEL.DEVICE != "ipu":
        raise InputError(f"--compile-only is for the IPU, and MODEL.DEVICE is {cfg.MODEL.DEVICE}.")
    if not cfg.IPU.EXECUTABLE_CACHE:
        log.warning("IPU.EXECUTABLE_CACHE is empty, so the executables will not be kept.")
    build_layout(cfg, "ipu")
    device = Ipu(offline=True)
    if not data.names_no_data(cfg):
        cfg, _ = data.training_data(cfg)  # the head's size is part of the executable
    if cfg.MODEL.PRETRAINED:
        weights = open_weights(cfg.MODEL.PRETRAINED)
        cfg = models.adopted(cfg, models.settings_of(weights), weights.name)
    layout, precision = build_layout(cfg, "ipu"), backends.choose_precision(cfg, device)
    backend = backends.build_backend(
        cfg, models.build_model(cfg), device, Ranks(), layout, precision
    )
    assert isinstance(backend, IpuBackend)
    with contextlib.closing(backend):
        backend.compile()
    log.info(
        f"Compiled training and evaluation for {cfg.MODEL.NUM_CLASSES:,} classes and a global "
        f"batch of {layout.describe_batch()}."
    )
