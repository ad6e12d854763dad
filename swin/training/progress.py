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

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> Progress:
        values = dict(checkpoint["progress"])
        return cls(best_score=values.pop(_STORED_SCORE), **values)

    def stored(self) -> dict[str, Any]:
        values = asdict(self)
        values[_STORED_SCORE] = values.pop("best_score")
        return values

    def forget_best(self) -> None:
        self.best_step, self.best_score = 0, 0.0
