"""Fit a linear probe: an L2-regularized head, trained to convergence on frozen features."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from swin.data.batch import Batch, Position
from swin.objectives.base import Objective
from swin.utils.seeding import Stream, generator

_FOLDS = 5
_PENALTIES = [10 ** (2 - step / 2) for step in range(15)]  # for features scaled to variance 1
_MAX_CV_VALUES = 2_000_000  # cross-validation uses at most this many images x outputs


class Probe(NamedTuple):
    """A fitted linear head, with its L2 penalty and its cross-validation results."""

    weight: Tensor
    bias: Tensor
    penalty: float
    held_out: Tensor  # the out-of-fold outputs for the images used in cross-validation
    losses: Tensor  # the loss of each of those outputs


def fit_probe(
    objective: Objective, features: Tensor, labels: np.ndarray, seed: int, judges_all: bool = False
) -> Probe:
    """Fit a head, choosing its penalty by the lowest cross-validation loss.

    Cross-validation uses a subset of a large data set, unless `judges_all` asks for an out-of-fold
    output for every image.
    """
    targets = torch.from_numpy(labels if labels.ndim > 1 else labels.astype(np.int64))
    batch = Batch.blank(len(labels), ())._replace(targets=torch.stack([targets, targets], 1))
    batch = objective.prepare(batch, Position(seed, None, range(len(labels))))
    # In the features' principal axes the curvature is nearly diagonal, so L-BFGS needs few steps.
    mean = features.mean(0)
    centred = (features - mean).double()
    scale = centred.square().mean().sqrt().clamp(min=1e-12)
    variances, axes = torch.linalg.eigh(centred.T @ centred / scale**2 / len(centred))
    variances = variances[-len(centred) :].clamp(min=0).float()
    axes = (axes[:, -len(centred) :] / scale).float()
    x = (features - mean) @ axes

    outputs = len(objective.task.classes)
    order = generator(seed, Stream.FOLDS).permutation(len(x))
    if not judges_all:
        order = order[: max(_FOLDS * outputs, _MAX_CV_VALUES // outputs)]
    stratified = order[np.argsort(labels[order], kind="stable")] if labels.ndim == 1 else order
    fold = torch.empty(len(x), dtype=torch.int64)
    fold[stratified] = torch.arange(len(stratified)) % _FOLDS
    used = torch.from_numpy(np.sort(order))
    subset = Batch(*(field[used] for field in batch))
    fold = fold[used]
    train_mask = (fold != torch.arange(_FOLDS)[:, None]).float()  # [folds, images]

    heads = torch.zeros(_FOLDS, 1 + len(variances), outputs)  # the bias first
    tried = []
    for penalty in _PENALTIES:
        heads = _fit_heads(objective, x[used], subset, train_mask, heads, penalty, variances)
        held_out = _outputs(x[used], heads)[fold, torch.arange(len(fold))]
        losses = objective(nn.Identity(), held_out, subset)
        tried.append((float(losses.mean()), penalty, heads.mean(0, keepdim=True), held_out, losses))
        best = min(tried, key=lambda trial: trial[0])
        if best[1] > 5 * penalty:  # the last two penalties were both worse
            break
    _, penalty, start, held_out, losses = best
    (head,) = _fit_heads(objective, x, batch, torch.ones(1, len(x)), start, penalty, variances)
    weight = (axes @ head[1:]).T
    return Probe(weight, head[0] - weight @ mean, penalty, held_out, losses)


def _outputs(x: Tensor, heads: Tensor) -> Tensor:
    return x @ heads[:, 1:] + heads[:, :1]


def _fit_heads(
    objective: Objective,
    x: Tensor,
    batch: Batch,
    train_mask: Tensor,
    start: Tensor,
    penalty: float,
    variances: Tensor,
) -> Tensor:
    """Fit one head for each row of `train_mask`, which is 1 for that head's training images."""
    step_sizes = torch.cat([torch.ones(1), (variances / 10 + penalty).rsqrt()])[:, None]
    free = (start / step_sizes).requires_grad_()
    repeated = Batch.joined([batch] * len(train_mask))
    weights = (train_mask / train_mask.sum(1, keepdim=True).clamp(min=1)).flatten()
    optimizer = torch.optim.LBFGS(
        [free], max_iter=300, tolerance_change=1e-7, history_size=10, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        heads = free * step_sizes
        losses = objective(nn.Identity(), _outputs(x, heads).flatten(0, 1), repeated)
        total = losses @ weights + penalty / 2 * heads[:, 1:].square().sum()
        total.backward()
        return total

    optimizer.step(closure)
    return free.detach() * step_sizes
