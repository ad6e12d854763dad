"""Evaluates a model on a data split, counting each image exactly once across all ranks."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable, ContextManager, Iterator, Mapping, NamedTuple, Optional, Tuple

import numpy as np
import torch
from torch import Tensor

from swin.data.batch import Loaded, Problems
from swin.data.loader import EvaluationLoader, UnreadableImages
from swin.data.split import Split
from swin.engine.base import Backend, BorrowingBackend, Infer
from swin.engine.parallel.ranks import Ranks
from swin.errors import InputError, counted, some_of
from swin.formats.onnx import Graph
from swin.model import SwinTransformer
from swin.model.changes import has_linear_head
from swin.model.geometry import ceil_div
from swin.objectives.base import Embedding, Objective
from swin.objectives.intervals import intervals
from swin.objectives.parts import Flips, Metric, Pictures, Records
from swin.run.backends import build_backend
from swin.run.build import shard_of
from swin.run.resolve.checkpoint import LoadedCheckpoint
from swin.run.resolve.setup import Setup

log = logging.getLogger(__name__)

# Waits for the next batch, if there is one, and says whether all ranks are to stop.
Fetch = Callable[[Iterator[Loaded]], Tuple[Optional[Loaded], bool]]


class Evaluation(NamedTuple):
    """The per-image results of evaluating a data split, with any visualizations, on rank 0."""

    records: Records  # the objective's, with each image's `index` in the split and `split_group`
    pictures: Pictures | None = None


@dataclass(frozen=True)
class Scores:
    """The metric values of an evaluation, with their confidence intervals and image counts."""

    images: int
    skipped: int
    values: dict[str, float]
    metrics: Mapping[str, Metric]
    intervals: dict[str, list[float]] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)  # the classes that none of the images has
    details: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_finite(self) -> bool:
        """Whether the loss is finite. For a task without a loss, whether all metrics are."""
        checked = [self.values["loss"]] if "loss" in self.values else self.values.values()
        return all(map(math.isfinite, checked))

    def shown(self, with_intervals: bool = True) -> dict[str, str]:
        """Return a dict from each metric's display name to its formatted value."""
        bounds = self.intervals if with_intervals else {}
        return {
            metric.title: metric.show(self.values[name], bounds.get(name))
            for name, metric in self.metrics.items()
            if name in self.values
        }

    def line(self, with_intervals: bool = True) -> str:
        """Return the scores, the number of images and any absent classes as a line of the log."""
        values = [f"{title} {value}" for title, value in self.shown(with_intervals).items()]
        skipped = f" ({self.skipped:,} unreadable skipped)" if self.skipped else ""
        absent = f", none of which has {some_of(self.absent)}" if self.absent else ""
        return "  ".join([*values, f"{counted(self.images, 'image')}{skipped}{absent}"])

    @property
    def legend(self) -> str:
        """A sentence for the log that explains the confidence intervals, or their absence."""
        if self.intervals:
            return "The brackets hold 95% confidence intervals."
        return "There are no confidence intervals, as those take at least two images or groups."

    def as_dict(self) -> dict[str, Any]:
        """Return the metrics, image counts and intervals as the dict that `eval --json` prints."""
        counts = {"images": self.images, "skipped": self.skipped}
        certainty = {"intervals": self.intervals, "absent": self.absent}
        return {**counts, **self.values, **certainty, **self.details}


def summarize(
    objective: Objective, records: Records, images: int, with_intervals: bool = True
) -> Scores:
    """Compute the metrics from `records`, the per-image results of an evaluation.

    `images` is the size of the data split, including unreadable images, which have no result.
    """
    values = objective.summarize(records)
    absent = list(itertools.compress(objective.task.classes, objective.class_sizes(records) == 0))
    bounds = intervals(objective, records, values) if with_intervals else {}
    scored = len(records["index"])
    details = objective.details(records)
    return Scores(scored, images - scored, values, objective.metrics, bounds, absent, details)


def _without_outputs(records: Records) -> Records:
    return {name: tensor for name, tensor in records.items() if name != "model_output"}


def evaluation_loader(setup: Setup, backend: Backend, split: Split) -> EvaluationLoader:
    objective = backend.objective
    shard = shard_of(backend, setup.workers)
    return objective.evaluation_loader(split, setup.cfg.preprocessing, shard, objective.prepare)


def evaluate(
    backend: Backend,
    loader: EvaluationLoader,
    unreadable: UnreadableImages,
    fetch: Fetch = lambda batches: (next(batches, None), False),
    flips: Flips = (),
    keep: Callable[[Records], Records] = _without_outputs,
) -> Evaluation | None:
    """Run the model over the loader's images, and gather the per-image results on rank 0.

    Every rank must call this. `fetch` returns the next batch and a stop flag; on a stop, the result
    is None. `flips` are test-time augmentations, `unreadable` counts images that fail to load, and
    `keep` selects which of a batch's result tensors to retain.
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
            if real.any():
                pictures = pictures if parts else drawn
                indices = torch.arange(start, start + len(real))[real]
                parts.append(keep({"index": indices, **records}))
            start += len(real)
            problems.update(loaded.problems)
            if ranks.world_size == 1:
                unreadable.note(loaded.problems)

    skipped = 0
    for of_rank in ranks.all_gather(problems):
        unreadable.note(of_rank)
        skipped += len(of_rank)
    split = loader.split
    if skipped == len(split):
        raise InputError(f"None of the images in {split.source} can be read.")
    if records := joined(ranks.gather(joined(parts))):
        groups = np.arange(len(split)) if split.groups is None else split.group_numbers()
        records["split_group"] = torch.from_numpy(groups)[records["index"]]
    return Evaluation(records, pictures)


def joined(parts: list[Records]) -> Records:
    """Concatenate dicts of per-image tensors into one dict, keeping the keys that all share.

    The concatenated tensors are removed from the input dicts, to free memory.
    """
    parts = [part for part in parts if part]
    if len(parts) < 2:
        return parts[0] if parts else {}
    names = [name for name in parts[0] if all(name in part for part in parts)]
    return {name: torch.cat([part.pop(name) for part in parts]) for name in names}


def inference_backend(loaded: LoadedCheckpoint, setup: Setup, averages: bool = False) -> Backend:
    """Build a backend that predicts with the loaded checkpoint or ONNX export.

    Set `averages` if predictions will be averaged, which needs the logits of all classes at once.
    """
    if graph := loaded.weights.graph:
        log.info(f"Running {loaded.weights.name} in ONNX Runtime.")
        return _GraphBackend(graph, loaded.objective(), setup.ranks)
    log.info(f"Running {loaded.weights.name} on {setup.device.describe()} in {setup.precision}.")
    reads_rows = not averages and (loaded.module is None or has_linear_head(loaded.module))
    objective = loaded.objective(reads_rows and not setup.device.capabilities.compiles_ahead)
    return _backend(loaded, setup, loaded.model, objective)


class _GraphBackend(Backend):
    """A backend that runs an exported ONNX graph in place of the PyTorch model."""

    eval_batch_size = 1

    def __init__(self, graph: Graph, objective: Objective, ranks: Ranks) -> None:
        self._graph = graph
        self.objective = objective
        self.ranks = ranks
        self.dp_rank, self.dp_size = ranks.rank, ranks.world_size

    def predicting(self) -> ContextManager[Infer]:
        return contextlib.nullcontext(self._predict)

    def _predict(self, images: Tensor) -> Tensor:
        outputs = torch.stack(list(map(self._graph, images)))
        if self._graph.is_end_to_end and self.objective.averages:
            return self.objective.outputs_for(outputs.double()).float()
        return outputs


def embedding_backend(loaded: LoadedCheckpoint, setup: Setup) -> Backend:
    """Build a backend that outputs each image's pooled feature vector instead of logits."""
    return _backend(loaded, setup, partial(loaded.with_fresh_head, 1), Embedding())


def _backend(
    loaded: LoadedCheckpoint,
    setup: Setup,
    load_for: Callable[[str], SwinTransformer],
    objective: Objective,
) -> Backend:
    """Build an inference backend for the model that `load_for(device_name)` returns.

    If the user passed their own module, its state is restored after every batch.
    """

    def build() -> Backend:
        model = load_for(setup.device.name)
        if model is loaded.module and setup.cfg.is_argument("MODEL.KERNELS"):
            model.use_kernels(setup.cfg.model.kernels)
        return build_backend(setup, model, objective, training=False)

    return build() if loaded.module is None else BorrowingBackend(loaded.module, build)


def score(setup: Setup, backend: Backend, split: Split, **options: Any) -> Evaluation:
    """Evaluate the data split, close the backend, and return the per-image results.

    `options` are passed on to `evaluate`.
    """
    with contextlib.closing(backend):
        loader = evaluation_loader(setup, backend, split)
        unreadable = UnreadableImages(split, setup.cfg.data.max_unreadable)
        evaluation = evaluate(backend, loader, unreadable, **options)
    assert evaluation is not None
    return evaluation
