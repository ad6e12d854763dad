"""Deals a split's images into folds for cross-validation: stratified, and in whole groups."""

from __future__ import annotations

import numpy as np

from swin.data.split import Split
from swin.errors import InputError
from swin.utils.seeding import Stream, generator

_QUANTILES = 10


def divided_by_fold(whole: Split, folds: int, fold: int, seed: int) -> tuple[Split, Split]:
    """Return the images of the other folds, and those of that one."""
    is_held = fold_numbers(whole, folds, seed) == fold
    kept, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
    return whole.part(kept), whole.part(held, f" (fold {fold})")


def fold_numbers(split: Split, folds: int, seed: int) -> np.ndarray:
    """Return each image's fold, from 0."""
    groups = np.arange(len(split)) if split.groups is None else split.group_numbers()
    if (count := groups.max() + 1) < folds:
        unit = "images" if split.groups is None else "groups of DATA.GROUP_COLUMN"
        raise InputError(
            f"{split.source} has {count:,} {unit}, too few for {folds:,} folds. Ask for fewer."
        )
    strata = _strata(split.labels)
    order = generator(seed, Stream.FOLDS, 2).permutation(count)
    if split.groups is not None:
        return _folds_of_groups(strata, groups, order, folds)[groups]
    numbers = np.empty(len(split), np.int64)
    numbers[order[np.argsort(strata[order], kind="stable")]] = np.arange(len(split)) % folds
    return numbers


def _strata(labels: np.ndarray) -> np.ndarray:
    """Return each image's class, or its rarest tag, or the decile of its first number."""
    if labels.ndim == 1:
        return labels
    if np.isin(labels[~np.isnan(labels)], (0, 1)).all():
        has = np.column_stack([labels == 1, ~(labels == 1).any(1)])
        return (has / has.sum(0).clip(min=1)).argmax(1)
    values = labels[:, 0]
    return np.sort(values).searchsorted(values) * _QUANTILES // len(values)


def _folds_of_groups(
    strata: np.ndarray, groups: np.ndarray, order: np.ndarray, folds: int
) -> np.ndarray:
    """Put each group, the largest first, into the fold that has the least of its strata."""
    sizes = np.bincount(groups)
    strata_of = np.split(strata[np.argsort(groups, kind="stable")], sizes.cumsum()[:-1])
    weights = 1 / np.bincount(strata).clip(min=1) ** 2
    counts = np.zeros((folds, len(weights)))
    totals = np.zeros(folds)
    numbers = np.empty(len(sizes), np.int64)
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        own = strata_of[group]
        fold = numbers[group] = np.lexsort((totals, counts[:, own] @ weights[own]))[0]
        np.add.at(counts[fold], own, 1)
        totals[fold] += len(own)
    return numbers
