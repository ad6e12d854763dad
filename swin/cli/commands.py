"""A function for each command, which takes its parsed arguments and prints its result."""

from __future__ import annotations

import contextlib
import logging
import shlex
import textwrap
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import numpy as np

from swin import api, config
from swin.cli import output
from swin.config.keys import find_keys
from swin.config.needs import FILE_FLAGS
from swin.data.io.filenames import is_table
from swin.data.sources.folders import images_under
from swin.errors import InputError, RunError, counted, some_of
from swin.inference.compare import compare_runs
from swin.inference.heatmaps import heatmap_writer
from swin.inference.predictor import Predictor
from swin.inference.samples import Skipped
from swin.objectives.base import Objective
from swin.run import dry_run
from swin.run.resolve.data import image_column, listed_images, names_no_data
from swin.utils import console
from swin.utils.outputs import Outputs, is_earlier_output
from swin.utils.text import as_csv, printable

log = logging.getLogger(__name__)

_SHOWN_BESIDE_A_CSV = 3
_TABLE, _EMBEDDINGS = "table of predictions", "file of embeddings"


def train(args: Namespace) -> None:
    cfg = config.load(args.cfg, args.opts)
    imports = [word for name in args.imports for word in ("--import", name)]
    options = {"max_steps": args.max_steps, "pipeline": args.pipeline, "profile": args.profile}
    if args.compile_only:
        with api.isolated():
            dry_run.compile_for_ipu(cfg)
    elif names_no_data(cfg):
        log.info(
            "No data was named, so this is a dry run: it shows the plan, takes a few updates on "
            f"sample images, and saves nothing.\n\n{output.describe_plan(api.plan(cfg))}\n"
        )
        with api.isolated():
            dry_run.dry_run(cfg, args.pipeline)
        real = output.command("train", *args.typed, "--data-path", "/path/to/data")
        log.info(f"\nThe dry run went well. For the real run:\n  {real}")
    elif args.folds is not None:
        folds = api.cross_validate(cfg, folds=args.folds, **options)
        flags = [word for fold in folds.runs for word in ("--checkpoint", fold.last)]
        ensemble = output.command("predict", *imports, *flags, "IMAGE_OR_FOLDER")
        log.info(f"The predictions are in {folds.predictions}, beside {folds.report.name}.")
        log.info(f"For the ensemble:\n  {ensemble}")
    else:
        run = api.train(cfg, **options)
        weights = run.best if run.best.exists() else run.last
        curves, report = str(run.folder / "tensorboard"), run.folder / "report"
        commands = [
            output.command("eval", *imports, "--checkpoint", weights, "--report", report),
            output.command("predict", *imports, "--checkpoint", weights, "IMAGE_OR_FOLDER"),
            shlex.join([output.program("tensorboard"), "--logdir", curves]),
        ]
        log.info("\n  ".join([f"The results are in {run.folder}. Next:", *commands]))


def evaluate(args: Namespace) -> None:
    options = _named(args, "cfg", "opts", "report", "split", "overwrite", "tta", "by")
    scores = api.evaluate(args.checkpoint, **options)
    if args.json:
        output.write_json(scores)


def export(args: Namespace) -> None:
    options = _named(args, "cfg", "opts", "overwrite", "int8", "end_to_end")
    api.export(args.checkpoint, args.format, args.out, **options)


def _named(args: Namespace, *names: str) -> dict[str, Any]:
    """Return {name: value} for the parsed arguments `names`, to pass on as keyword arguments."""
    return {name: getattr(args, name) for name in names}


def data(args: Namespace) -> None:
    result = api.inspect_data(args.cfg, args.opts, report=args.report, overwrite=args.overwrite)
    if args.json:
        output.write_json(result)
    else:
        log.info("\n".join(output.describe_data(result)))


def plan(args: Namespace) -> None:
    result = api.plan(args.cfg, args.opts)
    if args.json:
        output.write_json(result)
    else:
        log.info(output.describe_plan(result))


def check(args: Namespace) -> None:
    result = api.check(args.cfg, args.opts)
    if args.json:
        output.write_json(result)
    log.info(output.describe_check(result))
    if not result["passed"]:
        raise RunError(
            f"The first unit that fails is {result['first_failure']}. "
            "Put the table and the versions in a bug report."
        )
    log.info("Every error is within its tolerance.")


def compare(args: Namespace) -> None:
    runs = compare_runs([Path(folder).expanduser() for folder in args.runs])
    if args.json:
        output.write_json({"runs": runs})
    else:
        console.write(output.describe_runs(runs))


def keys(args: Namespace) -> None:
    matches = find_keys(args.words)
    if args.json:
        output.write_json(matches)
        return
    for name, key in matches.items():
        meaning = textwrap.indent(textwrap.fill(key["meaning"], 96), "    ")
        console.write(f"{name}  {key['default']!r}\n{meaning}")


def embed(args: Namespace) -> None:
    with contextlib.closing(api.load_predictor(args.checkpoint, args.cfg, args.opts)) as predictor:
        images = _images(predictor, args.images)
        outputs = Outputs([*predictor.inputs, *args.images, *images.paths], args.overwrite)
        outputs.check(Path(args.out), _EMBEDDINGS)
        features = predictor.features(images.paths, None if images.ids else {})
        embedded = [(sample.path, row) for sample, row in features]
    if not embedded:
        raise InputError(f"There is no readable image in {some_of(args.images)}.")
    paths, rows = zip(*embedded)
    with outputs.open(Path(args.out), _EMBEDDINGS) as file:
        np.savez(file, paths=np.array(paths), embeddings=predictor.stacked(rows))
    log.info(f"Wrote {args.out} for {counted(len(paths), 'image')}.")


def predict(args: Namespace) -> None:
    if args.wide and not args.csv:
        raise InputError("--wide shapes the CSV, and none was asked for. Add --csv FILE.")
    with contextlib.closing(api.load_predictor(args.checkpoint, args.cfg, args.opts)) as predictor:
        _predict(args, predictor)


def _predict(args: Namespace, predictor: Predictor) -> None:
    """Run `swin predict`: print each image's result, and write any CSV, masks or heat maps.

    If printing or writing a heat map fails, the CSV is still completed before the error is raised.
    """
    images = _images(predictor, args.images)
    outputs = Outputs([*predictor.inputs, *args.images, *images.paths], args.overwrite)
    if args.csv:
        outputs.check(Path(args.csv), _TABLE)
    files = {flag: Path(path) for flag in FILE_FLAGS if (path := getattr(args, flag))}
    for flag, path in files.items():
        predictor.check_offers(FILE_FLAGS[flag])
        _check_apart(f"--{flag}", path, flag, images.paths)
    folders = list(files.values())
    if args.heatmaps:
        folders.append(Path(args.heatmaps))
        write_heatmap = heatmap_writer(predictor, folders[-1], outputs)
        _check_apart("--heatmaps", folders[-1], "heat map", images.paths)

    skipped: Skipped = {}
    unreadable = None if images.ids else skipped  # All rows of a table must come back.
    results = predictor.outputs(
        images.paths, args.top_k, unreadable, folders, args.tta, args.min_confidence
    )
    objective = predictor.objective
    lines: list[str] = []
    count, failure = 0, None
    with contextlib.closing(results), contextlib.ExitStack() as stack:
        writers = {
            flag: stack.enter_context(objective.file_writer(flag, path, outputs))
            for flag, path in files.items()
        }
        for count, (sample, predicted) in enumerate(results, 1):
            written = {flag: write(sample, predicted) for flag, write in writers.items()}
            result = objective.as_json(predictor.result(sample, predicted), predicted, written)
            if args.csv:
                name = images.ids[count - 1] if images.ids else sample.path
                rows = [] if args.wide else objective.csv_rows(name, result)
                header, *rows = rows or _wide_rows(objective, predicted, images.column, name)
                lines.append(as_csv(rows))
            try:
                if not failure:
                    _show(args, objective, result, count)
                if args.heatmaps:
                    write_heatmap(sample, predicted)
            except (OSError, InputError, RunError) as error:
                if not (args.csv or isinstance(error, OSError) and args.heatmaps):
                    raise
                failure = failure or error

    if not count:
        raise InputError(f"There is no readable image in {some_of(args.images)}.")
    if args.csv:
        for index, name in skipped.items():
            lines.insert(index, as_csv([[name, *[""] * (len(header) - 1)]]))
        outputs.write_text(Path(args.csv), _TABLE, as_csv([header]) + "".join(lines))
    if failure:
        raise failure
    if destinations := [str(path) for path in (args.csv, *folders) if path]:
        log.info(f"Wrote {' and '.join(destinations)} for {counted(count, 'image')}.")
    if args.csv and skipped:
        log.info(f"{args.csv} has only the path of {counted(len(skipped), 'unreadable file')}.")


def _wide_rows(objective: Objective, predicted: Any, column: str, name: str | None) -> list[Any]:
    """Return [header, row] for one image in the CSV layout that has a single row for each image.

    `predicted` is the model's output. The first column has the title `column` and holds `name`.
    """
    (title, answer), *others = objective.as_row(predicted)
    answer = "" if objective.abstains(predicted) else answer
    return list(zip((column, name), (title, answer), *others))


def _show(args: Namespace, objective: Objective, result: dict[str, Any], number: int) -> None:
    if args.json:
        output.write_json(result)
    elif not args.csv or number <= _SHOWN_BESIDE_A_CSV:
        lines = (f"  {line}" for line in objective.describe_result(result))
        console.write("\n".join(map(printable, [result["path"], *lines])))
    elif number == _SHOWN_BESIDE_A_CSV + 1:
        console.write("The other images' results go only to the CSV.")


class _Images(NamedTuple):
    """The image paths given to `swin predict` or `swin embed`, and how to name them in a CSV."""

    paths: list[str]
    column: str = "path"  # their title in the CSV
    ids: Sequence[str] = ()  # the names in the rows of a table, if one lists the images


def _images(predictor: Predictor, typed: Sequence[str]) -> _Images:
    """Return the images to run on, from the paths `typed` on the command line.

    Those are image files and folders, or a single table, such as a CSV, that lists the images.
    """
    if weights := [path for path in typed if path.endswith(".pth")]:
        raise InputError(f"{weights[0]} is among the images. Give each model its own --checkpoint.")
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


def _check_apart(flag: str, folder: Path, kind: str, inputs: Sequence[str]) -> None:
    """Raise an InputError if the output `folder` holds input images, which would then be skipped.

    `flag` is the option that named the folder. Earlier outputs of the type `kind` do not count.
    """
    out = folder.resolve()
    for top in (Path(path).resolve() for path in inputs if Path(path).is_dir()):
        is_inside = top in out.parents and out.is_dir()
        images = images_under(str(out)) if is_inside else ()
        if out in (top, *top.parents) or not all(is_earlier_output(Path(p), kind) for p in images):
            raise InputError(
                f"{flag} is {folder}, which holds images of the input {top}. Give another folder."
            )
