"""What is derived from weights that do not change, such as their packed form, is made once."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Hashable, Iterator, TypeVar

from torch import Tensor, nn

T = TypeVar("T")

_state = threading.local()


@contextlib.contextmanager
def constant_weights(derived: dict[Hashable, Any]) -> Iterator[None]:
    """The caller vouches for the weights, as a write to `.data` leaves no trace on a tensor."""
    before, _state.derived = getattr(_state, "derived", None), derived
    try:
        yield
    finally:
        _state.derived = before


def are_constant() -> bool:
    return getattr(_state, "derived", None) is not None


def once(weight: Tensor, form: Hashable, make: Callable[[], T]) -> T:
    """A computed weight, such as a parametrised one, is new in every call, and is not kept."""
    if not (are_constant() and isinstance(weight, nn.Parameter)):
        return make()
    key, state = (weight, form), (weight.data_ptr(), weight.is_inference() or weight._version)
    if _state.derived.get(key, (None,))[0] != state:
        _state.derived[key] = state, make()
    return _state.derived[key][1]
