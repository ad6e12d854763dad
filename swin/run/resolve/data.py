"""Resolves a config into the splits to train on and to score: discovery first, then the audit."""

from __future__ import annotations

import contextlib
import logging
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Collection, Iterator, Mapping

import numpy as np

from swin.config import Config
from swin.data import imagenet
from swin.data.audit import labels, unused
from swin.data.audit.sources import check_source
from swin.data.sources import builtin, splits
from swin.data.sources.datasets import read_dataset
from swin.data.sources.discover import TRAIN, VAL, DataFolder
from swin.data.sources.found import Found
from swin.data.spec import DataSpec, Diagnostics, TargetKind
from swin.data.split import Split
from swin.data.targets import with_outputs
from swin.errors import InputError, some_of
from swin.formats import Weights
from swin.run.resolve import data_spec, holdout
from swin.run.resolve.data_spec import PATH, absolute, data_path
from swin.utils.outputs import is_earlier_output
from swin.utils.text import UndecodableText, printable

log = logging.getLogger(__name__)

_MAX_HASHED_BYTES = 2**26


@dataclass(frozen=True)
class Data:
    """A run's two splits, with what its checkpoints and its summary say about them."""

    train: Split
    val: Split
    identity: dict[str, Any]  # by which a checkpoint recognizes this data
    notes: dict[str, str] = field(default_factory=dict)  # lines of the run's summary
    ignored: list[dict[str, Any]] = field(default_factory=list)
    example: str = ""  # one training image with its targets, as they were read
    split_table: str = ""  # the text of the run's split.csv, if swin divided the images


@dataclass(frozen=True)
class _Read:
    """The splits as they were read. Without `val`, a part of `train` is yet to be held out."""

    train: Split
    val: Split | None
    dataset: str  # DATA.DATASET, as the data turned out to be
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    hold_out_warning: str = ""


def names_no_data(cfg: Config) -> bool:
    """Return whether the config needs a data path, and nothing has tried to give one."""
    return cfg.data.dataset.startswith("imagenet") and cfg.origin(PATH) is None


def training_data(
    cfg: Config,
    data: Any = None,
    val_data: Any = None,
    targets: TargetKind = TargetKind.CLASS,
    stored: Mapping[str, Any] | None = None,
    pretrained: Weights | None = None,
) -> tuple[Config, Data]:
    """Return the config with the data's path and number of classes, and the data.

    `data` is a user's Dataset, in the place of the data path. `val_data` is one too, or a path.
    `stored` is the checkpoint that is being resumed, whose order of images and classes is kept.
    """
    path = data_path(cfg) if data is None else None
    spec = data_spec.training_spec(cfg, targets, stored)
    if data is not None:
        whole = _with_synsets(read_dataset(data, spec), spec.known_classes)
        read = _Read(
            holdout.as_stored(whole, stored) or _with_outputs(cfg, whole), None, "imagenet"
        )
    elif path and not _is_built_in(cfg, path):
        read = _read_folder(cfg, path, spec, stored, val_data is None)
    else:
        both = (_built_in(cfg, path, spec.targets, training) for training in (True, False))
        read = _Read(next(both), next(both), cfg.data.dataset)
    is_built_in = not read.train.store.decodes
    if not is_built_in:
        labels.check_learnable(read.train, spec.targets, read.diagnostics)
    if val_data is not None:
        val = _given_validation(val_data, data_spec.with_legend_of(read.train, spec))
        read = replace(read, val=_matched(read.train, val))
    division = holdout.divide(cfg, read.train, read.val, stored, pretrained)
    train, val = division.train, division.val
    if read.hold_out_warning and division.identity["held_out"] and len(val):
        log.warning(read.hold_out_warning)
    if len(val):
        labels.check_scorable(val, spec.targets)
    values: dict[str, Any] = {"DATA.DATASET": read.dataset}
    if train.classes:
        _check_classes(cfg, train)
        values["MODEL.NUM_CLASSES"] = len(train.classes)
    if path or data is not None:
        values[PATH] = str(path or "")
    notes = {"validation": val.source} if cfg.data.val or val_data is not None else {}
    if train.masks:
        legend = train.masks.legend
        values["DATA.SEG.CLASSES"] = list(legend.classes)
        values["DATA.SEG.IGNORE"] = list(dict.fromkeys(legend.ignore))
        values["DATA.EXIF_ROTATE"] = spec.masks.rotates  # whatever the weights say
        notes["pixels"] = labels.describe_shares(train)
    if note := _encoding_note(read.diagnostics, train):
        notes["encoding"] = note
    resolved = cfg.with_values(values, "the data")
    example = "" if is_built_in else printable(labels.example_row(train, spec.targets))
    return resolved, Data(
        train,
        val,
        division.identity,
        {**notes, **division.notes},
        read.diagnostics.ignored,
        example,
        division.table,
    )


def _is_built_in(cfg: Config, path: Path) -> bool:
    dataset = cfg.data.dataset
    if dataset == "synthetic":
        raise InputError(f"DATA.DATASET is synthetic, which reads nothing from {path}; keep one.")
    has_idx_files = builtin.idx_folder(path) is not None
    if has_idx_files and dataset != "fashion_mnist":
        raise InputError(f"{path} holds idx files. Read them with DATA.DATASET fashion_mnist.")
    return has_idx_files


def _built_in(cfg: Config, path: Path | None, targets: TargetKind, training: bool) -> Split:
    if path is None and cfg.data.dataset == "synthetic":
        classes = max(cfg.model.num_classes, 1)
        split = builtin.synthetic(cfg.data.synthetic_images, classes, cfg.seed, training)
    else:
        split = builtin.fashion((path and builtin.idx_folder(path)) or builtin.SAMPLE, training)
    if targets is TargetKind.NONE:
        return split.without_labels()
    if targets is TargetKind.MASK and not split.store.is_synthetic:
        raise InputError(f"MODEL.TASK {cfg.model.task} needs masks, and Fashion-MNIST has none.")
    return split if targets in (TargetKind.CLASS, TargetKind.MASK) else split.one_hot()


def _read_folder(
    cfg: Config, path: Path, spec: DataSpec, stored: Mapping[str, Any] | None, finds_val: bool
) -> _Read:
    dataset = cfg.data.dataset
    if dataset == "fashion_mnist":
        log.warning(f"{path} holds no Fashion-MNIST idx files, so it is read as labelled images.")
        dataset = "imagenet"
    folder = data_spec.folder_of(path, spec, cfg.data.zip_mode)
    with _naming_encodings(folder.diagnostics):
        found = list(filter(None, splits.training_and_validation(folder, finds_val)))
        agreeing = {table for one in found for table in check_source(folder, one)}
        _check_keys_are_used(cfg, found[0])
        train = found[0].split
        if not (spec.encoding or stored):
            labels.check_not_garbled(train, folder.diagnostics)
        train = _with_synsets(train, spec.known_classes)
        train = holdout.as_stored(train, stored) or _with_outputs(cfg, train).in_standard_order()
        found[0] = replace(found[0], split=train)
        val = _matched(train, found[1].split) if found[1:] and finds_val else None
    unused.report(folder, found, agreeing)
    return _Read(train, val, dataset, folder.diagnostics, found[0].hold_out_warning)


@contextlib.contextmanager
def _naming_encodings(diagnostics: Diagnostics) -> Iterator[None]:
    """Add the detected encodings to a refusal, as a wrong one garbles paths and classes."""
    try:
        yield
    except InputError as error:
        if not diagnostics.encodings or isinstance(error, UndecodableText):
            raise
        raise InputError(
            f"{error} We read {diagnostics.encodings_used}; if that is wrong, set DATA.ENCODING."
        ) from None


def _matched(train: Split, val: Split) -> Split:
    """Return the validation split with the training split's classes, and audit the pair."""
    val = _with_synsets(val, train.classes).matched_to(train.classes, "the training data")
    _warn_of_predictions(val)
    return val


def _check_keys_are_used(cfg: Config, train: Found) -> None:
    keys = [f"DATA.{key}" for key in ("SPLIT_COLUMN", "GROUP_COLUMN") if cfg.values[f"DATA.{key}"]]
    if cfg.data.label_columns and not train.label_columns:
        keys.append("DATA.LABEL_COLUMNS")
    if keys and not train.table:
        raise InputError(
            f"{keys[0]} is set, but {train.split.source} is not a table. Name one with DATA.TRAIN."
        )


def _encoding_note(diagnostics: Diagnostics, split: Split) -> str:
    if not diagnostics.encodings:
        return ""
    names = some_of(sorted(split.classes, key=str.isascii), 3)
    return (
        f"{diagnostics.encodings_used}, which gives {names}. If that is wrong, set DATA.ENCODING."
    )


def _with_outputs(cfg: Config, train: Split) -> Split:
    """Decide how many outputs numbered classes get."""
    if train.masks:  # Its legend has decided.
        return train
    if cfg.data.dataset == "imagenet22K" and train.numbered:  # Some of its numbers have no image.
        named = [] if train.nameless else train.classes
        count = max(int(train.classes[-1]) + 1 if train.nameless else 0, cfg.model.num_classes)
        return train.matched_to([*named, *map(str, range(len(named), count))], "ImageNet-22k")
    return with_outputs(train, cfg.model.num_classes if cfg.origin("MODEL.NUM_CLASSES") else None)


def _with_synsets(split: Split, known: Collection[str]) -> Split:
    """Name ImageNet's classes by synset, as its weights do, unless `known` has the descriptions."""
    if not split.numbered or split.nameless or split.classes[0] in known:
        return split
    return replace(split, classes=imagenet.as_synsets(split.classes))


def _given_validation(data: Any, spec: DataSpec) -> Split:
    if not isinstance(data, (str, os.PathLike)):
        return read_dataset(data, spec)
    folder = data_spec.folder_of(absolute(data), data_spec.for_other_data(spec))
    with _naming_encodings(folder.diagnostics):
        return _audited(folder, splits.validation(folder) or splits.training(folder))


def _audited(folder: DataFolder, found: Found) -> Split:
    check_source(folder, found)
    return _with_synsets(found.split, folder.spec.known_classes)


def _check_classes(cfg: Config, train: Split) -> None:
    count = len(train.classes)
    origin = cfg.origin("MODEL.NUM_CLASSES")
    if train.masks and np.count_nonzero(train.labels.any(0)) < 2:
        raise InputError(
            f"The masks of {train.source} have one class ({labels.describe_shares(train)}). A "
            "background is a class too; check DATA.SEG.IGNORE and DATA.SEG.REDUCE_ZERO_LABEL."
        )
    if count < 2 and train.labels.ndim == 1:
        raise InputError(
            f"{train.source} has only the class {some_of(train.classes)}; training needs two or "
            "more. Give the folder that holds a folder for each class."
        )
    if origin and count != cfg.model.num_classes:
        raise InputError(
            f"{origin}: MODEL.NUM_CLASSES is {cfg.model.num_classes}, but {train.source} has "
            f"{count} classes. Make it {count}, or leave it out to have them counted."
        )


def evaluation_data(
    cfg: Config,
    checkpoint: Mapping[str, Any] | None,
    data: Any = None,
    targets: TargetKind = TargetKind.CLASS,
    split: str = "val",
) -> Split:
    """Return the split to score, from the data path or the Dataset `data`.

    `checkpoint` is one of swin's own, which knows the data that trained it.
    """
    training = split == "train"
    path = data_path(cfg) if data is None else None
    spec = data_spec.evaluation_spec(cfg, targets, checkpoint, path)
    if data is not None and split == "test":
        raise InputError("A Dataset has no splits. Pass the test Dataset, and leave `split` out.")
    if data is not None:
        whole = _with_synsets(read_dataset(data, spec), spec.known_classes)
        return holdout.part_of_hold_out(whole, checkpoint, training) or whole
    if path is None or builtin.idx_folder(path):
        return _built_in(cfg, path, spec.targets, training)
    folder = data_spec.folder_of(path, spec, cfg.data.zip_mode and not cfg.is_argument(PATH))
    with _naming_encodings(folder.diagnostics):
        if split == "test":
            found = _audited(folder, splits.testing(folder, sorted(spec.known_classes)))
        else:
            found = _evaluated(folder, checkpoint, training)
    _warn_of_predictions(found)
    if note := _encoding_note(folder.diagnostics, found):
        log.info(f"Read {note}")
    return found


def _warn_of_predictions(split: Split) -> None:
    """Warn of a table that `predict --wide` wrote, which looks like any table of labels."""
    path = Path(split.source)
    is_small = os.path.isfile(path) and path.stat().st_size < _MAX_HASHED_BYTES
    if is_small and is_earlier_output(path, "table of predictions"):
        log.warning(f"{path} holds swin's own predictions, so a score against it means little.")


def _evaluated(folder: DataFolder, checkpoint: Mapping[str, Any] | None, training: bool) -> Split:
    is_its_data = data_spec.trained_on(checkpoint, folder.path)
    train = None
    if is_its_data and not folder.has(VAL) and folder.has(TRAIN):
        train = splits.training(folder)  # its columns tell whether a test table has labels
    is_divided = train is not None and train.split.roles is not None
    known = sorted(folder.spec.known_classes)
    if not (training or is_divided) and (val := splits.validation(folder, known, train)):
        return _audited(folder, val)
    whole = _audited(folder, train or splits.training(folder))
    if whole.roles is not None:
        train_rows, val_rows = splits.divided(whole)
        # A run that held out a part of all rows has trained on some that the column calls `val`.
        has_hold_out = is_its_data and holdout.held_out(checkpoint)
        if not training and has_hold_out and not holdout.as_stored(train_rows, checkpoint):
            raise holdout.lost_hold_out(folder.path)
        if not training:
            return val_rows
        return holdout.part_of_hold_out(train_rows, checkpoint, training) or train_rows
    if part := holdout.part_of_hold_out(whole, checkpoint, training):
        return part
    if is_its_data and holdout.held_out(checkpoint):
        raise holdout.lost_hold_out(folder.path)
    if not training and folder.has(TRAIN) and not folder.is_whole:
        raise InputError(
            f"{folder.path} has a training split but no val/, val.csv or val.zip. Name one with "
            f"DATA.VAL. To score the training images, pass --data-path {whole.source}."
        )
    return whole


def listed_images(cfg: Config, table: Path) -> list[tuple[str, str]]:
    """Return each row's id as written, and its file's path, in the table's order."""
    return splits.listed_images(DataFolder(absolute(table), spec=data_spec.prediction_spec(cfg)))[1]


def image_column(cfg: Config, table: Path) -> str:
    """Return the title of the column that `listed_images` reads, or `path` if it has none."""
    return splits.listed_images(DataFolder(absolute(table), spec=data_spec.prediction_spec(cfg)))[0]
