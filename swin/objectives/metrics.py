"""Computes metrics as scikit-learn defines them (not in percent), and the report's curves.

Images with equal scores share one threshold.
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
    """Return three arrays of counts by class: true labels, predictions and correct predictions."""
    size = max(labels.max(), predicted.max()) + 1
    hits = labels[labels == predicted]
    return [np.bincount(classes, minlength=size) for classes in (labels, predicted, hits)]


def auroc(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Return the area under the ROC curve. There must be both positive and negative samples."""
    positives, negatives = np.sort(scores[is_positive]), scores[~is_positive]
    below = positives.searchsorted(negatives, "left") + positives.searchsorted(negatives, "right")
    return 1 - below.sum() / 2 / len(positives) / len(negatives)


def average_precision(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Return the area under the stepwise precision-recall curve, or 0 if nothing is positive."""
    _, chosen, hits = cuts(is_positive, scores)
    return float(np.diff(hits, prepend=0) @ (hits / chosen) / max(hits[-1], 1))


def f1(is_positive: np.ndarray, is_chosen: np.ndarray) -> float:
    """Return the binary F1 of the predictions `is_chosen`, or 0 if both arrays are all False."""
    return float(2 * (is_positive & is_chosen).sum() / max(is_positive.sum() + is_chosen.sum(), 1))


def best_threshold(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Return the threshold that maximizes F1, midway between two neighbouring scores."""
    values, chosen, hits = cuts(is_positive, scores)
    best = np.argmax(hits / (chosen + hits[-1]))
    return float(values[best] + np.append(values, 0)[best + 1]) / 2


def cuts(is_positive: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return (thresholds, samples, positives), the counts behind a ROC or precision-recall curve.

    The thresholds are the distinct scores, descending. The other two arrays count all samples, and
    the positive samples, that score at least each threshold.
    """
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
    """One of a reliability diagram's ten bins: its image count, mean confidence and accuracy."""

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
        """Return the image count, precision and recall of each true or predicted class."""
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
        """Return ((true class, predicted class), count) for each kind of error, commonest first."""
        return [(pair, n) for pair, n in self.confusions().most_common() if pair[0] != pair[1]]

    def calibration(self) -> list[Bin]:
        """Return the size, mean confidence and accuracy of each non-empty bin of confidence."""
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
        """Return the positions, in this tuple's arrays, of the `count` most confident errors."""
        wrong = np.flatnonzero(~self.correct)
        return wrong[np.argsort(-self.confidence[wrong], kind="stable")[:count]]


def _fraction(part: int, total: int) -> float | None:
    return part / total if total else None


class Level(NamedTuple):
    """The coverage and accuracy that remain if predictions below one confidence are withheld."""

    confidence: float
    answered: float  # the share of the images
    mistakes: int
    accuracy: float


class Coverage(NamedTuple):
    """The curve of accuracy against coverage, as the least confident predictions are withheld."""

    points: np.ndarray  # [points, (share answered, accuracy)]
    levels: list[Level]


class Ranking(NamedTuple):
    """The one-vs-rest ROC and precision-recall curves of one class or tag, with their areas."""

    name: str
    roc: np.ndarray  # [points, (false positive rate, true positive rate)]
    precision: np.ndarray  # [points, (recall, precision)]
    auroc: float
    average_precision: float


def coverage(is_right: np.ndarray, confidence: np.ndarray) -> Coverage:
    """Return accuracy against the share of images predicted, as a confidence threshold varies."""
    _, answered, right = cuts(is_right, confidence)
    levels = []
    for least in _LEVELS:
        if len(kept := is_right[confidence >= least]):
            levels.append(Level(least, len(kept) / len(is_right), (~kept).sum(), kept.mean()))
    return Coverage(_points(answered / len(is_right), right / answered), levels)


def rankings(columns: Iterable[tuple[str, np.ndarray, np.ndarray]]) -> list[Ranking]:
    """Return ROC and precision-recall curves for up to 8 classes: those with the most positives.

    Each item of `columns` is (class name, whether each image is positive, each image's score). A
    class whose images are all positive or all negative is skipped.
    """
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
    """Return a curve as [points, 2], subsampled for plotting. `across` is x, and `up` is y."""
    kept = np.linspace(0, len(across) - 1, min(len(across), _MOST_POINTS)).round().astype(int)
    return np.column_stack([across, up])[kept]
