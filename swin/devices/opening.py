"""Open a device by its name."""

from __future__ import annotations

import importlib.util
import logging

import torch

from swin.devices.base import Device
from swin.devices.cpu import Cpu
from swin.devices.cuda import Cuda
from swin.devices.ipu import Ipu
from swin.devices.npu import Npu
from swin.errors import DeviceMissing
from swin.parallel.ranks import Ranks

log = logging.getLogger(__name__)


def open_device(name: str, ranks: Ranks) -> Device:
    """Open the named device for this rank. `auto` tries CUDA, then an NPU, then the CPU."""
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
