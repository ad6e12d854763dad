"""These ctypes structs mirror those of kernels.h and branch.c, which explain each field."""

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
        """Set fields by name. A tensor is stored as its address, and the struct keeps it alive."""
        self._held.append(values)
        for name, value in values.items():
            setattr(self, name, value.data_ptr() if isinstance(value, Tensor) else value)


class Operand(_Struct):
    """A GEMM operand is a strided matrix: A as [M, K], or B transposed, as [N, K]."""

    _fields_ = [("data", c_void_p), *_fields(c_long, "row_stride col_stride"), ("packed", c_void_p)]


class RowMap(_Struct):
    """A row map tells a kernel which samples to visit, and in which order to read tokens."""

    _fields_ = [*_fields(c_long, "tokens map_tokens"), *_fields(c_void_p, "samples order")]


class Attention(_Struct):
    """This struct holds the sizes, position bias and mask regions of a window attention."""

    _fields_ = [
        *_fields(c_long, "windows n heads dim"),
        ("scale", c_double),
        *_fields(c_void_p, "bias regions temperatures"),
    ]


class Branch(_Struct):
    """This struct holds every argument of a fused half-block, for forward or for backward."""

    _fields_ = [
        *_fields(c_long, "type parts slots window_slots rows run"),
        *_fields(c_long, "width hidden inner out_width samples kept norms_last"),
        *_fields(c_double, "eps scale"),
        ("row_map", RowMap),
        ("attention", ctypes.POINTER(Attention)),
        *_fields(c_void_p, "norm_weight norm_bias"),
        *_fields(Operand, "first second"),
        *_fields(c_void_p, "first_bias second_bias x stored y out"),
        *_fields(c_void_p, "grad_out grad_first grad_second sums grad_bias grad_temperatures"),
    ]
