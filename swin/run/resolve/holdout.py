"""Divides images into training and validation sets, so that no training image is evaluated.

A checkpoint's `run` metadata records the division without paths. `held_rows` is a bit mask of the
held-out images, valid while the data is unchanged. `held_hashes` and `seen_hashes` identify the
held-out and the training images by their bytes, even if the files move.
"""

from __future__ import annotations

import base64
import itertools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple

import numpy as np

from swin.config import Config, stored_values
from swin.data import folds
from swin.data.audit import overlap
from swin.data.copies import MAX_DECODED_IMAGES, Copies, find_copies, with_copies_grouped
from swin.data.split import Split
from swin.errors import InputError, counted, some_of
from swin.formats import Weights
from swin.utils.text import as_csv, printable

log = logging.getLogger(__name__)

_MAX_HASHES = 200_000  # in a checkpoint, where they take 2 MB
_ROWS_AT_ONCE = 10_000  # of split.csv, which is never whole in memory
_DIVIDING_KEYS = ("DATA.VAL_SHARE", "DATA.FOLDS", "DATA.FOLD")
_SCORE_ANYWAY = "set DATA.COPIES keep to score them anyway"


class SplitTable(NamedTuple):
    """The content of split.csv, which lists each image as training or held out for validation."""

    split: Split
    is_held: np.ndarray

    def blocks(self) -> Iterator[str]:
        """Yield the text of split.csv in chunks. A Dataset's items are listed by their indices."""
        split, store = self.split, self.split.store
        name_of = store.names.__getitem__ if store.names else store.location
        groups = itertools.repeat("") if split.groups is None else split.groups
        sides = ("val" if held else "train" for held in self.is_held.data)
        rows = zip(map(name_of, split.store_rows.data), sides, groups)
        yield as_csv([("path", "split", "group")])
        while block := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            yield as_csv(block)


class Division(NamedTuple):
    """A run's training and validation images, with what the run records about them."""

    train: Split
    val: Split
    identity: dict[str, Any]  # which every checkpoint of the run stores under `run`
    notes: dict[str, str]  # lines of the run's summary, by their titles
    table: SplitTable | None = None  # if swin divided the images


def divide(
    cfg: Config,
    whole: Split,
    val: Split | None,
    stored: Mapping[str, Any] | None,
    pretrained: Weights | None,
) -> Division:
    """Return the training and validation sets, holding out part of `whole` if `val` is None.

    `stored` is the checkpoint being resumed, and `pretrained` the initial weights. Images that
    trained either are kept out of the validation set.
    """
    groups_copies = cfg.data.copies == "group"
    # `earlier` is the checkpoint whose training images must not be scored.
    earlier, name = stored, "the checkpoint that is resumed"
    if pretrained and not stored and groups_copies:
        earlier, name = pretrained.checkpoint, pretrained.name
    if cfg.data.folds and val is not None:
        log.info(f"{val.source} takes no part in the folds, so it can test their models.")
        val = None
    if val is None:
        division = _with_hold_out(cfg, whole, earlier, name, resumes=bool(stored))
    else:
        division = _with_validation(cfg, whole, val, earlier)
    # A stored run continues on the images that it has been validating on.
    if division.identity["validation"] != _run(stored).get("validation"):
        if val is None:
            overlap.check_repeatable(division.val)
        else:
            overlap.check_groups_apart(whole, val)
        if val is None or groups_copies:
            remedy = "Give a validation split of unseen images"
            remedy += ", or start under another --tag." if stored else f", or {_SCORE_ANYWAY}."
            overlap.check_unmarked(division.val, _run(earlier), name, remedy)
    marks = overlap.training_marks(division.train)
    division.identity.update(data=whole.fingerprint(), held_out=val is None, training_marks=marks)
    return division


def _with_validation(
    cfg: Config, train: Split, val: Split, earlier: Mapping[str, Any] | None
) -> Division:
    """Return the given training and validation sets, dropping duplicates of training images.

    Validation images that trained the checkpoint `earlier` are dropped too.
    """
    overlap.check_files_apart(train, val)
    if cfg.data.copies == "keep" or not train.store.decodes:
        return Division(train, val, {"validation": val.fingerprint()}, {})
    hashes, originals = find_copies(train, val)
    count = len(train)
    seen = _decoded(earlier, "seen_hashes")
    is_copy = (originals[count:] < count) | np.isin(hashes[count:], seen)
    left_out = [
        (train.location(original), val.location(index))
        for index, original in enumerate(originals[count:].tolist())
        if original < count
    ]
    scored, note = _without(val, is_copy)
    identity = {
        "validation": scored.fingerprint(),
        "seen_hashes": _encoded_hashes(hashes[count:][is_copy], hashes[:count], seen),
    }
    scored = replace(with_copies_grouped(scored, originals[count:][~is_copy]), left_out=left_out)
    train = with_copies_grouped(train, originals[:count])
    return Division(train, scored, identity, {"copies": note} if note else {})


def _without(split: Split, is_copy: np.ndarray) -> tuple[Split, str]:
    """Drop the images that `is_copy` marks as duplicates of training images.

    Return the remaining images, and a log sentence that counts the dropped ones, or "" if none.
    """
    if not is_copy.any():
        return split, ""
    example = printable(split.location(int(is_copy.argmax())))
    if is_copy.all():
        raise InputError(
            f"Every image of {split.source}, such as {example}, is a training image or a copy of "
            f"one. Give unseen images, or {_SCORE_ANYWAY}."
        )
    return split.part(np.flatnonzero(~is_copy)), (
        f"{is_copy.sum():,} of the {len(split):,} images of {split.source} are not scored, as they "
        f"are copies of training images, such as {example}"
    )


def _with_hold_out(
    cfg: Config, split: Split, earlier: Mapping[str, Any] | None, name: str, resumes: bool
) -> Division:
    """Divide `split` into a training set and a held-out validation set or validation fold.

    Images that trained the checkpoint `earlier`, called `name` in messages, are not held out. With
    `resumes`, that checkpoint's held-out set is reused if possible.
    """
    keeps_copies = cfg.data.copies == "keep"
    copies = Copies(np.zeros(len(split), np.uint64), np.arange(len(split)))
    if split.store.decodes and not (keeps_copies and len(split) > MAX_DECODED_IMAGES):
        copies = find_copies(split, by_bytes=keeps_copies)
    grouped = split if keeps_copies else with_copies_grouped(split, copies.originals)
    seen = _decoded(earlier, "seen_hashes")
    has_trained = np.isin(copies.hashes, seen)
    is_held = _resumed(cfg, split, grouped, copies.hashes, earlier) if earlier and resumes else None
    notes = {}
    if is_held is None:
        if parts := _stored_parts(split, earlier):
            has_trained = np.isin(split.store_rows, parts[0].store_rows)
        is_held = _drawn(cfg, grouped, has_trained, name)
        if has_trained.any():
            notes["seen before"] = f"{has_trained.sum():,} images trained {name}; none is held out"
    train, val = _parts(grouped, is_held, cfg.values)
    identity = {
        "validation": split.part(np.flatnonzero(is_held)).fingerprint(),
        "held_rows": base64.b64encode(np.packbits(is_held).tobytes()).decode(),
        "held_hashes": _encoded_hashes(copies.hashes[is_held & (len(split) <= _MAX_HASHES)]),
        "seen_hashes": _encoded_hashes(copies.hashes[~is_held], seen),
    }
    if not len(val):
        log.info(f"DATA.VAL_SHARE is 0, so all of {split.source} trains, and nothing is evaluated.")
        return Division(train, val, identity, {})
    how = f"DATA.VAL_SHARE {cfg.data.val_share:g}"
    if cfg.data.folds:
        how = f"fold {cfg.data.fold} of DATA.FOLDS {cfg.data.folds}"
    if grouped.groups is not None:
        how += f", as {counted(len(np.unique(grouped.groups[is_held])), 'whole group')}"
    log.info(f"{split.source}: {len(val):,} of its {len(split):,} images are held out ({how}).")
    if grouped is not split:
        count = len(split) - len(np.unique(copies.originals))
        notes["copies"] = f"{counted(count, 'image')}, each on the same side as its original"
    if absent := folds.absent_classes(split, is_held):
        notes["not validated"] = f"{some_of(absent)}, of which no image could be held out"
    return Division(train, val, identity, notes, SplitTable(grouped, is_held))


def _drawn(cfg: Config, split: Split, has_trained: np.ndarray, name: str) -> np.ndarray:
    """Draw a new validation set or fold, and return a boolean mask of its images in `split`.

    `has_trained` marks the images that trained an earlier checkpoint, called `name` in messages.
    Those images and their groups are never drawn.
    """
    is_seen = has_trained
    if split.groups is not None:
        is_seen = np.isin(split.groups, split.groups[has_trained])
    if is_seen.all() and (cfg.data.folds or cfg.data.val_share):
        raise InputError(
            f"Every image or group of {split.source} trained {name}, so none can be held out. Add "
            f"unseen images, set DATA.VAL_SHARE 0, or start a new run and {_SCORE_ANYWAY}."
        )
    if not cfg.data.folds:
        is_held = folds.covering_hold_out(split, cfg.data.val_share, cfg.seed, has_trained)
        if cfg.data.val_share and not is_held.any():
            unit = "images" if split.groups is None else "groups (DATA.GROUP_COLUMN, DATA.COPIES)"
            otherwise = "" if split.groups is None else ", or set DATA.GROUP_COLUMN none"
            raise InputError(
                f"{split.source} has no validation split, and no class with two {unit} "
                f"from which to hold one out. Add images, or a val/ folder{otherwise}."
            )
        return is_held
    unseen = np.flatnonzero(~is_seen)
    eligible = split.part(unseen, f" (without what trained {name})" if has_trained.any() else "")
    if split.has_counts:  # stratified by the classes that an image has, as tags are
        eligible = replace(eligible, labels=(eligible.labels > 0).astype(np.float32))
    numbers = np.full(len(split), -1)
    numbers[unseen] = folds.fold_numbers(eligible, cfg.data.folds, cfg.seed)
    for fold in range(cfg.data.folds):  # all of them, so that the first run is the one to refuse
        if absent := folds.absent_classes(split, numbers != fold):
            raise InputError(
                f"Fold {fold} of {split.source} holds out every image of {some_of(absent)}, so "
                "its model could not learn that. Each class needs images in two or more groups "
                "that are not copies of each other: add images, or remove the class."
            )
    return numbers == cfg.data.fold


def _resumed(
    cfg: Config, split: Split, grouped: Split, hashes: np.ndarray, stored: Mapping[str, Any]
) -> np.ndarray | None:
    """Return a mask of the images that the resumed checkpoint `stored` held out for validation.

    Return None if a new validation set must be drawn. `grouped` is `split` with duplicates grouped,
    and `hashes` are the images' content hashes. New images are held out only with their group.
    """
    if "held_rows" in _run(stored):
        before = stored_values(stored)
        if any(before[key] != cfg.values[key] for key in _DIVIDING_KEYS):
            return None
    if (is_held := _stored_rows(split, stored, cfg.values)) is not None:
        return is_held
    groups = grouped.group_numbers()
    held = groups[np.isin(hashes, _decoded(stored, "held_hashes"))]
    seen = groups[np.isin(hashes, _decoded(stored, "seen_hashes"))]
    is_held = np.isin(groups, np.setdiff1d(held, seen))
    return is_held if is_held.any() and not folds.absent_classes(split, ~is_held) else None


def _stored_rows(
    split: Split, checkpoint: Mapping[str, Any], values: Mapping[str, Any]
) -> np.ndarray | None:
    """Return a boolean mask of the images in `split` that the checkpoint's run held out.

    Return None if that is unknown or the data has changed. `values` is the run's flat config.
    """
    run = _run(checkpoint)
    if not run.get("held_out") or split.fingerprint() != run["data"]:
        return None
    if "held_rows" in run:
        return np.unpackbits(_decoded(checkpoint, "held_rows", "u1"), count=len(split)) > 0
    # A run without that entry made the plain draw, which its fingerprint must confirm.
    if count := values["DATA.FOLDS"]:
        is_held = folds.fold_numbers(split, count, values["SEED"]) == values["DATA.FOLD"]
    else:
        is_held = folds.draw_hold_out(split, values["DATA.VAL_SHARE"], values["SEED"])
    is_confirmed = split.part(np.flatnonzero(is_held)).fingerprint() == run.get("validation")
    return is_held if is_confirmed else None


def _stored_parts(split: Split, checkpoint: Mapping[str, Any] | None) -> tuple[Split, Split] | None:
    """Return the checkpoint's training and held-out sets, or None unless it divided this data."""
    if not (checkpoint and held_out(checkpoint) and (same := as_stored(split, checkpoint))):
        return None
    values = stored_values(checkpoint)
    is_held = _stored_rows(same, checkpoint, values)
    return None if is_held is None else _parts(same, is_held, values)


def _parts(split: Split, is_held: np.ndarray, values: Mapping[str, Any]) -> tuple[Split, Split]:
    note = f" (fold {values['DATA.FOLD']})" if values["DATA.FOLDS"] else " (held out)"
    val = split.part(np.flatnonzero(is_held), note if is_held.any() else " (none held out)")
    return split.part(np.flatnonzero(~is_held)), val


def _run(checkpoint: Mapping[str, Any] | None) -> Mapping[str, Any]:
    return (checkpoint or {}).get("run", {})


def _encoded_hashes(*parts: np.ndarray) -> str:
    """Encode the first `_MAX_HASHES` distinct image hashes as base64, omitting 0 (unreadable)."""
    hashes, first = np.unique(np.concatenate(parts), return_index=True)
    kept = np.sort(hashes[np.argsort(first)[:_MAX_HASHES]])
    return base64.b64encode(kept[kept != 0].astype("<u8").tobytes()).decode()


def _decoded(checkpoint: Mapping[str, Any] | None, key: str, dtype: str = "<u8") -> np.ndarray:
    return np.frombuffer(base64.b64decode(_run(checkpoint).get(key, "")), dtype)


def as_stored(whole: Split, checkpoint: Mapping[str, Any] | None) -> Split | None:
    """Return the data set `whole` in the class and image order that trained the checkpoint.

    Return None if there is no checkpoint, or if it was trained on other data.
    """
    if not (checkpoint and "data" in _run(checkpoint)):
        return None
    try:
        split = whole.matched_to(checkpoint["classes"], "the checkpoint")
    except InputError:
        return None
    if split.fingerprint() != checkpoint["run"]["data"]:
        split = split.in_standard_order()
    return split if split.fingerprint() == checkpoint["run"]["data"] else None


def lost_hold_out(path: Path) -> InputError:
    return InputError(
        f"{path} has changed since training, or is read differently now, so its held-out images "
        "cannot be told from the training images: most of them are gone, or the checkpoint does "
        "not list them. Pass --data-path with unseen images."
    )


def held_out(checkpoint: Mapping[str, Any] | None) -> bool:
    """Return whether the checkpoint's run held out its validation set from the training data."""
    return bool(_run(checkpoint).get("held_out"))


def part_of_hold_out(
    whole: Split, checkpoint: Mapping[str, Any] | None, training: bool
) -> Split | None:
    """Return the images of the data set `whole` that the checkpoint's run held out.

    With `training`, return its training images instead. Return None if the run did not divide this
    data set. The data may have moved or grown, but must still contain half of the held-out images.
    """
    parts = _stored_parts(whole, checkpoint)
    held = _decoded(checkpoint, "held_hashes")
    if checkpoint and not parts and len(held):
        hashes = find_copies(whole, by_bytes=True).hashes
        has_trained = np.isin(hashes, _decoded(checkpoint, "seen_hashes"))
        is_held = np.isin(hashes, held) & ~has_trained
        if has_trained.any() and is_held.any() and np.isin(held, hashes).mean() >= 0.5:
            val = _parts(whole, is_held, stored_values(checkpoint))[1]
            parts = whole.part(np.flatnonzero(has_trained)), val
    if not parts:
        return None
    train, val = parts
    if training:
        return train
    if not len(val):
        raise InputError(
            f"All of {whole.source} trained this model (DATA.VAL_SHARE 0). Pass --data-path with "
            "images that it has not seen, or --split train."
        )
    log.info(f"{whole.source} trained this model, so only its held-out images are evaluated.")
    if (count := len(whole) - len(train) - len(val)) > 0:
        log.info(f"Left out as new or edited since training: {counted(count, 'image')}.")
    return val


def unseen_part(
    cfg: Config,
    split: Split,
    checkpoint: Mapping[str, Any] | None,
    name: str,
    train: Split | None = None,
) -> Split:
    """Return `split` without the images that trained the checkpoint, called `name` in messages.

    Exact duplicates are found by the checkpoint's hashes, and resized ones only if the training set
    `train` is given. Duplicates within the result are put in the same group.
    """
    run = _run(checkpoint)
    is_validation = split.fingerprint() == run.get("validation")
    if cfg.data.copies == "group" and split.store.decodes:
        if train:
            overlap.check_groups_apart(train, split)
        count = len(train or ())
        hashes, originals = find_copies(train, split) if train else find_copies(split)
        seen = originals[np.isin(hashes, _decoded(checkpoint, "seen_hashes"))]
        is_copy = ((originals < count) | np.isin(originals, seen))[count:]
        split, note = _without(split, is_copy)
        split = with_copies_grouped(split, originals[count:][~is_copy])
        if note:
            log.info(f"{note}.")
    # A stored `keep` is about copies, and gives no leave to score the training files themselves.
    if not (is_validation or (cfg.data.copies == "keep" and cfg.is_argument("DATA.COPIES"))):
        overlap.check_unmarked(split, run, name, f"Give unseen images, or {_SCORE_ANYWAY}.")
    return split
