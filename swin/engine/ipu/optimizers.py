"""Configure PopTorch's optimizers to make torch's updates, and save and load their state."""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor

from swin.engine.base import OptimOptions
from swin.engine.devices.ipu import Ipu

_HALF_LOSS_SCALE = 128.0
# These are the prefixes of PopART's names for two kinds of state.
_FIRST_MOMENT = "Accl1___"
_LOSS_SCALE = "lossScaling_"


class IpuOptimizer:
    """A PopTorch optimizer whose state can be loaded under another precision or loss scale."""

    def __init__(
        self, ipu: Ipu, optim: OptimOptions, groups: list[dict[str, Any]], dtype: torch.dtype
    ) -> None:
        vendor = ipu.poptorch.optim
        self._name = optim.optimizer.name
        self._loss_scale = optim.loss_scale or (_HALF_LOSS_SCALE if dtype == torch.half else 1.0)
        self._first_moment_type = dtype if self._name == "adamw" else torch.float32
        arguments = {
            **optim.optimizer.arguments,
            "weight_decay": 0.0,  # each group has its own
            "loss_scaling": self._loss_scale,
            "accum_type": dtype,
        }
        if self._name == "sgd":  # only a separate accumulator matches torch's update
            self.poptorch = vendor.SGD(
                groups,
                **arguments,
                use_combined_accum=False,
                velocity_accum_type=self._first_moment_type,
                max_grad_norm=optim.max_grad_norm,
            )
            return
        arguments["first_order_momentum_accum_type"] = self._first_moment_type
        if self._name == "adamw":
            self.poptorch = vendor.AdamW(groups, **arguments, max_grad_norm=optim.max_grad_norm)
            return
        # timm applies no trust ratio to a group without decay. `max_weight_norm` 0 does the same.
        groups = [g if g["weight_decay"] else {**g, "max_weight_norm": 0.0} for g in groups]
        self.poptorch = vendor.LAMB(groups, **arguments, bias_correction=True)

    def state(self) -> dict[str, Any]:
        state = self.poptorch.state_dict()
        return {key: state[key] for key in ("ipu_state", "ipu_param")}

    def load(self, state: Mapping[str, Any]) -> None:
        if state["ipu_state"] is None:  # saved before the first update
            return
        tensors: dict[str, Tensor] = dict(state["ipu_state"])
        settings: dict[str, Tensor] = dict(state["ipu_param"])
        factor = 1.0
        for name, value in settings.items():
            # SGD's velocity includes the loss scale.
            if self._name == "sgd" and name.startswith(_LOSS_SCALE):
                factor = self._loss_scale / float(value)
                settings[name] = torch.full_like(value, self._loss_scale)
        # PopTorch copies a tensor's raw bytes, so its dtype must already be the expected one.
        for name, value in tensors.items():
            if name.startswith(_FIRST_MOMENT):
                tensors[name] = (value.float() * factor).to(self._first_moment_type)
        self.poptorch.load_state_dict(
            {**self.poptorch.state_dict(), "ipu_state": tensors, "ipu_param": settings}
        )
