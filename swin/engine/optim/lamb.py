"""LAMB for sharded parameters, whose trust ratios need the norms of whole tensors."""

from __future__ import annotations

from typing import Any

import torch
from timm.optim import Lamb
from torch import Tensor

from swin.engine.parallel.shards import NeedsWholeTensors, Shards


class ShardedLamb(Lamb, NeedsWholeTensors):
    """Makes the update of timm's LAMB, with the same state, on one rank's shards."""

    shards: Shards

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            group["step"] = group.get("step", torch.zeros(())) + 1
            weights = [weight for weight in group["params"] if weight.grad is not None]
            updates = [self._direction(weight, group) for weight in weights]
            if weights and group["weight_decay"]:  # timm adapts only the tensors that decay
                of_weights, of_updates = self.shards.norms(weights + updates).chunk(2)
                is_defined = (of_weights > 0) & (of_updates > 0)
                ratios = torch.where(is_defined, of_weights / of_updates, 1.0)
                updates = [update.mul_(ratio) for update, ratio in zip(updates, ratios)]
            for weight, update in zip(weights, updates):
                weight.sub_(update, alpha=group["lr"])

    def _direction(self, weight: Any, group: dict[str, Any]) -> Tensor:
        state = self.state[weight]
        if not state:
            state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        first, second = group["betas"]
        step = float(group["step"])
        mean = state["exp_avg"].lerp_(weight.grad, 1 - first) / (1 - first**step)
        square = state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - second) / (1 - second**step)
        return mean.div_(square.sqrt_().add_(group["eps"])).add_(
            weight, alpha=group["weight_decay"]
        )
