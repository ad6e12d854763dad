"""Opens and configures an Ascend NPU through torch_npu."""

from __future__ import annotations

import contextlib
import importlib
import os
from typing import Any, Iterator

import torch
from torch import Tensor

from swin.engine.devices.base import (
    BFLOAT16,
    HALF_MATMULS,
    MIXED_HALF,
    TANH_GELU,
    Device,
    Precision,
    claim,
)
from swin.engine.parallel.ranks import Ranks
from swin.errors import DeviceMissing
from swin.utils import host


class Npu(Device):
    """The Ascend NPU that belongs to this rank."""

    name = "npu"
    collectives = "cpu:gloo,npu:hccl"

    def __init__(self, ranks: Ranks) -> None:
        self._package = _import_torch_npu()
        self._npu = self.streams = torch.npu  # type: ignore[attr-defined]
        if not self._npu.is_available():
            remedy = "Check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES (digits and commas only)"
            raise DeviceMissing("npu", "torch_npu finds no NPU", remedy)
        self.torch_device = claim(self._npu, "npu", ranks)
        # The 910B introduced bfloat16, fused AdamW and prebuilt kernels by default.
        self._is_910b_or_later = bool(self._npu.is_bf16_supported())
        self._chip = self._npu.get_device_name(self.torch_device.index)
        # Older releases have no such switch, and a user may prefer the vendor's own kernels.
        self._matches_torch = (
            hasattr(self._npu, "use_compatible_impl")
            and os.environ.get("TORCH_NPU_USE_COMPATIBLE_IMPL", "1") == "1"
        )
        self._factor_layouts: list[Any] = []

    @contextlib.contextmanager
    def configured(self, deterministic: bool = False) -> Iterator[None]:
        """Turn off HF32 convolutions and the tanh GELU, so that `float` means float32."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(host.setting(self._npu.conv, "allow_hf32", False))
            if self._matches_torch:
                stack.callback(
                    self._npu.use_compatible_impl, self._npu.are_compatible_impl_enabled()
                )
                self._npu.use_compatible_impl(True)
            stack.enter_context(super().configured(deterministic))
            yield

    def describe(self) -> str:
        return f"{self.torch_device} ({'; '.join([self._chip, *self.approximations()])})"

    def approximations(self) -> dict[str, float]:
        return {
            **({} if self._is_910b_or_later else HALF_MATMULS),
            **({} if self._matches_torch else TANH_GELU),
        }

    def default_precision(self, width: int) -> Precision:
        return BFLOAT16 if self._is_910b_or_later else MIXED_HALF

    def lacks(self, precision: Precision) -> str | None:
        if precision == BFLOAT16 and not self._is_910b_or_later:
            return f"{self.torch_device} ({self._chip}) has no bfloat16"
        return None

    def scaler(self, first_scale: float) -> Any:
        """Return torch_npu's gradient scaler, which detects a 910A's overflow without an inf."""
        return self._npu.amp.GradScaler(init_scale=first_scale)

    def adamw_options(self, scaled: bool) -> dict[str, bool]:
        """Select fused AdamW, except with a gradient scaler, which the NPU's kernel ignores."""
        return {"fused": True} if self._is_910b_or_later and not scaled else {}

    def multiply_all(self, tensors: list[Tensor], factor: Tensor) -> None:
        """Multiply the tensors in place by a scalar, which is expanded to each tensor's layout.

        torch_npu has a batched kernel for a list times a list, but none for a list times one
        tensor.
        """
        layouts = [(tensor.shape, tensor.stride()) for tensor in tensors]
        if layouts != self._factor_layouts:
            self._factors = factor.new_empty(max(tensor.numel() for tensor in tensors))
            self._factor_views = [self._factors.as_strided(*layout) for layout in layouts]
            self._factor_layouts = layouts
        self._factors.copy_(factor)
        torch._foreach_mul_(tensors, self._factor_views)

    def versions(self) -> dict[str, str]:
        cann = self._npu.utils.get_cann_version("CANN")
        return {"torch_npu": self._package.__version__, "CANN": cann or "unknown"}


def _import_torch_npu() -> Any:
    try:
        return importlib.import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            remedy = f"Install CANN and the torch-npu release for torch {torch.__version__}"
            raise DeviceMissing("npu", "torch-npu is not installed", remedy) from None
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        remedy = "Install CANN and source its set_env.sh"
        raise DeviceMissing("npu", f"torch-npu cannot start ({cause})", remedy) from None
