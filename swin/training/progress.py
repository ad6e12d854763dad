"""Track a run's step and its best score, which a checkpoint stores."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Mapping

_STORED_SCORE = "best_top1"  # the checkpoint's key for the best score, whatever the metric


@dataclass
class Progress:
    """The counters of a run, and the step, score and loss of its best evaluation."""

    step: int = 0  # updates so far, skipped ones included
    evaluated_step: int = 0
    best_step: int = 0  # 0 until there is a best evaluation
    best_score: float = 0.0
    skipped: int = 0
    skipped_in_a_row: int = 0
    best_loss: float = 0.0  # breaks ties; older checkpoints lack it, and 0 keeps their best

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> Progress:
        """Read the progress that a checkpoint stores."""
        values = dict(checkpoint["progress"])
        return cls(best_score=values.pop(_STORED_SCORE), **values)

    def stored(self) -> dict[str, Any]:
        """Return the progress as a checkpoint stores it."""
        values = asdict(self)
        values[_STORED_SCORE] = values.pop("best_score")
        return values

    def take_best(self, other: Progress) -> None:
        """Copy the best step, score and loss from `other`."""
        self.best_step = other.best_step
        self.best_score = other.best_score
        self.best_loss = other.best_loss

    def is_beaten_by(self, score: float, loss: float, higher_is_better: bool) -> bool:
        """Return whether an evaluation is a new best. The lower loss breaks a tie."""
        if not self.best_step:
            return True
        if score == self.best_score:
            return loss < self.best_loss
        return score > self.best_score if higher_is_better else score < self.best_score

    def awaits_evaluation(self, period: int, last_step: int) -> bool:
        """Return whether an evaluation is due: every `period` steps, and after the last step."""
        is_over = self.evaluated_step < last_step <= self.step
        return is_over or self.evaluated_step // period < self.step // period

    def evaluations_without_gain(self, period: int) -> int:
        if not self.best_step:
            return 0
        return self.evaluated_step // period - self.best_step // period
