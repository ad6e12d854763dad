"""Where a run stands. A checkpoint stores it."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Mapping

_STORED_SCORE = "best_top1"  # the format's name for it, whatever the metric


@dataclass
class Progress:
    step: int = 0  # updates so far, skipped ones included
    evaluated_step: int = 0
    best_step: int = 0  # 0 until an evaluation has counted
    best_score: float = 0.0
    skipped: int = 0
    skipped_in_a_row: int = 0
    best_loss: float = 0.0  # breaks a tie. Where it is unknown, 0 lets the earlier one stand.

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> Progress:
        values = dict(checkpoint["progress"])
        return cls(best_score=values.pop(_STORED_SCORE), **values)

    def stored(self) -> dict[str, Any]:
        values = asdict(self)
        values[_STORED_SCORE] = values.pop("best_score")
        return values

    def take_best(self, other: Progress) -> None:
        self.best_step, self.best_score = other.best_step, other.best_score
        self.best_loss = other.best_loss

    def is_beaten_by(self, score: float, loss: float, higher_is_better: bool) -> bool:
        if not self.best_step:
            return True
        if score == self.best_score:
            return loss < self.best_loss
        return score > self.best_score if higher_is_better else score < self.best_score

    def awaits_evaluation(self, period: int, last_step: int) -> bool:
        is_over = self.evaluated_step < last_step <= self.step
        return is_over or self.evaluated_step // period < self.step // period

    def evaluations_without_gain(self, period: int) -> int:
        if not self.best_step:
            return 0
        return self.evaluated_step // period - self.best_step // period
