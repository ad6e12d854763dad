"""`eval --report`: one HTML page, and a CSV of every prediction."""

from __future__ import annotations

import csv
import io
from pathlib import Path
from typing import Any, Iterable, Iterator

from swin import disk
from swin.data.preprocess import Preprocessing
from swin.data.split import Split
from swin.data.stores import Unreadable
from swin.inference import pages
from swin.inference.analysis import Outcomes
from swin.inference.evaluation import Scores
from swin.text import spreadsheet_cell
from swin.weights import imagenet


def write_report(
    folder: Path, model: str, split: Split, preprocessing: Preprocessing, scores: Scores
) -> Path:
    def thumbnail(index: int) -> str:
        try:
            return pages.thumbnail(preprocessing.load(split.store, split.row(index)))
        except Unreadable:  # removed since it was evaluated
            return "data:,"

    figures = {**scores.shown(), "images": f"{scores.images:,}"}
    if scores.skipped:
        figures["unreadable, skipped"] = f"{scores.skipped:,}"
    records = {name: values.numpy() for name, values in scores.records.items()}
    if "predicted" in records:
        outcomes = Outcomes(*(records[n] for n in ("index", "label", "predicted", "confidence")))
        template, rows = "classification.html", _classified(split, outcomes)
        values = {"outcomes": outcomes, "classes": outcomes.per_class(), "names": _short(split)}
        recalls = [row.recall for row in outcomes.per_class() if row.recall is not None]
        figures["mean recall per class"] = f"{sum(recalls) / len(recalls):.2%}"
    else:
        template, values = "page.html", {}
        rows = iter(
            [("path", "loss"), *zip(map(split.location, records["index"]), records["loss"])]
        )
    subject = f"{model} on {split.source}"
    page = pages.render(
        template, "Evaluation report", subject, figures, split=split, thumbnail=thumbnail, **values
    )
    disk.write_text(folder / "report.html", page)
    disk.write_text(folder / "predictions.csv", as_csv(rows))
    return folder / "report.html"


def as_csv(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(
        [spreadsheet_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return text.getvalue()


def _short(split: Split) -> list[str]:
    pairs = zip(imagenet.readable(split.classes), split.classes)
    return [name if described == name else described.split(",")[0] for described, name in pairs]


def _classified(split: Split, outcomes: Outcomes) -> Iterator[Iterable[Any]]:
    yield "path", "label", "prediction", "probability", "correct"
    for index, label, predicted, confidence in zip(*vars(outcomes).values()):
        names = split.classes[label], split.classes[predicted]
        yield split.location(index), *names, f"{confidence:.6f}", int(label == predicted)
