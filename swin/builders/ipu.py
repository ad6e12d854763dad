"""Config -> what PopTorch is told."""

from __future__ import annotations

from yacs.config import CfgNode

from swin import host
from swin.backends.ipu_options import IpuSettings
from swin.devices.capabilities import Precision
from swin.objectives.base import Objective


def ipu_settings(cfg: CfgNode, precision: Precision, objective: Objective) -> IpuSettings:
    ipu, cache = cfg.IPU, cfg.IPU.EXECUTABLE_CACHE
    return IpuSettings(
        replicas=ipu.NUM_LOCALREPLICA,
        device_iterations=ipu.DEVICE_ITERATIONS,
        memory_proportion=ipu.AMP,
        stochastic_rounding=ipu.STOCHASTIC_ROUNDING,
        partials=precision.weights if ipu.PARTIALS == "auto" else ipu.PARTIALS,
        shard_optimizer=cfg.TRAIN.OPTIMIZER.RTS,
        recompute_midway=cfg.TRAIN.USE_CHECKPOINT,
        cache=str(host.cache_folder() / "ipu") if cache == "auto" else cache,
        seed=cfg.SEED,
    )
