"""Where a run stands. A checkpoint stores it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Progress:
    step: int = 0  # updates so far, skipped ones included
    evaluated_step: int = 0
    best_step: int = 0  # 0 until an evaluation has counted
    best_top1: float = 0.0
    skipped: int = 0
    skipped_in_a_row: int = 0
