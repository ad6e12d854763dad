"""`swin eval`"""

from __future__ import annotations

import argparse
import contextlib
import logging
from pathlib import Path

from swin import disk
from swin.backends.ranks import Ranks
from swin.build import data
from swin.build.backends import open_device
from swin.build.trained import matched, open_trained, predicting_backend
from swin.cli import console
from swin.data.loader import UnreadableImages
from swin.inference.analysis import Outcomes, Recorder
from swin.inference.evaluation import evaluate
from swin.inference.report import write_report

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    trained, ranks = open_trained(args.checkpoint, args.cfg, args.opts), Ranks.from_environment()
    device = open_device(trained.cfg.MODEL.DEVICE, ranks)
    trained, split = matched(trained, data.evaluation_data(trained.cfg, trained.weights.checkpoint))
    cfg, recorder = trained.cfg, Recorder() if args.report else None
    data.check_channels(cfg, split)
    data.check_unseen(split, trained.weights.checkpoint, args.checkpoint)
    if args.report and ranks.leads:
        disk.make_folder(Path(args.report))

    with ranks.joined(device.collectives):
        with contextlib.closing(predicting_backend(trained, device, ranks)) as backend:
            workers = data.worker_count(cfg, device.name, split, ranks.local_count)
            loader = data.evaluation_loader(cfg, split, data.share_of(backend, workers))
            unreadable = UnreadableImages(split, cfg.DATA.MAX_UNREADABLE)
            scores = evaluate(backend, loader, unreadable, observe=recorder)
        recorded = ranks.collect(recorder.parts) if recorder else []
    assert scores is not None

    log.info(f"{split.source}: {scores}")
    if recorded:
        outcomes = Outcomes.joined([part for parts in recorded for part in parts])
        page = write_report(
            Path(args.report), args.checkpoint, split, loader.preprocessing, scores, outcomes
        )
        log.info(f"Wrote {page}, and predictions.csv beside it.")
    if args.json:
        console.write_json(scores.as_dict())
    return 0
