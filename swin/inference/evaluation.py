"""Counts each image once, however many ranks share the work."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor

from swin.backends.base import Backend
from swin.data.loader import EvaluationLoader, Problems, UnreadableImages
from swin.errors import InputError
from swin.spec.architecture import ceil_div

# The images' places in the split, their labels and their logits; readable images only.
Observer = Callable[[Tensor, Tensor, Tensor], None]


@dataclass(frozen=True)
class Scores:
    images: int
    skipped: int
    loss: float
    top1: float  # percent
    top5: float | None  # None with five classes or fewer

    def __str__(self) -> str:
        top5 = "" if self.top5 is None else f"  top-5 {self.top5:.2f}%"
        skipped = f" ({self.skipped:,} unreadable skipped)" if self.skipped else ""
        return (
            f"top-1 {self.top1:.2f}%{top5}  loss {self.loss:.4f}  {self.images:,} images{skipped}"
        )

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}


def evaluate(
    backend: Backend,
    loader: EvaluationLoader,
    unreadable: UnreadableImages,
    should_stop: Callable[[], bool] = lambda: False,
    observe: Observer | None = None,
) -> Scores | None:
    """None if it was stopped. `should_stop` is called equally often on every rank."""
    rows, classes = backend.evaluation_rows, len(loader.split.classes)
    sums = torch.zeros(4, dtype=torch.float64)
    problems: Problems = {}
    start = loader.indices.start
    with backend.predicting() as predict, contextlib.closing(loader.batches(rows)) as batches:
        for _ in range(ceil_div(ceil_div(len(loader.split), backend.copies), rows)):
            if should_stop():
                return None
            loaded = next(batches, None)
            if loaded is None:
                continue
            batch, counts = loaded.batch, loaded.batch.weights > 0
            logits, labels = predict(batch.images)[counts], batch.labels[counts, 0]
            sums += _sums(logits, labels)
            if observe:
                observe(torch.arange(start, start + len(counts))[counts], labels, logits)
            start += len(counts)
            problems.update(loaded.problems)
            if backend.ranks.count == 1:
                unreadable.note(loaded.problems)

    skipped = 0
    for found in backend.ranks.exchange(problems):
        unreadable.note(found)
        skipped += len(found)
    images, loss, top1, top5 = backend.ranks.sum(sums.tolist())
    if not images:
        raise InputError(f"None of the images in {loader.split.source} can be read.")
    best_five = 100 * top5 / images if classes > 5 else None
    return Scores(int(images), skipped, loss / images, 100 * top1 / images, best_five)


def _sums(logits: Tensor, labels: Tensor) -> Tensor:
    """Images, loss, and hits among the best one and five. A row with NaN hits nothing."""
    loss = -logits.log_softmax(1).gather(1, labels[:, None]).double().sum()
    finite = logits.isfinite().all(1)
    first = (logits.argmax(1) == labels) & finite
    among = (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).any(1) & finite
    return torch.tensor(
        [len(labels), loss, first.sum(), (first | among).sum()], dtype=torch.float64
    )
