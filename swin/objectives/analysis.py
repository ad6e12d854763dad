"""Computes the figures and curves that the report shows for a classifier or a multi-label model."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Iterable, NamedTuple

import numpy as np

from swin.objectives import metrics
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
    """A classifier's predictions, as arrays with an entry for each evaluated image."""

    indices: np.ndarray  # into the split
    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray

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
        """Return the expected calibration error: the mean gap between confidence and accuracy."""
        gaps = (b.images * abs(b.confidence - b.accuracy) for b in self.calibration())
        return sum(gaps) / len(self.labels)

    def confident_mistakes(self, count: int) -> np.ndarray:
        """Return the entries of the wrong predictions that had the highest confidence."""
        wrong = np.flatnonzero(~self.correct)
        return wrong[np.argsort(-self.confidence[wrong], kind="stable")[:count]]


def _fraction(part: int, total: int) -> float | None:
    return part / total if total else None


_LEVELS = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_MOST_POINTS = 600
_MOST_RANKINGS = 8


class Level(NamedTuple):
    """What one value of --min-confidence would do."""

    confidence: float
    answered: float  # the share of the images
    mistakes: int
    accuracy: float


class Coverage(NamedTuple):
    """The accuracy of the most confident answers, as more and more are given."""

    points: np.ndarray  # [points, (share answered, accuracy)]
    levels: list[Level]


class Ranking(NamedTuple):
    """How well one class or tag is told from the rest, at every threshold."""

    name: str
    roc: np.ndarray  # [points, (false positive rate, true positive rate)]
    precision: np.ndarray  # [points, (recall, precision)]
    auroc: float
    average_precision: float


def coverage(is_right: np.ndarray, confidence: np.ndarray) -> Coverage:
    """Return the accuracy that remains as the least confident predictions are withheld."""
    _, answered, right = metrics.cuts(is_right, confidence)
    levels = []
    for least in _LEVELS:
        if len(kept := is_right[confidence >= least]):
            levels.append(Level(least, len(kept) / len(is_right), (~kept).sum(), kept.mean()))
    return Coverage(_points(answered / len(is_right), right / answered), levels)


def rankings(columns: Iterable[tuple[str, np.ndarray, np.ndarray]]) -> list[Ranking]:
    """Given (name, which images are positive, scores), return the curves of the commonest few."""
    mixed = [column for column in columns if 0 < column[1].sum() < len(column[1])]
    mixed.sort(key=lambda column: -column[1].sum())
    return [_ranking(*column) for column in mixed[:_MOST_RANKINGS]]


def _ranking(name: str, is_positive: np.ndarray, scores: np.ndarray) -> Ranking:
    _, chosen, hits = metrics.cuts(is_positive, scores)
    recall = np.append(0, hits / hits[-1])
    false_rate = np.append(0, (chosen - hits) / (chosen - hits)[-1])
    precision = hits / chosen
    return Ranking(
        name,
        _points(false_rate, recall),
        _points(recall.repeat(2)[1:-1], precision.repeat(2)),  # steps, whose area is the AP
        metrics.auroc(is_positive, scores),
        metrics.average_precision(is_positive, scores),
    )


def _points(across: np.ndarray, up: np.ndarray) -> np.ndarray:
    kept = np.linspace(0, len(across) - 1, min(len(across), _MOST_POINTS)).round().astype(int)
    return np.column_stack([across, up])[kept]
