"""Runs a trained model: builds its backends, and scores it on a split."""

from __future__ import annotations

import contextlib
import logging
from typing import Any, Callable

from swin.data.loader import UnreadableImages
from swin.data.split import Split
from swin.engine.base import Backend, BorrowingBackend
from swin.model import SwinTransformer
from swin.model.changes import has_linear_head
from swin.objectives.base import Embedding, Objective
from swin.run import build
from swin.run.backends import build_backend
from swin.run.evaluation import Evaluation, evaluate
from swin.run.resolve.checkpoint import LoadedCheckpoint
from swin.run.resolve.setup import Setup

log = logging.getLogger(__name__)


def inference_backend(loaded: LoadedCheckpoint, setup: Setup, averages: bool = False) -> Backend:
    """Build a backend that predicts. With `averages`, it gives every class's output."""
    log.info(f"Running {loaded.weights.name} on {setup.device.describe()} in {setup.precision}.")
    reads_rows = not averages and (loaded.module is None or has_linear_head(loaded.module))
    objective = loaded.objective(reads_rows and not setup.device.capabilities.compiles_ahead)
    return _backend(loaded, setup, lambda: loaded.model(setup.device.name), objective)


def embedding_backend(loaded: LoadedCheckpoint, setup: Setup) -> Backend:
    """Build a backend that gives each image's pooled features."""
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
        if model is loaded.module and setup.cfg.is_argument("MODEL.KERNELS"):
            model.use_kernels(setup.cfg.model.kernels)
        return build_backend(setup, model, objective, training=False)

    return build() if loaded.module is None else BorrowingBackend(loaded.module, build)


def score(setup: Setup, backend: Backend, split: Split, **options: Any) -> Evaluation:
    """Evaluate the split with those options of `evaluate`, and then close the backend."""
    with contextlib.closing(backend):
        shard = build.shard_of(backend, setup.workers)
        loader = build.evaluation_loader(setup.cfg, split, shard, backend.objective)
        unreadable = UnreadableImages(split, setup.cfg.data.max_unreadable)
        evaluation = evaluate(backend, loader, unreadable, **options)
    assert evaluation is not None
    return evaluation
