"""A linear probe: the head, fitted to convergence on stored features, with an L2 penalty."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from swin.data.batch import Batch, Position
from swin.objectives.base import Objective
from swin.utils.seeding import Stream, generator

_FOLDS = 5
_PENALTIES = [10 ** (2 - step / 2) for step in range(15)]  # on features of variance 1
_MOST_FOR_FOLDS = (
    2_000_000  # images x classes on which the penalty is chosen, unless all are judged
)


class Probe(NamedTuple):
    weight: Tensor
    bias: Tensor
    penalty: float
    held_out: Tensor  # outputs for the images in the folds, each by a head that did not see it
    losses: Tensor  # of those


def fit_probe(
    objective: Objective, features: Tensor, labels: np.ndarray, seed: int, judges_all: bool = False
) -> Probe:
    """The penalty is the one with the lowest loss over held-out folds of these images."""
    targets = torch.from_numpy(labels if labels.ndim > 1 else labels.astype(np.int64))
    batch = Batch.blank(len(labels), ())._replace(targets=torch.stack([targets, targets], 1))
    batch = objective.prepare(batch, Position(seed, None, range(len(labels))))
    # In the features' principal axes the curvature is nearly diagonal, so L-BFGS needs few steps.
    mean = features.mean(0)
    centred = (features - mean).double()
    scale = centred.square().mean().sqrt().clamp(min=1e-12)
    variances, axes = torch.linalg.eigh(centred.T @ centred / scale**2 / len(centred))
    variances, axes = (
        variances[-len(centred) :].clamp(min=0).float(),
        (axes[:, -len(centred) :] / scale).float(),
    )
    x = (features - mean) @ axes

    outputs = len(objective.task.classes)
    order = generator(seed, Stream.FOLDS).permutation(len(x))
    if not judges_all:
        order = order[: max(_FOLDS * outputs, _MOST_FOR_FOLDS // outputs)]
    dealt = order[np.argsort(labels[order], kind="stable")] if labels.ndim == 1 else order
    fold = torch.empty(len(x), dtype=torch.int64)
    fold[dealt] = torch.arange(len(dealt)) % _FOLDS
    used = torch.from_numpy(np.sort(order))
    part, fold = Batch(*(field[used] for field in batch)), fold[used]
    learns = (fold != torch.arange(_FOLDS)[:, None]).float()  # [folds, images]

    heads = torch.zeros(_FOLDS, 1 + len(variances), outputs)  # the bias first
    tried = []
    for penalty in _PENALTIES:
        heads = _minimise(objective, x[used], part, learns, heads, penalty, variances)
        held_out = _outputs(x[used], heads)[fold, torch.arange(len(fold))]
        losses = objective(nn.Identity(), held_out, part)
        tried.append((float(losses.mean()), penalty, heads.mean(0, keepdim=True), held_out, losses))
        best = min(tried, key=lambda trial: trial[0])
        if best[1] > 5 * penalty:  # two in a row were worse
            break
    _, penalty, start, held_out, losses = best
    (head,) = _minimise(objective, x, batch, torch.ones(1, len(x)), start, penalty, variances)
    weight = (axes @ head[1:]).T
    return Probe(weight, head[0] - weight @ mean, penalty, held_out, losses)


def _outputs(x: Tensor, heads: Tensor) -> Tensor:
    return x @ heads[:, 1:] + heads[:, :1]


def _minimise(
    objective: Objective,
    x: Tensor,
    batch: Batch,
    learns: Tensor,
    start: Tensor,
    penalty: float,
    variances: Tensor,
) -> Tensor:
    """A head for each row of `learns`, which is 1 for the images that it may see."""
    step_sizes = torch.cat([torch.ones(1), (variances / 10 + penalty).rsqrt()])[:, None]
    free = (start / step_sizes).requires_grad_()
    repeated = Batch.joined([batch] * len(learns))
    weights = (learns / learns.sum(1, keepdim=True).clamp(min=1)).flatten()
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
