"""Per-thread settings of the C kernels: the precision of matmuls, and a cache of packed weights."""

from __future__ import annotations

import enum
import threading
from typing import Any, Callable, ContextManager, Hashable, TypeVar

from torch import Tensor, nn

from swin.utils import compat, host

T = TypeVar("T")


class _State(threading.local):
    int16 = False
    derived: dict[Hashable, Any] | None = None


_state = _State()


class Rounding(enum.IntEnum):
    """The type to which our C matmul converts its operands. The values match kernels.h."""

    FLOAT = 0
    BF16 = 1
    INT16 = 2


def current_rounding() -> Rounding:
    """Return the precision of this thread's C matmuls.

    That is BF16 under CPU autocast, INT16 inside `int16_products`, and otherwise FLOAT.
    """
    if compat.cpu_autocast_dtype() is not None:
        return Rounding.BF16
    return Rounding.INT16 if _state.int16 else Rounding.FLOAT


def int16_products() -> ContextManager[None]:
    """Return a context in which this thread's C matmuls quantize their operands to int16.

    As under autocast, a backward pass uses the precision of its forward pass.
    """
    return host.setting(_state, "int16", True)


def keeping_rounding(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Wrap `function` so that it still uses int16 when checkpointing recomputes it in backward."""
    if compat.is_capturing() or current_rounding() != Rounding.INT16:
        return function
    return int16_products()(function)  # type: ignore[operator]


def constant_weights(derived: dict[Hashable, Any]) -> ContextManager[None]:
    """Return a context for inference, in which kernels cache prepacked weights in `derived`.

    The caller must not write to a weight's `.data` while it keeps that cache: unlike other in-place
    changes, such a write cannot be detected.
    """
    return host.setting(_state, "derived", derived)


def are_constant() -> bool:
    """Return whether this thread is inside `constant_weights`, which caches packed weights."""
    return _state.derived is not None


def once(weight: Tensor, form: Hashable, make: Callable[[], T]) -> T:
    """Return `make()`, a value derived from `weight`, cached while inside `constant_weights`.

    `form` tells apart different values derived from one weight. Only an `nn.Parameter` is cached,
    as a computed weight, such as a parametrized one, is a new tensor in every call.
    """
    if _state.derived is None or not isinstance(weight, nn.Parameter):
        return make()
    key = (weight, form)
    state = (weight.data_ptr(), weight.is_inference() or weight._version)
    if _state.derived.get(key, (None,))[0] != state:
        _state.derived[key] = state, make()
    return _state.derived[key][1]
