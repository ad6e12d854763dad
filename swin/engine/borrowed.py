"""Predicts with a user's model, which holds a checkpoint's weights only during each batch."""

from __future__ import annotations

import contextlib
from typing import Callable, ContextManager, Generator, Iterable

from torch import Tensor, nn

from swin.data.batch import Loaded
from swin.engine.base import Backend, Infer
from swin.model.borrowing import Snapshot, borrowed, restoring


class BorrowingBackend(Backend):
    """Predicts with a user's model, and restores that model after every batch.

    `build` loads weights into the model and returns the real backend. Several of these wrappers can
    share one model, as the members of an ensemble do.
    """

    def __init__(self, model: nn.Module, build: Callable[[], Backend]) -> None:
        self._model = model
        with borrowed(model):
            self._backend = backend = build()
            self._prepared = Snapshot(model)
        self.ranks = backend.ranks
        self.objective = backend.objective
        self.eval_batch_size = backend.eval_batch_size
        self.dp_rank = backend.dp_rank
        self.dp_size = backend.dp_size

    def predicting(self) -> ContextManager[Infer]:
        return contextlib.nullcontext(self._predict)

    def _predict(self, *inputs: Tensor) -> Tensor:
        with restoring(self._model):
            self._prepared.restore()
            with self._backend.predicting() as infer:
                outputs = infer(*inputs)
            self._prepared = Snapshot(self._model)  # with what its modules have cached
        return outputs

    def prefetch(
        self, items: Iterable[Loaded], in_background: bool = False
    ) -> Generator[Loaded, None, None]:
        return self._backend.prefetch(items, in_background)

    def close(self) -> None:
        self._backend.close()
