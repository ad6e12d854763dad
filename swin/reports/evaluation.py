"""Writes the files of `eval --report`: one HTML page, and a CSV of every prediction."""

from __future__ import annotations

import csv
import io
from pathlib import Path
from typing import Any, Iterable, Iterator, NamedTuple

import numpy as np

from swin.data.errors import Unreadable
from swin.data.split import Split
from swin.data.transforms.preprocess import Preprocessing
from swin.inference.evaluation import Scores
from swin.objectives.base import Objective
from swin.reports import pages
from swin.utils.outputs import Outputs
from swin.utils.text import spreadsheet_cell

Rows = Iterable[Iterable[Any]]

_KINDS = {
    "report.html": "report",
    "predictions.csv": "report's table",
    "suspects.csv": "list of suspects",
}


class Suspects(NamedTuple):
    """Images ranked by how badly their labels fit a head that never saw them, the worst first."""

    indices: np.ndarray
    losses: np.ndarray
    answers: list[object]  # of that head
    note: str  # says which model extracted the features


def check_report(folder: Path, outputs: Outputs, has_suspects: bool) -> None:
    """Refuse, before the evaluation, a folder in which the report could not be written."""
    for name in list(_KINDS)[: 3 if has_suspects else 2]:
        outputs.check(folder / name, _KINDS[name])


def write_report(
    folder: Path,
    outputs: Outputs,
    model: str,
    split: Split,
    preprocessing: Preprocessing,
    objective: Objective,
    scores: Scores,
    suspects: Suspects | None,
) -> list[Path]:
    def thumbnail(index: int) -> str:
        try:
            return pages.thumbnail(preprocessing.load(split.store, split.row(index)))
        except Unreadable:  # removed since it was evaluated
            return "data:,"

    figures = {**scores.shown(), "images": f"{scores.images:,}"}
    if scores.skipped:
        figures["unreadable, skipped"] = f"{scores.skipped:,}"
    section = objective.report(scores.records, split)
    page = pages.render(
        "evaluation.html",
        "Evaluation report",
        f"{model} on {split.source}",
        figures,
        section=pages.template(section.template),
        split=split,
        suspects=suspects,
        pictures=scores.pictures,
        picture=pages.thumbnail,
        thumbnail=thumbnail,
        labelled=lambda index: objective.describe_label(split.labels[index]),
        **section.values,
    )
    texts = {"report.html": page, "predictions.csv": as_csv(section.rows)}
    if suspects:
        texts["suspects.csv"] = as_csv(_suspected(split, objective, suspects))
    for name, text in texts.items():
        outputs.write_text(folder / name, _KINDS[name], text)
    return [folder / name for name in texts]


def as_csv(rows: Rows) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(
        [spreadsheet_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return text.getvalue()


def _suspected(split: Split, objective: Objective, suspects: Suspects) -> Iterator[Iterable[Any]]:
    yield "path", "label", "suggestion", "held_out_loss"
    for index, loss, answer in zip(*suspects[:3]):
        label = objective.describe_label(split.labels[index])
        yield split.location(index), label, answer, round(float(loss), 4)
