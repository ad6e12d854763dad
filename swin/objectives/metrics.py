"""Computes scores as fractions, as scikit-learn defines them, and the curves that the report draws.

Tied values share one threshold.
"""

from __future__ import annotations

from collections import Counter
from typing import Iterable, NamedTuple

import numpy as np

_BINS = 10  # of confidence, for the calibration error
_LEVELS = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)  # of --min-confidence, for the report
_MOST_POINTS = 600  # of a curve
_MOST_RANKINGS = 8


def balanced_accuracy(labels: np.ndarray, predicted: np.ndarray) -> float:
    """Return the mean recall of the classes that have images."""
    images, _, hits = class_counts(labels, predicted)
    return float(np.mean(hits[images > 0] / images[images > 0]))


def macro_f1(labels: np.ndarray, predicted: np.ndarray) -> float:
    """Return the mean F1 over the classes that have images or were predicted."""
    images, chosen, hits = class_counts(labels, predicted)
    either = images + chosen
    return float(np.mean(2 * hits[either > 0] / either[either > 0]))


def class_counts(labels: np.ndarray, predicted: np.ndarray) -> list[np.ndarray]:
    """Count each class's images, predictions and correct predictions."""
    size = max(labels.max(), predicted.max()) + 1
    hits = labels[labels == predicted]
    return [np.bincount(classes, minlength=size) for classes in (labels, predicted, hits)]


def auroc(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Return the probability that a positive outscores a negative. There must be both."""
    positives, negatives = np.sort(scores[is_positive]), scores[~is_positive]
    below = positives.searchsorted(negatives, "left") + positives.searchsorted(negatives, "right")
    return 1 - below.sum() / 2 / len(positives) / len(negatives)


def average_precision(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Return the area under the steps of precision by recall, or 0 if nothing is positive."""
    _, chosen, hits = cuts(is_positive, scores)
    return float(np.diff(hits, prepend=0) @ (hits / chosen) / max(hits[-1], 1))


def f1(is_positive: np.ndarray, is_chosen: np.ndarray) -> float:
    """Return the F1 of one tag's decisions, or 0 if nothing is positive or chosen."""
    return float(2 * (is_positive & is_chosen).sum() / max(is_positive.sum() + is_chosen.sum(), 1))


def best_threshold(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Return the threshold that maximizes F1, midway between two neighbouring scores."""
    values, chosen, hits = cuts(is_positive, scores)
    best = np.argmax(hits / (chosen + hits[-1]))
    return float(values[best] + np.append(values, 0)[best + 1]) / 2


def cuts(is_positive: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the distinct scores, descending, and how many images and positives reach each."""
    values, group = np.unique(-scores, return_inverse=True)
    return -values, np.bincount(group).cumsum(), np.bincount(group, is_positive).cumsum()


def r2(targets: np.ndarray, predicted: np.ndarray) -> float:
    """Return the share of the targets' variance that the predictions explain."""
    error = np.square(targets - predicted).sum()
    spread = np.square(targets - targets.mean()).sum()
    # The mean of equal values may round, and would then leave a spread that is nearly 0.
    return float(1 - error / spread) if np.ptp(targets) else float(error == 0)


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


class Outcomes(NamedTuple):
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
        numbers = np.minimum((self.confidence * _BINS).astype(int), _BINS - 1)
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
    _, answered, right = cuts(is_right, confidence)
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
    _, chosen, hits = cuts(is_positive, scores)
    recall = np.append(0, hits / hits[-1])
    false_rate = np.append(0, (chosen - hits) / (chosen - hits)[-1])
    precision = hits / chosen
    return Ranking(
        name,
        _points(false_rate, recall),
        _points(recall.repeat(2)[1:-1], precision.repeat(2)),  # steps, whose area is the AP
        auroc(is_positive, scores),
        average_precision(is_positive, scores),
    )


def _points(across: np.ndarray, up: np.ndarray) -> np.ndarray:
    """Return evenly spaced points of a curve, few enough to draw."""
    kept = np.linspace(0, len(across) - 1, min(len(across), _MOST_POINTS)).round().astype(int)
    return np.column_stack([across, up])[kept]
