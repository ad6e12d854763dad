"""Computes scores as fractions, as scikit-learn defines them. Tied values share one threshold."""

from __future__ import annotations

import numpy as np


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
    return [
        np.bincount(n, minlength=size) for n in (labels, predicted, labels[labels == predicted])
    ]


def auroc(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Return the probability that a positive outscores a negative. There must be both."""
    positives, negatives = np.sort(scores[is_positive]), scores[~is_positive]
    below = sum(positives.searchsorted(negatives, side).sum() for side in ("left", "right")) / 2  # type: ignore[call-overload]
    return 1 - below / len(positives) / len(negatives)


def average_precision(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Return the area under the steps of precision by recall, or 0 if nothing is positive."""
    _, chosen, hits = cuts(is_positive, scores)
    return float(np.diff(hits, prepend=0) @ (hits / chosen) / max(hits[-1], 1))


def f1(is_positive: np.ndarray, is_chosen: np.ndarray) -> float:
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
