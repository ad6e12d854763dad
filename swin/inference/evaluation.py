"""Scores a model on a split, counting each image once however many ranks share the work."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Mapping, Optional, Tuple

import torch
from torch import Tensor

from swin.data.batch import Batch, Loaded, Position, Problems
from swin.data.loader import EvaluationLoader, UnreadableImages
from swin.data.split import Split
from swin.engine.base import Backend, Infer
from swin.errors import InputError, counted
from swin.inference.averaging import Flips, over_flips
from swin.inference.tiling import pieces_of
from swin.model.geometry import ceil_div
from swin.objectives.base import Metric, Objective, Pictures, Records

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
    size = 1 if objective.head.per_pixel else backend.eval_batch_size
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
            run = over_flips(infer, objective, flips)
            real = loaded.batch.weights > 0
            indices = torch.arange(start, start + len(real))[real]
            if not objective.head.per_pixel:
                outputs = run(*loaded.batch[: 2 if objective.needs_targets else 1])[real]
            if real.any():
                batch = loaded.batch if real.all() else Batch(*(x[real] for x in loaded.batch))
                if objective.head.per_pixel:
                    records, drawn = _score_in_pieces(run, batch, backend, loader)
                else:
                    drawn = None if parts else objective.visualize(outputs, batch)
                    records = objective.accumulate(outputs, batch, len(loader.split))
                    if keeps_outputs:
                        records["model_output"] = outputs
                pictures = pictures if parts else drawn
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
    records = joined(ranks.gather(joined(parts)))
    if calibrates and ranks.is_main:
        objective.calibrate(records)
    values, details = ranks.broadcast(
        lambda: (objective.summarize(records), objective.details(records))
    )
    return Scores(images, skipped, values, objective.metrics, records, pictures, details)


def _score_in_pieces(
    infer: Infer, batch: Batch, backend: Backend, loader: EvaluationLoader
) -> tuple[Records, Pictures | None]:
    size = batch.targets.shape[1], batch.targets.shape[2]
    pieces = pieces_of(infer, batch.images[0], size, loader.preprocessing, backend.eval_batch_size)
    return backend.objective.accumulate_pieces(pieces, batch)


def records_of(objective: Objective, split: Split, indices: Tensor, outputs: Tensor) -> Records:
    """Return the records of outputs that were computed before, for those images of the split."""
    labels = torch.from_numpy(split.labels[indices.numpy()])
    labels = labels if labels.is_floating_point() else labels.long()
    batch = Batch.blank(len(labels), (0, 0, 0))._replace(targets=torch.stack([labels, labels], 1))
    batch = objective.prepare(batch, Position(0, None, range(len(labels))))
    return {"index": indices, **objective.accumulate(outputs, batch, len(split))}


def joined(parts: list[Records]) -> Records:
    parts = [part for part in parts if part]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]} if parts else {}
