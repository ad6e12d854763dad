"""Fit a linear probe: an L2-regularized head, trained to convergence on frozen features."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from swin.data.batch import Batch, Position
from swin.errors import RunError
from swin.objectives.base import Objective
from swin.utils.seeding import Stream, generator

_FOLDS = 5
_PENALTIES = [10 ** (2 - step / 2) for step in range(15)]  # for features scaled to variance 1
_MAX_CV_VALUES = 2_000_000  # cross-validation uses at most this many images x outputs
_LOGITS_AT_ONCE = 2**24  # so that memory follows the features, however many classes there are


class Probe(NamedTuple):
    """A fitted linear head, with its L2 penalty and its cross-validation results."""

    weight: Tensor
    bias: Tensor
    penalty: float
    held_out: Callable[[int], Tensor]  # the out-of-fold output of the nth cross-validated image
    losses: Tensor  # the loss of each of those outputs


class _Trial(NamedTuple):
    penalty: float
    heads: Tensor  # one for each fold
    losses: Tensor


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
    x_used = x[used]

    heads = torch.zeros(_FOLDS, 1 + len(variances), outputs)  # the bias first
    best = None
    for penalty in _PENALTIES:
        heads = _fit_heads(objective, x_used, subset, train_mask, heads, penalty, variances)
        losses = _held_out_losses(objective, x_used, subset, heads, fold)
        if best is None or losses.mean() < best.losses.mean():
            best = _Trial(penalty, heads, losses)
        if best.penalty > 5 * penalty:  # the last two penalties were both worse
            break
    assert best is not None
    penalty, fold_heads, losses = best
    start = fold_heads.mean(0, keepdim=True)
    (head,) = _fit_heads(objective, x, batch, torch.ones(1, len(x)), start, penalty, variances)
    weight = (axes @ head[1:]).T

    def held_out(row: int) -> Tensor:
        return _outputs(x_used[row], fold_heads[fold[row]][None]).flatten()

    return Probe(weight, head[0] - weight @ mean, penalty, held_out, losses)


def _chunks(images: int, heads: Tensor) -> list[slice]:
    size = max(1, _LOGITS_AT_ONCE // (len(heads) * heads.shape[-1]))
    return [slice(start, start + size) for start in range(0, images, size)]


def _held_out_losses(
    objective: Objective, x: Tensor, batch: Batch, heads: Tensor, fold: Tensor
) -> Tensor:
    """Return each image's loss under the head that was fitted without its fold."""
    losses = []
    for rows in _chunks(len(x), heads):
        outputs = _outputs(x[rows], heads)[fold[rows], torch.arange(len(fold[rows]))]
        losses.append(objective(nn.Identity(), outputs, Batch(*(field[rows] for field in batch))))
    return torch.cat(losses)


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
    weights = train_mask / train_mask.sum(1, keepdim=True).clamp(min=1)
    optimizer = torch.optim.LBFGS(
        [free], max_iter=300, tolerance_change=1e-7, history_size=10, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        total = torch.zeros(())
        for rows in _chunks(len(x), start):
            heads = free * step_sizes
            repeated = Batch.joined([Batch(*(field[rows] for field in batch))] * len(heads))
            losses = objective(nn.Identity(), _outputs(x[rows], heads).flatten(0, 1), repeated)
            part = losses @ weights[:, rows].flatten()
            if rows.start == 0:
                part = part + penalty / 2 * heads[:, 1:].square().sum()
            part.backward()
            total += part.detach()
        if not (math.isfinite(total) and free.grad is not None and free.grad.isfinite().all()):
            raise RunError(
                "The probe's loss or its gradient is not finite. If `loss` is your own, make it "
                "leave out missing targets, which are NaN. TRAIN.PROBE none skips the probe."
            )
        return total

    optimizer.step(closure)
    return free.detach() * step_sizes
