"""This module caches values that are derived from constant weights, such as their packed form."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Hashable, Iterator, TypeVar

from torch import Tensor, nn

T = TypeVar("T")

_state = threading.local()


@contextlib.contextmanager
def constant_weights(derived: dict[Hashable, Any]) -> Iterator[None]:
    """Treat the weights as constant on this thread, and cache derived values in `derived`.

    The caller must not write to a weight's `.data` while it keeps that cache: unlike other in-place
    changes, such a write cannot be detected.
    """
    before = getattr(_state, "derived", None)
    _state.derived = derived
    try:
        yield
    finally:
        _state.derived = before


def are_constant() -> bool:
    """Return whether this thread is inside `constant_weights`."""
    return getattr(_state, "derived", None) is not None


def once(weight: Tensor, form: Hashable, make: Callable[[], T]) -> T:
    """Return `make()`, cached by weight and `form` while inside `constant_weights`.

    Only parameters are cached. A computed weight, such as a parametrized one, is new in every call.
    """
    if not (are_constant() and isinstance(weight, nn.Parameter)):
        return make()
    key = (weight, form)
    state = (weight.data_ptr(), weight.is_inference() or weight._version)
    if _state.derived.get(key, (None,))[0] != state:
        _state.derived[key] = state, make()
    return _state.derived[key][1]
