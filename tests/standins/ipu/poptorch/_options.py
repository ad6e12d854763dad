import enum

import torch

AutoStage = enum.Enum("AutoStage", "SameAsIpu AutoIncrement")
OutputMode = enum.Enum("OutputMode", "Final EveryN All Sum Default")
ReductionType = enum.Enum("ReductionType", "Sum Mean NoReduction")
MeanReductionStrategy = enum.Enum("MeanReductionStrategy", "Running Post PostAndLoss")


class PipelinedExecution:
    def __init__(self, *args):
        self._names = None if args == (AutoStage.SameAsIpu,) else args

    def _stage(self, user_id, ipu_id):
        return ipu_id if self._names is None else self._names.index(user_id)


class TensorLocationSettings:
    def __init__(self, **default_values):
        self.seen_sharding = False

    def useReplicatedTensorSharding(self, use=True):
        self.seen_sharding = use
        return self

    def minElementsForReplicatedTensorSharding(self, min_elements):
        assert isinstance(min_elements, int)
        return self


class _Section:
    def __init__(self, values):
        self.seen_values = values

    def _set(self, key, value, kind):
        if self.seen_values["frozen"]:
            raise AttributeError(f"Can't modify frozen Options: {key}")
        assert isinstance(value, kind), f"{key} must be {kind}; found {value!r}"
        self.seen_values[key] = value
        return self


class _Training(_Section):
    def gradientAccumulation(self, gradient_accumulation):
        return self._set("accumulation", gradient_accumulation, int)

    def accumulationAndReplicationReductionType(self, reduction_type):
        return self._set("reduction", reduction_type, ReductionType)

    def setMeanAccumulationAndReplicationReductionStrategy(self, mean_reduction_strategy):
        return self._set("mean_strategy", mean_reduction_strategy, MeanReductionStrategy)


class _Precision(_Section):
    def enableStochasticRounding(self, enabled):
        return self._set("stochastic_rounding", enabled, bool)

    def setPartialsType(self, dtype):
        assert dtype in (torch.float, torch.half)
        return self._set("partials", dtype, torch.dtype)


class _TensorLocations(_Section):
    def setOptimizerLocation(self, location):
        return self._set("optimizer_location", location, TensorLocationSettings)


class _Popart(_Section):
    """The real one checks its keys only as it compiles. These are some of SessionOptions.cpp's."""

    _KEYS = (
        ("accumulateOuterFragmentSettings.schedule", int),
        ("defaultBufferingDepth", int),
        ("replicatedCollectivesSettings.mergeAllReduceCollectives", bool),
        ("replicatedCollectivesSettings.prepareScheduleForMergingCollectives", bool),
        ("scheduleNonWeightUpdateGradientConsumersEarly", bool),
        ("subgraphCopyingStrategy", int),
    )

    def set(self, key, value):
        assert (key, type(value)) in self._KEYS, f"Unknown {type(value).__name__} option {key}"
        return self._set(key, value, int)

    def setPatterns(self, patterns, level=2):
        return self._set("patterns", patterns, dict)


class Options(_Section):
    def __init__(self):
        counts = dict.fromkeys(("replicas", "iterations", "accumulation"), 1)
        modes = {"reduction": ReductionType.Mean, "output": OutputMode.Default}
        strategy = PipelinedExecution(AutoStage.SameAsIpu)
        super().__init__({"frozen": False, "strategy": strategy, **counts, **modes})
        self._Popart = _Popart(self.seen_values)
        self.Training = _Training(self.seen_values)
        self.Precision = _Precision(self.seen_values)
        self.TensorLocations = _TensorLocations(self.seen_values)

    def replicationFactor(self, replication_factor):
        return self._set("replicas", replication_factor, int)

    def deviceIterations(self, device_iterations):
        return self._set("iterations", device_iterations, int)

    def autoRoundNumIPUs(self, auto_round_num_ipus=True):
        return self._set("auto_round", auto_round_num_ipus, bool)

    def randomSeed(self, random_seed):
        torch.manual_seed(random_seed)
        return self._set("seed", random_seed, int)

    def setExecutionStrategy(self, strategy):
        return self._set("strategy", strategy, PipelinedExecution)

    def setAvailableMemoryProportion(self, available_memory_proportion):
        assert all(key.startswith("IPU") for key in available_memory_proportion)
        return self._set("memory", available_memory_proportion, dict)

    def enableExecutableCaching(self, path):
        return self._set("cache", path, str)

    def outputMode(self, output_mode, output_return_period=None):
        return self._set("output", output_mode, OutputMode)

    def useIpuModel(self, use_model):
        return self._set("use_model", use_model, bool)

    def useOfflineIpuTarget(self, ipu_version=2):
        return self._set("offline", ipu_version, int)
