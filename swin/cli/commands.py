"""A function for each command, which takes its parsed arguments and prints its result."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import logging
import shlex
import textwrap
from pathlib import Path
from typing import Any, Mapping

from swin import api, config
from swin.cli import output
from swin.config.keys import find_keys
from swin.config.needs import FILE_FLAGS
from swin.errors import RunError
from swin.inference import predict_files
from swin.inference.compare import compare_runs
from swin.run import dry_run
from swin.run.resolve.data import names_no_data
from swin.utils import console
from swin.utils.text import printable

log = logging.getLogger(__name__)

_SHOWN_BESIDE_A_CSV = 3


def train(args: argparse.Namespace) -> None:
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
        curves = str(run.folder / "tensorboard")
        commands = [
            output.command(
                "eval", *imports, "--checkpoint", weights, "--report", run.folder / "report"
            ),
            output.command("predict", *imports, "--checkpoint", weights, "IMAGE_OR_FOLDER"),
            shlex.join([output.program("tensorboard"), "--logdir", curves]),
        ]
        log.info("\n  ".join([f"The results are in {run.folder}. Next:", *commands]))


def evaluate(args: argparse.Namespace) -> None:
    scores = api.evaluate(
        args.checkpoint,
        cfg=args.cfg,
        opts=args.opts,
        report=args.report,
        split=args.split,
        overwrite=args.overwrite,
        tta=args.tta,
        by=args.by,
    )
    if args.json:
        output.write_json(scores)


def export(args: argparse.Namespace) -> None:
    api.export(
        args.checkpoint,
        args.format,
        args.out,
        cfg=args.cfg,
        opts=args.opts,
        overwrite=args.overwrite,
        int8=args.int8,
        end_to_end=args.end_to_end,
    )


def predict(args: argparse.Namespace) -> None:
    shown = itertools.count()

    def show(result: Mapping[str, Any]) -> None:
        number = next(shown)
        if args.json:
            output.write_json(result)
        elif not args.csv or number < _SHOWN_BESIDE_A_CSV:
            lines = (f"  {line}" for line in predictor.objective.describe_result(result))
            console.write("\n".join(map(printable, [result["path"], *lines])))
        elif number == _SHOWN_BESIDE_A_CSV:
            console.write("The other images' results go only to the CSV.")

    with contextlib.closing(api.load_predictor(args.checkpoint, args.cfg, args.opts)) as predictor:
        predict_files.predict_files(
            predictor,
            typed=args.images,
            show=show,
            top_k=args.top_k,
            csv=Path(args.csv) if args.csv else None,
            wide=args.wide,
            heatmaps=Path(args.heatmaps) if args.heatmaps else None,
            files={flag: Path(path) for flag in FILE_FLAGS if (path := getattr(args, flag))},
            overwrite=args.overwrite,
            tta=args.tta,
            min_confidence=args.min_confidence,
        )


def embed(args: argparse.Namespace) -> None:
    with contextlib.closing(api.load_predictor(args.checkpoint, args.cfg, args.opts)) as predictor:
        predict_files.embed_files(predictor, args.images, Path(args.out), args.overwrite)


def data(args: argparse.Namespace) -> None:
    result = api.inspect_data(args.cfg, args.opts, report=args.report, overwrite=args.overwrite)
    if args.json:
        output.write_json(result)
    else:
        log.info("\n".join(output.describe_data(result)))


def plan(args: argparse.Namespace) -> None:
    result = api.plan(args.cfg, args.opts)
    if args.json:
        output.write_json(result)
    else:
        log.info(output.describe_plan(result))


def check(args: argparse.Namespace) -> None:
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


def compare(args: argparse.Namespace) -> None:
    runs = compare_runs([Path(folder).expanduser() for folder in args.runs])
    if args.json:
        output.write_json({"runs": runs})
    else:
        console.write(output.describe_runs(runs))


def keys(args: argparse.Namespace) -> None:
    matches = find_keys(args.words)
    if args.json:
        output.write_json(matches)
        return
    for name, key in matches.items():
        meaning = textwrap.indent(textwrap.fill(key["meaning"], 96), "    ")
        console.write(f"{name}  {key['default']!r}\n{meaning}")
