"""This module tracks the precision of the C GEMM, as torch's autocast has no integer types."""

from __future__ import annotations

import contextlib
import enum
import threading
from typing import Callable, Iterator

from torch import Tensor

from swin.utils import compat

_state = threading.local()


class Rounding(enum.IntEnum):
    """A GEMM converts its operands to one of these types. The values match kernels.h."""

    FLOAT = 0
    BF16 = 1
    INT16 = 2


def current_rounding() -> Rounding:
    """Return this thread's GEMM type: BF16 under CPU autocast, else INT16 if on, else FLOAT."""
    if compat.cpu_autocast_dtype() is not None:
        return Rounding.BF16
    return Rounding.INT16 if getattr(_state, "int16", False) else Rounding.FLOAT


@contextlib.contextmanager
def int16_products() -> Iterator[None]:
    """Quantize the operands of this thread's C GEMMs to int16.

    As under autocast, a backward pass uses the precision of its forward pass.
    """
    before = getattr(_state, "int16", False)
    _state.int16 = True
    try:
        yield
    finally:
        _state.int16 = before


def keeping_rounding(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Wrap `function` so that it still uses int16 when checkpointing recomputes it in backward."""
    if compat.is_capturing() or current_rounding() != Rounding.INT16:
        return function
    return int16_products()(function)
