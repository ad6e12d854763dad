"""PopTorch's optimizers, set up to make torch's updates, and their state in a checkpoint."""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor

from swin.backends.base import OptimOptions
from swin.devices.ipu import Ipu

_HALF_LOSS_SCALE = 128.0
_FIRST_MOMENT, _LOSS_SCALE = "Accl1___", "lossScaling_"  # how PopART's names for them begin


class IpuOptimizer:
    def __init__(
        self, ipu: Ipu, optim: OptimOptions, groups: list[dict[str, Any]], dtype: torch.dtype
    ) -> None:
        vendor, self._name = ipu.poptorch.optim, optim.optimizer.name
        self._loss_scale = optim.loss_scale or (_HALF_LOSS_SCALE if dtype == torch.half else 1.0)
        self._first_moment_type = dtype if self._name == "adamw" else torch.float32
        arguments = {
            **optim.optimizer.arguments,
            "weight_decay": 0.0,  # each group has its own
            "loss_scaling": self._loss_scale,
            "accum_type": dtype,
        }
        if self._name == "sgd":  # only a separate accumulator gives torch's mathematics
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
        # timm gives a group without decay no trust ratio, and so does a limit of 0.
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
            if self._name == "sgd" and name.startswith(_LOSS_SCALE):  # the velocity carries it
                factor = self._loss_scale / float(value)
                settings[name] = torch.full_like(value, self._loss_scale)
        # PopTorch copies from a tensor's address, whatever its type.
        for name, value in tensors.items():
            if name.startswith(_FIRST_MOMENT):
                tensors[name] = (value.float() * factor).to(self._first_moment_type)
        self.poptorch.load_state_dict(
            {**self.poptorch.state_dict(), "ipu_state": tensors, "ipu_param": settings}
        )
