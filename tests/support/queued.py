"""Makes the CPU queue its updates as a GPU does, and makes chosen updates non-finite."""

import torch

from swin.data.loader import TrainingLoader
from swin.engine.devices.cpu import Cpu
from tests.support.npu import FLOAT

# An epoch has 12 updates, and every sixth is logged.
SMALL = [
    *("MODEL.SWIN.DEPTHS", 1, "MODEL.SWIN.NUM_HEADS", 1, "DATA.IMG_SIZE", 16, *FLOAT),
    *("DATA.BATCH_SIZE", 4, "PRINT_FREQ", 6, "TRAIN.EMA_DECAY", 0.9, "TRAIN.OPTIMIZER.EPS", 1e-4),
]


def spoil(updates, patch=setattr):
    """Make one sample NaN in those updates, counted from 1."""
    load = TrainingLoader._load

    def spoiled(self, job):
        loaded = load(self, job)
        if job[0] + 1 in updates:
            loaded.batch.lam[0] = torch.nan
        return loaded

    patch(TrainingLoader, "_load", spoiled)


def warnings(result):
    return [line for line in result.err.splitlines() if "finite" in line]


class Event(torch.cpu.Event):
    def record(self):
        pass


def queue_on_the_cpu(can_skip=False, bad=(), patch=setattr):
    """The CPU's fused AdamW honours `found_inf` as CUDA's does, and gloo stands for NCCL."""
    patch(Cpu, "streams", torch.cpu)
    patch(Cpu, "fused_adamw_can_skip", can_skip)
    patch(torch.cpu, "Event", Event)
    patch(torch.Tensor, "pin_memory", torch.Tensor.clone)
    spoil(bad, patch)
