"""Chooses the CPU's thread count and precision."""

from __future__ import annotations

import contextlib
import os
import platform
from typing import Any, ContextManager, Iterator

import torch

from swin.engine.devices.base import BFLOAT16, FLOAT, INT16, MIXED_HALF, Device, Precision
from swin.engine.parallel.ranks import Ranks
from swin.errors import counted
from swin.kernels import cpu
from swin.kernels.cpu.state import int16_products
from swin.utils import compat, host

# Below these widths, converting to 16 bits costs about what the faster matmuls gain. Our kernels
# pay off sooner, as they convert while packing.
_MIN_WIDTH_FOR_KERNELS = 64
_MIN_WIDTH_FOR_TORCH = 96


class Cpu(Device):
    """The host's CPU, whose cores are divided among the ranks on this node."""

    name = "cpu"
    runs_on_host = True

    def __init__(self, ranks: Ranks) -> None:
        cores = max(1, host.cores() // ranks.local_world_size)
        requested = os.environ.get("OMP_NUM_THREADS", "")
        self.threads = torch.get_num_threads()
        if requested == "1" and ranks.local_world_size > 1:  # set by torchrun, not by the user
            self.threads = cores
        elif not requested:
            self.threads = min(cores, self.threads)

    @contextlib.contextmanager
    def configured(self, deterministic: bool = False) -> Iterator[None]:
        """Set the thread count and the allocator. The CPU is always deterministic."""
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            with host.keeping_freed_memory():
                yield
        finally:
            torch.set_num_threads(before)

    def describe(self) -> str:
        return f"cpu ({platform.machine()}, {counted(self.threads, 'thread')})"

    def default_precision(self, width: int) -> Precision:
        if self.has_fast_bfloat16() and width >= _MIN_WIDTH_FOR_TORCH:
            return BFLOAT16
        if width < _MIN_WIDTH_FOR_KERNELS or self.lacks(INT16):
            return FLOAT
        return BFLOAT16 if cpu.multiplies_in(torch.bfloat16) else INT16

    def lacks(self, precision: Precision) -> str | None:
        if precision == MIXED_HALF and not compat.CPU_HALF:
            return f"torch {torch.__version__} has no float16 on the CPU"
        if precision == INT16 and (reason := cpu.why_unavailable()):
            return f"that needs our compiled kernels, and {reason}"
        return None

    def autocast(self, precision: Precision) -> ContextManager[Any]:
        return int16_products() if precision == INT16 else super().autocast(precision)

    def emulates(self, precision: Precision) -> bool:
        return precision == MIXED_HALF or (precision == BFLOAT16 and not self.has_fast_bfloat16())

    def has_fast_bfloat16(self) -> bool:
        return host.has_native_bfloat16()

    def adamw_options(self, scaled: bool) -> dict[str, bool]:
        # With torch_npu imported, leaving `foreach` unset would initialize the NPU.
        return {"fused": True} if compat.CPU_FUSED_ADAMW else {"foreach": False}
