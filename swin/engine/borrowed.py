"""Predicts with a user's own model, which holds the checkpoint's weights only during each batch."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Generator, Iterable, Mapping

from torch import Tensor, nn

from swin.data.batch import Batch, Loaded
from swin.engine.base import Backend, Infer, Update
from swin.model.borrowing import Snapshot, borrowed, restoring


class BorrowingBackend(Backend):
    """Wraps the backend that `build` makes, so that several can share one model with its owner."""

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

    def step(self, batch: Batch, lr: float) -> list[Update]:
        raise NotImplementedError("this backend only predicts")

    def state(self) -> dict[str, Any]:
        raise NotImplementedError("this backend only predicts")

    def load(self, state: Mapping[str, Any]) -> None:
        raise NotImplementedError("this backend only predicts")

    def first_non_finite_unit(self, batch: Batch) -> str | None:
        raise NotImplementedError("this backend only predicts")
