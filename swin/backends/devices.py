"""What differs between the devices that run torch eagerly. The NPU is in `npu`."""

from __future__ import annotations

import contextlib
import os
import platform
from types import ModuleType
from typing import Any, ContextManager

import torch

from swin import compat, host
from swin.backends.ranks import Ranks
from swin.errors import DeviceMissing, InputError
from swin.spec.devices import BFLOAT16, FLOAT, MIXED_HALF, Precision

DTYPES = {"float": torch.float32, "bfloat16": torch.bfloat16, "half": torch.float16}

_NARROWEST_FOR_BFLOAT16 = 96  # below this, the casts cost a CPU more than the products gain


class Device:
    """Making one claims the device for this rank, or raises DeviceMissing."""

    name: str
    place = torch.device("cpu")
    collectives = "gloo"
    streams: ModuleType | None = None  # `torch.cuda` or its like, where copies can overlap

    def describe(self) -> str:
        raise NotImplementedError

    def default_precision(self, width: int) -> Precision:
        return FLOAT

    def lacks(self, precision: Precision) -> str | None:
        """Why this very chip cannot do a precision that its kind can."""
        return None

    def has_fast_bfloat16(self) -> bool:
        return self.lacks(BFLOAT16) is None

    def autocast(self, precision: Precision) -> ContextManager[Any]:
        if precision == FLOAT:
            return contextlib.nullcontext()
        return torch.autocast(self.name, dtype=DTYPES[precision.compute])

    def scaler(self, first_scale: float) -> Any:
        return compat.grad_scaler(self.name, first_scale)

    def adamw_options(self, scaled: bool) -> dict[str, bool]:
        return {"fused": True}

    def make_repeatable(self) -> None:
        torch.use_deterministic_algorithms(True)

    def versions(self) -> dict[str, str]:
        """Of the vendor's software, for a bug report."""
        return {}


class Cpu(Device):
    name = "cpu"

    def __init__(self, ranks: Ranks) -> None:
        share = max(1, host.cores() // ranks.local_count)
        asked = os.environ.get("OMP_NUM_THREADS", "")
        if asked == "1" and ranks.local_count > 1:  # torchrun's doing, not the user's
            torch.set_num_threads(share)
        elif not asked:
            torch.set_num_threads(min(share, torch.get_num_threads()))

    def describe(self) -> str:
        threads = torch.get_num_threads()
        return f"cpu ({platform.machine()}, {threads} thread{'s' * (threads > 1)})"

    def default_precision(self, width: int) -> Precision:
        gains = self.has_fast_bfloat16() and width >= _NARROWEST_FOR_BFLOAT16
        return BFLOAT16 if gains else FLOAT

    def lacks(self, precision: Precision) -> str | None:
        if precision == MIXED_HALF and not compat.CPU_HALF:
            return f"torch {torch.__version__} has no float16 on the CPU"
        return None

    def has_fast_bfloat16(self) -> bool:
        return host.has_native_bfloat16()

    def adamw_options(self, scaled: bool) -> dict[str, bool]:
        # With torch_npu imported, leaving `foreach` open would start the NPU.
        return {"fused": True} if compat.CPU_FUSED_ADAMW else {"foreach": False}

    def make_repeatable(self) -> None:
        """It always is."""


class Cuda(Device):
    name = "cuda"
    collectives = "cpu:gloo,cuda:nccl"
    streams = torch.cuda

    def __init__(self, ranks: Ranks) -> None:
        if not torch.cuda.is_available():
            found = "finds no GPU" if torch.version.cuda else "was built without CUDA"
            remedy = "Install NVIDIA's driver and a CUDA build of torch"
            raise DeviceMissing("cuda", f"torch {torch.__version__} {found}", remedy)
        self.place = claim(torch.cuda, "cuda", ranks)
        torch.backends.cudnn.allow_tf32 = False  # on by default, and `float` must mean float32

    def describe(self) -> str:
        return f"{self.place} ({torch.cuda.get_device_name(self.place)})"

    def default_precision(self, width: int) -> Precision:
        return MIXED_HALF if self.lacks(BFLOAT16) else BFLOAT16

    def lacks(self, precision: Precision) -> str | None:
        if precision == BFLOAT16 and torch.cuda.get_device_capability(self.place)[0] < 8:
            return f"{self.describe()} has no bfloat16"
        return None

    def make_repeatable(self) -> None:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        super().make_repeatable()

    def versions(self) -> dict[str, str]:
        return {"CUDA": str(torch.version.cuda)}


def claim(module: Any, name: str, ranks: Ranks) -> torch.device:
    """One card for each rank on this node."""
    if ranks.local_count > module.device_count():
        raise InputError(
            f"{ranks.local_count} ranks were started on this node, but it shows "
            f"{module.device_count()} {name} devices. Start one rank for each device."
        )
    module.set_device(ranks.local_rank)
    return torch.device(f"{name}:{ranks.local_rank}")
