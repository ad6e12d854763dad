"""Cross-validation: trains a run for each fold, and scores their out-of-fold predictions."""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from swin.config import Config, Layer, Level
from swin.data.split import Split
from swin.engine.devices import open_device
from swin.engine.parallel.ranks import Ranks
from swin.errors import InputError
from swin.formats import open_weights
from swin.model.changes import temporarily_loaded
from swin.objectives.base import Objective
from swin.run.evaluation import Scores, joined
from swin.run.resolve.checkpoint import from_weights, inference_setup
from swin.run.resolve.plan import TrainArgs
from swin.run.train import Run, train
from swin.run.trained import inference_backend, score
from swin.utils import disk
from swin.utils.text import as_csv

log = logging.getLogger(__name__)

_OF_THIS_MACHINE = ("MODEL.DEVICE", "DATA.NUM_WORKERS")


@dataclass(frozen=True)
class Folds:
    """What `swin.cross_validate` returns."""

    runs: list[Run]
    scores: dict[str, Any]  # over all out-of-fold predictions
    predictions: Path  # a CSV of those predictions
    fold_scores: list[dict[str, Any]]
    mean: dict[str, float]  # over the folds
    std: dict[str, float]


class _HeldOut(NamedTuple):
    split: Split
    objective: Objective
    scores: Scores


def cross_validate(cfg: Config, args: TrainArgs, folds: int) -> Folds:
    """Train or resume each fold, and score its `last.pth` on the images that it held out.

    Those images chose the fold's `best.pth`, whose score on them would be too high.
    """
    if cfg.model.resume:
        raise InputError(
            "--resume names one checkpoint, and --folds makes several runs. Leave it out: the "
            "same command resumes them all."
        )
    runs = []
    held = []
    for fold in range(folds):
        keys = {"DATA.FOLDS": folds, "DATA.FOLD": fold, "TAG": f"{cfg.tag}-fold{fold}"}
        # Every fold starts from the values that the user's model and loss came with.
        with temporarily_loaded(args.model), temporarily_loaded(args.loss):
            run, data = train(cfg.with_layers(Layer.parse("--folds", Level.RESOLVED, keys)), args)
            runs.append(run)
            held.append(_score_fold(cfg, args, run, data.val))
    ranks = Ranks.from_environment()
    folder = runs[0].folder.with_name(f"{cfg.tag}-folds")
    with ranks.joined(open_device(cfg.model.device, ranks).collectives):
        return ranks.broadcast(lambda: _summarize(runs, held, folder))


def _score_fold(cfg: Config, args: TrainArgs, run: Run, split: Split) -> _HeldOut:
    ranks = Ranks.from_environment()
    device = open_device(cfg.model.device, ranks)
    with device.configured(cfg.train.deterministic), ranks.joined(device.collectives):
        opts = {key: cfg.values[key] for key in _OF_THIS_MACHINE if cfg.origin(key)}
        weights = ranks.broadcast(lambda: open_weights(str(run.last)))
        loaded = from_weights(weights, None, opts, args.model)
        setup = inference_setup(loaded, device, ranks, split)
        backend = inference_backend(loaded, setup)
        return _HeldOut(split, backend.objective, score(setup, backend, split, keeps_outputs=True))


def _summarize(runs: list[Run], held: Sequence[_HeldOut], folder: Path) -> Folds:
    """Write the out-of-fold predictions and their scores."""
    predictions = folder / "predictions.csv"
    disk.make_folder(folder)
    disk.write_text(predictions, as_csv(_rows(held)))

    objective, *others = (fold.objective for fold in held)
    objective.average_with(others)
    names = set.intersection(*(set(fold.scores.records) for fold in held))
    records = joined([{name: fold.scores.records[name] for name in names} for fold in held])
    skipped = sum(fold.scores.skipped for fold in held)
    values = objective.summarize(records)
    overall = Scores(len(records["index"]), skipped, values, objective.metrics, records)
    columns = {
        name: [fold.scores.values[name] for fold in held]
        for name in objective.metrics
        if all(name in fold.scores.values for fold in held)
    }
    mean = {name: float(np.mean(column)) for name, column in columns.items()}
    std = {name: float(np.std(column, ddof=1)) for name, column in columns.items()}
    each = [fold.scores.as_dict() for fold in held]
    stored = {"scores": overall.as_dict(), "fold_scores": each, "mean": mean, "std": std}
    disk.write_text(folder / "scores.json", json.dumps(stored, indent=2))

    spreads = (
        f"{metric.title} {metric.form.format(mean[name])} +- {metric.form.format(std[name])}"
        for name, metric in objective.metrics.items()
        if name in mean
    )
    log.info(f"Out of fold: {overall}\nOver the {len(held)} folds: {'  '.join(spreads)}")
    return Folds(runs, overall.as_dict(), predictions, each, mean, std)


def _rows(held: Sequence[_HeldOut]) -> Iterator[Sequence[Any]]:
    """Yield the header, and then a row for each image with its fold, in the data's order."""
    rows = {}
    for fold, (split, objective, scores) in enumerate(held):
        columns = objective.out_of_fold_rows(scores.records, split)
        for index, row in zip(scores.records["index"].tolist(), columns):
            titles, values = zip(*row)
            rows[split.row(index)] = (split.location(index), fold, *values)
    yield ("path", "fold", *titles)
    yield from (rows[row] for row in sorted(rows))
