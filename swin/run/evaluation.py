"""Scores a model on a split, counting each image once however many ranks share the work."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Mapping, Optional, Tuple

import torch

from swin.data.batch import Loaded, Problems
from swin.data.loader import EvaluationLoader, UnreadableImages
from swin.engine.base import Backend
from swin.errors import InputError, counted
from swin.model.geometry import ceil_div
from swin.objectives.base import Metric, Pictures, Records
from swin.objectives.parts import Flips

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
    details: Mapping[str, Any] = field(default_factory=dict)

    def shown(self) -> dict[str, str]:
        """Return each value as text, under its metric's title."""
        present = ((name, metric) for name, metric in self.metrics.items() if name in self.values)
        return {metric.title: metric.form.format(self.values[name]) for name, metric in present}

    def __str__(self) -> str:
        values = "  ".join(f"{title} {value}" for title, value in self.shown().items())
        skipped = f" ({self.skipped:,} unreadable skipped)" if self.skipped else ""
        return f"{values}  {counted(self.images, 'image')}{skipped}"

    def as_dict(self) -> dict[str, Any]:
        return {"images": self.images, "skipped": self.skipped, **self.values, **self.details}


def evaluate(
    backend: Backend,
    loader: EvaluationLoader,
    unreadable: UnreadableImages,
    fetch: Fetch = lambda batches: (next(batches, None), False),
    calibrates: bool = False,
    flips: Flips = (),
    keeps_outputs: bool = False,
) -> Scores | None:
    """Return the scores, or None if `fetch` asked to stop. Every rank calls it equally often.

    With `keeps_outputs`, the records also hold what the model gave, as `model_output`.
    """
    objective = backend.objective
    size = loader.batch_size(backend.eval_batch_size)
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
                backend.predict_nothing()
                continue
            records, drawn = objective.evaluate_batch(
                objective.over_flips(infer, flips),
                loaded.batch,
                images=len(loader.split),
                batch_size=backend.eval_batch_size,
                draws=not parts,
            )
            real = loaded.batch.weights > 0
            if not keeps_outputs:
                records.pop("model_output", None)
            if real.any():
                pictures = pictures if parts else drawn
                parts.append({"index": torch.arange(start, start + len(real))[real], **records})
            start += len(real)
            problems.update(loaded.problems)
            if ranks.world_size == 1:
                unreadable.note(loaded.problems)

    skipped = 0
    for of_rank in ranks.all_gather(problems):
        unreadable.note(of_rank)
        skipped += len(of_rank)
    images = len(loader.split) - skipped
    if not images:
        raise InputError(f"None of the images in {loader.split.source} can be read.")
    records = joined(ranks.gather(joined(parts)))
    if calibrates and ranks.is_main:
        objective.calibrate(records)
    values, details = ranks.broadcast(
        lambda: (objective.summarize(records), objective.details(records))
    )
    return Scores(images, skipped, values, objective.metrics, records, pictures, details)


def joined(parts: list[Records]) -> Records:
    """Concatenate the records of several batches or ranks, of which some may be empty."""
    parts = [part for part in parts if part]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]} if parts else {}
