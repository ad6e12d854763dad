"""Compute the learning rate as a function of the step, so that it has no state to save."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Sequence

from swin.model.resolution import Curriculum

_LINEAR_END = 0.01  # the linear schedule ends at this fraction of the peak, as Microsoft's does


@dataclass(frozen=True)
class Schedule:
    """A learning rate schedule with linear warm-up. All lengths are in optimizer updates."""

    name: str
    steps: int
    peak: float
    warmup_steps: int = 0
    first: float = 0.0
    last: float = 0.0
    cosine_after_warmup: bool = True
    decay_steps: int = 1
    milestones: Sequence[int] = ()
    decay: float = 0.1
    curriculum: Curriculum | None = None  # If set, cosine and linear decay go by FLOPs spent.

    def work(self, steps: int) -> float:
        """Return the FLOPs of the first `steps` updates, counted in updates on full-size images."""
        return self.curriculum.work(steps) if self.curriculum else steps

    def __call__(self, step: int) -> float:
        """Return the learning rate of the update with the zero-based index `step`."""
        if step < self.warmup_steps:
            return self.first + (self.peak - self.first) * step / self.warmup_steps
        if self.name == "step":
            return self.peak * self.decay ** (step // self.decay_steps)
        if self.name == "multistep":
            return self.peak * self.decay ** sum(step >= at for at in self.milestones)
        start = self.warmup_steps if self.cosine_after_warmup or self.name == "linear" else 0
        before = self.work(start)
        done = min(1.0, (self.work(step) - before) / max(1, self.work(self.steps) - before))
        if self.name == "linear":
            return self.peak * (1 - (1 - _LINEAR_END) * done)
        return self.last + (self.peak - self.last) * (1 + math.cos(math.pi * done)) / 2
