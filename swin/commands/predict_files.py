"""`swin predict` and `swin embed`: from what was typed to the files that were asked for."""

from __future__ import annotations

import contextlib
import logging
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from swin.commands.predict import Predictor
from swin.errors import InputError, RunError, counted, some_of
from swin.reports.evaluation import as_csv
from swin.reports.heatmaps import Heatmaps
from swin.resolve.data import image_column, is_table, listed_images
from swin.utils.outputs import Outputs

log = logging.getLogger(__name__)

_TABLE, _EMBEDDINGS = "table of predictions", "file of embeddings"


class _Images(NamedTuple):
    paths: list[str]
    column: str = "path"
    ids: list[str] | None = None  # of a table's rows


def _images(predictor: Predictor, typed: Sequence[str]) -> _Images:
    tables = [path for path in typed if is_table(Path(path))]
    if not tables:
        return _Images(list(typed))
    if len(typed) > 1:
        raise InputError(
            f"{tables[0]} is a table of images, and must stand alone; found {some_of(typed)}."
        )
    cfg, table = predictor.trained.cfg, Path(tables[0])
    rows = listed_images(cfg, table)
    return _Images([path for _, path in rows], image_column(cfg, table), [name for name, _ in rows])


def predict_files(
    predictor: Predictor,
    typed: Sequence[str],
    show: Callable[[dict[str, Any]], None],
    top_k: int,
    csv: Path | None,
    wide: bool,
    heatmaps: Path | None,
    overwrite: bool,
) -> None:
    """The CSV is written whole, even where showing a result or a heat map fails."""
    if wide and not csv:
        raise InputError("--wide shapes the CSV, and none was asked for. Add --csv FILE.")
    images, trained = _images(predictor, typed), predictor.trained
    outputs = Outputs([*trained.inputs, *typed, *images.paths], overwrite)
    if csv:
        outputs.check(csv, _TABLE)
    maps = (
        Heatmaps(heatmaps, outputs, trained.model(), predictor.preprocessing) if heatmaps else None
    )
    objective, failure, count = predictor.objective, None, 0
    names = iter(images.ids or ())
    lines: list[str] = []
    # A table's rows must all come back, so there an unreadable image is refused.
    results = predictor.outputs(images.paths, top_k, images.ids is None, heatmaps)
    with contextlib.closing(results):
        for count, (sample, output) in enumerate(results, 1):
            result = {"path": sample.path, **objective.interpret(output, top_k)}
            name = next(names, sample.path)
            if csv and (wide or "predictions" not in result):
                rows = list(zip((images.column, name), *objective.as_row(output)))
                lines.append(as_csv(rows if count == 1 else rows[1:]))
            elif csv:
                lines.append(_ranked(name, result["predictions"], has_header=count == 1))
            try:
                if not failure:
                    show(result)
                if maps:
                    chosen = objective.top_output(output)
                    caption = (
                        result["predictions"][0]["label"]
                        if "predictions" in result
                        else predictor.classes[chosen]
                    )
                    maps.write(sample, chosen, caption, is_relative=objective.targets == "class")
            except (OSError, InputError, RunError) as error:
                if not (csv or isinstance(error, OSError) and maps):
                    raise
                failure = failure or error
    if not count:
        raise InputError(f"There is no readable image in {some_of(typed)}.")
    if csv:
        outputs.write_text(csv, _TABLE, "".join(lines))
    if failure:
        raise failure
    if written := [str(path) for path in (csv, heatmaps) if path]:
        log.info(f"Wrote {' and '.join(written)} for {counted(count, 'image')}.")


def _ranked(name: str | None, predictions: Sequence[dict[str, Any]], has_header: bool) -> str:
    rows: list[Any] = [["path", "rank", "label", "probability"]] if has_header else []
    for rank, best in enumerate(predictions, 1):
        rows.append([name, rank, best["label"], f"{best['probability']:.6f}"])
    return as_csv(rows)


def embed_files(predictor: Predictor, typed: Sequence[str], out: Path, overwrite: bool) -> None:
    images = _images(predictor, typed)
    outputs = Outputs([*predictor.trained.inputs, *typed, *images.paths], overwrite)
    outputs.check(out, _EMBEDDINGS)
    found = [
        (sample.path, row) for sample, row in predictor.features(images.paths, images.ids is None)
    ]
    if not found:
        raise InputError(f"There is no readable image in {some_of(typed)}.")
    paths, rows = zip(*found)
    with outputs.open(out, _EMBEDDINGS) as file:
        np.savez(file, paths=np.array(paths), embeddings=predictor.stacked(rows))
    log.info(f"Wrote {out} for {counted(len(paths), 'image')}.")
