"""timm's Muon orthogonalises in bfloat16, and has no option for another type."""

from __future__ import annotations

from typing import Any

import torch
from timm.optim import Muon, muon

__all__ = ["Float32Muon", "Muon"]


class Float32Muon(Muon):
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        for group in groups:
            if not group["use_fallback"]:
                for parameter in group["params"]:
                    self._update_matrix(parameter, group)
        self.param_groups = [group for group in groups if group["use_fallback"]]
        try:
            super().step()
        finally:
            self.param_groups = groups

    def _update_matrix(self, parameter: Any, group: dict[str, Any]) -> None:
        state, momentum = self.state[parameter], group["momentum"]
        if not state:
            state.update(use_muon=True, momentum_buffer=torch.zeros_like(parameter))
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        state["momentum_buffer"].lerp_(parameter.grad, 1 - momentum)
        update = muon.zeropower_via_newtonschulz(
            parameter.grad.lerp(state["momentum_buffer"], momentum),
            group["ns_steps"],
            muon.resolve_ns_coefficients(group["ns_coefficients"], muon._COEFFICIENTS),
            eps=group["eps"],
            dtype=torch.float32,
        )
        scale = muon.get_lr_scale(update.shape, group["adjust_lr_fn"])
        parameter.add_(update, alpha=-group["lr"] * scale)
