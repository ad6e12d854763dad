"""Keep an exponential moving average (EMA) of the weights."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor, nn


class EMA:
    """An exponential moving average of the trainable weights. A decay of 0 turns it off."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], decay: float) -> None:
        self.decay = decay
        self.updates = 0
        self._parameters = {name: p for name, p in parameters.items() if decay and p.requires_grad}
        self._averages = {name: _copy(p) for name, p in self._parameters.items()}

    @torch.no_grad()
    def update(self, updates: int = 1) -> float:
        """Move the average towards the weights, and return the share of it that was kept."""
        kept = 1.0
        for _ in range(updates):
            self.updates += 1
            # The decay warms up, or the random initial weights would linger in the average.
            kept *= min(self.decay, (1 + self.updates) / (10 + self.updates))
        if self._averages:
            weights = [parameter.data.float() for parameter in self._parameters.values()]
            torch._foreach_lerp_(list(self._averages.values()), weights, 1 - kept)
        return kept

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Put the averages into the model's parameters for the duration of the block."""
        weights = {name: _copy(parameter) for name, parameter in self._parameters.items()}
        self._set_weights(self._averages)
        try:
            yield
        finally:
            self._set_weights(weights)

    def state(self, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        """Return the averaged model under `model`, and the raw trained weights under `weights`."""
        averages = {name: average.cpu() for name, average in self._averages.items()}
        return {
            "model": {**weights, **averages},
            "weights": {name: weights[name] for name in averages},
            "updates": self.updates,
        }

    def load(self, state: Mapping[str, Any]) -> dict[str, Tensor]:
        """Restore the averages from `state`, and return the raw weights to continue training."""
        self.updates = state.get("updates", 0)
        for name, average in self._averages.items():
            average.copy_(state["model"][name])
        return {**state["model"], **state.get("weights", {})}

    def _set_weights(self, values: Mapping[str, Tensor]) -> None:
        for name, parameter in self._parameters.items():
            parameter.data.copy_(values[name])


def _copy(parameter: nn.Parameter) -> Tensor:
    """Copy a parameter to a plain float32 tensor, even if PopTorch has replaced its class."""
    return torch.empty(parameter.shape, device=parameter.device).copy_(parameter.data)
