"""Decides which images train and which are scored, so that no score comes from a training image."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Mapping, NamedTuple

import numpy as np

from swin.config import Config, stored_values
from swin.data.audit.geometry import check_repeatable
from swin.data.audit.overlap import check_apart, training_marks, warn_of_training_images
from swin.data.folds import divided_by_fold
from swin.data.split import Split
from swin.errors import InputError, some_of
from swin.formats import Weights

log = logging.getLogger(__name__)


class Division(NamedTuple):
    """A run's training and validation images, with what the run records about them."""

    train: Split
    val: Split
    identity: dict[str, Any]  # which every checkpoint of the run stores under `run`
    notes: dict[str, str]  # lines of the run's summary, by their titles
    table: str = ""  # the text of the run's split.csv, if swin divided the images


def divide(
    cfg: Config,
    whole: Split,
    val: Split | None,
    stored: Mapping[str, Any] | None,
    pretrained: Weights | None,
) -> Division:
    """Return the images that train and those that validate, holding some out if `val` is None.

    `stored` is the checkpoint that the run resumes, and `pretrained` the weights it starts from.
    """
    if val is not None and whole.store.decodes:
        check_apart(whole, val)
    if cfg.data.folds and val is not None:
        log.info(f"{val.source} takes no part in the folds, so it can test their models.")
        val = None
    is_held_out = val is None
    train, val = _hold_out(cfg, whole) if val is None else (whole, val)
    if pretrained:
        val = unseen_part(cfg, val, pretrained.checkpoint, pretrained.name)
    identity = {
        "data": whole.fingerprint(),
        "validation": val.fingerprint(),
        "held_out": is_held_out,
        "training_marks": training_marks(train),
    }
    return Division(train, val, identity, {})


def _hold_out(cfg: Config, whole: Split) -> tuple[Split, Split]:
    train, val = _divided(whole, cfg.values)
    if not len(val):
        log.info(f"DATA.VAL_SHARE is 0, so all of {whole.source} trains, and nothing is evaluated.")
        return train, val
    has_classes = whole.labels.ndim == 1 and whole.classes
    share = f"DATA.VAL_SHARE {cfg.data.val_share:g}{' of each class' if has_classes else ''}"
    groups = "" if whole.groups is None else f", in whole groups of {cfg.data.group_column!r}"
    if cfg.data.folds:
        share = f"fold {cfg.data.fold} of DATA.FOLDS {cfg.data.folds}"
    why = "is cross-validated" if cfg.data.folds else "has no validation split"
    log.info(
        f"{whole.source} {why}, so {len(val):,} of its {len(whole):,} images "
        f"are held out ({share}{groups}, by SEED)."
    )
    if has_classes and len(unseen := np.setdiff1d(val.labels, train.labels)):
        names = some_of([train.classes[label] for label in unseen])
        log.warning(f"All images of these classes are held out, so none trains: {names}.")
    if has_classes and not cfg.data.folds and len(lone := np.setdiff1d(train.labels, val.labels)):
        names = some_of([train.classes[label] for label in lone])
        unit = "image" if whole.groups is None else "group"
        log.warning(f"These classes have one {unit}, and so none for validation: {names}.")
    check_repeatable(val)
    return train, val


def _divided(whole: Split, values: Mapping[str, Any]) -> tuple[Split, Split]:
    """Return the images that train and those held out, by a run's config values."""
    if values["DATA.FOLDS"]:
        return divided_by_fold(whole, values["DATA.FOLDS"], values["DATA.FOLD"], values["SEED"])
    return whole.hold_out(values["DATA.VAL_SHARE"], values["SEED"])


def as_stored(whole: Split, checkpoint: Mapping[str, Any] | None) -> Split | None:
    """Return the split with the checkpoint's classes and order, or None if it is other data."""
    if not (checkpoint and "data" in checkpoint.get("run", {})):
        return None
    try:
        whole = whole.matched_to(checkpoint["classes"], "the checkpoint")
    except InputError:
        return None
    if whole.fingerprint() != checkpoint["run"]["data"]:
        whole = whole.in_standard_order()
    return whole if whole.fingerprint() == checkpoint["run"]["data"] else None


def lost_hold_out(path: Path) -> InputError:
    return InputError(
        f"{path} has changed since training, or is read differently now, so its held-out images "
        "cannot be told from the training images. Pass --data-path with unseen images."
    )


def held_out(checkpoint: Mapping[str, Any] | None) -> bool:
    return bool(checkpoint and checkpoint.get("run", {}).get("held_out"))


def part_of_hold_out(
    whole: Split, checkpoint: Mapping[str, Any] | None, training: bool
) -> Split | None:
    """Repeat the checkpoint's hold-out, if it made one of this very data."""
    same = as_stored(whole, checkpoint) if held_out(checkpoint) else None
    if not (checkpoint and same):
        return None
    train, val = _divided(same, stored_values(checkpoint))
    if training:
        return train
    if not len(val):
        raise InputError(
            f"All of {whole.source} trained this model (DATA.VAL_SHARE 0). Pass --data-path with "
            "images that it has not seen, or --split train."
        )
    log.info(f"{whole.source} trained this model, so only its held-out images are evaluated.")
    return val


def unseen_part(
    cfg: Config, split: Split, checkpoint: Mapping[str, Any] | None, name: str
) -> Split:
    """Return the split to score, and warn of images that trained the checkpoint called `name`."""
    marks = (checkpoint or {}).get("run", {}).get("training_marks", [])
    warn_of_training_images(split, marks, name)
    return split
