"""Imports PopTorch and finds a Graphcore IPU or its emulator."""

from __future__ import annotations

import importlib
import os
from typing import Any

from swin.engine.devices.base import TANH_GELU, Device
from swin.errors import DeviceMissing

_EMULATOR_SWITCHES = ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL")


class Ipu(Device):
    """The host's handle on the IPUs. Tensors stay on the CPU until PopTorch takes them."""

    name = "ipu"

    def __init__(self, offline: bool = False) -> None:
        self.offline = offline
        wants_emulator = any(os.getenv(name, "0") != "0" for name in _EMULATOR_SWITCHES)
        self.emulated = wants_emulator and not offline
        try:
            self.poptorch: Any = importlib.import_module("poptorch")
        except (ImportError, AssertionError, OSError) as error:
            absent = isinstance(error, ModuleNotFoundError) and error.name == "poptorch"
            reason = "is not installed" if absent else f"cannot start ({str(error).strip()})"
            remedy = "Enable Graphcore's Poplar SDK and install its poptorch wheel"
            raise DeviceMissing("ipu", f"poptorch {reason}", remedy) from None
        if not (offline or self.emulated) and not self.poptorch.ipuHardwareIsAvailable():
            remedy = "Check `gc-monitor`, compile without one with --compile-only"
            raise DeviceMissing("ipu", "poptorch finds no IPU", remedy)

    def describe(self) -> str:
        if self.emulated:
            return "ipu (Graphcore's emulator, on the CPU)"
        return "ipu (offline target)" if self.offline else "ipu"

    def approximations(self) -> dict[str, float]:
        return dict(TANH_GELU)

    def versions(self) -> dict[str, str]:
        return {"poptorch": str(self.poptorch.__version__)}
