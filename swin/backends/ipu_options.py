"""Every option that PopTorch's compiler is given."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from swin.backends.base import RuntimeOptions
from swin.devices.base import DTYPES
from swin.devices.capabilities import HALF
from swin.devices.ipu import Ipu

_SMALLEST_SHARDED = 1024  # elements; sharding a smaller tensor costs more code than it saves


@dataclass(frozen=True)
class IpuSettings:
    replicas: int = 1
    device_iterations: int = 1
    memory_proportion: float = 0.12
    stochastic_rounding: bool = True
    partials: str = "float"
    shard_optimizer: bool = False
    recompute_midway: bool = False
    cache: str = ""
    seed: int = 0


def training_options(ipu: Ipu, runtime: RuntimeOptions, settings: IpuSettings) -> Any:
    poptorch, options = ipu.poptorch, _shared_options(ipu, runtime, settings)
    options.deviceIterations(settings.device_iterations)
    options.Training.gradientAccumulation(runtime.accumulation)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)
    if runtime.precision == HALF:  # a sum of a thousand gradients would overflow
        strategy = poptorch.MeanReductionStrategy.Running
        options.Training.setMeanAccumulationAndReplicationReductionStrategy(strategy)
    options.Precision.enableStochasticRounding(settings.stochastic_rounding)
    if settings.shard_optimizer and settings.replicas > 1:
        location = poptorch.TensorLocationSettings()
        location.useReplicatedTensorSharding(True)
        location.minElementsForReplicatedTensorSharding(_SMALLEST_SHARDED)
        options.TensorLocations.setOptimizerLocation(location)
    return options


def inference_options(ipu: Ipu, runtime: RuntimeOptions, settings: IpuSettings) -> Any:
    options = _shared_options(ipu, runtime, settings)
    options.deviceIterations(inference_iterations(runtime))
    options.Precision.enableStochasticRounding(False)
    return options


def inference_iterations(runtime: RuntimeOptions) -> int:
    """A pipeline needs one for each stage; twice that keeps it full for half of a call."""
    return 2 * len(runtime.stages)


def _shared_options(ipu: Ipu, runtime: RuntimeOptions, settings: IpuSettings) -> Any:
    poptorch = ipu.poptorch
    options = poptorch.Options()
    options.replicationFactor(settings.replicas)
    options.autoRoundNumIPUs(True)
    options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.SameAsIpu))
    options.setAvailableMemoryProportion(
        {f"IPU{index}": settings.memory_proportion for index in range(len(runtime.stages))}
    )
    options.outputMode(poptorch.OutputMode.All)  # the default gives the last micro-batch only
    options.Precision.setPartialsType(DTYPES[settings.partials])
    with torch.random.fork_rng(devices=[]):  # this call also reseeds the host
        options.randomSeed(settings.seed)
    if settings.cache:
        options.enableExecutableCaching(settings.cache)
    if ipu.offline:
        options.useOfflineIpuTarget()
    return options
