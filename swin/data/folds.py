"""Draws stratified validation hold-outs and cross-validation folds that keep groups intact."""

from __future__ import annotations

from typing import Any

import numpy as np

from swin.data.split import Split
from swin.errors import InputError
from swin.utils.seeding import Stream, generator

_QUANTILES = 10


def draw_hold_out(
    split: Split, share: float, seed: int, penalties: np.ndarray | None = None
) -> np.ndarray:
    """Return a boolean mask of the images to hold out for validation, stratified by class.

    It takes the fraction `share` of each class's groups (such as patients, or else single images):
    at least one, but never all. The choice is random, but groups with lower `penalties` go first.
    """
    groups: Any = slice(None)  # Each image is a group, which saves arrays of a large set's size.
    strata = split.strata
    if split.groups is not None:
        groups = split.group_numbers()
        strata = strata[np.unique(groups, return_index=True)[1]]
    order = generator(seed, Stream.HOLD_OUT).permutation(len(strata))
    keys = [strata[order]] if penalties is None else [penalties[order], strata[order]]
    order = order[np.lexsort(keys)]
    counts = np.bincount(strata)
    held = np.minimum(np.maximum(np.round(counts * share), share > 0), counts - 1).clip(min=0)
    runs = np.column_stack([held, counts - held]).astype(int).ravel()  # held and kept, by class
    is_held = np.empty(len(strata), bool)
    is_held[order] = np.tile([True, False], len(counts)).repeat(runs)
    return is_held[groups]


def covering_hold_out(split: Split, share: float, seed: int, must_train: np.ndarray) -> np.ndarray:
    """Return a boolean mask of validation images, with each class on both sides where possible.

    About the fraction `share` is held out, in whole groups (such as patients). A group is never
    held out if the boolean mask `must_train` is true for one of its images.
    """
    if split.groups is None and split.labels.ndim == 1:  # Drawing by class covers the classes.
        return draw_hold_out(split, share, seed, must_train) & ~must_train
    groups = split.group_numbers()
    sizes = np.bincount(groups)
    is_barred = np.bincount(groups, must_train) > 0
    is_large = sizes > 2 * max(share * len(split), np.sort(sizes)[(len(sizes) - 1) // 2])
    is_drawn = draw_hold_out(split, share, seed, 2 * is_barred + is_large)
    is_held = (np.bincount(groups, is_drawn) > 0) & ~is_barred
    if not share:
        return is_held[groups]

    # Each (member, label) says that a group holds a class.
    images, labels = classes_by_image(split)
    width = labels.max(initial=0) + 1
    members, labels = np.divmod(np.unique(groups[images] * width + labels), width)
    totals = np.bincount(labels)
    preference = generator(seed, Stream.HOLD_OUT, 1).random(len(sizes)) + is_large
    drawn = is_held.sum()

    def counts(side: np.ndarray) -> np.ndarray:
        return np.bincount(labels[side[members]], minlength=len(totals))

    def move_one(candidates: np.ndarray, side: np.ndarray) -> None:
        """Move a candidate out of its side, unless it is that side's last group of some class."""
        candidates = np.setdiff1d(candidates, members[side[members] & (counts(side)[labels] == 1)])
        if len(candidates):
            is_held[candidates[preference[candidates].argmin()]] ^= True

    while (untrained := (counts(~is_held) == 0)[labels]).any():
        is_held[members[untrained.argmax()]] = False
    for label in sorted(np.flatnonzero(counts(is_held) == 0), key=totals.__getitem__):
        holders = members[labels == label]
        if not is_held[holders].any():
            move_one(holders[~is_barred[holders]], ~is_held)
    for _ in range(is_held.sum() - drawn):
        move_one(np.flatnonzero(is_held), is_held)
    return is_held[groups]


def classes_by_image(split: Split) -> tuple[np.ndarray, np.ndarray]:
    """Return parallel arrays (image indices, class indices), for each class that an image has.

    In multi-label data, lacking a tag counts as a further class, as its score needs negatives too.
    """
    labels = split.labels
    if labels.ndim == 1:
        return np.arange(len(split)), labels.astype(np.int64)
    if split.has_counts:
        present = labels > 0
    else:
        present = np.hstack([labels == 1, labels == 0]) & _are_tags(labels)
    images, classes = np.nonzero(present)
    return images, classes


def absent_classes(split: Split, is_chosen: np.ndarray) -> list[str]:
    """Return the names of the split's classes that none of the chosen images has."""
    images, labels = classes_by_image(split)
    absent = np.setdiff1d(labels, labels[is_chosen[images]])
    return [split.classes[label] for label in absent if label < len(split.classes)]


def fold_numbers(split: Split, folds: int, seed: int) -> np.ndarray:
    """Return each image's cross-validation fold, from 0, stratified and keeping groups intact."""
    groups = split.group_numbers()
    if (count := groups.max(initial=-1) + 1) < folds:
        unit = "images" if split.groups is None else "groups (of DATA.GROUP_COLUMN, or of copies)"
        raise InputError(
            f"{split.source} has {count:,} {unit}, too few for {folds:,} folds. Ask for fewer."
        )
    order = generator(seed, Stream.FOLDS, 2).permutation(count)
    return assign_folds(split.labels, None if split.groups is None else groups, order, folds)


def assign_folds(
    labels: np.ndarray, groups: np.ndarray | None, order: np.ndarray, folds: int
) -> np.ndarray:
    """Return each image's cross-validation fold, stratified by `labels` and keeping groups intact.

    `groups` has each image's group index, or is None. `order` is a random permutation of the
    groups, or else of the images. Each group, largest first, joins the fold with the least of its
    classes.
    """
    strata = _strata(labels)
    if groups is None:
        numbers = np.empty(len(labels), np.int64)
        numbers[order[np.argsort(strata[order], kind="stable")]] = np.arange(len(labels)) % folds
        return numbers
    sizes = np.bincount(groups)
    strata_of = np.split(strata[np.argsort(groups, kind="stable")], sizes.cumsum()[:-1])
    weights = 1 / np.bincount(strata).clip(min=1) ** 2
    counts = np.zeros((folds, len(weights)))
    totals = np.zeros(folds)
    numbers = np.empty(len(sizes), np.int64)
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        added = strata_of[group]
        fold = numbers[group] = np.lexsort((totals, counts[:, added] @ weights[added]))[0]
        np.add.at(counts[fold], added, 1)
        totals[fold] += len(added)
    return numbers[groups]


def _are_tags(labels: np.ndarray) -> bool:
    return bool(np.isin(labels[~np.isnan(labels)], (0, 1)).all())


def _strata(labels: np.ndarray) -> np.ndarray:
    """Return what to stratify each image by: its class, rarest tag or first target's decile."""
    if labels.ndim == 1:
        return labels
    if _are_tags(labels):
        has = np.column_stack([labels == 1, ~(labels == 1).any(1)])
        return (has / has.sum(0).clip(min=1)).argmax(1)
    values = labels[:, 0]
    return np.sort(values).searchsorted(values) * _QUANTILES // len(values)
