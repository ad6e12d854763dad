"""Builds the backend that trains or runs a model on a device."""

from __future__ import annotations

import hashlib
import json
import logging
from pathlib import Path
from typing import Any

from swin.config import Config
from swin.config.keys import Scope, keys_in
from swin.engine.base import Backend, OptimOptions, RuntimeOptions
from swin.engine.devices.base import FLOAT, Precision
from swin.engine.devices.ipu import Ipu
from swin.engine.eager import EagerBackend
from swin.engine.ipu import IpuBackend
from swin.engine.ipu.options import IpuSettings
from swin.engine.optim import Group, OptimizerRecipe, parameter_groups
from swin.engine.stage import LossState
from swin.model import SwinTransformer
from swin.model.geometry import Size, ceil_div
from swin.model.resolution import at_size
from swin.objectives.base import Objective
from swin.run.resolve.setup import Setup
from swin.utils import compat, host

log = logging.getLogger(__name__)

# A chunk's stored activations, in values: enough that passing over the weights is a small cost.
_CHUNK_PER_PARAMETER = 6
_SMALLEST_CHUNK = 30_000_000


def build_backend(
    setup: Setup, model: SwinTransformer, objective: Objective, training: bool = True
) -> Backend:
    """Build the backend that runs the model on `setup.device`, for training or inference."""
    cfg, device, layout, precision = setup.cfg, setup.device, setup.layout, setup.precision
    if cfg.train.compile:
        compat.require(compat.MODULE_COMPILE, "TRAIN.COMPILE", "2.2")
    if layout.pipelined:
        compat.require(compat.PIPELINING, "--pipeline", "2.7")
    if layout.is_sharded:
        compat.require(compat.SHARDING, "--shard (TRAIN.SHARD_SIZE)", "2.7")
    if device.emulates(precision):
        log.info(f"This CPU emulates PRECISION {precision}; [float, float] would be faster.")
    preprocessing = cfg.preprocessing
    smaller = set(cfg.training_sizes if training else ()) - {model.arch.img_size}
    runtime = RuntimeOptions(
        precision=precision,
        mean=preprocessing.mean,
        std=preprocessing.std,
        micro_batch=layout.micro_batch,
        accumulation=layout.accumulation,
        chunk=_chunk_size(setup, model, model.arch.img_size),
        smaller_sizes={size: _chunk_size(setup, model, size) for size in smaller},
        stages=layout.stages if layout.pipelined or device.capabilities.compiles_ahead else (),
        compile=cfg.train.compile,
        pin_memory=cfg.data.pin_memory,
        pixels=preprocessing.dtype,
        shard_size=layout.shard_size if layout.is_sharded else 0,
    )
    model.check_sections(runtime.stages)
    optim = _optim_options(cfg, model, objective) if training else None
    if isinstance(device, Ipu):
        settings = ipu_settings(cfg, precision, objective)
        return IpuBackend(model, objective, device, runtime, settings, optim)
    return EagerBackend(model, objective, device, setup.ranks, runtime, optim)


def _optim_options(cfg: Config, model: SwinTransformer, objective: Objective) -> OptimOptions:
    train = cfg.train
    optimizer = train.optimizer
    groups = parameter_groups(model, train.weight_decay, train.layer_decay, optimizer.muon_parts)
    groups.append(Group(list(LossState(objective.task.loss).parameters), 1.0, 0.0, False))
    betas = (optimizer.betas[0], optimizer.betas[1])
    return OptimOptions(
        optimizer=OptimizerRecipe(optimizer.name, groups, betas, optimizer.eps, optimizer.momentum),
        max_grad_norm=train.clip_grad or None,
        ema_decay=train.ema_decay,
        loss_scale=train.loss_scaling,
    )


def _chunk_size(setup: Setup, model: SwinTransformer, size: Size) -> int:
    """Return how many images of `size` pixels the CPU processes in one forward pass.

    Return 0, which means the whole micro-batch, on an accelerator or in pipeline parallelism.
    """
    if not setup.device.runs_on_host or setup.layout.pipelined:
        return 0
    batch = setup.cfg.data.batch_size
    if setup.cfg.train.chunk_size:
        chunk = min(batch, setup.cfg.train.chunk_size)
    elif any(hasattr(module, "running_mean") for module in model.modules()):
        chunk = batch  # a BatchNorm's result depends on the samples that it sees together
    else:
        units = at_size(model.arch, size).units
        budget = max(_SMALLEST_CHUNK, _CHUNK_PER_PARAMETER * sum(unit.parameters for unit in units))
        if setup.precision != FLOAT:  # most activations are then stored in 16 bits
            budget += budget // 2
        largest = max(1, budget // sum(unit.activations for unit in units))
        chunk = ceil_div(batch, ceil_div(batch, largest))
    if experts := model.arch.experts:  # whose routing groups cannot span two passes
        group = batch if experts.eval_capacity else experts.group_size
        chunk = group * ceil_div(chunk, group)
    return chunk


def ipu_settings(cfg: Config, precision: Precision, objective: Objective) -> IpuSettings:
    ipu = cfg.ipu
    return IpuSettings(
        replicas=ipu.num_localreplica,
        device_iterations=ipu.device_iterations,
        memory_proportion=ipu.amp,
        stochastic_rounding=ipu.stochastic_rounding,
        partials=precision.weights if ipu.partials == "auto" else ipu.partials,
        shard_optimizer=cfg.train.optimizer.rts,
        recompute_midway=cfg.train.use_checkpoint,
        cache=_cache_folder(cfg, precision, objective),
        seed=cfg.seed,
        version=ipu.version,
    )


def _cache_folder(cfg: Config, precision: Precision, objective: Objective) -> str:
    """Return the folder that caches compiled IPU executables, or "" to disable the cache.

    The folder's name hashes the config, the objective and swin's source, because the compiler's
    (PopART's) own cache key ignores the values of constants in the graph.
    """
    root = cfg.ipu.executable_cache
    task = objective.task
    if not root:
        return ""
    modules = type(objective).__module__, task.arch.block.__module__
    if task.loss is not None or not all(module.startswith("swin.") for module in modules):
        log.info("IPU.EXECUTABLE_CACHE is not used, as the constants in your own code are unknown.")
        return ""
    on_host = keys_in(Scope.HOST | Scope.LOCAL | Scope.FRAMING)
    constants = [
        {key: value for key, value in cfg.values.items() if key not in on_host},
        precision,
        f"{type(objective).__module__}.{type(objective).__qualname__}",
        # The keys give the model and its input, and --compile-only may not know the classes' names.
        {**vars(task), "arch": None, "preprocessing": None, "classes": len(task.classes)},
        dict(objective.named_buffers()),
    ]
    digest = hashlib.sha256(json.dumps(constants, sort_keys=True, default=_in_full).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):  # a version can hide edits
        digest.update(source.read_bytes())
    folder = host.cache_folder() / "ipu" if root == "auto" else Path(root).expanduser()
    return str(folder / digest.hexdigest()[:16])


def _in_full(value: Any) -> Any:
    """Convert an object for `json.dumps`. Tensors become lists, as their repr is truncated."""
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__dict__", repr(value))
