"""Config -> device, precision and backend."""

from __future__ import annotations

import importlib.util
import logging

import torch
from yacs.config import CfgNode

from swin import compat, host
from swin.backends.base import Backend, Execution, Learning
from swin.backends.devices import Cpu, Cuda, Device
from swin.backends.eager import EagerBackend
from swin.backends.ipu import IpuBackend
from swin.backends.ipu_options import Ipu, IpuSettings
from swin.backends.npu import Npu
from swin.backends.optimizers import OptimizerRecipe
from swin.backends.pipeline import PipelineBackend
from swin.backends.ranks import Ranks
from swin.build.data import build_preprocessing
from swin.build.layout import Layout, configured_precision
from swin.config.read import architecture
from swin.errors import DeviceMissing, InputError
from swin.model import SwinTransformer, native
from swin.model.transformer import PATHS
from swin.spec.architecture import Architecture, ceil_div
from swin.spec.devices import CAPABILITIES, FLOAT, MIXED_HALF, Precision
from swin.stages.costs import unit_costs
from swin.training.groups import parameter_groups

log = logging.getLogger(__name__)

# A chunk's stored activations, in values: enough that passing over the weights is a small cost.
_CHUNK_PER_PARAMETER, _SMALLEST_CHUNK = 6, 30_000_000


def open_device(name: str, ranks: Ranks) -> Device:
    if name == "ipu":
        return Ipu()
    if name != "auto":
        return {"cpu": Cpu, "cuda": Cuda, "npu": Npu}[name](ranks)
    if torch.cuda.is_available():
        return Cuda(ranks)
    if importlib.util.find_spec("torch_npu"):
        try:
            return Npu(ranks)
        except DeviceMissing as error:
            log.warning(f"Using the CPU: {error.reason}.")
    return Cpu(ranks)


def choose_precision(cfg: CfgNode, device: Device) -> Precision:
    precision = configured_precision(cfg) or device.default_precision(architecture(cfg).embed_dim)
    if reason := device.lacks(precision):
        offered = [str(p) for p in CAPABILITIES[device.name].precisions if not device.lacks(p)]
        raise InputError(f"PRECISION is {precision}, but {reason}; use {' or '.join(offered)}.")
    return precision


def describe_kernels(model: SwinTransformer) -> str:
    reason = native.why_unavailable() if model.path == "native" else None
    return f"{PATHS['gather']} ({reason})" if reason else PATHS[model.path]


def build_learning(cfg: CfgNode, model: SwinTransformer) -> Learning:
    train, optimizer = cfg.TRAIN, cfg.TRAIN.OPTIMIZER
    groups = parameter_groups(model, train.WEIGHT_DECAY, train.LAYER_DECAY)
    betas = (optimizer.BETAS[0], optimizer.BETAS[1])
    return Learning(
        OptimizerRecipe(optimizer.NAME, groups, betas, optimizer.EPS, optimizer.MOMENTUM),
        cfg.MODEL.LABEL_SMOOTHING,
        train.CLIP_GRAD or None,
        train.EMA_DECAY,
        train.LOSS_SCALING,
    )


def build_backend(
    cfg: CfgNode,
    model: SwinTransformer,
    device: Device,
    ranks: Ranks,
    layout: Layout,
    precision: Precision,
    training: bool = True,
) -> Backend:
    if cfg.TRAIN.COMPILE:
        compat.require(compat.MODULE_COMPILE, "TRAIN.COMPILE", "2.2")
    if cfg.TRAIN.DETERMINISTIC:
        device.make_repeatable()
    if device.name == "cpu":
        host.keep_freed_memory()
        if precision == MIXED_HALF or (precision != FLOAT and not device.has_fast_bfloat16()):
            log.warning(f"This CPU emulates PRECISION {precision}; [float, float] would be faster.")
    preprocessing = build_preprocessing(cfg)
    execution = Execution(
        precision,
        preprocessing.mean,
        preprocessing.std,
        layout.micro_batch,
        layout.accumulation,
        _chunk(cfg, model.arch) if device.name == "cpu" else 0,
        layout.stages,
        cfg.TRAIN.COMPILE,
        cfg.DATA.PIN_MEMORY,
    )
    learning = build_learning(cfg, model) if training else None
    if isinstance(device, Ipu):
        return IpuBackend(model, device, execution, _ipu_settings(cfg, precision), learning)
    if layout.pipelined:
        compat.require(compat.PIPELINING, "--pipeline", "2.7")
        return PipelineBackend(model, device, ranks, execution, learning)
    return EagerBackend(model, device, ranks, execution, learning)


def _chunk(cfg: CfgNode, arch: Architecture) -> int:
    batch = cfg.DATA.BATCH_SIZE
    if cfg.TRAIN.CHUNK_SIZE:
        return min(batch, cfg.TRAIN.CHUNK_SIZE)
    costs = unit_costs(arch)
    budget = max(_SMALLEST_CHUNK, _CHUNK_PER_PARAMETER * sum(unit.parameters for unit in costs))
    largest = max(1, budget // sum(unit.activations for unit in costs))
    return ceil_div(batch, ceil_div(batch, largest))


def _ipu_settings(cfg: CfgNode, precision: Precision) -> IpuSettings:
    ipu, cache = cfg.IPU, cfg.IPU.EXECUTABLE_CACHE
    return IpuSettings(
        ipu.NUM_LOCALREPLICA,
        ipu.DEVICE_ITERATIONS,
        ipu.AMP,
        ipu.STOCHASTIC_ROUNDING,
        precision.weights if ipu.PARTIALS == "auto" else ipu.PARTIALS,
        cfg.TRAIN.OPTIMIZER.RTS,
        cfg.TRAIN.USE_CHECKPOINT,
        str(host.cache_folder() / "ipu") if cache == "auto" else cache,
        cfg.SEED,
    )
