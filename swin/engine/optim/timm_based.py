"""Subclasses of timm's Muon and LAMB, which batch their work or take sharded parameters."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import torch
from timm.optim import Lamb, Muon, muon
from torch import Tensor

from swin.engine.parallel.strategy import Shards

# These are the Newton-Schulz steps that Keller Jordan's modded-nanogpt tuned, and timm defaults to.
_COEFFICIENTS = {
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ]
}


class BatchedMuon(Muon):
    """timm's Muon, sped up by orthogonalizing all matrices of one shape together, in bfloat16."""

    dtype = torch.bfloat16
    shards: Shards | None = None  # set if the parameters are shards

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        for group in groups:
            if group["use_fallback"]:
                continue
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    shape = _matrix_shape(self._shape(parameter))
                    by_shape[(*shape[:-2], *sorted(shape[-2:]))].append(parameter)
            for matrices in by_shape.values():
                self._update(matrices, group)
        # timm's own step updates the remaining groups with AdamW.
        self.param_groups = [group for group in groups if group["use_fallback"]]
        try:
            super().step()
        finally:
            self.param_groups = groups

    def _shape(self, matrix: Tensor) -> torch.Size:
        return self.shards.full_shapes[matrix] if self.shards else matrix.shape

    def _update(self, matrices: list[Tensor], group: dict[str, Any]) -> None:
        updates = [self._direction(matrix, group["momentum"]) for matrix in matrices]
        shapes = [self._shape(matrix) for matrix in matrices]
        if self.shards:
            self.shards.apply_to_full(lambda m: self._orthogonal([m], group)[0], updates, shapes)
        else:
            updates = self._orthogonal(updates, group)
        for matrix, shape, update in zip(matrices, shapes, updates):
            scale = muon.get_lr_scale(_matrix_shape(shape)[-2:], group["adjust_lr_fn"])
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.add_(update, alpha=-group["lr"] * scale)

    def _orthogonal(self, weights: list[Tensor], group: dict[str, Any]) -> list[Tensor]:
        """Return each tensor of `weights` orthogonalized, by one batched Newton-Schulz iteration.

        The tensors are matrices, convolution filters or stacks of experts' matrices, of one matrix
        shape up to a transpose. `group` is the optimizer's parameter group.
        """
        matrices = [weight.reshape(_matrix_shape(weight.shape)) for weight in weights]
        stacked = torch.stack([_wide(matrix, matrix) for matrix in matrices])
        results = muon.zeropower_via_newtonschulz(
            stacked.flatten(0, -3),
            group["ns_steps"],
            muon.resolve_ns_coefficients(group["ns_coefficients"], _COEFFICIENTS),
            eps=group["eps"],
            dtype=self.dtype,
        )
        return [
            _wide(result, matrix).reshape(weight.shape)
            for result, matrix, weight in zip(results.reshape(stacked.shape), matrices, weights)
        ]

    def _direction(self, matrix: Any, momentum: float) -> Tensor:
        state = self.state[matrix]
        if not state:
            state.update(use_muon=True, momentum_buffer=torch.zeros_like(matrix))
        return matrix.grad.lerp(state["momentum_buffer"].lerp_(matrix.grad, 1 - momentum), momentum)


class Float32Muon(BatchedMuon):
    """A BatchedMuon that orthogonalizes in float32, for runs without fast bfloat16."""

    dtype = torch.float32


def _matrix_shape(shape: torch.Size) -> torch.Size:
    """Return a weight's shape as a matrix, in which each filter of a convolution is one row."""
    return torch.Size([shape[0], math.prod(shape[1:])]) if len(shape) == 4 else shape


def _wide(values: Tensor, matrix: Tensor) -> Tensor:
    """Transpose `values` if `matrix` has more rows than columns."""
    return values.transpose(-2, -1) if matrix.shape[-2] > matrix.shape[-1] else values


class ShardedLamb(Lamb):
    """timm's LAMB for sharded parameters, whose trust ratios need norms over all shards."""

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
