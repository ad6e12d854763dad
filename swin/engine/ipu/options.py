"""Translates our settings into options for PopTorch's compiler, and into its optimizers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

import torch
from torch import Tensor

from swin.engine.base import OptimOptions, RuntimeOptions
from swin.engine.devices.base import DTYPES, HALF
from swin.engine.devices.ipu import Ipu

_MIN_SHARDED_SIZE = 1024  # elements; sharding a smaller tensor costs more code than it saves

# PopART's enums, which PopTorch takes as numbers.
_OVERLAP_MEMORY_OPTIMIZED = 3  # AccumulateOuterFragmentSchedule
_JUST_IN_TIME = 1  # SubgraphCopyingStrategy


@dataclass(frozen=True)
class IpuSettings:
    """The config's IPU settings, as plain values."""

    replicas: int = 1
    device_iterations: int = 1
    memory_proportion: float = 0.12
    stochastic_rounding: bool = True
    partials: str = "float"
    shard_optimizer: bool = False
    recompute_midway: bool = False
    cache: str = ""
    seed: int = 0
    version: int = 2  # the IPU generation that an offline target compiles for


def placement(runtime: RuntimeOptions) -> dict[str, int]:
    """Map each pipeline stage's name, such as `stage0`, to its IPU's index within a replica.

    IPUs are reserved in powers of two. The last stage takes the last reserved IPU, so that offline
    compilation counts as many IPUs as a real run, and both find the same cached executable.
    """
    last = len(runtime.stages) - 1
    ipus = [*range(last), 2 ** last.bit_length() - 1]
    return {f"stage{stage}": ipu for stage, ipu in enumerate(ipus)}


def inference_iterations(runtime: RuntimeOptions) -> int:
    """Return the micro-batches per inference call: twice what it takes to fill the pipeline."""
    return 2 * len(runtime.stages)


def compiler_options(
    ipu: Ipu, runtime: RuntimeOptions, settings: IpuSettings, training: bool
) -> Any:
    """Return the `poptorch.Options` for compiling the model, for training or else for inference."""
    poptorch = ipu.poptorch
    options = poptorch.Options()
    options.replicationFactor(settings.replicas)
    options.autoRoundNumIPUs(True)
    stages = placement(runtime)
    options.setExecutionStrategy(poptorch.PipelinedExecution(*stages))
    options.setAvailableMemoryProportion(
        {f"IPU{index}": settings.memory_proportion for index in stages.values()}
    )
    options._Popart.set("defaultBufferingDepth", 3)
    options._Popart.set("subgraphCopyingStrategy", _JUST_IN_TIME)
    options._Popart.setPatterns({"UpdateInplacePrioritiesForIpu": True})
    options.outputMode(poptorch.OutputMode.All)  # the default gives the last micro-batch only
    options.Precision.setPartialsType(DTYPES[settings.partials])
    with torch.random.fork_rng(devices=[]):  # this call also reseeds the host
        options.randomSeed(settings.seed)
    if settings.cache and not ipu.emulated:
        options.enableExecutableCaching(settings.cache)
    if ipu.offline:
        options.useIpuModel(False)  # this overrides the emulator's environment variables
        options.useOfflineIpuTarget(settings.version)
    options.Precision.enableStochasticRounding(training and settings.stochastic_rounding)
    if not training:
        options.deviceIterations(inference_iterations(runtime))
        return options

    options.deviceIterations(settings.device_iterations)
    options.Training.gradientAccumulation(runtime.accumulation)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)
    if runtime.precision == HALF:  # a sum of a thousand gradients would overflow
        strategy = poptorch.MeanReductionStrategy.Running
        options.Training.setMeanAccumulationAndReplicationReductionStrategy(strategy)
    if settings.shard_optimizer and settings.replicas > 1:
        location = poptorch.TensorLocationSettings()
        location.useReplicatedTensorSharding(True)
        location.minElementsForReplicatedTensorSharding(_MIN_SHARDED_SIZE)
        options.TensorLocations.setOptimizerLocation(location)
        for name in ("prepareScheduleForMergingCollectives", "mergeAllReduceCollectives"):
            options._Popart.set(f"replicatedCollectivesSettings.{name}", True)
    options._Popart.set("accumulateOuterFragmentSettings.schedule", _OVERLAP_MEMORY_OPTIMIZED)
    options._Popart.set("scheduleNonWeightUpdateGradientConsumersEarly", True)
    return options


_HALF_LOSS_SCALE = 128.0
# These are the prefixes of PopART's names for two kinds of state.
_FIRST_MOMENT = "Accl1___"
_LOSS_SCALE = "lossScaling_"


class IpuOptimizer:
    """A PopTorch optimizer whose state can be loaded under another precision or loss scale."""

    def __init__(
        self, ipu: Ipu, optim: OptimOptions, groups: list[dict[str, Any]], dtype: torch.dtype
    ) -> None:
        vendor = ipu.poptorch.optim
        self._name = optim.optimizer.name
        self._loss_scale = optim.loss_scale or (_HALF_LOSS_SCALE if dtype == torch.half else 1.0)
        self._first_moment_type = dtype if self._name == "adamw" else torch.float32
        arguments = {
            **optim.optimizer.arguments,
            "weight_decay": 0.0,  # each group has its own
            "loss_scaling": self._loss_scale,
            "accum_type": dtype,
        }
        if self._name == "sgd":  # only a separate accumulator matches torch's update
            self.poptorch = vendor.SGD(
                groups,
                **arguments,
                use_combined_accum=False,
                velocity_accum_type=self._first_moment_type,
                max_grad_norm=optim.max_grad_norm,
            )
            return
        arguments["first_order_momentum_accum_type"] = self._first_moment_type
        if self._name == "adamw":
            self.poptorch = vendor.AdamW(groups, **arguments, max_grad_norm=optim.max_grad_norm)
            return
        # timm applies no trust ratio to a group without decay. `max_weight_norm` 0 does the same.
        groups = [g if g["weight_decay"] else {**g, "max_weight_norm": 0.0} for g in groups]
        self.poptorch = vendor.LAMB(groups, **arguments, bias_correction=True)

    def state(self) -> dict[str, Any]:
        state = self.poptorch.state_dict()
        return {key: state[key] for key in ("ipu_state", "ipu_param")}

    def load(self, state: Mapping[str, Any]) -> None:
        if state["ipu_state"] is None:  # saved before the first update
            return
        tensors: dict[str, Tensor] = dict(state["ipu_state"])
        settings: dict[str, Tensor] = dict(state["ipu_param"])
        factor = 1.0
        for name, value in settings.items():
            # SGD's velocity includes the loss scale.
            if self._name == "sgd" and name.startswith(_LOSS_SCALE):
                factor = self._loss_scale / float(value)
                settings[name] = torch.full_like(value, self._loss_scale)
        # PopTorch copies a tensor's raw bytes, so its dtype must already be the expected one.
        for name, value in tensors.items():
            if name.startswith(_FIRST_MOMENT):
                tensors[name] = (value.float() * factor).to(self._first_moment_type)
        self.poptorch.load_state_dict(
            {**self.poptorch.state_dict(), "ipu_state": tensors, "ipu_param": settings}
        )
