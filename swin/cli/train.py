"""The command `swin train`, which trains, rehearses or only compiles."""

from __future__ import annotations

import argparse
import logging
import shlex

from swin import api
from swin.cli import output
from swin.cli.plan import describe_plan

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    cfg = api.load_config(args.cfg, args.opts)
    if args.compile_only:
        api.dry_run(cfg, args.pipeline, compile_only=True)
        return 0
    if api.names_no_data(cfg):
        plan = describe_plan(api.plan(cfg))
        log.info(
            "No data was named, so this is a rehearsal: it shows the plan, takes a few updates on "
            f"sample images, and saves nothing.\n\n{plan}\n"
        )
        api.dry_run(cfg, args.pipeline, compile_only=False)
        real = output.command("train", *args.typed, "--data-path", "/path/to/data")
        log.info(f"\nThe rehearsal went well. For the real run:\n  {real}")
        return 0

    options = {"max_steps": args.max_steps, "pipeline": args.pipeline, "profile": args.profile}
    if args.folds is not None:
        folds = api.cross_validate(cfg, folds=args.folds, **options)
        flags = [word for fold in folds.runs for word in ("--checkpoint", fold.last)]
        ensemble = output.command("predict", *flags, "IMAGE_OR_FOLDER")
        log.info(f"The answers are in {folds.predictions}. For the ensemble:\n  {ensemble}")
        return 0

    done = api.train(cfg, **options)
    weights = done.best if done.best.exists() else done.last
    commands = [
        output.command("eval", "--checkpoint", weights, "--report", done.folder / "report"),
        output.command("predict", "--checkpoint", weights, "IMAGE_OR_FOLDER"),
        shlex.join([output.program("tensorboard"), "--logdir", str(done.folder / "tensorboard")]),
    ]
    log.info("\n  ".join([f"The results are in {done.folder}. Next:", *commands]))
    return 0
