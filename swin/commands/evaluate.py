"""Runs `swin eval`, which scores a checkpoint and may write a report."""

from __future__ import annotations

import logging
import math
from pathlib import Path
from typing import Any

from swin.builders.objectives import training_target_kind
from swin.builders.pixels import build_preprocessing
from swin.commands.inference import inference_backend, score
from swin.commands.probe import find_suspects
from swin.data.audit.labels import check_scorable
from swin.data.target_kind import TargetKind
from swin.devices.opening import open_device
from swin.errors import InputError, RunError
from swin.inference.prediction import DIVERGED
from swin.objectives import objective_class
from swin.parallel.ranks import Ranks
from swin.reports.evaluation import check_report, write_report
from swin.resolve.agreement import check_ranks_agree
from swin.resolve.checkpoint import LoadedCheckpoint, inference_setup, matched
from swin.resolve.data import check_unseen, evaluation_data
from swin.utils.outputs import Outputs

log = logging.getLogger(__name__)


def evaluate(
    loaded: LoadedCheckpoint, dataset: Any, report: Path | None, part: str, overwrite: bool
) -> dict[str, Any]:
    if part not in ("val", "train"):
        raise InputError(f"The split is {part!r}; it must be val or train.")
    ranks = Ranks.from_environment()
    name = loaded.weights.name
    checkpoint = loaded.weights.checkpoint
    device = open_device(loaded.cfg.MODEL.DEVICE, ranks)
    kind = training_target_kind(loaded.cfg)
    split = evaluation_data(loaded.cfg, checkpoint, dataset, kind, part)
    if kind is not TargetKind.NONE:
        loaded, split = matched(loaded, split)
        check_scorable(split, kind)
    setup = inference_setup(loaded, device, ranks, split)
    if part == "val":
        check_unseen(split, checkpoint, name)
    outputs = Outputs([*loaded.inputs, setup.cfg.DATA.DATA_PATH], overwrite)
    can_probe = "TRAIN.PROBE" in objective_class(setup.cfg.MODEL.TASK).works_with
    lists_suspects = bool(report) and part == "train" and can_probe
    if report and ranks.is_main:
        check_report(report, outputs, lists_suspects)

    with device.configured(setup.cfg.TRAIN.DETERMINISTIC), ranks.joined(device.collectives):
        if ranks.world_size > 1:
            contents = {"the data": split.fingerprint()}
            check_ranks_agree(ranks, setup.cfg, loaded.weights, {"split": part}, contents)
        lists_suspects = ranks.broadcast(lambda: lists_suspects)  # rank 0 alone may have `report`
        backend = inference_backend(loaded, setup)
        scores = score(setup, backend, split)
        if not math.isfinite(scores.values["loss"]):
            raise RunError(f"The loss of {name} on {split.source} is not finite. {DIVERGED}")
        log.info(f"{split.source}: {scores}")
        suspects = find_suspects(loaded, setup, split) if lists_suspects else None

    if report and ranks.is_main:
        preprocessing = build_preprocessing(setup.cfg)
        written = write_report(
            report, outputs, name, split, preprocessing, backend.objective, scores, suspects
        )
        log.info(f"Wrote {written[0]}, and beside it {' and '.join(p.name for p in written[1:])}.")
    return scores.as_dict()
