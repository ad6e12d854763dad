"""Opens a device by its name, for a run or for a training loop that the user writes."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
from typing import Iterator

import torch

from swin.engine.devices.accelerators import Cuda, Npu
from swin.engine.devices.base import Device
from swin.engine.devices.cpu import Cpu
from swin.engine.devices.ipu import Ipu
from swin.engine.parallel.ranks import Ranks
from swin.errors import DeviceMissing
from swin.model.geometry import Geometry
from swin.utils import host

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
            log.info(f"Using the CPU: {error.reason}.")
    return Cpu(ranks)


@contextlib.contextmanager
def autocast() -> Iterator[None]:
    """Apply the default mixed precision of the best available device, in a user's own loop.

    The precision is the one that training Swin-T on that device would use.
    """
    device = open_device("auto", Ranks(local_rank=_current_index()))
    allocator = host.keeping_freed_memory() if device.runs_on_host else contextlib.nullcontext()
    with allocator, device.autocast(device.default_precision(Geometry().embed_dim)):
        yield


def _current_index() -> int:
    """Return the index of the current GPU or NPU, so that opening a device does not change it."""
    for module in (torch.cuda, getattr(torch, "npu", None)):
        if module is not None and module.is_available():
            return module.current_device()
    return 0
