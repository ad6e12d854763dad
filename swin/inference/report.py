"""`eval --report`: one HTML page that needs nothing else, and a CSV of every prediction."""

from __future__ import annotations

import base64
import csv
import html
import io
from pathlib import Path
from typing import Iterable, Sequence

from PIL import Image

from swin import disk
from swin.data.preprocess import Preprocessing, as_viewable
from swin.data.split import Split
from swin.data.stores import Unreadable
from swin.inference.analysis import CALIBRATION_BINS, Outcomes
from swin.inference.evaluation import Scores
from swin.text import printable, spreadsheet_cell
from swin.weights import imagenet

_LARGEST_MATRIX, _PAIRS, _MISTAKES, _THUMBNAIL = 20, 20, 24, 160
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_report(
    folder: Path,
    model: str,
    split: Split,
    preprocessing: Preprocessing,
    scores: Scores,
    outcomes: Outcomes,
) -> Path:
    described = imagenet.readable(split.classes)
    short = (new.split(",")[0] if new != old else old for new, old in zip(described, split.classes))
    names = [_text(name) for name in short]
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>Evaluation of {_text(model)}</title>
<style>{Path(__file__).with_suffix(".css").read_text()}</style></head><body>
<h1>Evaluation report</h1><p>{_text(model)} on {_text(split.source)}</p>
{_headline(scores, outcomes)}
<div class="columns"><section>{_confusion(outcomes, names)}</section>
<section>{_calibration(outcomes)}</section></div>
{_mistakes(outcomes, names, split, preprocessing)}
{_per_class(outcomes, names)}
</body></html>
"""
    disk.write_text(folder / "report.html", page)
    _write_csv(folder / "predictions.csv", split, outcomes)
    return folder / "report.html"


def _text(name: str) -> str:
    return html.escape(printable(name))


def _write_csv(path: Path, split: Split, outcomes: Outcomes) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["path", "label", "prediction", "probability", "correct"])
    for index, label, predicted, confidence in zip(*vars(outcomes).values()):
        cells = (split.location(index), split.classes[label], split.classes[predicted])
        writer.writerow(
            [*map(spreadsheet_cell, cells), f"{confidence:.6f}", int(label == predicted)]
        )
    disk.write_text(path, text.getvalue())


def _headline(scores: Scores, outcomes: Outcomes) -> str:
    recalls = [figures.recall for figures in outcomes.per_class() if figures.recall is not None]
    figures = {
        "top-1 accuracy": f"{scores.top1:.2f}%",
        "top-5 accuracy": scores.top5 is not None and f"{scores.top5:.2f}%",
        "mean recall per class": f"{sum(recalls) / len(recalls):.2%}",
        "loss": f"{scores.loss:.4f}",
        "images": f"{scores.images:,}",
        "unreadable, skipped": scores.skipped and f"{scores.skipped:,}",
    }
    boxes = (f"<div><b>{value}</b>{name}</div>" for name, value in figures.items() if value)
    return f'<div class="figures">{"".join(boxes)}</div>'


def _table(headings: Sequence[str], names: int, rows: Iterable[str]) -> str:
    """The first `names` columns hold text."""
    kinds = ["name" if column < names else "number" for column in range(len(headings))]
    head = "".join(f'<th class="{kind}">{heading}</th>' for kind, heading in zip(kinds, headings))
    body = "\n".join(f"<tr>{row}</tr>" for row in rows)
    return f'<div class="scroll"><table class="list"><tr>{head}</tr>{body}</table></div>'


def _per_class(outcomes: Outcomes, names: Sequence[str]) -> str:
    def bar(share: float | None) -> str:
        if share is None:
            return "<td>&ndash;</td>"
        return f'<td class="bar" style="--share:{share:.0%}">{share:.1%}</td>'

    ordered = sorted(outcomes.per_class(), key=lambda c: 2 if c.recall is None else c.recall)
    rows = (
        f'<td class="name">{names[c.label]}</td><td>{c.images:,}</td>'
        f"{bar(c.precision)}{bar(c.recall)}"
        for c in ordered
    )
    table = _table(["Class", "Images", "Precision", "Recall"], 1, rows)
    return f"<h2>Precision and recall</h2><p>The lowest recall first.</p>{table}"


def _confusion(outcomes: Outcomes, names: Sequence[str]) -> str:
    counts, classes = outcomes.confusions(), outcomes.per_class()
    if len(classes) > _LARGEST_MATRIX:
        pairs = [(pair, count) for pair, count in counts.most_common() if pair[0] != pair[1]]
        rows = (
            f'<td class="name">{names[label]}</td><td class="name">{names[predicted]}</td>'
            f"<td>{count:,}</td>"
            for (label, predicted), count in pairs[:_PAIRS]
        )
        table = _table(["True class", "Predicted", "Images"], 2, rows)
        return f"<h2>Most confused pairs</h2><p>Of {len(pairs):,} pairs with a mistake.</p>{table}"

    def heading(label: int) -> str:
        return f'<th title="{names[label]}"><span>{names[label]}</span></th>'

    def cell(label: int, predicted: int, images: int) -> str:
        count = counts[label, predicted]
        depth = 0.04 + 0.96 * (count / max(images, 1)) ** 0.5
        colour = "31,111,178" if label == predicted else "194,65,12" if count else "91,102,117"
        ink = ";color:#fff" if depth > 0.65 else ""
        return f'<td style="background:rgba({colour},{depth:.2f}){ink}">{count or ""}</td>'

    cells = ("".join(cell(row.label, c.label, row.images) for c in classes) for row in classes)
    body = "\n".join(f"<tr>{heading(row.label)}{line}</tr>" for row, line in zip(classes, cells))
    head = "".join(heading(c.label) for c in classes)
    return (
        "<h2>Confusion matrix</h2><p>A row is the true class, a column the prediction.</p>"
        f'<div class="scroll"><table class="matrix"><thead><tr><th></th>{head}</tr></thead>'
        f"{body}</table></div>"
    )


def _calibration(outcomes: Outcomes) -> str:
    side, width = 300, 300 / CALIBRATION_BINS
    shapes = []
    for tick in range(0, 101, 20):
        at = side * tick / 100
        shapes += [
            f'<path d="M0 {at}H{side}" stroke="#dde2e9"/>',
            f'<text x="-6" y="{side - at + 4}" text-anchor="end">{tick}%</text>',
            f'<text x="{at}" y="{side + 16}" text-anchor="middle">{tick}%</text>',
        ]
    for b in outcomes.calibration():
        top = side * (1 - b.accuracy)
        shapes += [
            f'<rect x="{b.place * width + 1}" y="{top:.1f}" width="{width - 2}" '
            f'height="{side - top:.1f}" fill="#5b9bd0"/>',
            f'<text x="{(b.place + 0.5) * width}" y="{top - 4:.1f}" text-anchor="middle" '
            f'font-size="9">{b.images}</text>',
        ]
    return (
        "<h2>Calibration</h2><p>Accuracy by confidence, with the number of images. On the dashed "
        f"line they agree; the mean gap is {outcomes.calibration_error():.1%}.</p>"
        f'<svg viewBox="-56 -16 376 354" role="img" aria-label="Accuracy by confidence">'
        f"{''.join(shapes)}"
        f'<path d="M0 {side}L{side} 0" stroke="#1c2430" stroke-dasharray="4"/>'
        f'<text x="{side / 2}" y="{side + 33}" text-anchor="middle">confidence</text>'
        f'<text transform="translate(-44 {side / 2}) rotate(-90)" text-anchor="middle">'
        "accuracy</text></svg>"
    )


def _mistakes(
    outcomes: Outcomes, names: Sequence[str], split: Split, preprocessing: Preprocessing
) -> str:
    figures = []
    for row in outcomes.confident_mistakes(_MISTAKES):
        index = outcomes.indices[row]
        location = split.location(index)
        figures.append(
            f'<figure title="{_text(location)}">'
            f'<img alt="" src="{_thumbnail(split, index, preprocessing)}">'
            f"<figcaption>{names[outcomes.labels[row]]}, taken for "
            f"<b>{names[outcomes.predicted[row]]}</b> ({outcomes.confidence[row]:.0%})"
            f"<small>{_text(location.rpartition('/')[2])}</small></figcaption></figure>"
        )
    note = (
        "As the model saw them. Wrong labels often show up here." if figures else "There are none."
    )
    gallery = f'<div class="mistakes">{"".join(figures)}</div>'
    return f"<h2>Most confident mistakes</h2><p>{note}</p>{gallery}"


def _thumbnail(split: Split, index: int, preprocessing: Preprocessing) -> str:
    try:
        pixels = preprocessing.load(split.store, split.row(index))
    except Unreadable:  # removed since it was evaluated
        return "data:,"
    image = as_viewable(pixels)
    scale = _THUMBNAIL / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    image = image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS)
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
