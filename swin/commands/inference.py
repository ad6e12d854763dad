"""What the commands that run a trained model share: its backends, and one pass over a split."""

from __future__ import annotations

import contextlib
import logging
from typing import Callable

from swin.backends.base import Backend
from swin.backends.borrowed import BorrowingBackend
from swin.builders import loaders
from swin.builders.backends import backend_for
from swin.builders.setup import Setup
from swin.config import origin_of
from swin.config.load import COMMAND_LINE
from swin.data.loader import UnreadableImages
from swin.data.split import Split
from swin.inference.evaluation import Scores, evaluate
from swin.model import SwinTransformer
from swin.model.changes import has_linear_head
from swin.objectives.base import Objective
from swin.objectives.embedding import Embedding
from swin.resolve.checkpoint import LoadedCheckpoint

log = logging.getLogger(__name__)


def inference_backend(loaded: LoadedCheckpoint, setup: Setup) -> Backend:
    log.info(f"Running {loaded.weights.name} on {setup.device.describe()} in {setup.precision}.")
    reads_rows = loaded.module is None or has_linear_head(loaded.module)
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


def score(setup: Setup, backend: Backend, split: Split) -> Scores:
    """Evaluate the split, and then close the backend."""
    with contextlib.closing(backend):
        shard = loaders.shard_of(backend, setup.workers)
        loader = loaders.evaluation_loader(setup.cfg, split, shard, backend.objective)
        scores = evaluate(backend, loader, UnreadableImages(split, setup.cfg.DATA.MAX_UNREADABLE))
    assert scores is not None
    return scores
