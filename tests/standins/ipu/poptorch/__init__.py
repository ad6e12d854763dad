"""A stand-in for PopTorch 3.4 that trains on the CPU and enforces the real one's rules.

It has only real names with their real signatures, except for what begins with `seen_`, which
tests read. It proves nothing about Poplar's compiler, memory, speed or rounding.
"""

from . import _devices, optim
from ._executor import Error, PoplarExecutor, seen_executors, tracing
from ._options import (
    AutoStage,
    MeanReductionStrategy,
    Options,
    OutputMode,
    PipelinedExecution,
    ReductionType,
    TensorLocationSettings,
)

__all__ = [
    "AutoStage",
    "Error",
    "MeanReductionStrategy",
    "Options",
    "OutputMode",
    "PipelinedExecution",
    "ReductionType",
    "TensorLocationSettings",
    "optim",
    "seen_executors",
]
__version__ = "3.4.0+stand-in"


def ipuHardwareIsAvailable(num_ipus=1):
    return not _devices.emulated({})


def BeginBlock(layer_to_call, user_id=None, ipu_id=None):
    if hasattr(layer_to_call, "_block"):
        raise Error("module has already been assigned to a block")
    if ipu_id is None:
        raise Error("AutoStage.SameAsIpu needs an ipu_id")
    layer_to_call._block = user_id
    layer_to_call.register_forward_pre_hook(lambda *_: tracing.begin(user_id, ipu_id))
    return layer_to_call


def identity_loss(x, reduction):
    loss = {"mean": x.mean, "sum": x.sum, "none": lambda: x}[reduction]()
    tracing.losses.append(loss)
    return loss


def recomputationCheckpoint(*tensors):
    tracing.checkpoints.append(tracing.ipu)
    return tensors[0] if len(tensors) == 1 else tensors


def trainingModel(model, options=None, optimizer=None):
    return PoplarExecutor(
        model,
        options or Options(),
        optimizer or optim.SGD(model.parameters(), 0.01, use_combined_accum=False),
    )


def inferenceModel(model, options=None):
    return PoplarExecutor(model, options or Options(), None)
