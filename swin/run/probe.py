"""Fits a linear probe on frozen features, to start a run or to find labels that look wrong."""

from __future__ import annotations

import contextlib
import copy
import logging
import math
from functools import partial
from typing import Callable, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from swin.data.batch import Batch
from swin.data.copies import find_copies, with_copies_grouped
from swin.data.folds import assign_folds
from swin.data.split import Split
from swin.engine.base import Backend, BorrowingBackend
from swin.errors import InputError, RunError
from swin.model import SwinTransformer
from swin.objectives.base import Embedding, Objective
from swin.run import build
from swin.run.backends import build_backend
from swin.run.evaluation import embedding_backend, score
from swin.run.resolve.checkpoint import LoadedCheckpoint, inference_setup, load_checkpoint
from swin.run.resolve.plan import RunPlan
from swin.run.resolve.setup import Setup, resolve_setup
from swin.utils.seeding import Stream, generator

log = logging.getLogger(__name__)

# A probe that only initializes the head gains too little from more, for what it costs.
_MOST_IMAGES = 5000
_MOST_CLASSES = 1000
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


class Suspects(NamedTuple):
    """Possibly mislabelled images, ranked by a linear probe's out-of-fold loss, highest first."""

    indices: np.ndarray
    losses: np.ndarray
    answers: list[object]  # that head's predictions
    note: str  # says which model extracted the features


class _Trial(NamedTuple):
    penalty: float
    heads: Tensor  # one for each fold
    losses: Tensor


def fit_probe(
    objective: Objective,
    features: Tensor,
    labels: np.ndarray,
    seed: int,
    judges_all: bool = False,
    groups: np.ndarray | None = None,
) -> Probe:
    """Fit a linear head to frozen `features`, choosing its L2 penalty by cross-validation.

    Cross-validation uses a subset of a large data set, unless `judges_all` asks for an out-of-fold
    output for every image. Images with the same value in `groups` share a fold.
    """
    batch = objective.batch_of(labels)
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
    numbers = None if groups is None else np.unique(groups[order], return_inverse=True)[1]
    if numbers is not None and not numbers.any():  # a single group can only be divided by image
        numbers = None
    units = np.arange(len(order) if numbers is None else numbers.max() + 1)
    fold = torch.empty(len(x), dtype=torch.int64)
    fold[order] = torch.from_numpy(assign_folds(labels[order], numbers, units, _FOLDS))
    used = torch.from_numpy(np.sort(order))
    subset = batch.take(used)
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
    """Return each image's out-of-fold loss, from the linear head that was not fitted on it.

    `x` holds the images' features, `batch` their labels, and `fold` their indices into `heads`.
    """
    losses = []
    for rows in _chunks(len(x), heads):
        outputs = _outputs(x[rows], heads)[fold[rows], torch.arange(len(fold[rows]))]
        losses.append(objective(nn.Identity(), outputs, batch.take(rows)))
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
    """Fit linear heads to the features `x` by L-BFGS. Return them as [heads, 1 + dim, outputs].

    `train_mask` is [heads, images], with 1 for each head's training images. `start` holds the
    initial heads, `penalty` is the L2 strength, and the features' `variances` scale the steps.
    """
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
            repeated = Batch.joined([batch.take(rows)] * len(heads))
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


def fit_head(plan: RunPlan, model: SwinTransformer) -> None:
    """Fit a linear probe to the training images' features, and copy it into `model.head`."""
    setup = plan.setup
    cfg = setup.cfg
    split = plan.data.train
    is_a_start = cfg.train.probe == "first"
    if is_a_start and len(split.classes) > _MOST_CLASSES:
        log.info(f"The head is not fitted first, as it has more than {_MOST_CLASSES:,} classes.")
        return
    objective = build.probe_objective(cfg, split, plan.args.loss)
    if is_a_start and len(split) > _MOST_IMAGES:
        order = generator(cfg.seed, Stream.FOLDS, 1).permutation(len(split))
        split = split.part(np.sort(order[:_MOST_IMAGES]))
    log.info(f"Fitting the head to the features of {len(split):,} training images.")
    extracting = resolve_setup(cfg, setup.device, setup.ranks, training=False)
    make = partial(build_backend, extracting, objective=Embedding(), training=False)
    if plan.args.model is None:
        backend = make(copy.deepcopy(model))
    else:  # A copy's hooks and patches would still call the original's layers.
        backend = BorrowingBackend(model, lambda: make(model))
    indices, features = _features(setup, backend, split)

    def fit() -> dict[str, Tensor]:
        readable = split.part(indices)
        probe = fit_probe(objective, features, readable.labels, cfg.seed, groups=readable.groups)
        log.info(
            f"The probe's L2 penalty, {probe.penalty:.2g}, was chosen by {_FOLDS}-fold "
            f"cross-validation on those images, with a loss of {probe.losses.mean():.4f}."
        )
        return {"weight": probe.weight, "bias": probe.bias}

    for name, value in setup.ranks.broadcast(fit).items():
        getattr(model.head, name).data.copy_(value)  # a user's head may be a wrapper


def find_suspects(trained: LoadedCheckpoint, setup: Setup, split: Split) -> Suspects | None:
    """Rank the images of `split` by how likely their labels are wrong, using a linear probe.

    Each image is ranked by its out-of-fold loss. Ranks other than 0 return None.
    """
    extractor, note = _feature_extractor(trained)
    extracting = inference_setup(extractor, setup.device, setup.ranks, split)
    indices, features = _features(extracting, embedding_backend(extractor, extracting), split)
    if not setup.ranks.is_main:
        return None
    objective = build.probe_objective(setup.cfg, split)
    readable = split.part(indices)
    if setup.cfg.data.copies == "group" and split.store.decodes:
        readable = with_copies_grouped(readable, find_copies(readable).originals)
    probe = fit_probe(objective, features, readable.labels, setup.cfg.seed, True, readable.groups)
    order = probe.losses.argsort(descending=True, stable=True).tolist()
    answers = [objective.as_row(probe.held_out(row))[0][1] for row in order]
    return Suspects(indices[order], probe.losses[order].numpy(), answers, note)


def _feature_extractor(trained: LoadedCheckpoint) -> tuple[LoadedCheckpoint, str]:
    """Return the model that extracts features to find wrong labels, and a note that names it.

    The run's pretrained weights are preferred, as the trained model may have learned wrong labels.
    """
    checkpoint = trained.weights.checkpoint
    name = trained.weights.name
    config = checkpoint["config"] if checkpoint else None
    if not config or config["TRAIN"].get("PROBE") == "only":
        return trained, f"The features are those of {name}."
    if pretrained := config["MODEL"]["PRETRAINED"]:
        with contextlib.suppress(InputError):
            start = load_checkpoint(pretrained, opts={"MODEL.DEVICE": trained.cfg.model.device})
            if start.cfg.backbone.in_chans == trained.cfg.backbone.in_chans:
                return start, f"The features are those of {pretrained}, which the run started from."
    why = f"{pretrained} cannot be used here" if pretrained else "It was trained from scratch"
    note = f"{why}, so the features are those of {name}, which may have learned some wrong labels."
    log.info(note)
    return trained, note


def _features(setup: Setup, backend: Backend, split: Split) -> tuple[np.ndarray, Tensor]:
    """Return the readable images' indices and feature vectors. Both are empty except on rank 0."""
    records = score(setup, backend, split).records
    records = records or dict.fromkeys(("index", "features"), torch.empty(0))
    return records["index"].numpy(), records["features"]
