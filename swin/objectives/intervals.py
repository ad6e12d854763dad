"""Estimates a 95% confidence interval for each of a task's scores, by a seeded bootstrap.

The bootstrap gives the score's standard error. A percentage then gets Wilson's interval for the
sample size that this error implies, which has a width even if every prediction is right.
"""

from __future__ import annotations

import collections
import contextlib
import math
from typing import Mapping

import numpy as np

from swin.objectives.parts import Evaluator, Records, rows_of_runs

_RESAMPLES = 200
_VALUES_IN_A_RESAMPLE = 200_000  # of the records, which bounds the cost on a large split
_FEWEST_DRAWN = 10


def intervals(
    evaluator: Evaluator, records: Records, scores: Mapping[str, float]
) -> dict[str, list[float]]:
    """Return a bootstrapped 95% confidence interval, [low, high], for each metric in `scores`.

    `records` are the per-image evaluation results. Related images (such as one patient's) form a
    group that is resampled together. With fewer than two groups, the result is empty.
    """
    groups = len(records["split_group"].unique())
    if groups < 2:
        return {}
    variances = _variances(evaluator, records)
    quantile = 1.96 + 2.4 / (groups - 1) + 4 / (groups - 1) ** 2  # approximately Student's t
    sizes = evaluator.class_sizes(records)
    sizes = sizes[sizes > 0]
    result = {}
    for name, metric in evaluator.metrics.items():
        score = float(scores.get(name, math.nan))
        if name not in variances or not math.isfinite(score):
            continue
        error = quantile * math.sqrt(variances[name])
        if metric.form.endswith("%") and 0 <= score <= 100:
            spread = score * (100 - score)
            size = spread * (1.96 / error) ** 2 if min(error, spread) > 1e-9 else groups
            if metric.is_class_mean and len(sizes):
                # Resampling cannot show the uncertainty of a rare class that has no mistake.
                size = min(size, len(sizes) ** 2 / float((1 / sizes).sum()))
            result[name] = _wilson(score, size)
        elif not metric.higher_is_better and score > 0:  # an error, whose distribution is skewed
            factor = math.exp(min(error / score, 10))
            result[name] = [score / factor, score * factor]
        else:
            result[name] = [score - error, min(score + error, metric.highest)]
    return result


def _variances(evaluator: Evaluator, records: Records) -> dict[str, float]:
    """Return each metric's bootstrap variance, resampling groups of related images in `records`.

    For a large dataset, a resample draws only m of the n groups, and the variance is scaled by
    about m / n.
    """
    records = {k: v for k, v in records.items() if k not in evaluator.unscored_records}
    groups = records["split_group"].numpy()
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    members = np.argsort(group, kind="stable")
    share = _VALUES_IN_A_RESAMPLE / sum(tensor.numel() for tensor in records.values())
    drawn = min(len(sizes), max(_FEWEST_DRAWN, round(share * len(sizes))))
    rng = np.random.default_rng(0)
    samples = collections.defaultdict(list)
    for _ in range(_RESAMPLES):
        rows = members[rows_of_runs(sizes, rng.integers(len(sizes), size=drawn))]
        # A score may be undefined on a resample, such as one that holds a single class.
        with contextlib.suppress(ValueError, ZeroDivisionError):
            for name, value in evaluator.summarize(evaluator.select(records, rows)).items():
                if math.isfinite(value):
                    samples[name].append(float(value))
    scale = drawn / (len(sizes) - 1)
    return {name: float(np.var(values)) * scale for name, values in samples.items()}


def _wilson(percent: float, size: float) -> list[float]:
    prior = 1.96**2 / size
    centre = (percent + 50 * prior) / (1 + prior)
    half = math.sqrt(prior * percent * (100 - percent) + (50 * prior) ** 2) / (1 + prior)
    return [min(max(centre - half, 0.0), percent), max(min(centre + half, 100.0), percent)]
