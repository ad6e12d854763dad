"""Scores a model on a split, counting each image once however many ranks share the work."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Mapping, Optional, Tuple

import torch

from swin.architecture.geometry import ceil_div
from swin.backends.base import Backend
from swin.data.batch import Batch, Loaded, Problems
from swin.data.loader import EvaluationLoader, UnreadableImages
from swin.errors import InputError, counted
from swin.objectives.base import Metric, Pictures, Records

# Waits for the next batch, if there is one, and says whether all ranks are to stop.
Fetch = Callable[[Iterator[Loaded]], Tuple[Optional[Loaded], bool]]


@dataclass(frozen=True)
class Scores:
    """The result of one evaluation."""

    images: int
    skipped: int
    values: dict[str, float]
    metrics: Mapping[str, Metric]
    records: Records  # on the main rank: the objective's, and each image's `index` in the split
    pictures: Pictures | None = None

    def shown(self) -> dict[str, str]:
        """Return each value as text, under its metric's title."""
        present = ((name, metric) for name, metric in self.metrics.items() if name in self.values)
        return {metric.title: metric.form.format(self.values[name]) for name, metric in present}

    def __str__(self) -> str:
        values = "  ".join(f"{title} {value}" for title, value in self.shown().items())
        skipped = f" ({self.skipped:,} unreadable skipped)" if self.skipped else ""
        return f"{values}  {counted(self.images, 'image')}{skipped}"

    def as_dict(self) -> dict[str, Any]:
        return {"images": self.images, "skipped": self.skipped, **self.values}


def evaluate(
    backend: Backend,
    loader: EvaluationLoader,
    unreadable: UnreadableImages,
    fetch: Fetch = lambda batches: (next(batches, None), False),
    calibrates: bool = False,
) -> Scores | None:
    """Return the scores, or None if `fetch` asked to stop. Every rank calls it equally often."""
    size = backend.eval_batch_size
    objective = backend.objective
    ranks = backend.ranks
    parts: list[Records] = []
    problems: Problems = {}
    start = loader.indices.start
    pictures = None
    with backend.predicting() as infer, contextlib.closing(loader.batches(size)) as batches:
        for _ in range(ceil_div(ceil_div(len(loader.split), backend.dp_size), size)):
            loaded, is_stopped = fetch(batches)
            if is_stopped:
                return None
            if loaded is None:
                continue
            inputs = loaded.batch[: 2 if objective.needs_targets else 1]
            outputs = infer(*inputs)
            real = loaded.batch.weights > 0
            if real.any():
                batch = Batch(*(field[real] for field in loaded.batch))
                indices = torch.arange(start, start + len(real))[real]
                if not parts:
                    pictures = objective.visualize(outputs[real], batch)
                records = objective.accumulate(outputs[real], batch, len(loader.split))
                parts.append({"index": indices, **records})
            start += len(real)
            problems.update(loaded.problems)
            if ranks.world_size == 1:
                unreadable.note(loaded.problems)

    skipped = 0
    for found in ranks.all_gather(problems):
        unreadable.note(found)
        skipped += len(found)
    images = len(loader.split) - skipped
    if not images:
        raise InputError(f"None of the images in {loader.split.source} can be read.")
    records = _joined(ranks.gather(_joined(parts)))
    if calibrates and ranks.is_main:
        objective.calibrate(records)
    values = ranks.broadcast(lambda: objective.summarize(records))
    return Scores(images, skipped, values, objective.metrics, records, pictures)


def _joined(parts: list[Records]) -> Records:
    parts = [part for part in parts if part]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]} if parts else {}
