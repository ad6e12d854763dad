"""The Ascend NPU, as a device for the eager and pipeline backends."""

from __future__ import annotations

import importlib
from typing import Any

import torch

from swin.devices.base import Device, claim
from swin.devices.capabilities import BFLOAT16, MIXED_HALF, Precision
from swin.errors import DeviceMissing
from swin.parallel.ranks import Ranks


class Npu(Device):
    name = "npu"
    collectives = "cpu:gloo,npu:hccl"

    def __init__(self, ranks: Ranks) -> None:
        self._package = _import_torch_npu()
        self._npu = self.streams = torch.npu  # type: ignore[attr-defined]
        if not self._npu.is_available():
            remedy = "Check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES (digits and commas only)"
            raise DeviceMissing("npu", "torch_npu finds no NPU", remedy)
        self.torch_device = claim(self._npu, "npu", ranks)
        # bfloat16 came with the 910B, as did prebuilt kernels as the default and fused AdamW.
        self._is_910b_or_later = bool(self._npu.is_bf16_supported())

    def describe(self) -> str:
        return f"{self.torch_device} ({self._npu.get_device_name(self.torch_device.index)})"

    def default_precision(self, width: int) -> Precision:
        return BFLOAT16 if self._is_910b_or_later else MIXED_HALF

    def lacks(self, precision: Precision) -> str | None:
        if precision == BFLOAT16 and not self._is_910b_or_later:
            return f"{self.describe()} has no bfloat16"
        return None

    def scaler(self, first_scale: float) -> Any:
        """A 910A saturates instead of giving inf, and only this scaler reads its overflow flag."""
        return self._npu.amp.GradScaler(init_scale=first_scale)

    def adamw_options(self, scaled: bool) -> dict[str, bool]:
        """The fused kernel ignores a scaler's `grad_scale` and `found_inf`."""
        return {"fused": True} if self._is_910b_or_later and not scaled else {}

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
