"""What is done with one pass of features: fitting the head, and finding wrong labels."""

from __future__ import annotations

import contextlib
import copy
import logging
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from swin.backends.base import Backend
from swin.builders import loaders
from swin.builders.backends import backend_for
from swin.builders.objectives import probe_objective
from swin.data.loader import UnreadableImages
from swin.data.split import Split
from swin.errors import InputError
from swin.inference.evaluation import evaluate
from swin.model import SwinTransformer
from swin.objectives.base import Loss
from swin.objectives.embedding import Embedding
from swin.objectives.outcomes import Suspects
from swin.resolve.checkpoint import (
    LoadedCheckpoint,
    embedding_backend,
    inference_setup,
    load_checkpoint,
)
from swin.resolve.setup import Setup, resolve
from swin.training.probe import fit_probe
from swin.utils.seeding import Stream, generator

log = logging.getLogger(__name__)

# For a head that is only a start, more would cost much and gain little.
_MOST_IMAGES, _MOST_CLASSES = 5000, 1000
_STEM = "patch_embed.proj.weight"


def fit_head(setup: Setup, model: SwinTransformer, split: Split, loss: Loss | None) -> None:
    cfg, is_a_start = setup.cfg, setup.cfg.TRAIN.PROBE == "first"
    if is_a_start and len(split.classes) > _MOST_CLASSES:
        log.info(f"The head is not fitted first, as it has more than {_MOST_CLASSES:,} classes.")
        return
    objective = probe_objective(cfg, split, loss)
    if is_a_start and len(split) > _MOST_IMAGES:
        split = _some(
            split,
            np.sort(generator(cfg.SEED, Stream.FOLDS, 1).permutation(len(split))[:_MOST_IMAGES]),
        )
    log.info(f"Fitting the head to the features of {len(split):,} training images.")
    whole = replace(resolve(cfg, setup.device, setup.ranks, training=False), workers=setup.workers)
    backend = backend_for(whole, copy.deepcopy(model), Embedding(), training=False)
    indices, features = _features(whole, backend, split)
    probe = setup.ranks.broadcast(
        lambda: fit_probe(objective, features, split.labels[indices], cfg.SEED)
    )
    model.head.load_state_dict({"weight": probe.weight, "bias": probe.bias})
    log.info(
        f"Held-out folds of those chose an L2 penalty of {probe.penalty:.2g}, "
        f"with a loss of {probe.losses.mean():.4f}."
    )


def find_suspects(trained: LoadedCheckpoint, setup: Setup, split: Split) -> Suspects | None:
    """On the main rank. Each label is judged by a head that was fitted without it."""
    judge, note = _unbiased(trained)
    judging = inference_setup(judge, setup.device, setup.ranks, split)
    indices, features = _features(judging, embedding_backend(judge, judging), split)
    if not setup.ranks.is_main:
        return None
    objective = probe_objective(setup.cfg, split)
    probe = fit_probe(objective, features, split.labels[indices], setup.cfg.SEED, judges_all=True)
    order = probe.losses.argsort(descending=True, stable=True).tolist()
    answers = [objective.as_row(probe.held_out[row])[0][1] for row in order]
    return Suspects(indices[order], probe.losses[order].numpy(), answers, note)


def _unbiased(trained: LoadedCheckpoint) -> tuple[LoadedCheckpoint, str]:
    """The features that never learned these labels, if there are any."""
    checkpoint, name = trained.weights.checkpoint, trained.weights.name
    config = checkpoint["config"] if checkpoint else None
    if not config or config["TRAIN"].get("PROBE") == "only":
        return trained, f"The features are those of {name}."
    why = "It was trained from scratch"
    if pretrained := config["MODEL"]["PRETRAINED"]:
        try:
            judge = load_checkpoint(pretrained, opts={"MODEL.DEVICE": trained.cfg.MODEL.DEVICE})
            if judge.weights.state[_STEM].shape == trained.weights.state[_STEM].shape:
                return judge, f"The features are those of {pretrained}, which the run started from."
            why = f"{pretrained} takes other channels"
        except InputError as error:
            why = str(error).split(". ")[0]
    note = f"{why}, so the features are those of {name}, which may have learned some wrong labels."
    log.warning(note)
    return trained, note


def _some(split: Split, indices: np.ndarray) -> Split:
    rows = indices if split.rows is None else split.rows[indices]
    return replace(split, labels=split.labels[indices], rows=rows)


def _features(setup: Setup, backend: Backend, split: Split) -> tuple[np.ndarray, Tensor]:
    """Of the readable images, with their places in the split. Empty off the main rank."""
    with contextlib.closing(backend):
        shard = loaders.shard_of(backend, setup.workers)
        loader = loaders.evaluation_loader(setup.cfg, split, shard, backend.objective)
        scores = evaluate(backend, loader, UnreadableImages(split, setup.cfg.DATA.MAX_UNREADABLE))
    assert scores is not None
    records = scores.records or dict.fromkeys(("index", "features"), torch.empty(0))
    return records["index"].numpy(), records["features"]
