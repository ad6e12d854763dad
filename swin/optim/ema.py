"""The exponential moving average of the weights."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor, nn


class EMA:
    """With a decay of 0 it holds nothing, and the weights stand for themselves."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], decay: float) -> None:
        self.decay = decay
        self.updates = 0
        self._parameters = {name: p for name, p in parameters.items() if decay and p.requires_grad}
        self._averages = {name: _copy(p) for name, p in self._parameters.items()}

    @torch.no_grad()
    def update(self, updates: int = 1) -> float:
        """Returns the fraction of the average that was kept."""
        kept = 1.0
        for _ in range(updates):
            self.updates += 1
            # A short memory at first, or the random first weights would linger.
            kept *= min(self.decay, (1 + self.updates) / (10 + self.updates))
        if self._averages:
            weights = [parameter.data.float() for parameter in self._parameters.values()]
            torch._foreach_lerp_(list(self._averages.values()), weights, 1 - kept)
        return kept

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        weights = {name: _copy(parameter) for name, parameter in self._parameters.items()}
        self._set_weights(self._averages)
        try:
            yield
        finally:
            self._set_weights(weights)

    def state(self, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        """`model` is what a user should get; `weights` is where training stands, if elsewhere."""
        averages = {name: average.cpu() for name, average in self._averages.items()}
        return {
            "model": {**weights, **averages},
            "weights": {name: weights[name] for name in averages},
            "updates": self.updates,
        }

    def load(self, state: Mapping[str, Any]) -> dict[str, Tensor]:
        """Returns the weights to train on."""
        self.updates = state.get("updates", 0)
        for name, average in self._averages.items():
            average.copy_(state["model"][name])
        return {**state["model"], **state.get("weights", {})}

    def _set_weights(self, values: Mapping[str, Tensor]) -> None:
        for name, parameter in self._parameters.items():
            parameter.data.copy_(values[name])


def _copy(parameter: nn.Parameter) -> Tensor:
    """A plain float32 tensor, even of a parameter whose class PopTorch has swapped."""
    return torch.empty(parameter.shape, device=parameter.device).copy_(parameter.data)
