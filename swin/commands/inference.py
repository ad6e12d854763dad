"""What the commands that run a trained model share: its backends, and one pass over a split."""

from __future__ import annotations

import contextlib
import logging
from typing import Any, Callable, Sequence

import torch

from swin.builders import loaders
from swin.builders.backends import backend_for
from swin.builders.setup import Setup
from swin.config import origin_of
from swin.config.load import COMMAND_LINE
from swin.data.loader import UnreadableImages
from swin.data.split import Split
from swin.engine.base import Backend
from swin.engine.borrowed import BorrowingBackend
from swin.inference.averaging import Ensemble, Flips
from swin.inference.evaluation import Scores, evaluate, records_of
from swin.model import SwinTransformer
from swin.model.changes import has_linear_head
from swin.objectives.base import Objective, Records
from swin.objectives.embedding import Embedding
from swin.resolve.checkpoint import LoadedCheckpoint

log = logging.getLogger(__name__)


def inference_backend(loaded: LoadedCheckpoint, setup: Setup, averages: bool = False) -> Backend:
    """Build a backend that predicts. With `averages`, it gives every class's output."""
    log.info(f"Running {loaded.weights.name} on {setup.device.describe()} in {setup.precision}.")
    reads_rows = not averages and (loaded.module is None or has_linear_head(loaded.module))
    objective = loaded.objective(reads_rows and not setup.device.capabilities.compiles_ahead)
    return _backend(loaded, setup, lambda: loaded.model(setup.device.name), objective)


def embedding_backend(loaded: LoadedCheckpoint, setup: Setup) -> Backend:
    return _backend(
        loaded, setup, lambda: loaded.with_fresh_head(1, setup.device.name), Embedding()
    )


def _backend(
    loaded: LoadedCheckpoint,
    setup: Setup,
    load: Callable[[], SwinTransformer],
    objective: Objective,
) -> Backend:
    def build() -> Backend:
        model = load()
        if model is loaded.module and origin_of(setup.cfg, "MODEL.KERNELS") == COMMAND_LINE:
            model.use_kernels(setup.cfg.MODEL.KERNELS)
        return backend_for(setup, model, objective, training=False)

    return build() if loaded.module is None else BorrowingBackend(loaded.module, build)


def score(setup: Setup, backend: Backend, split: Split, **options: Any) -> Scores:
    """Evaluate the split with those options of `evaluate`, and then close the backend."""
    with contextlib.closing(backend):
        shard = loaders.shard_of(backend, setup.workers)
        loader = loaders.evaluation_loader(setup.cfg, split, shard, backend.objective)
        unreadable = UnreadableImages(split, setup.cfg.DATA.MAX_UNREADABLE)
        scores = evaluate(backend, loader, unreadable, **options)
    assert scores is not None
    return scores


def score_together(
    members: Sequence[LoadedCheckpoint],
    setups: Sequence[Setup],
    flips: Sequence[Flips],
    split: Split,
) -> tuple[Objective, Scores]:
    """Score one model, or the mean answer of several, which take the device in turn."""
    is_ensemble = len(members) > 1
    objectives = []
    found = []
    for member, setup, views in zip(members, setups, flips):
        backend = inference_backend(member, setup, averages=is_ensemble or bool(views))
        objectives.append(backend.objective)
        scores = score(setup, backend, split, flips=views, keeps_outputs=is_ensemble)
        del backend  # before the next model is built
        if not is_ensemble:
            return objectives[0], scores
        kept = ("index", "model_output")
        found.append({name: value for name, value in scores.records.items() if name in kept})

    ensemble = Ensemble(objectives)
    objective = ensemble.objective
    ranks = setups[0].ranks
    records: Records = {}
    if ranks.is_main:
        indices, counts = torch.cat([part["index"] for part in found]).unique(return_counts=True)
        common = indices[counts == len(found)]  # the images that every model could read
        outputs = [part["model_output"][torch.isin(part["index"], common)] for part in found]
        records = records_of(objective, split, common, ensemble.mean(outputs))
    images, values = ranks.broadcast(lambda: (len(records["index"]), objective.summarize(records)))
    return objective, Scores(images, len(split) - images, values, objective.metrics, records)
