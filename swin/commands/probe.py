"""Uses one pass of frozen features to fit the head, or to find labels that look wrong."""

from __future__ import annotations

import copy
import logging
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from swin.builders.backends import backend_for
from swin.builders.objectives import probe_objective
from swin.builders.setup import Setup
from swin.commands.inference import embedding_backend, score
from swin.config.read import backbone
from swin.data.split import Split
from swin.engine.base import Backend
from swin.engine.borrowed import BorrowingBackend
from swin.errors import InputError
from swin.model import SwinTransformer
from swin.objectives.base import Loss
from swin.objectives.embedding import Embedding
from swin.reports.evaluation import Suspects
from swin.resolve.checkpoint import LoadedCheckpoint, inference_setup, load_checkpoint
from swin.resolve.setup import resolve
from swin.training.probe import fit_probe
from swin.utils.seeding import Stream, generator

log = logging.getLogger(__name__)

# For a head that is only a start, more would cost much and gain little.
_MOST_IMAGES = 5000
_MOST_CLASSES = 1000


def fit_head(
    setup: Setup, model: SwinTransformer, split: Split, loss: Loss | None, is_own: bool = False
) -> None:
    """Set the model's head to a linear probe's. `is_own` marks a user's model."""
    cfg = setup.cfg
    is_a_start = cfg.TRAIN.PROBE == "first"
    if is_a_start and len(split.classes) > _MOST_CLASSES:
        log.info(f"The head is not fitted first, as it has more than {_MOST_CLASSES:,} classes.")
        return
    objective = probe_objective(cfg, split, loss)
    if is_a_start and len(split) > _MOST_IMAGES:
        order = generator(cfg.SEED, Stream.FOLDS, 1).permutation(len(split))
        split = split.part(np.sort(order[:_MOST_IMAGES]))
    log.info(f"Fitting the head to the features of {len(split):,} training images.")
    whole = replace(resolve(cfg, setup.device, setup.ranks, training=False), workers=setup.workers)
    build = partial(backend_for, whole, objective=Embedding(), training=False)
    backend = (
        BorrowingBackend(model, lambda: build(model)) if is_own else build(copy.deepcopy(model))
    )
    indices, features = _features(whole, backend, split)

    def fit() -> dict[str, Tensor]:
        probe = fit_probe(objective, features, split.labels[indices], cfg.SEED)
        log.info(
            f"Held-out folds of those chose an L2 penalty of {probe.penalty:.2g}, "
            f"with a loss of {probe.losses.mean():.4f}."
        )
        return {"weight": probe.weight, "bias": probe.bias}

    for name, value in setup.ranks.broadcast(fit).items():
        getattr(model.head, name).data.copy_(value)  # a user's head may be a wrapper


def find_suspects(trained: LoadedCheckpoint, setup: Setup, split: Split) -> Suspects | None:
    """Score each label by a head that was fitted without it. Only the main rank gets the result."""
    extractor, note = _feature_extractor(trained)
    extracting = inference_setup(extractor, setup.device, setup.ranks, split)
    indices, features = _features(extracting, embedding_backend(extractor, extracting), split)
    if not setup.ranks.is_main:
        return None
    objective = probe_objective(setup.cfg, split)
    probe = fit_probe(objective, features, split.labels[indices], setup.cfg.SEED, judges_all=True)
    order = probe.losses.argsort(descending=True, stable=True).tolist()
    answers = [objective.as_row(probe.held_out(row))[0][1] for row in order]
    return Suspects(indices[order], probe.losses[order].numpy(), answers, note)


def _feature_extractor(trained: LoadedCheckpoint) -> tuple[LoadedCheckpoint, str]:
    """Return a model that never learned these labels if there is one, and a note on the choice."""
    checkpoint = trained.weights.checkpoint
    name = trained.weights.name
    config = checkpoint["config"] if checkpoint else None
    if not config or config["TRAIN"].get("PROBE") == "only":
        return trained, f"The features are those of {name}."
    why = "It was trained from scratch"
    if pretrained := config["MODEL"]["PRETRAINED"]:
        try:
            extractor = load_checkpoint(pretrained, opts={"MODEL.DEVICE": trained.cfg.MODEL.DEVICE})
            if backbone(extractor.cfg).in_chans == backbone(trained.cfg).in_chans:
                return (
                    extractor,
                    f"The features are those of {pretrained}, which the run started from.",
                )
            why = f"{pretrained} takes other channels"
        except InputError:
            why = f"{pretrained}, which the run started from, cannot be opened"
    note = f"{why}, so the features are those of {name}, which may have learned some wrong labels."
    log.warning(note)
    return trained, note


def _features(setup: Setup, backend: Backend, split: Split) -> tuple[np.ndarray, Tensor]:
    """Return the readable images' indices and features on the main rank, and elsewhere nothing."""
    records = score(setup, backend, split).records
    records = records or dict.fromkeys(("index", "features"), torch.empty(0))
    return records["index"].numpy(), records["features"]
