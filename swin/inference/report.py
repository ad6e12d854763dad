"""Writes the self-contained HTML pages and the CSV files of `eval --report` and `data --report`."""

from __future__ import annotations

import base64
import io
from pathlib import Path
from typing import Any, Mapping

import jinja2
from PIL import Image
from torch import Tensor

from swin.data.split import Split
from swin.data.transforms.preprocess import as_viewable
from swin.errors import Unreadable
from swin.objectives.base import Objective
from swin.run.evaluation import Evaluation, Scores
from swin.run.probe import Suspects
from swin.utils.text import as_csv, printable

REPORT_FILES = {  # with what `Outputs` calls each
    "report.html": "report",
    "predictions.csv": "report's table",
    "suspects.csv": "list of suspects",
}
_THUMBNAIL = 160

_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("swin.inference"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: printable(value) if type(value) is str else value,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters["percent"] = lambda value, digits=0: f"{value:.{digits}%}"
_environment.filters["thousands"] = "{:,}".format


def render(name: str, title: str, subject: str, figures: dict[str, str], /, **values: Any) -> str:
    """Render the Jinja template `name` with `values`, and return the HTML.

    `subject` says what the page is about, and `figures` are the headline numbers, by their label.
    """
    page = _environment.get_template(name)
    return page.render(values, title=title, subject=subject, figures=figures)


def thumbnail(pixels: Tensor, side: int = _THUMBNAIL) -> str:
    """Return a small JPEG of the image as a `data:` URL."""
    image = as_viewable(pixels)
    scale = side / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    image = image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS)
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def report_texts(
    model: str,
    split: Split,
    objective: Objective,
    evaluation: Evaluation,
    scores: Scores,
    suspects: Suspects | None = None,
    by: str | None = None,
    slices: Mapping[str, Scores] | None = None,
) -> dict[str, str]:
    """Return {file name: text} for an evaluation report's HTML page and CSV files.

    `model` is the checkpoint's name, and `suspects` are images that may be mislabelled. `slices`
    holds separate scores for each value of the label table's column `by`.
    """

    def labelled(index: int) -> str:
        return objective.describe_label(split.labels[index])

    def thumbnail_of(index: int) -> str:
        try:
            return thumbnail(objective.task.preprocessing.load(split.store, split.row(index)))
        except Unreadable:  # removed since it was evaluated
            return "data:,"

    figures = {**scores.shown(), "images": f"{scores.images:,}"}
    if scores.skipped:
        figures["unreadable, skipped"] = f"{scores.skipped:,}"
    section = objective.report(evaluation.records, split)
    source = section.template
    template = source.read_text("utf-8") if isinstance(source, Path) else source
    disputed = [
        (index, answer)
        for index, answer in (zip(suspects.indices, suspects.answers) if suspects else ())
        if str(answer or "none").replace("|", " ") != labelled(index).replace("|", " ")
    ]
    page = render(
        "evaluation.html",
        "Evaluation report",
        f"{model} on {split.source}",
        figures,
        section=_environment.from_string(template),
        split=split,
        suspects=suspects,
        disputed=disputed,
        scores=scores,
        by=by,
        slices=slices,
        pictures=evaluation.pictures,
        picture=thumbnail,
        thumbnail=thumbnail_of,
        labelled=labelled,
        **section.values,
    )
    texts = {"report.html": page, "predictions.csv": as_csv(section.rows)}
    if suspects:
        rows: list[Any] = [("path", "label", "suggestion", "held_out_loss")]
        for index, loss, answer in zip(*suspects[:3]):
            rows.append((split.location(index), labelled(index), answer, round(float(loss), 4)))
        texts["suspects.csv"] = as_csv(rows)
    return texts
