"""What the commands that run a trained model share: its backends, and one pass over a split."""

from __future__ import annotations

import contextlib
import logging

from swin.backends.base import Backend
from swin.builders import loaders
from swin.builders.backends import backend_for
from swin.builders.setup import Setup
from swin.data.loader import UnreadableImages
from swin.data.split import Split
from swin.inference.evaluation import Scores, evaluate
from swin.objectives.embedding import Embedding
from swin.resolve.checkpoint import LoadedCheckpoint

log = logging.getLogger(__name__)


def inference_backend(loaded: LoadedCheckpoint, setup: Setup) -> Backend:
    log.info(f"Running {loaded.weights.name} on {setup.device.describe()} in {setup.precision}.")
    objective = loaded.objective(can_chunk=not setup.device.capabilities.compiles_ahead)
    return backend_for(setup, loaded.model(setup.device.name), objective, training=False)


def embedding_backend(loaded: LoadedCheckpoint, setup: Setup) -> Backend:
    model = loaded.with_fresh_head(1, setup.device.name)
    return backend_for(setup, model, Embedding(), training=False)


def score(setup: Setup, backend: Backend, split: Split) -> Scores:
    """Evaluate the split, and then close the backend."""
    with contextlib.closing(backend):
        shard = loaders.shard_of(backend, setup.workers)
        loader = loaders.evaluation_loader(setup.cfg, split, shard, backend.objective)
        scores = evaluate(backend, loader, UnreadableImages(split, setup.cfg.DATA.MAX_UNREADABLE))
    assert scores is not None
    return scores
