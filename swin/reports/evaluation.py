"""`eval --report`: one HTML page, and a CSV of every prediction."""

from __future__ import annotations

import csv
import io
from pathlib import Path
from typing import Any, Iterable, Iterator

import numpy as np

from swin.data.io.stores import Unreadable
from swin.data.split import Split
from swin.data.transforms.preprocess import Preprocessing
from swin.inference.evaluation import Scores
from swin.objectives.base import Objective
from swin.objectives.columns import Columns
from swin.objectives.outcomes import Outcomes, Suspects
from swin.reports import pages
from swin.utils.outputs import Outputs
from swin.utils.text import spreadsheet_cell
from swin.weights import imagenet

Rows = Iterable[Iterable[Any]]

_KINDS = {
    "report.html": "report",
    "predictions.csv": "report's table",
    "suspects.csv": "list of suspects",
}


def check_report(folder: Path, outputs: Outputs, has_suspects: bool) -> None:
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
    template, values, rows = _sections(split, objective, scores)
    values.update(
        split=split, thumbnail=thumbnail, suspects=suspects, labelled=lambda n: _label(split, n)
    )
    page = pages.render(
        template, "Evaluation report", f"{model} on {split.source}", figures, **values
    )
    texts = {"report.html": page, "predictions.csv": as_csv(rows)}
    if suspects:
        texts["suspects.csv"] = as_csv(_suspected(split, suspects))
    for name, text in texts.items():
        outputs.write_text(folder / name, _KINDS[name], text)
    return [folder / name for name in texts]


def as_csv(rows: Rows) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(
        [spreadsheet_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return text.getvalue()


def _sections(
    split: Split, objective: Objective, scores: Scores
) -> tuple[str, dict[str, Any], Rows]:
    """The template, what it needs, and the rows of predictions.csv."""
    records = {name: values.numpy() for name, values in scores.records.items()}
    if "predicted" in records:
        outcomes = Outcomes(*(records[n] for n in ("index", "label", "predicted", "confidence")))
        values = {"outcomes": outcomes, "classes": outcomes.per_class(), "names": _short(split)}
        return "classification.html", values, _classified(split, outcomes)
    if isinstance(objective, Columns):
        values = {
            "columns": objective.column_scores(scores.records),
            "metrics": {name: m for name, m in objective.metrics.items() if name != "loss"},
            "thresholds": objective.state().get("thresholds"),
            "worst": [
                (records["index"][row], records["outputs"][row])
                for row in np.argsort(-records["loss"])[:24]
            ],
        }
        return "columns.html", values, _in_columns(split, records)
    pictures = [] if scores.pictures is None else [pages.thumbnail(p) for p in scores.pictures]
    rows = zip(map(split.location, records["index"]), records["loss"].tolist())
    return "pictures.html", {"pictures": pictures}, [("path", "loss"), *rows]


def _short(split: Split) -> list[str]:
    pairs = zip(imagenet.readable(split.classes), split.classes)
    return [name if described == name else described.split(",")[0] for described, name in pairs]


def _label(split: Split, index: int) -> str:
    label = split.labels[index]
    if label.ndim == 0:
        return split.classes[label]
    if np.isin(label[~np.isnan(label)], (0, 1)).all():
        return " ".join(name for name, value in zip(split.classes, label) if value == 1) or "none"
    return ", ".join(f"{value:g}" for value in label)


def _classified(split: Split, outcomes: Outcomes) -> Iterator[Iterable[Any]]:
    yield "path", "label", "prediction", "probability", "correct"
    for index, label, predicted, confidence in zip(*vars(outcomes).values()):
        names = split.classes[label], split.classes[predicted]
        yield split.location(index), *names, f"{confidence:.6f}", int(label == predicted)


def _in_columns(split: Split, records: dict[str, np.ndarray]) -> Iterator[Iterable[Any]]:
    yield "path", *(f"{name}{end}" for name in split.classes for end in ("", " (predicted)"))
    for index, outputs in zip(records["index"], records["outputs"]):
        cells = np.stack([split.labels[index], outputs], 1).flatten()
        yield (
            split.location(index),
            *("" if np.isnan(cell) else float(f"{cell:.7g}") for cell in cells),
        )


def _suspected(split: Split, suspects: Suspects) -> Iterator[Iterable[Any]]:
    yield "path", "label", "suggestion", "held_out_loss"
    for index, loss, answer in zip(*suspects[:3]):
        yield split.location(index), _label(split, index), answer, round(float(loss), 4)
