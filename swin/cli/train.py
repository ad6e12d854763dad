"""`swin train`"""

from __future__ import annotations

import argparse
import logging
import shlex
import signal
from typing import TYPE_CHECKING

from swin.build.plan import build_plan
from swin.cli import console
from swin.cli.plan import describe_plan
from swin.config import load_config

if TYPE_CHECKING:
    from swin.build.training import Run

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    cfg = load_config(args.cfg, args.opts)

    from swin.build import data, training, trials  # after the config's checks, as torch is slow

    if args.compile_only:
        trials.compile_for_ipu(cfg)
        return 0
    if data.names_no_data(cfg):
        plan = describe_plan(build_plan(cfg))
        log.info(
            "No data was named, so this is a rehearsal: it shows the plan, takes a few updates on "
            f"sample images, and saves nothing.\n\n{plan}\n"
        )
        trials.rehearse(cfg, args.pipeline)
        real = console.command("train", *args.typed, "--data-path", "/path/to/data")
        log.info(f"\nThe rehearsal went well. For the real run:\n  {real}")
        return 0

    with training.open_run(cfg, training.Flags(args.pipeline, args.max_steps, args.profile)) as run:
        stopped_by = run.trainer.run() if run.trainer else 0
        log.info(_closing_words(run, stopped_by))
    return 128 + stopped_by if stopped_by else 0


def _closing_words(run: Run, stopped_by: int) -> str:
    folder, progress = run.folder, run.progress
    at = f"step {progress.step:,} of {run.steps:,}"
    if stopped_by:
        saved = f" and saved {folder.last}" * bool(progress.step)
        name = signal.Signals(stopped_by).name
        return f"Stopped by {name} at {at}{saved}. The same command goes on."
    if progress.step < run.steps:
        state = "Stopped" if run.trainer else "The run is already"
        lines = [f"{state} at {at}. Without --max-steps, the same command goes on."]
    elif run.trainer:
        lines = [f"Finished at {at}."]
    else:
        lines = [
            f"This run is already finished, at {at}; nothing was changed. To train longer, add "
            f"--resume {folder.last} and raise TRAIN.EPOCHS. To start afresh, pass another --tag."
        ]
    if progress.skipped:
        lines.append(f"{progress.skipped:,} updates were skipped as not finite.")
    if progress.best_step:
        lines.append(
            f"The best top-1 was {progress.best_top1:.2f}%, at step {progress.best_step:,}."
        )
    weights = folder.best if folder.best.exists() else folder.last
    if weights.exists():
        lines += [
            f"The results are in {folder.path}. Next:",
            "  "
            + console.command("eval", "--checkpoint", weights, "--report", folder.path / "report"),
            "  " + console.command("predict", "--checkpoint", weights, "IMAGE_OR_FOLDER"),
            "  "
            + shlex.join([console.program("tensorboard"), "--logdir", str(folder.tensorboard)]),
        ]
    return "\n".join(lines)
