"""Runs `swin eval`, which scores a checkpoint and may write a report."""

from __future__ import annotations

import contextlib
import logging
import math
from pathlib import Path
from typing import Any, Sequence

from swin.data.audit.labels import check_scorable
from swin.data.spec import TargetKind
from swin.engine.devices import open_device
from swin.engine.parallel.ranks import Ranks
from swin.errors import InputError, RunError
from swin.inference.ensemble import (
    check_held_out_by_all,
    check_members,
    score_together,
    training_flips,
)
from swin.inference.report import check_report, write_report
from swin.inference.samples import DIVERGED
from swin.run.probe import find_suspects
from swin.run.resolve.agreement import check_ranks_agree
from swin.run.resolve.checkpoint import LoadedCheckpoint, inference_setup, matched
from swin.run.resolve.data import evaluation_data
from swin.run.resolve.data_spec import data_path, trained_on
from swin.run.resolve.holdout import unseen_part
from swin.utils.outputs import Outputs

log = logging.getLogger(__name__)


def evaluate(
    members: Sequence[LoadedCheckpoint],
    dataset: Any,
    report: Path | None,
    part: str,
    overwrite: bool,
    tta: bool = False,
) -> dict[str, Any]:
    """Score one checkpoint, or several as an ensemble. The first says how the data is read."""
    if part not in ("val", "test", "train"):
        raise InputError(f"The split is {part!r}; it must be val, test or train.")
    ranks = Ranks.from_environment()
    loaded = members[0]
    name = " + ".join(member.weights.name for member in members)
    checkpoint = loaded.weights.checkpoint
    device = open_device(loaded.cfg.model.device, ranks)
    kind = loaded.cfg.target_kind
    split = evaluation_data(loaded.cfg, checkpoint, dataset, kind, part)
    if kind is not TargetKind.NONE:
        others = [matched(member, split)[0] for member in members[1:]]
        loaded, split = matched(loaded, split)
        members = [loaded, *others]
        check_scorable(split, kind)
    check_members(members)
    flips = training_flips(members, tta)
    setups = [inference_setup(member, device, ranks, split) for member in members]
    setup = setups[0]
    if part != "train":
        check_held_out_by_all(members, split)
        train = None
        if part == "test" and trained_on(checkpoint, data_path(loaded.cfg)):
            with contextlib.suppress(InputError):  # the training images may be gone
                train = evaluation_data(loaded.cfg, checkpoint, None, kind, "train")
        for member in members:
            split = unseen_part(member.cfg, split, member.weights.checkpoint, member.weights.name, train)
    if part == "test" and split.fingerprint() == (checkpoint or {}).get("run", {}).get(
        "validation"
    ):
        log.warning(f"{split.source} validated this run, so its score is not a held-back test's.")
    inputs = [path for member in members for path in member.inputs]
    outputs = Outputs([*inputs, setup.cfg.data.data_path], overwrite)
    can_probe = "probe" in setup.cfg.objective_class.offers
    lists_suspects = bool(report) and part == "train" and can_probe
    if report and ranks.is_main:
        check_report(report, outputs, lists_suspects)

    with device.configured(setup.cfg.train.deterministic), ranks.joined(device.collectives):
        if ranks.world_size > 1:
            contents = {"the data": split.fingerprint()}
            arguments = {"split": part, "tta": tta, "the number of checkpoints": len(members)}
            for member, its_setup in zip(members, setups):
                check_ranks_agree(ranks, its_setup.cfg, member.weights, arguments, contents)
        lists_suspects = ranks.broadcast(lambda: lists_suspects)  # rank 0 alone may have `report`
        objective, scores = score_together(members, setups, flips, split)
        if not math.isfinite(scores.values["loss"]):
            raise RunError(f"The loss of {name} on {split.source} is not finite. {DIVERGED}")
        log.info(f"{split.source}: {scores}")
        suspects = find_suspects(loaded, setup, split) if lists_suspects else None

    if report and ranks.is_main:
        preprocessing = setup.cfg.preprocessing
        written = write_report(
            report, outputs, name, split, preprocessing, objective, scores, suspects
        )
        log.info(f"Wrote {written[0]}, and beside it {' and '.join(p.name for p in written[1:])}.")
    return scores.as_dict()
