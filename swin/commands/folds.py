"""Runs `swin train --folds`: a run for each fold, and then the scores of their held-out answers."""

from __future__ import annotations

import copy
import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
from yacs.config import CfgNode

from swin.commands.inference import inference_backend, score
from swin.commands.train import Run, train_keeping_data
from swin.config import origin_of, with_overrides
from swin.config.read import value_of
from swin.data.split import Split
from swin.engine.devices import open_device
from swin.engine.parallel.ranks import Ranks
from swin.errors import InputError
from swin.formats.opened import open_weights
from swin.inference.evaluation import Scores, joined
from swin.objectives.base import Objective
from swin.reports.evaluation import as_csv
from swin.resolve.checkpoint import from_weights, inference_setup
from swin.resolve.run import TrainArgs
from swin.utils import disk

log = logging.getLogger(__name__)

_OF_THIS_MACHINE = ("MODEL.DEVICE", "DATA.NUM_WORKERS")


@dataclass(frozen=True)
class Folds:
    """What `swin.cross_validate` returns."""

    runs: list[Run]
    scores: dict[str, Any]  # over all out-of-fold answers
    predictions: Path  # a CSV of those answers
    fold_scores: list[dict[str, Any]]
    mean: dict[str, float]  # over the folds
    std: dict[str, float]


class _HeldOut(NamedTuple):
    split: Split
    objective: Objective
    scores: Scores


def cross_validate(cfg: CfgNode, args: TrainArgs, folds: int) -> Folds:
    """Train or resume each fold, and score its `last.pth`, as the fold chose its `best.pth`."""
    if cfg.MODEL.RESUME:
        raise InputError(
            "--resume names one checkpoint, and --folds makes several runs. Leave it out: the "
            "same command resumes them all."
        )
    runs = []
    held = []
    for fold in range(folds):
        keys = {"DATA.FOLDS": folds, "DATA.FOLD": fold, "TAG": f"{cfg.TAG}-fold{fold}"}
        own = replace(args, model=copy.deepcopy(args.model))
        run, data = train_keeping_data(with_overrides(cfg, keys, "--folds"), own)
        runs.append(run)
        held.append(_score_fold(cfg, own, run, data.val))
    ranks = Ranks.from_environment()
    folder = runs[0].folder.with_name(f"{cfg.TAG}-folds")
    with ranks.joined(open_device(cfg.MODEL.DEVICE, ranks).collectives):
        return ranks.broadcast(lambda: _summarize(runs, held, folder))


def _score_fold(cfg: CfgNode, args: TrainArgs, run: Run, split: Split) -> _HeldOut:
    ranks = Ranks.from_environment()
    device = open_device(cfg.MODEL.DEVICE, ranks)
    with device.configured(cfg.TRAIN.DETERMINISTIC), ranks.joined(device.collectives):
        opts = {key: value_of(cfg, key) for key in _OF_THIS_MACHINE if origin_of(cfg, key)}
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
    """Yield the header, and then each image's row of `predict --wide` with its fold and target."""
    rows = {}
    if held[0].objective.head.per_pixel:  # An image's row then has its scores.
        for fold, (split, objective, scores) in enumerate(held):
            header, *own = map(list, objective.report(scores.records, split).rows)
            yield from [[header[0], "fold", *header[1:]]] * (fold == 0)
            yield from ([path, fold, *values] for path, *values in own)
        return
    for fold, (split, objective, scores) in enumerate(held):
        for index, output in zip(scores.records["index"].tolist(), scores.records["model_output"]):
            titles, answers = zip(*objective.as_row(output))
            target = objective.describe_label(split.labels[index])
            rows[split.row(index)] = (split.location(index), fold, target, *answers)
    yield ("path", "fold", "target", *titles)
    yield from (rows[row] for row in sorted(rows))
