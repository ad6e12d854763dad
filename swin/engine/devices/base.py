"""What each kind of device supports, and the interface that every device implements."""

from __future__ import annotations

import contextlib
from types import ModuleType
from typing import Any, ContextManager, Iterator, NamedTuple

import torch
from torch import Tensor

from swin.engine.parallel.ranks import Ranks
from swin.errors import InputError
from swin.utils import compat


class Precision(NamedTuple):
    """The number format of the computation, and that of the stored weights."""

    compute: str
    weights: str

    def __str__(self) -> str:
        return f"[{self.compute}, {self.weights}]"


FLOAT = Precision("float", "float")
BFLOAT16 = Precision("bfloat16", "float")
INT16 = Precision("int16", "float")
MIXED_HALF = Precision("half", "float")
HALF = Precision("half", "half")

# Each approximation that a device may make, with a bound on its relative error in one unit.
TANH_GELU = {"tanh GELU": 1e-3}
HALF_MATMULS = {"float32 multiplied in float16": 1e-2}


class Capabilities(NamedTuple):
    """The precisions, optimizers and execution modes that a kind of device supports."""

    precisions: tuple[Precision, ...] = (FLOAT, BFLOAT16, MIXED_HALF)
    cannot_clip: tuple[str, ...] = ()  # the optimizers whose gradients it cannot clip
    static_shapes: bool = False
    prefers_masking: bool = False  # skipping dropped samples would launch more kernels
    # The vendor compiles the whole update, and one process drives all chips.
    compiles_ahead: bool = False


CAPABILITIES = {
    "cpu": Capabilities(precisions=(FLOAT, BFLOAT16, MIXED_HALF, INT16)),
    "cuda": Capabilities(prefers_masking=True),
    "npu": Capabilities(static_shapes=True),
    "ipu": Capabilities(
        precisions=(FLOAT, HALF),
        cannot_clip=("lamb", "sgd"),  # its LAMB takes no limit, and its SGD clips the momentum
        static_shapes=True,
        compiles_ahead=True,
    ),
}


DTYPES = {"float": torch.float32, "bfloat16": torch.bfloat16, "half": torch.float16}


class Device:
    """The base class of devices. Each selects the rank's chip, or raises DeviceMissing."""

    name: str
    torch_device = torch.device("cpu")
    collectives = "gloo"
    streams: ModuleType | None = None  # a module like `torch.cuda`, if the device has streams
    runs_on_host = False  # it shares cores with the loader, and is faster on small chunks
    fused_adamw_can_skip = False  # fused AdamW skips an update on `found_inf`

    @property
    def capabilities(self) -> Capabilities:
        return CAPABILITIES[self.name]

    @contextlib.contextmanager
    def configured(self, deterministic: bool = False) -> Iterator[None]:
        """Apply the device's process-wide settings for the duration of the block."""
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
        """Return a short description of the device for the log."""
        raise NotImplementedError

    def memory(self) -> int | None:
        """Return the bytes of the device's own memory, or None if its ranks share the host's."""
        if not self.streams:
            return None
        return self.streams.get_device_properties(self.torch_device).total_memory

    def default_precision(self, width: int) -> Precision:
        """Return the precision for a model of this embedding width when the config sets none."""
        return FLOAT

    def lacks(self, precision: Precision) -> str | None:
        """Return why this particular chip cannot compute in the precision, or None if it can."""
        return None

    def approximations(self) -> dict[str, float]:
        """Return the operations that the device only approximates, each with an error bound."""
        return {}

    def emulates(self, precision: Precision) -> bool:
        """Return whether the precision runs without hardware support, and so slowly."""
        return False

    def has_fast_bfloat16(self) -> bool:
        return self.lacks(BFLOAT16) is None

    def autocast(self, precision: Precision) -> ContextManager[Any]:
        if precision == FLOAT:
            return contextlib.nullcontext()
        # A pass uses each weight once, and the cache would hold a 16-bit copy of the whole model.
        return torch.autocast(self.name, dtype=DTYPES[precision.compute], cache_enabled=False)

    def scaler(self, first_scale: float) -> Any:
        """Return a gradient scaler for float16 training that starts at `first_scale`."""
        return compat.grad_scaler(self.name, first_scale)

    def adamw_options(self, scaled: bool) -> dict[str, bool]:
        """Return the keywords that select AdamW's kernel. `scaled` means a scaler is in use."""
        return {"fused": True} if compat.FUSED_ADAMW_TAKES_ANY_STRIDES else {"foreach": True}

    def multiply_all(self, tensors: list[Tensor], factor: Tensor) -> None:
        """Multiply the tensors in place by a scalar that is on the device, in few kernels."""
        torch._foreach_mul_(tensors, factor)

    def versions(self) -> dict[str, str]:
        """Return the versions of the vendor's software, for a bug report."""
        return {}


def claim(module: Any, name: str, ranks: Ranks) -> torch.device:
    """Select the GPU or NPU of this local rank. `module` is `torch.cuda` or `torch.npu`."""
    if ranks.local_world_size > module.device_count():
        raise InputError(
            f"{ranks.local_world_size} ranks were started on this node, but it shows "
            f"{module.device_count()} {name} devices. Start one rank for each device."
        )
    module.set_device(ranks.local_rank)
    return torch.device(f"{name}:{ranks.local_rank}")
