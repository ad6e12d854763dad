"""Computes the report's curves: accuracy by the share answered, ROC, and precision by recall."""

from __future__ import annotations

from typing import Iterable, NamedTuple

import numpy as np

from swin.objectives import metrics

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
