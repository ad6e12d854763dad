"""Runs `swin predict` and `swin embed` on the paths that were typed, and writes their files."""

from __future__ import annotations

import contextlib
import logging
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
from torch import Tensor

from swin.config import needs
from swin.data.io.filenames import is_table
from swin.data.sources.folders import images_under
from swin.data.spec import TargetKind
from swin.errors import InputError, RunError, counted, some_of
from swin.inference.heatmaps import Heatmaps
from swin.inference.predictor import Predictor
from swin.inference.samples import Skipped
from swin.objectives.base import Objective
from swin.objectives.parts import Sample
from swin.run.resolve.data import image_column, listed_images
from swin.utils.outputs import Outputs, is_earlier_output
from swin.utils.text import as_csv

log = logging.getLogger(__name__)

_TABLE, _EMBEDDINGS = "table of predictions", "file of embeddings"


class _Images(NamedTuple):
    paths: list[str]
    column: str = "path"
    ids: list[str] | None = None  # of a table's rows


def _images(predictor: Predictor, typed: Sequence[str]) -> _Images:
    if weights := [path for path in typed if path.endswith(".pth")]:
        raise InputError(f"{weights[0]} is among the images. Give each model its own --checkpoint.")
    tables = [path for path in typed if is_table(Path(path))]
    if not tables:
        return _Images(list(typed))
    if len(typed) > 1:
        raise InputError(
            f"{tables[0]} is a table of images, and must stand alone; found {some_of(typed)}."
        )
    cfg = predictor.trained.cfg
    table = Path(tables[0])
    rows = listed_images(cfg, table)
    return _Images([path for _, path in rows], image_column(cfg, table), [name for name, _ in rows])


def _check_apart(flag: str, folder: Path, kind: str, inputs: Sequence[str]) -> None:
    """Refuse an output folder that holds input images, as the search for images leaves it out."""
    out = folder.resolve()
    for top in (Path(path).resolve() for path in inputs if Path(path).is_dir()):
        is_inside = top in out.parents and out.is_dir()
        images = images_under(str(out)) if is_inside else ()
        if out in (top, *top.parents) or not all(is_earlier_output(Path(p), kind) for p in images):
            raise InputError(
                f"{flag} is {folder}, which holds images of the input {top}. Give another folder."
            )


def predict_files(
    predictor: Predictor,
    typed: Sequence[str],
    show: Callable[[dict[str, Any]], None],
    top_k: int,
    csv: Path | None,
    wide: bool,
    heatmaps: Path | None,
    overwrite: bool,
    tta: bool = False,
    min_confidence: float = 0,
    files: Mapping[str, Path] = {},
) -> None:
    """Show each image's result. The CSV is written whole even if showing one, or a map, fails.

    `files` has the path of each of `needs.FILE_FLAGS` that was given.
    """
    if wide and not csv:
        raise InputError("--wide shapes the CSV, and none was asked for. Add --csv FILE.")
    predictor.check_min_confidence(min_confidence)
    images = _images(predictor, typed)
    outputs = Outputs([*predictor.inputs, *typed, *images.paths], overwrite)
    if csv:
        outputs.check(csv, _TABLE)
    maps = None
    if heatmaps:
        predictor.check_alone("Heat maps")
        predictor.check_offers(needs.HEATMAPS)
        _check_apart("--heatmaps", heatmaps, "heat map", images.paths)
        maps = Heatmaps(heatmaps, outputs, predictor.trained.model(), predictor.preprocessing)
    for flag, path in files.items():
        predictor.check_offers(needs.FILE_FLAGS[flag])
        _check_apart(f"--{flag}", path, flag, images.paths)
    folders = [*filter(None, [heatmaps]), *files.values()]
    failure = None
    count = 0
    names = iter(images.ids or ())
    lines: list[str] = []
    # A table's rows must all come back, so there an unreadable image is refused.
    skipped: Skipped = {}
    unreadable = skipped if images.ids is None else None
    results = predictor.outputs(images.paths, top_k, unreadable, folders, tta, min_confidence)
    objective = predictor.objective
    with contextlib.closing(results), contextlib.ExitStack() as stack:
        writers = {
            flag: stack.enter_context(objective.file_writer(flag, path, outputs))
            for flag, path in files.items()
        }
        for sample, output in results:
            count += 1
            result = predictor.result(sample, output, top_k, min_confidence)
            paths = {flag: write(sample, output) for flag, write in writers.items()}
            result = objective.as_json(result, output, paths)
            name = next(names, sample.path)
            if csv:
                rows = objective.csv_rows(name, result)
                if wide or not rows:
                    (title, answer), *others = objective.as_row(output)
                    answer = "" if predictor.abstains(output, min_confidence) else answer
                    rows = list(zip((images.column, name), (title, answer), *others))
                header = rows[0]
                lines.append(as_csv(rows[1:]))
            try:
                if not failure:
                    show(result)
                if maps:
                    _write_heatmap(maps, objective, sample, output, result)
            except (OSError, InputError, RunError) as error:
                if not (csv or isinstance(error, OSError) and maps):
                    raise
                failure = failure or error
    if not count:
        raise InputError(f"There is no readable image in {some_of(typed)}.")
    if csv:
        for index, name in skipped.items():
            lines.insert(index, as_csv([[name, *[""] * (len(header) - 1)]]))
        outputs.write_text(csv, _TABLE, as_csv([header]) + "".join(lines))
    if failure:
        raise failure
    if written := [str(path) for path in (csv, *folders) if path]:
        log.info(f"Wrote {' and '.join(written)} for {counted(count, 'image')}.")
    if csv and skipped:
        log.info(f"{csv} has only the path of {counted(len(skipped), 'unreadable file')}.")


def _write_heatmap(
    maps: Heatmaps, objective: Objective, sample: Sample, output: Tensor, result: dict[str, Any]
) -> None:
    chosen = objective.top_output(output)
    ranked = result.get("predictions")
    caption = ranked[0]["label"] if ranked else objective.task.classes[chosen]
    maps.write(sample, chosen, caption, is_relative=objective.targets == TargetKind.CLASS)


def embed_files(predictor: Predictor, typed: Sequence[str], out: Path, overwrite: bool) -> None:
    images = _images(predictor, typed)
    outputs = Outputs([*predictor.inputs, *typed, *images.paths], overwrite)
    outputs.check(out, _EMBEDDINGS)
    features = predictor.features(images.paths, {} if images.ids is None else None)
    embedded = [(sample.path, row) for sample, row in features]
    if not embedded:
        raise InputError(f"There is no readable image in {some_of(typed)}.")
    paths, rows = zip(*embedded)
    with outputs.open(out, _EMBEDDINGS) as file:
        np.savez(file, paths=np.array(paths), embeddings=predictor.stacked(rows))
    log.info(f"Wrote {out} for {counted(len(paths), 'image')}.")
