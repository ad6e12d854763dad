"""Each evaluated image's outcome, and the figures that a report draws from them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, Sequence

import numpy as np

CALIBRATION_BINS = 10


class ClassFigures(NamedTuple):
    label: int
    images: int
    precision: float | None  # None for a class that was never predicted
    recall: float | None  # None for a class that has no image


class Bin(NamedTuple):
    number: int
    images: int
    confidence: float
    accuracy: float


class Suspects(NamedTuple):
    """Images by how little their labels fit, the worst first."""

    indices: np.ndarray
    losses: np.ndarray
    answers: list[object]  # of the judge
    note: str  # who judged


@dataclass(frozen=True)
class Outcomes:
    indices: np.ndarray  # places in the split
    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[np.ndarray]) -> Outcomes:
        table = np.concatenate(parts)
        indices, labels, predicted = table[:, :3].astype(np.int64).T
        return cls(indices, labels, predicted, table[:, 3])

    @property
    def correct(self) -> np.ndarray:
        return self.labels == self.predicted

    def per_class(self) -> list[ClassFigures]:
        """Of the classes that occur, as a label or as a prediction."""
        size = max(self.labels.max(), self.predicted.max()) + 1
        images, chosen, hits = (
            np.bincount(values, minlength=size).tolist()
            for values in (self.labels, self.predicted, self.labels[self.correct])
        )
        return [
            ClassFigures(n, images[n], _fraction(hits[n], chosen[n]), _fraction(hits[n], images[n]))
            for n in range(size)
            if images[n] or chosen[n]
        ]

    def confusions(self) -> Counter[tuple[int, int]]:
        """(label, prediction) -> images"""
        return Counter(zip(self.labels.tolist(), self.predicted.tolist()))

    def confused_pairs(self) -> list[tuple[tuple[int, int], int]]:
        """The commonest first."""
        return [(pair, n) for pair, n in self.confusions().most_common() if pair[0] != pair[1]]

    def calibration(self) -> list[Bin]:
        places = np.minimum((self.confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
        members = {int(index): places == index for index in np.unique(places)}
        return [
            Bin(
                index,
                int(inside.sum()),
                self.confidence[inside].mean(),
                self.correct[inside].mean(),
            )
            for index, inside in members.items()
        ]

    def calibration_error(self) -> float:
        gaps = (b.images * abs(b.confidence - b.accuracy) for b in self.calibration())
        return sum(gaps) / len(self.labels)

    def confident_mistakes(self, count: int) -> np.ndarray:
        """Rows of these arrays."""
        wrong = np.flatnonzero(~self.correct)
        return wrong[np.argsort(-self.confidence[wrong], kind="stable")[:count]]


def _fraction(part: int, whole: int) -> float | None:
    return part / whole if whole else None
