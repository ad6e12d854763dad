"""What the code above may ask of a device."""

from __future__ import annotations

import contextlib
from types import ModuleType
from typing import Any, ContextManager, Iterator

import torch

from swin.devices.capabilities import (
    BFLOAT16,
    CAPABILITIES,
    FLOAT,
    Capabilities,
    Precision,
)
from swin.errors import InputError
from swin.parallel.ranks import Ranks
from swin.utils import compat

DTYPES = {"float": torch.float32, "bfloat16": torch.bfloat16, "half": torch.float16}


class Device:
    """Making one claims the device for this rank, or raises DeviceMissing."""

    name: str
    torch_device = torch.device("cpu")
    collectives = "gloo"
    streams: ModuleType | None = None  # `torch.cuda` or its like, where copies can overlap
    runs_on_host = False  # its arithmetic competes with the loader, and suits small chunks
    fused_adamw_can_skip = False  # it honours `found_inf`, a flag on the device

    @property
    def capabilities(self) -> Capabilities:
        return CAPABILITIES[self.name]

    @contextlib.contextmanager
    def configured(self, deterministic: bool = False) -> Iterator[None]:
        """Sets what the whole process shares, and puts it back afterwards."""
        was_on = torch.are_deterministic_algorithms_enabled()
        only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
        if deterministic:
            torch.use_deterministic_algorithms(True)
        try:
            yield
        finally:
            if deterministic:
                torch.use_deterministic_algorithms(was_on, warn_only=only_warned)

    def describe(self) -> str:
        raise NotImplementedError

    def default_precision(self, width: int) -> Precision:
        return FLOAT

    def lacks(self, precision: Precision) -> str | None:
        """Why this very chip cannot do a precision that its kind can."""
        return None

    def approximations(self) -> dict[str, float]:
        """Where it cannot be made to compute as torch does, with the error that each may cause."""
        return {}

    def emulates(self, precision: Precision) -> bool:
        return False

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

    def versions(self) -> dict[str, str]:
        """Of the vendor's software, for a bug report."""
        return {}


def claim(module: Any, name: str, ranks: Ranks) -> torch.device:
    """One card for each rank on this node."""
    if ranks.local_world_size > module.device_count():
        raise InputError(
            f"{ranks.local_world_size} ranks were started on this node, but it shows "
            f"{module.device_count()} {name} devices. Start one rank for each device."
        )
    module.set_device(ranks.local_rank)
    return torch.device(f"{name}:{ranks.local_rank}")
