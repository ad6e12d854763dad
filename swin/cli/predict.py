"""`swin predict`"""

from __future__ import annotations

import argparse
import contextlib
import csv
import io
import logging
from pathlib import Path
from typing import IO, Sequence

from swin import disk
from swin.backends.ranks import Ranks
from swin.build import data
from swin.build.backends import open_device
from swin.build.trained import open_trained, predicting_backend
from swin.cli import console
from swin.errors import InputError, some_of
from swin.inference.heatmaps import Heatmaps
from swin.inference.prediction import image_files, predict
from swin.text import printable, spreadsheet_cell
from swin.weights import imagenet

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    folder = Path(args.heatmaps) if args.heatmaps else None
    files = image_files(args.images, leave_out=folder)
    trained = open_trained(args.checkpoint, args.cfg, args.opts)
    data.check_channels(trained.cfg)
    preprocessing, names = (
        data.build_preprocessing(trained.cfg),
        imagenet.readable(trained.class_names()),
    )
    heatmaps = Heatmaps(folder, trained.model(), preprocessing) if folder else None
    device = open_device(trained.cfg.MODEL.DEVICE, Ranks())

    count = 0
    with contextlib.ExitStack() as stack:
        backend = stack.enter_context(
            contextlib.closing(predicting_backend(trained, device, Ranks()))
        )
        sheet = stack.enter_context(disk.replacing(Path(args.csv))) if args.csv else None
        _add_row(sheet, ["path", "rank", "label", "probability"])
        predictions = stack.enter_context(
            contextlib.closing(predict(backend, preprocessing, files, args.top_k))
        )
        for count, prediction in enumerate(predictions, 1):  # noqa: B007 (counts the images)
            path = prediction.file.path
            best = list(
                zip((names[index] for index in prediction.classes), prediction.probabilities)
            )
            if args.json:
                listed = [
                    {"label": label, "probability": probability} for label, probability in best
                ]
                console.write_json({"path": path, "predictions": listed})
            else:
                lines = (f"  {probability:7.2%}  {printable(label)}" for label, probability in best)
                console.write("\n".join([printable(path), *lines]))
            for rank, (label, probability) in enumerate(best, 1):
                _add_row(sheet, [path, str(rank), label, f"{probability:.6f}"])
            if heatmaps:
                heatmaps.write(prediction)
        if not count:
            raise InputError(f"There is no readable image in {some_of(args.images)}.")
    if written := [path for path in (args.csv, args.heatmaps) if path]:
        log.info(f"Wrote {' and '.join(written)} for {count:,} image{'s' * (count > 1)}.")
    return 0


def _add_row(sheet: IO[bytes] | None, cells: Sequence[str]) -> None:
    if sheet:
        line = io.StringIO()
        csv.writer(line).writerow(map(spreadsheet_cell, cells))
        sheet.write(line.getvalue().encode())
