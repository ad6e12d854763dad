"""What the inputs of a matrix product are rounded to. torch's autocast knows no integers."""

from __future__ import annotations

import contextlib
import enum
import threading
from typing import Callable, Iterator

from torch import Tensor

from swin.utils import compat

_state = threading.local()


class Rounding(enum.IntEnum):  # as in packing.h
    FLOAT = 0
    BF16 = 1
    INT16 = 2


def current_rounding() -> Rounding:
    if compat.cpu_autocast_dtype() is not None:
        return Rounding.BF16
    return Rounding.INT16 if getattr(_state, "int16", False) else Rounding.FLOAT


@contextlib.contextmanager
def int16_products() -> Iterator[None]:
    """As under autocast, a backward pass keeps the rounding of its forward pass."""
    before, _state.int16 = getattr(_state, "int16", False), True
    try:
        yield
    finally:
        _state.int16 = before


def keeping_rounding(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For a recomputation, which runs in backward."""
    if compat.is_capturing() or current_rounding() != Rounding.INT16:
        return function
    return int16_products()(function)
