"""The Graphcore IPU as a device, and every option that PopTorch's compiler is given."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Any

import torch

from swin.backends.base import Execution
from swin.backends.devices import DTYPES, Device
from swin.errors import DeviceMissing
from swin.spec.devices import HALF

_SMALLEST_SHARDED = 1024  # elements; sharding a smaller tensor costs more code than it saves


class Ipu(Device):
    """The host's side of it: tensors stay on the CPU until PopTorch takes them."""

    name = "ipu"

    def __init__(self, offline: bool = False) -> None:
        self.offline = offline
        try:
            self.poptorch: Any = importlib.import_module("poptorch")
        except (ImportError, AssertionError, OSError) as error:
            absent = isinstance(error, ModuleNotFoundError) and error.name == "poptorch"
            reason = "is not installed" if absent else f"cannot start ({str(error).strip()})"
            remedy = "Enable Graphcore's Poplar SDK and install its poptorch wheel"
            raise DeviceMissing("ipu", f"poptorch {reason}", remedy) from None
        if not offline and not self.poptorch.ipuHardwareIsAvailable():
            remedy = "Check `gc-monitor`, compile without one with --compile-only"
            raise DeviceMissing("ipu", "poptorch finds no IPU", remedy)

    def describe(self) -> str:
        return "ipu (offline target)" if self.offline else "ipu"

    def make_repeatable(self) -> None:
        """It always is."""

    def versions(self) -> dict[str, str]:
        return {"poptorch": str(self.poptorch.__version__)}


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


def training_options(ipu: Ipu, execution: Execution, settings: IpuSettings) -> Any:
    poptorch, options = ipu.poptorch, _shared_options(ipu, execution, settings)
    options.deviceIterations(settings.device_iterations)
    options.Training.gradientAccumulation(execution.accumulation)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)
    if execution.precision == HALF:  # a sum of a thousand gradients would overflow
        strategy = poptorch.MeanReductionStrategy.Running
        options.Training.setMeanAccumulationAndReplicationReductionStrategy(strategy)
    options.Precision.enableStochasticRounding(settings.stochastic_rounding)
    if settings.shard_optimizer and settings.replicas > 1:
        location = poptorch.TensorLocationSettings()
        location.useReplicatedTensorSharding(True)
        location.minElementsForReplicatedTensorSharding(_SMALLEST_SHARDED)
        options.TensorLocations.setOptimizerLocation(location)
    return options


def inference_options(ipu: Ipu, execution: Execution, settings: IpuSettings) -> Any:
    options = _shared_options(ipu, execution, settings)
    options.deviceIterations(inference_iterations(execution))
    options.Precision.enableStochasticRounding(False)
    return options


def inference_iterations(execution: Execution) -> int:
    """A pipeline needs one for each stage; twice that keeps it full for half of a call."""
    return 2 * len(execution.stages)


def _shared_options(ipu: Ipu, execution: Execution, settings: IpuSettings) -> Any:
    poptorch = ipu.poptorch
    options = poptorch.Options()
    options.replicationFactor(settings.replicas)
    options.autoRoundNumIPUs(True)
    options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.SameAsIpu))
    options.setAvailableMemoryProportion(
        {f"IPU{index}": settings.memory_proportion for index in range(len(execution.stages))}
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
