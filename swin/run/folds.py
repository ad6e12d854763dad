"""Cross-validation: trains a run for each fold, and scores their out-of-fold predictions."""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np

from swin.config import Config, Layer, Level
from swin.data.split import Split
from swin.engine.devices import open_device
from swin.engine.parallel.ranks import Ranks
from swin.errors import InputError
from swin.formats import open_weights
from swin.model.changes import temporarily_loaded
from swin.objectives.base import Objective
from swin.run.evaluation import Evaluation, inference_backend, joined, score, summarize
from swin.run.resolve.checkpoint import from_weights, inference_setup
from swin.run.resolve.plan import TrainArgs
from swin.run.train import Run, train
from swin.utils import disk
from swin.utils.text import as_csv

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Folds:
    """The result of `swin.cross_validate`: each fold's run, and the out-of-fold scores."""

    runs: list[Run]
    scores: dict[str, Any]  # over all out-of-fold predictions
    predictions: Path  # a CSV of those predictions
    fold_scores: list[dict[str, Any]]
    mean: dict[str, float]  # over the folds
    std: dict[str, float]
    report: Path  # the page of `eval --report`, for the out-of-fold predictions


class _HeldOut(NamedTuple):
    split: Split
    objective: Objective
    evaluation: Evaluation


def cross_validate(cfg: Config, args: TrainArgs, folds: int, render: Callable[..., Any]) -> Folds:
    """Run k-fold cross-validation: train or resume each fold, and score its held-out images.

    Each fold's `last.pth` is scored, because `best.pth` was selected on those same images. `render`
    builds the HTML report; it is `inference.report.report_texts`, passed in because this package
    may not import it.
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
        return ranks.broadcast(lambda: _summarize(runs, held, folder, render))


def _score_fold(cfg: Config, args: TrainArgs, run: Run, split: Split) -> _HeldOut:
    ranks = Ranks.from_environment()
    device = open_device(cfg.model.device, ranks)
    with device.configured(cfg.train.deterministic), ranks.joined(device.collectives):
        machine_keys = ("MODEL.DEVICE", "DATA.NUM_WORKERS")
        opts = {key: cfg.values[key] for key in machine_keys if cfg.origin(key)}
        weights = ranks.broadcast(lambda: open_weights(str(run.last)))
        loaded = from_weights(weights, None, opts, args.model)
        setup = inference_setup(loaded, device, ranks, split)
        backend = inference_backend(loaded, setup)
        return _HeldOut(split, backend.objective, score(setup, backend, split, keep=dict))


def _summarize(
    runs: list[Run], held: Sequence[_HeldOut], folder: Path, render: Callable[..., Any]
) -> Folds:
    """Write the out-of-fold predictions, scores and report to `folder`, and return the results.

    `held` has each fold's evaluation on its held-out images, and `render` builds the HTML report.
    """
    each = []
    for split, objective, (records, _) in held:
        objective.cross_fit(records)
        each.append(summarize(objective, records, len(split)).as_dict())
    predictions, report = folder / "predictions.csv", folder / "report.html"
    disk.make_folder(folder)
    disk.write_text(predictions, as_csv(_rows(held)))

    split, objective, evaluation = _pooled(held)
    overall = summarize(objective, evaluation.records, len(split))
    texts = render(f"{len(held)} folds", split, objective, evaluation, overall)
    disk.write_text(report, texts[report.name])
    columns = {
        name: [scores[name] for scores in each]
        for name in objective.metrics
        if all(name in scores for scores in each)
    }
    mean = {name: float(np.mean(column)) for name, column in columns.items()}
    std = {name: float(np.std(column, ddof=1)) for name, column in columns.items()}
    stored = {"scores": overall.as_dict(), "fold_scores": each, "mean": mean, "std": std}
    disk.write_text(folder / "scores.json", json.dumps(stored, indent=2))

    spreads = (
        f"{metric.title} {metric.show(mean[name])} +- {metric.show(std[name])}"
        for name, metric in objective.metrics.items()
        if name in mean
    )
    log.info(f"Out of fold: {overall.line()}\n{overall.legend}")
    log.info(f"Over the {len(held)} folds: {'  '.join(spreads)}")
    return Folds(runs, overall.as_dict(), predictions, each, mean, std, report)


def _pooled(held: Sequence[_HeldOut]) -> _HeldOut:
    """Merge the folds' held-out evaluations into one, as if one model had scored all the images."""
    splits, (objective, *others), evaluations = zip(*held)
    objective.average_with(others)
    objective.load({})  # The report must not show the first fold's temperature as everyone's.
    start = 0
    for split, (records, _) in zip(splits, evaluations):
        records.update({name: records[name] + start for name in ("index", "split_group")})
        start += len(split)
    pooled = replace(
        splits[0],
        source=splits[0].source.replace("(fold 0)", "(out of fold)"),
        labels=np.concatenate([split.labels for split in splits]),
        rows=np.concatenate([split.rows for split in splits]),
    )
    return _HeldOut(pooled, objective, Evaluation(joined([one.records for one in evaluations])))


def _rows(held: Sequence[_HeldOut]) -> Iterator[Sequence[Any]]:
    """Yield the rows of predictions.csv: a header, then each image's path, fold and prediction."""
    rows = {}
    for fold, (split, objective, (records, _)) in enumerate(held):
        columns = objective.out_of_fold_rows(records, split)
        for index, row in zip(records["index"].tolist(), columns):
            titles, values = zip(*row)
            rows[split.row(index)] = (split.location(index), fold, *values)
    yield ("path", "fold", *titles)
    yield from (rows[row] for row in sorted(rows))
