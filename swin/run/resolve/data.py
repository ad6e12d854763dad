"""Finds, reads and checks the training, validation and test data that a config names."""

from __future__ import annotations

import contextlib
import logging
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Collection, Mapping

import numpy as np

from swin.config import Config
from swin.data import imagenet, layouts
from swin.data.audit import labels
from swin.data.index import Reader
from swin.data.io.filenames import TEST, TRAIN, VAL
from swin.data.layouts.root import DataRoot, Lookup
from swin.data.sources import builtin
from swin.data.sources.datasets import read_dataset
from swin.data.spec import DataSpec, TargetKind
from swin.data.split import TRAINS, VALIDATES, Split
from swin.data.tables.columns import Columns
from swin.data.targets import with_outputs
from swin.errors import InputError, Unlabelled, some_of
from swin.formats import Weights
from swin.run.resolve import data_spec, holdout
from swin.run.resolve.data_spec import PATH, absolute, data_path
from swin.utils.outputs import is_earlier_output
from swin.utils.text import printable

log = logging.getLogger(__name__)

_MAX_HASHED_BYTES = 2**26


@dataclass(frozen=True)
class Data:
    """A run's training and validation sets, with metadata for its checkpoints and start-up log."""

    train: Split
    val: Split
    identity: dict[str, Any]  # by which a checkpoint recognizes this data
    notes: dict[str, str] = field(default_factory=dict)  # lines of the run's summary
    ignored: list[dict[str, Any]] = field(default_factory=list)
    example: str = ""  # one training image with its targets, as they were read
    split_table: holdout.SplitTable | None = None  # if swin divided the images


def names_no_data(cfg: Config) -> bool:
    """Return whether the config's data set needs DATA.DATA_PATH, and that was never set."""
    return cfg.data.dataset.startswith("imagenet") and cfg.origin(PATH) is None


def training_data(
    cfg: Config,
    data: Any = None,
    val_data: Any = None,
    targets: TargetKind = TargetKind.CLASS,
    stored: Mapping[str, Any] | None = None,
    pretrained: Weights | None = None,
) -> tuple[Config, Data]:
    """Read the training and validation sets, and return the updated config and the data.

    `data` is a Dataset to use instead of DATA.DATA_PATH, `val_data` a Dataset or a path, and
    `targets` the kind of label to read. A resume keeps the image and class order of the checkpoint
    `stored`. Images that trained `pretrained` are kept out of the validation set.
    """
    path = data_path(cfg) if data is None else None
    spec = data_spec.training_spec(cfg, targets, stored)
    values: dict[str, Any] = {PATH: str(path or "")} if path or data is not None else {}
    reader, val = None, None
    if data is not None:
        train = _with_synsets(read_dataset(data, spec), spec.known_classes)
        train = holdout.as_stored(train, stored) or _with_outputs(cfg, train)
        values["DATA.DATASET"] = "imagenet"
    elif path and not _is_built_in(cfg, path):
        root = DataRoot(path, spec, cfg.data.zip_mode)
        reader = Reader(root, data_spec.stored_sources(cfg, stored, path))
        train, val = _read_splits(cfg, reader, stored, finds_val=val_data is None)
        values["DATA.DATASET"] = cfg.data.dataset.replace("fashion_mnist", "imagenet")
        values["DATA.GROUP_COLUMN"] = spec.group_column
    else:
        train, val = (_built_in(cfg, path, spec.targets, training) for training in (True, False))
    if val_data is not None:
        val = _matched(train, _given_validation(val_data, data_spec.with_legend_of(train, spec)))
    if train.classes:
        _check_classes(cfg, train)
        values["MODEL.NUM_CLASSES"] = len(train.classes)
    notes = _notes(reader, train, val) if reader else {}
    if train.store.decodes and not stored:
        has_names = spec.targets in (TargetKind.CLASS, TargetKind.TAGS) and train.column
        if has_names and not cfg.origin("MODEL.NUM_CLASSES"):
            labels.check_not_ids(train)
        for split in filter(None, (train, val)):
            labels.check_classes_are_readable(split, cfg.data.max_pixels)
    division = holdout.divide(cfg, train, val, stored, pretrained)
    train, val = division.train, division.val
    if len(val):
        labels.check_scorable(val, spec.targets)
    if val_data is not None:
        notes["validation"] = val.source
    if train.store.decodes and (names := labels.unlearnable(train, spec.targets)):
        notes["not learnable"] = f"{names}: the training images are all alike in that"
    if train.masks:
        legend = train.masks.legend
        values["DATA.SEG.CLASSES"] = list(legend.classes)
        values["DATA.SEG.IGNORE"] = list(dict.fromkeys(legend.ignore))
        notes["pixels"] = labels.describe_shares(train)
    if train.has_counts:
        values["DATA.EXIF_ROTATE"] = spec.masks.rotates  # whatever the weights say
    rules = {"follows_lists": spec.follows_lists, "test_validates": spec.test_validates}
    return cfg.with_values(values, "the data"), Data(
        train,
        val,
        {**division.identity, "spec": {"rules": rules, "sources": reader and reader.record()}},
        {**{title: printable(text) for title, text in notes.items()}, **division.notes},
        reader.root.diagnostics.ignored if reader else [],
        printable(labels.example_row(train, spec.targets)) if train.store.decodes else "",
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
    if targets.is_spatial and not split.store.is_synthetic:
        raise InputError(
            f"MODEL.TASK {cfg.model.task} needs masks or objects, and Fashion-MNIST has none."
        )
    return split if targets is TargetKind.CLASS or targets.is_spatial else split.one_hot()


def _read_splits(
    cfg: Config, reader: Reader, stored: Mapping[str, Any] | None, finds_val: bool
) -> tuple[Split, Split | None]:
    """Return the training set, and the validation set or None if absent or not `finds_val`.

    `stored` is the checkpoint being resumed, whose order of images and classes is kept.
    """
    root = reader.root
    has_training = reader.source(TRAIN) or layouts.table_for_all(root)
    if not has_training and (reader.source(VAL) or layouts.locate(root, TEST)):
        raise InputError(
            f"{root.path} has a validation split but no train/, train.csv or train.zip. Name "
            "the training images with DATA.TRAIN; `.` takes all its folders as classes."
        )
    train, val = _divided(_read(reader, reader.training_split))
    if not finds_val:
        val = None
    elif val is None or reader.source(VAL):
        if val is not None:
            root.diagnostics.ignore(val.source, "there is a validation split", len(val))
        val = _validation(reader, train.classes)
        if val is None and reader.fold_refusal:
            raise reader.fold_refusal
    _check_keys_are_used(cfg, reader, train)
    train = holdout.as_stored(train, stored) or _with_outputs(cfg, train).in_standard_order()
    return train, None if val is None else _matched(train, val)


def _read(reader: Reader, split: str, classes: Collection[str] = (), **changes: Any) -> Split:
    """Read the data split named `split`, such as "train", passing `changes` to `reader.read`.

    The result may be unlabelled if labels are optional and `classes`, the model's, is empty.
    """
    spec = reader.root.spec
    is_optional = spec.labels_optional and not classes
    try:
        read = reader.read(split, **changes)
    except Unlabelled:
        if not is_optional:
            raise
        return reader.read(split, **{**changes, "targets": TargetKind.NONE})
    labels.check_encoding(read, spec, reader.root.diagnostics.encodings)
    if is_optional and _is_one_folder(read, spec.known_classes):
        return read.without_labels()
    return _with_synsets(read, spec.known_classes)


def _is_one_folder(split: Split, classes: Collection[str]) -> bool:
    """Return whether the data's only "class" is just a container folder, such as images/.

    A folder whose name is in `classes`, the model's class names, counts as a real class.
    """
    is_named = split.labels.ndim == 1 and not split.numbered
    return is_named and len(split.classes) == 1 and split.classes[0] not in classes


def _divided(split: Split) -> tuple[Split, Split | None]:
    """Divide a label table's images into training and validation sets by its split column.

    Without such a column, return `split` unchanged and None.
    """
    if split.roles is None:
        return split, None
    trains, validates = (np.flatnonzero(split.roles == role) for role in (TRAINS, VALIDATES))
    return split.part(trains, " (training rows)"), split.part(validates, " (validation rows)")


def _validation(reader: Reader, classes: Collection[str]) -> Split | None:
    """Read the validation set, or return None if there is none. `classes` are the model's."""
    if reader.source(VAL):
        split = _read(reader, VAL, classes)
        return split if split.roles is None else _divided(split)[1]
    return _test_split(reader, classes) if reader.root.spec.test_validates else None


def _test_split(reader: Reader, classes: Collection[str]) -> Split | None:
    """Read the data's test set, or return None if it is absent or unlabelled.

    `classes` are the model's class names.
    """
    trained = reader.sources.get(TRAIN)
    expected = (trained and trained.columns.get("label_columns")) or reader.root.spec.label_columns
    with contextlib.suppress(Unlabelled):
        if reader.source(TEST):
            split = _read(reader, TEST, classes, expected_columns=expected)
            return None if classes and _is_one_folder(split, classes) else split
    return None


def _notes(reader: Reader, train: Split, val: Split | None) -> dict[str, str]:
    """Return lines for the start-up log, by title, on the data's layout and any ignored files."""
    reader.account([train] if val is None else [train, val])
    diagnostics, top = reader.root.diagnostics, f"{reader.root.top}/"
    unread = []
    for entry in diagnostics.ignored:
        count = f": {entry['files']:,}" if entry["files"] else ""
        unread.append(f"{entry['what'].replace(top, '')} ({entry['why']}{count})")
    notes = {
        "layout": reader.describe(reader.training_split),
        "validation": reader.describe(VAL) if reader.sources.get(VAL) and val is not None else "",
        "groups": reader.groups,
        "not read": "; ".join(unread[:6]) + "; `swin data` lists more" * (len(unread) > 6),
        "encoding": ", ".join(f"{name} as {code}" for name, code in diagnostics.encodings.items()),
    }
    return {title: text for title, text in notes.items() if text}


def _matched(train: Split, val: Split) -> Split:
    """Return the validation set relabelled to use the training set's class indices."""
    _warn_of_predictions(val)
    return _with_synsets(val, train.classes).matched_to(train.classes, "the training data")


def _check_keys_are_used(cfg: Config, reader: Reader, train: Split) -> None:
    values = {key: cfg.values[f"DATA.{key}"] for key in ("SPLIT_COLUMN", "GROUP_COLUMN")}
    keys = [key for key, value in values.items() if value not in ("", "none") and not train.column]
    if cfg.data.label_columns and not reader.has_label_columns:
        keys.append("LABEL_COLUMNS")
    if keys:
        raise InputError(
            f"DATA.{keys[0]} is set, but {train.source} is not a table, and no table beside it has "
            "that column. Name one with DATA.TRAIN."
        )


def _with_outputs(cfg: Config, train: Split) -> Split:
    """Return the training set with its class list sized for the model's head.

    This matters for integer labels, where some class numbers may have no image.
    """
    if train.has_counts:  # Its legend or its annotations have decided.
        return train
    if cfg.data.dataset == "imagenet22K" and train.numbered:  # Some of its numbers have no image.
        named = [] if train.nameless else train.classes
        count = max(int(train.classes[-1]) + 1 if train.nameless else 0, cfg.model.num_classes)
        return train.matched_to([*named, *map(str, range(len(named), count))], "ImageNet-22k")
    return with_outputs(train, cfg.model.num_classes if cfg.origin("MODEL.NUM_CLASSES") else None)


def _with_synsets(split: Split, known: Collection[str]) -> Split:
    """Return the data with ImageNet class descriptions replaced by WordNet IDs (synsets).

    The descriptions stay if `known`, the model's class names, already uses them.
    """
    if not split.numbered or split.nameless or split.classes[0] in known:
        return split
    return replace(split, classes=imagenet.as_synsets(split.classes))


def _given_validation(data: Any, spec: DataSpec) -> Split:
    if not isinstance(data, (str, os.PathLike)):
        return read_dataset(data, spec)
    reader = Reader(DataRoot(absolute(data), data_spec.for_other_data(spec)))
    return _validation(reader, ()) or _only_split(reader)


def _only_split(reader: Reader) -> Split:
    """Read data that has no validation set: its training set, else its test set, else all of it."""
    is_test = not reader.source(TRAIN) and not layouts.table_for_all(reader.root)
    test = _test_split(reader, reader.root.spec.known_classes) if is_test else None
    return test or _read(reader, reader.training_split)


def _check_classes(cfg: Config, train: Split) -> None:
    count = len(train.classes)
    origin = cfg.origin("MODEL.NUM_CLASSES")
    if train.masks and np.count_nonzero(train.labels.any(0)) < 2:
        raise InputError(
            f"The masks of {train.source} have one class ({labels.describe_shares(train)}). A "
            "background is a class too. If its value is ignored, or its files declare it as no "
            "data, name it in DATA.SEG.CLASSES."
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
    """Return the data split named `split` for evaluation, from the Dataset `data` or the path.

    `targets` is the kind of label to read. `checkpoint` is the swin checkpoint being evaluated, if
    any, which records the images that its run held out.
    """
    training = split == "train"
    path = data_path(cfg) if data is None else None
    spec = data_spec.evaluation_spec(cfg, targets, checkpoint, path)
    if data is not None and split == "test":
        raise InputError("A Dataset has no splits. Pass the test Dataset, and leave `split` out.")
    if data is not None:
        items = _with_synsets(read_dataset(data, spec), spec.known_classes)
        return holdout.part_of_hold_out(items, checkpoint, training) or items
    if path is None or builtin.idx_folder(path):
        return _built_in(cfg, path, spec.targets, training)
    root = DataRoot(path, spec, cfg.data.zip_mode and not cfg.is_argument(PATH))
    reader = Reader(root, data_spec.stored_sources(cfg, checkpoint, path))
    scored = _tested(reader) if split == "test" else _evaluated(reader, checkpoint, training)
    _warn_of_predictions(scored)
    return scored


def _warn_of_predictions(split: Split) -> None:
    """Log a warning if the data's labels come from a file that `swin predict --wide` wrote."""
    path = Path(split.source)
    is_small = os.path.isfile(path) and path.stat().st_size < _MAX_HASHED_BYTES
    if is_small and is_earlier_output(path, "table of predictions"):
        log.warning(f"{path} holds swin's own predictions, so a score against it means little.")


def _tested(reader: Reader) -> Split:
    """Read the test set: a test folder or file, or else a label table's rows marked `test`."""
    root = reader.root
    if test := _test_split(reader, root.spec.known_classes):
        return test
    source = reader.source(reader.training_split)
    if source and (source.tables or source.lists):
        rows = _read(reader, reader.training_split, scores_test_rows=True)
        if rows.roles is not None:
            return rows.part(np.flatnonzero(rows.roles == VALIDATES), " (test rows)")
    raise InputError(
        f"--split is test, but {root.path} has no test/, test.csv or rows marked `test` with "
        "labels. Give the images to score as --data-path, or use `swin predict` if they have none."
    )


def _evaluated(reader: Reader, checkpoint: Mapping[str, Any] | None, training: bool) -> Split:
    """Read the validation set to evaluate on, or the training set if `training` is set.

    If the checkpoint's run held out part of this data, the same division is reproduced.
    """
    root = reader.root
    has_hold_out = data_spec.trained_on(checkpoint, root.path) and holdout.held_out(checkpoint)
    classes = root.spec.known_classes
    if not training and reader.source(VAL) and (val := _validation(reader, classes)):
        return val
    train, val = _divided(_only_split(reader))
    if val is not None and not training:
        # A run that held out a part of all rows has trained on some that the column calls `val`.
        if has_hold_out and not holdout.as_stored(train, checkpoint):
            raise holdout.lost_hold_out(root.path)
        return val
    if not training and (test := _validation(reader, classes)):
        return test
    if part := holdout.part_of_hold_out(train, checkpoint, training):
        return part
    if has_hold_out and val is None:
        raise holdout.lost_hold_out(root.path)
    is_training = reader.has_test_rows or (reader.source(TRAIN) and not layouts.has_no_splits(root))
    if is_training and not training:
        raise InputError(
            f"{root.path} has a training split but no val/, val.csv or val.zip. Name one with "
            "DATA.VAL, or pass --split test or --split train."
        )
    return train


def listed_images(cfg: Config, table: Path) -> list[tuple[str, str]]:
    """Return (image ID as written, file path) for each row of a table of images to predict."""
    columns, lookup = _table_to_predict(cfg, table)
    store = lookup.images_in(columns, columns.image)
    if not store.has_paths:
        raise InputError(f"The images of {table} are not files of their own. Unpack them.")
    ids = columns[columns.image].texts().tolist()
    return [(name, store.location(row)) for row, name in enumerate(ids)]


def image_column(cfg: Config, table: Path) -> str:
    """Return the header of the table's column of image IDs, or "path" if it has no header."""
    columns = _table_to_predict(cfg, table)[0]
    return columns.titles[columns.image] if columns.has_header else "path"


def _table_to_predict(cfg: Config, table: Path) -> tuple[Columns, Lookup]:
    root = DataRoot(absolute(table), data_spec.prediction_spec(cfg))
    source = layouts.detect(root, "")
    assert source
    return root.open_tables(source, root.spec)
