"""Gives a user's own loop the precision and the allocator that a run would have."""

from __future__ import annotations

import contextlib
from typing import Iterator

import torch

from swin.architecture.geometry import Geometry
from swin.devices.opening import open_device
from swin.parallel.ranks import Ranks
from swin.utils import host


@contextlib.contextmanager
def autocast() -> Iterator[None]:
    """Compute as a run of Swin-T does by default, on the device that `auto` chooses."""
    device = open_device("auto", Ranks(local_rank=_current_index()))
    allocator = host.keeping_freed_memory() if device.runs_on_host else contextlib.nullcontext()
    with allocator, device.autocast(device.default_precision(Geometry().embed_dim)):
        yield


def _current_index() -> int:
    """Return the accelerator that the caller has selected, which opening one must not change."""
    for module in (torch.cuda, getattr(torch, "npu", None)):
        if module is not None and module.is_available():
            return module.current_device()
    return 0
