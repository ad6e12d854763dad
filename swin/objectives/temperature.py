"""Fits the one number by which logits are divided to calibrate them (Guo et al., 2017)."""

from __future__ import annotations

import math
from typing import Any, Callable, Mapping

import torch
from torch import Tensor

from swin.objectives.base import Objective

# The deviation of a normal prior on log T. Without one, a few validation images that are all
# classified correctly would drive T to 0, and every answer to certainty.
_PRIOR = 0.5
_WIDEST = 4.0  # log T
_TOLERANCE = 1e-4
_GOLDEN = (math.sqrt(5) - 1) / 2


class TemperatureScaled(Objective):
    """The base of the tasks whose logits TEST.CALIBRATE divides by a temperature."""

    averages = True
    has_confidence = True
    temperature = 1.0

    def state(self) -> dict[str, Any]:
        return {} if self.temperature == 1 else {"temperature": self.temperature}

    def load(self, state: Mapping[str, Any]) -> None:
        self.temperature = state.get("temperature", 1.0) if self.task.calibrates else 1.0

    @torch.no_grad()
    def fold_into(self, head: Any) -> None:
        """Divide the head's weights by the temperature, which then is 1."""
        if self.temperature != 1:
            head.weight.div_(self.temperature)
            head.bias.div_(self.temperature)
            self.temperature = 1.0


def fit_temperature(summed_loss: Callable[[float], Tensor]) -> float:
    """Return the most probable temperature, given the negative log-likelihood at any."""

    def cost(logarithm: float) -> float:
        return float(summed_loss(math.exp(logarithm))) + (logarithm / _PRIOR) ** 2 / 2

    # A golden-section search, which needs one new value in each round.
    near, far = -_WIDEST, _WIDEST
    best = far - _GOLDEN * (far - near)
    lowest = cost(best)
    while abs(far - near) > _TOLERANCE:
        trial = near + _GOLDEN * (far - near)
        if (value := cost(trial)) < lowest:
            near, best, lowest = best, trial, value
        else:
            near, far = trial, near
    return math.exp(best)
