"""The structs of kernels.h and branch.c."""

from __future__ import annotations

import ctypes
from ctypes import c_double, c_long, c_void_p
from typing import Any

from torch import Tensor


def _fields(kind: type, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Struct(ctypes.Structure):
    def __init__(self, **values: Any) -> None:
        self._held: list[Any] = []
        self.update(**values)

    def update(self, **values: Any) -> None:
        """A tensor stands for its address, and lives as long as the struct."""
        self._held.append(values)
        for name, value in values.items():
            setattr(self, name, value.data_ptr() if isinstance(value, Tensor) else value)


class Operand(_Struct):
    _fields_ = [("data", c_void_p), ("across", c_long), ("along", c_long), ("packed", c_void_p)]


class Places(_Struct):
    _fields_ = [("tokens", c_long), ("samples", c_void_p), ("order", c_void_p)]


class Attention(_Struct):
    _fields_ = [
        *_fields(c_long, "windows n heads dim"),
        ("scale", c_double),
        *_fields(c_void_p, "bias regions"),
    ]


class Branch(_Struct):
    _fields_ = [
        *_fields(c_long, "type parts slots window_slots rows run"),
        *_fields(c_long, "width hidden inner out_width samples kept"),
        *_fields(c_double, "eps scale"),
        ("places", Places),
        ("attention", ctypes.POINTER(Attention)),
        *_fields(c_void_p, "norm_weight norm_bias"),
        *_fields(Operand, "first second"),
        *_fields(c_void_p, "first_bias second_bias x stored out"),
        *_fields(c_void_p, "grad_out grad_first grad_second sums grad_bias"),
    ]
