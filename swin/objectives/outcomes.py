"""Derives the figures of a classifier's report from its answer for each evaluated image."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, Sequence

import numpy as np

from swin.objectives.metrics import class_counts

CALIBRATION_BINS = 10


class ClassFigures(NamedTuple):
    """The precision and recall of one class."""

    label: int
    images: int
    precision: float | None  # None for a class that was never predicted
    recall: float | None  # None for a class that has no image


class Bin(NamedTuple):
    """The images within one tenth of the range of confidence."""

    number: int
    images: int
    confidence: float
    accuracy: float


@dataclass(frozen=True)
class Outcomes:
    """A classifier's answers, as arrays with an entry for each evaluated image."""

    indices: np.ndarray  # into the split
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
        """Return the figures of each class that occurs, as a label or as a prediction."""
        counts = zip(*(n.tolist() for n in class_counts(self.labels, self.predicted)))
        return [
            ClassFigures(label, images, _fraction(hits, chosen), _fraction(hits, images))
            for label, (images, chosen, hits) in enumerate(counts)
            if images or chosen
        ]

    def confusions(self) -> Counter[tuple[int, int]]:
        """Count the images of each pair of label and prediction."""
        return Counter(zip(self.labels.tolist(), self.predicted.tolist()))

    def confused_pairs(self) -> list[tuple[tuple[int, int], int]]:
        """Return the pairs that are mistakes, with their counts, the commonest first."""
        return [(pair, n) for pair, n in self.confusions().most_common() if pair[0] != pair[1]]

    def calibration(self) -> list[Bin]:
        """Return the bins of confidence that hold any image."""
        numbers = np.minimum((self.confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
        bins = []
        for number in np.unique(numbers).tolist():
            inside = numbers == number
            accuracy = self.correct[inside].mean()
            bins.append(Bin(number, int(inside.sum()), self.confidence[inside].mean(), accuracy))
        return bins

    def calibration_error(self) -> float:
        gaps = (b.images * abs(b.confidence - b.accuracy) for b in self.calibration())
        return sum(gaps) / len(self.labels)

    def confident_mistakes(self, count: int) -> np.ndarray:
        """Return the entries of the wrong answers that had the highest confidence."""
        wrong = np.flatnonzero(~self.correct)
        return wrong[np.argsort(-self.confidence[wrong], kind="stable")[:count]]


def _fraction(part: int, whole: int) -> float | None:
    return part / whole if whole else None
