"""What each kind of device supports, and the interface that every device implements."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager, NamedTuple

import torch
from torch import Tensor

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

DTYPES = {"float": torch.float32, "bfloat16": torch.bfloat16, "half": torch.float16}

TANH_GELU = {"tanh GELU": 1e-3}  # an entry of `Device.approximations`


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


class Device:
    """The base class of devices. A constructor opens this rank's chip or raises DeviceMissing."""

    name: str
    torch_device = torch.device("cpu")
    collectives = "gloo"
    streams: Any = None  # a module like `torch.cuda`, if the device has streams
    runs_on_host = False  # it shares cores with the loader, and is faster on small chunks
    fused_adamw_can_skip = False  # fused AdamW skips an update on `found_inf`

    @property
    def capabilities(self) -> Capabilities:
        return CAPABILITIES[self.name]

    def configured(self, deterministic: bool = False) -> ContextManager[None]:
        """Return a context that applies the device's process-wide settings."""
        return contextlib.nullcontext()

    def describe(self) -> str:
        """Return a short description of the device for the log."""
        raise NotImplementedError

    def memory(self) -> int | None:
        """Return the bytes of the device's own memory, or None if its ranks share the host's."""
        return None

    def default_precision(self, width: int) -> Precision:
        """Return the precision for a model of this embedding width when the config sets none."""
        return FLOAT

    def lacks(self, precision: Precision) -> str | None:
        """Return why this particular chip cannot compute in the precision, or None if it can."""
        return None

    def approximations(self) -> dict[str, float]:
        """Map each operation that this device approximates to the relative error it may cause.

        An example is {"tanh GELU": 1e-3}. The bound is for the output of one layer of the model.
        """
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
        """Return AdamW's `fused` or `foreach` keyword. `scaled` means a GradScaler is in use."""
        return {"fused": True} if compat.FUSED_ADAMW_TAKES_ANY_STRIDES else {"foreach": True}

    def multiply_all(self, tensors: list[Tensor], factor: Tensor) -> None:
        """Multiply the tensors in place by a scalar that is on the device, in few kernels."""
        torch._foreach_mul_(tensors, factor)

    def versions(self) -> dict[str, str]:
        """Return the versions of the vendor's software, for a bug report."""
        return {}
