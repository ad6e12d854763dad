"""Runs `swin eval`, which scores a checkpoint and may write a report."""

from __future__ import annotations

import contextlib
import logging
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from swin.data.audit.labels import check_scorable
from swin.data.spec import TargetKind
from swin.data.split import Split
from swin.engine.devices import open_device
from swin.engine.parallel.ranks import Ranks
from swin.errors import InputError, RunError
from swin.inference import ensemble
from swin.inference.report import REPORT_FILES, report_texts
from swin.inference.samples import DIVERGED
from swin.objectives.base import Objective
from swin.objectives.parts import Records
from swin.run.evaluation import Scores, summarize
from swin.run.probe import find_suspects
from swin.run.resolve.checkpoint import LoadedCheckpoint, inference_setup, matched
from swin.run.resolve.data import evaluation_data
from swin.run.resolve.data_spec import data_path, trained_on
from swin.run.resolve.fingerprints import check_ranks_agree
from swin.run.resolve.holdout import unseen_part
from swin.utils.outputs import Outputs
from swin.utils.text import printable

log = logging.getLogger(__name__)

_MOST_SLICES_WITH_INTERVALS = 50


def evaluate(
    members: Sequence[LoadedCheckpoint],
    dataset: Any,
    report: Path | None,
    part: str,
    overwrite: bool,
    tta: bool = False,
    by: str | None = None,
) -> dict[str, Any]:
    """Evaluate one checkpoint, or several as an ensemble, and return the metrics by name.

    The first checkpoint's config locates the data, unless `dataset` is given. `part` is val, test
    or train. `report` is a folder for an HTML report. `by` names a column of the label table, and
    each of its values is also scored separately.
    """
    if part not in ("val", "test", "train"):
        raise InputError(f"The split is {part!r}; it must be val, test or train.")
    ranks = Ranks.from_environment()
    loaded = members[0]
    name = " + ".join(member.weights.name for member in members)
    checkpoint = loaded.weights.checkpoint
    device = open_device(loaded.cfg.model.device, ranks)
    kind = loaded.cfg.target_kind
    split = evaluation_data(loaded.cfg, checkpoint, dataset, kind, part)
    if kind is not TargetKind.NONE:
        others = [matched(member, split)[0] for member in members[1:]]
        loaded, split = matched(loaded, split)
        members = [loaded, *others]
        check_scorable(split, kind)
    ensemble.check_members(members)
    flips = ensemble.training_flips(members, tta)
    setups = [inference_setup(member, device, ranks, split) for member in members]
    setup = setups[0]
    fingerprints = {split.fingerprint()}
    if part != "train":
        ensemble.check_held_out_by_all(members, split)
        train = None
        if part == "test" and trained_on(checkpoint, data_path(loaded.cfg)):
            with contextlib.suppress(InputError):  # the training images may be gone
                train = evaluation_data(loaded.cfg, checkpoint, None, kind, "train")
        for member in members:
            weights = member.weights
            split = unseen_part(member.cfg, split, weights.checkpoint, weights.name, train)
    fingerprints.add(split.fingerprint())
    runs = [(member.weights.checkpoint or {}).get("run", {}) for member in members]
    has_validated = any(run.get("validation") in fingerprints for run in runs)
    if part == "test" and has_validated:
        log.warning(f"{split.source} validated this run, so its score is not a held-back test's.")
    cells = None if by is None else _cells(split, by)
    inputs = [path for member in members for path in member.inputs]
    outputs = Outputs([*inputs, setup.cfg.data.data_path], overwrite)
    can_probe = "probe" in setup.cfg.objective_class.offers
    lists_suspects = bool(report) and part == "train" and can_probe and not loaded.weights.graph
    if report and ranks.is_main:
        for file in list(REPORT_FILES)[: 3 if lists_suspects else 2]:
            outputs.check(report / file, REPORT_FILES[file])

    with device.configured(setup.cfg.train.deterministic), ranks.joined(device.collectives):
        if ranks.world_size > 1:
            contents = {"the data": split.fingerprint()}
            arguments = {"split": part, "tta": tta, "the number of checkpoints": len(members)}
            for member, its_setup in zip(members, setups):
                check_ranks_agree(ranks, its_setup.cfg, member.weights, arguments, contents)
        lists_suspects = ranks.broadcast(lambda: lists_suspects)  # rank 0 alone may have `report`
        objective, evaluation = ensemble.evaluate_together(members, setups, flips, split)
        if has_validated and ranks.is_main:
            objective.cross_fit(evaluation.records)
        scores = ranks.broadcast(lambda: summarize(objective, evaluation.records, len(split)))
        if not scores.is_finite:
            raise RunError(f"The loss of {name} on {split.source} is not finite. {DIVERGED}")
        slices = ranks.broadcast(lambda: _slices(objective, evaluation.records, cells))
        lines = [printable(f"  {by} {value!r}: {one.line()}") for value, one in slices.items()]
        log.info("\n".join([f"{split.source}: {scores.line()}", *lines, scores.legend]))
        suspects = find_suspects(loaded, setup, split) if lists_suspects else None

    if report and ranks.is_main:
        texts = report_texts(name, split, objective, evaluation, scores, suspects, by, slices)
        for file, text in texts.items():
            outputs.write_text(report / file, REPORT_FILES[file], text)
        log.info(f"Wrote {report / 'report.html'}, and beside it {' and '.join(list(texts)[1:])}.")
    if by is None:
        return scores.as_dict()
    return {**scores.as_dict(), "slices": {value: one.as_dict() for value, one in slices.items()}}


def _cells(split: Split, column: str) -> np.ndarray:
    """Return an array with each image's value in `column` of the data set's label table."""
    if split.column is None:
        raise InputError(
            f"--by {column} needs a table with that column, and {split.source} is not read from "
            "one. Leave it out, or pass --data-path with a table that lists the images."
        )
    cells = np.asarray(split.column(column))
    return cells if split.rows is None else cells[split.rows]


def _slices(objective: Objective, records: Records, cells: np.ndarray | None) -> dict[str, Scores]:
    """Return the scores of each group of images for `swin eval --by`, keyed by the group's value.

    `cells` holds each image's value in the grouping column, and None gives an empty result.
    `records` are the evaluation's results for each image.
    """
    if cells is None:
        return {}
    values, codes, counts = np.unique(cells, return_inverse=True, return_counts=True)
    scored = codes[records["index"].numpy()]
    with_intervals = len(values) <= _MOST_SLICES_WITH_INTERVALS
    slices = {}
    for code, (value, images) in enumerate(zip(map(str, values), counts.tolist())):
        rows = np.flatnonzero(scored == code)
        slices[value] = Scores(len(rows), images - len(rows), {}, objective.metrics)
        if len(rows):
            with contextlib.suppress(ValueError, ZeroDivisionError):  # its scores are undefined
                part = objective.select(records, rows)
                slices[value] = summarize(objective, part, images, with_intervals)
    return slices
