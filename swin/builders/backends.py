"""Builds the backend for a device."""

from __future__ import annotations

import logging

from yacs.config import CfgNode

from swin.builders.ipu import ipu_settings
from swin.builders.objectives import build_objective
from swin.builders.pixels import build_preprocessing
from swin.builders.setup import Setup
from swin.config.read import training_sizes
from swin.engine.base import Backend, OptimOptions, RuntimeOptions
from swin.engine.devices.base import Device
from swin.engine.devices.capabilities import FLOAT, Precision
from swin.engine.devices.ipu import Ipu
from swin.engine.eager import EagerBackend
from swin.engine.ipu.backend import IpuBackend
from swin.engine.optim.optimizers import OptimizerRecipe, parameter_groups
from swin.engine.parallel.layout import Layout
from swin.engine.parallel.ranks import Ranks
from swin.model import SwinTransformer, stock
from swin.model.geometry import Size, ceil_div
from swin.model.resolution import at_size
from swin.objectives.base import Objective
from swin.utils import compat

log = logging.getLogger(__name__)

# A chunk's stored activations, in values: enough that passing over the weights is a small cost.
_CHUNK_PER_PARAMETER = 6
_SMALLEST_CHUNK = 30_000_000


def backend_for(
    setup: Setup, model: SwinTransformer, objective: Objective | None = None, training: bool = True
) -> Backend:
    where = setup.device, setup.ranks, setup.layout, setup.precision
    return build_backend(setup.cfg, model, *where, training, objective)


def build_backend(
    cfg: CfgNode,
    model: SwinTransformer,
    device: Device,
    ranks: Ranks,
    layout: Layout,
    precision: Precision,
    training: bool = True,
    objective: Objective | None = None,
) -> Backend:
    if cfg.TRAIN.COMPILE:
        compat.require(compat.MODULE_COMPILE, "TRAIN.COMPILE", "2.2")
    if layout.pipelined:
        compat.require(compat.PIPELINING, "--pipeline", "2.7")
    if layout.is_sharded:
        compat.require(compat.SHARDING, "--shard (TRAIN.SHARD_SIZE)", "2.7")
    if device.emulates(precision):
        log.warning(f"This CPU emulates PRECISION {precision}; [float, float] would be faster.")
    objective = objective or build_objective(cfg)
    preprocessing = build_preprocessing(cfg)

    def chunk_at(size: Size) -> int:
        is_chunked = device.runs_on_host and not layout.pipelined
        return _chunk(cfg, model, precision, size) if is_chunked else 0

    full = model.arch.img_size
    smaller = set(training_sizes(cfg) if training else ()) - {full}
    runtime = RuntimeOptions(
        precision=precision,
        mean=preprocessing.mean,
        std=preprocessing.std,
        micro_batch=layout.micro_batch,
        accumulation=layout.accumulation,
        chunk=chunk_at(full),
        smaller_sizes={size: chunk_at(size) for size in smaller},
        stages=layout.stages if layout.pipelined or device.capabilities.compiles_ahead else (),
        compile=cfg.TRAIN.COMPILE,
        pin_memory=cfg.DATA.PIN_MEMORY,
        pixels=preprocessing.dtype,
        shard_size=layout.shard_size if layout.is_sharded else 0,
    )
    for units in runtime.stages or [range(len(model.arch.units))]:
        if reason := model.skipped_by(units):
            message = f"{reason}, but that has no effect here, as swin calls its parts in turn."
            stock.log_once("skipped", reason, message)
    optim = _optim_options(cfg, model) if training else None
    if isinstance(device, Ipu):
        settings = ipu_settings(cfg, precision, objective)
        return IpuBackend(model, objective, device, runtime, settings, optim)
    return EagerBackend(model, objective, device, ranks, runtime, optim)


def _optim_options(cfg: CfgNode, model: SwinTransformer) -> OptimOptions:
    train = cfg.TRAIN
    optimizer = train.OPTIMIZER
    groups = parameter_groups(model, train.WEIGHT_DECAY, train.LAYER_DECAY)
    betas = (optimizer.BETAS[0], optimizer.BETAS[1])
    return OptimOptions(
        optimizer=OptimizerRecipe(optimizer.NAME, groups, betas, optimizer.EPS, optimizer.MOMENTUM),
        max_grad_norm=train.CLIP_GRAD or None,
        ema_decay=train.EMA_DECAY,
        loss_scale=train.LOSS_SCALING,
    )


def _chunk(cfg: CfgNode, model: SwinTransformer, precision: Precision, size: Size) -> int:
    """Return how many samples of a micro-batch the CPU takes at once: whole routing groups."""
    experts = model.arch.experts
    group = experts.group_size if experts else 1
    if experts and experts.eval_capacity:
        group = cfg.DATA.BATCH_SIZE
    return group * ceil_div(_smallest_chunk(cfg, model, precision, size), group)


def _smallest_chunk(cfg: CfgNode, model: SwinTransformer, precision: Precision, size: Size) -> int:
    batch = cfg.DATA.BATCH_SIZE
    if cfg.TRAIN.CHUNK_SIZE:
        return min(batch, cfg.TRAIN.CHUNK_SIZE)
    if any(hasattr(module, "running_mean") for module in model.modules()):
        return batch  # a BatchNorm's result depends on the samples that it sees together
    arch = at_size(model.arch, size)
    budget = max(_SMALLEST_CHUNK, _CHUNK_PER_PARAMETER * sum(u.parameters for u in arch.units))
    if precision != FLOAT:  # most of them are stored in 16 bits
        budget += budget // 2
    largest = max(1, budget // sum(unit.activations for unit in arch.units))
    return ceil_div(batch, ceil_div(batch, largest))
