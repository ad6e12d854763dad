"""`swin eval`."""

from __future__ import annotations

import contextlib
import logging
from pathlib import Path
from typing import Any

from swin import disk
from swin.builders import loaders
from swin.builders.data import check_unseen, evaluation_data
from swin.builders.trained import Trained, inference_backend, inference_setup, matched
from swin.data.loader import UnreadableImages
from swin.devices.opening import open_device
from swin.inference import evaluation
from swin.inference.report import write_report
from swin.parallel.ranks import Ranks

log = logging.getLogger(__name__)


def evaluate(trained: Trained, dataset: Any, report: Path | None) -> dict[str, Any]:
    ranks, name, checkpoint = (
        Ranks.from_environment(),
        trained.weights.name,
        trained.weights.checkpoint,
    )
    device = open_device(trained.cfg.MODEL.DEVICE, ranks)
    trained, split = matched(trained, evaluation_data(trained.cfg, checkpoint, dataset))
    setup = inference_setup(trained, device, ranks, split)
    check_unseen(split, checkpoint, name)
    if report and ranks.is_main:
        disk.make_folder(report)

    with device.configured(setup.cfg.TRAIN.DETERMINISTIC), ranks.joined(device.collectives):
        with contextlib.closing(inference_backend(trained, setup)) as backend:
            shard = loaders.shard_of(backend, setup.workers)
            loader = loaders.evaluation_loader(setup.cfg, split, shard, backend.objective)
            unreadable = UnreadableImages(split, setup.cfg.DATA.MAX_UNREADABLE)
            scores = evaluation.evaluate(backend, loader, unreadable)
    assert scores is not None

    log.info(f"{split.source}: {scores}")
    if report and ranks.is_main:
        page = write_report(report, name, split, loader.preprocessing, scores)
        log.info(f"Wrote {page}, and predictions.csv beside it.")
    return scores.as_dict()
