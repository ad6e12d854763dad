"""`swin eval`."""

from __future__ import annotations

import contextlib
import logging
import math
from pathlib import Path
from typing import Any

from swin.builders import loaders
from swin.builders.objectives import targets_of
from swin.commands.probe import find_suspects
from swin.data.loader import UnreadableImages
from swin.devices.opening import open_device
from swin.errors import InputError, RunError
from swin.inference import evaluation
from swin.inference.prediction import DIVERGED
from swin.parallel.ranks import Ranks
from swin.reports.evaluation import check_report, write_report
from swin.resolve.checkpoint import LoadedCheckpoint, inference_backend, inference_setup, matched
from swin.resolve.data import check_unseen, evaluation_data
from swin.utils.outputs import Outputs

log = logging.getLogger(__name__)


def evaluate(
    trained: LoadedCheckpoint, dataset: Any, report: Path | None, part: str, overwrite: bool
) -> dict[str, Any]:
    if part not in ("val", "train"):
        raise InputError(f"The split is {part!r}; it must be val or train.")
    ranks, name, checkpoint = (
        Ranks.from_environment(),
        trained.weights.name,
        trained.weights.checkpoint,
    )
    device, targets = open_device(trained.cfg.MODEL.DEVICE, ranks), targets_of(trained.cfg)
    split = evaluation_data(trained.cfg, checkpoint, dataset, targets, part)
    if targets != "none":
        trained, split = matched(trained, split)
    setup = inference_setup(trained, device, ranks, split)
    if part == "val":
        check_unseen(split, checkpoint, name)
    outputs = Outputs([*trained.inputs, setup.cfg.DATA.DATA_PATH], overwrite)
    lists_suspects = bool(report) and part == "train" and targets != "none"
    if report and ranks.is_main:
        check_report(report, outputs, lists_suspects)

    with device.configured(setup.cfg.TRAIN.DETERMINISTIC), ranks.joined(device.collectives):
        with contextlib.closing(inference_backend(trained, setup)) as backend:
            shard = loaders.shard_of(backend, setup.workers)
            loader = loaders.evaluation_loader(setup.cfg, split, shard, backend.objective)
            unreadable = UnreadableImages(split, setup.cfg.DATA.MAX_UNREADABLE)
            scores = evaluation.evaluate(backend, loader, unreadable)
        assert scores is not None
        if not math.isfinite(scores.values["loss"]):
            raise RunError(f"The loss of {name} on {split.source} is not finite. {DIVERGED}")
        log.info(f"{split.source}: {scores}")
        suspects = find_suspects(trained, setup, split) if lists_suspects else None

    if report and ranks.is_main:
        written = write_report(
            report, outputs, name, split, loader.preprocessing, backend.objective, scores, suspects
        )
        log.info(f"Wrote {written[0]}, and beside it {' and '.join(p.name for p in written[1:])}.")
    return scores.as_dict()
