"""Config -> the splits to train on and to score."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Mapping

import numpy as np
from yacs.config import CfgNode

from swin.config import origin_of, with_overrides
from swin.config.load import COMMAND_LINE
from swin.data.audit import leftovers
from swin.data.audit.overlap import check_apart, training_marks, warn_of_training_images
from swin.data.sources import builtin, splits
from swin.data.sources.datasets import read_dataset
from swin.data.sources.discover import TRAIN, VAL, DataFolder, is_table
from swin.data.spec import Description
from swin.data.split import Split, look_alikes, unlabelled_split
from swin.errors import InputError, some_of
from swin.utils.outputs import is_earlier_output

__all__ = [
    "Data",
    "check_unseen",
    "evaluation_data",
    "image_column",
    "is_table",
    "listed_images",
    "names_no_data",
    "training_data",
]

log = logging.getLogger(__name__)

_PATH = "DATA.DATA_PATH"
_HASHED_BYTES = 2**26
_TABLE_KEYS = ("LABEL_COLUMNS", "SPLIT_COLUMN", "GROUP_COLUMN")
_DESCRIBING_KEYS = (
    *("TRAIN", "VAL", "IMAGE_DIRS", "IMAGE_COLUMN", "LABEL_SEPARATOR", "VAL_VALUE", "ENCODING"),
    *_TABLE_KEYS,
)


@dataclass(frozen=True)
class Data:
    train: Split
    val: Split
    identity: dict[str, Any]  # by which a checkpoint knows this data again
    notes: dict[str, str] = field(default_factory=dict)  # for the run's summary
    ignored: list[dict[str, Any]] = field(default_factory=list)


def names_no_data(cfg: CfgNode) -> bool:
    """Whether the config needs a data path, and nothing has tried to give one."""
    return cfg.DATA.DATASET.startswith("imagenet") and origin_of(cfg, _PATH) is None


def _data_path(cfg: CfgNode) -> Path | None:
    typed, dataset = cfg.DATA.DATA_PATH, cfg.DATA.DATASET
    if typed.strip():
        path = Path(os.path.abspath(os.path.expanduser(typed)))
        if not os.path.exists(path):
            raise InputError(f"The data path {typed} does not exist. Give a folder of images.")
        return path
    if dataset.startswith("imagenet") or origin_of(cfg, _PATH) == COMMAND_LINE:
        raise InputError(f"The data path ({_PATH}) is empty. Pass --data-path with your images.")
    return None


def _is_its_data(checkpoint: Mapping[str, Any] | None, path: Path | None) -> bool:
    before = (checkpoint or {}).get("config", {}).get("DATA", {}).get("DATA_PATH")
    return bool(path and before and path.resolve() == Path(before).resolve())


def _describe(
    cfg: CfgNode, targets: str, checkpoint: Mapping[str, Any] | None, path: Path | None
) -> Description:
    keys = {key.lower(): cfg.DATA[key] for key in _DESCRIBING_KEYS}
    separator = keys["label_separator"]
    keys["label_separator"] = {"space": " ", "tab": "\t"}.get(separator, separator)
    if keys["val_value"] and not keys["split_column"]:
        raise InputError("DATA.VAL_VALUE is set, so DATA.SPLIT_COLUMN must name its column.")
    said = Description("class" if targets == "class or none" else targets, **keys)
    if not checkpoint:
        return said
    said = replace(said, known_classes=frozenset(checkpoint.get("classes") or ()))
    before = checkpoint.get("config", {}).get("DATA", {})
    if _is_its_data(checkpoint, path):
        return replace(said, conventions=checkpoint.get("run", {}).get("conventions", 1))
    same = [key.lower() for key in _DESCRIBING_KEYS if cfg.DATA[key] == before.get(key)]
    return replace(said, inherited=frozenset(same))


def training_data(
    cfg: CfgNode,
    data: Any = None,
    val_data: Any = None,
    targets: str = "class",
    stored: Mapping[str, Any] | None = None,
) -> tuple[CfgNode, Data]:
    """Also returns the config with the data's place and number of classes.

    `data` is a user's Dataset, in the place of the data path. `val_data` is one too, or a path.
    `stored` is the checkpoint that is being resumed, whose order of images and classes is kept.
    """
    path, dataset = _data_path(cfg) if data is None else None, cfg.DATA.DATASET
    said, folder = _describe(cfg, targets, stored, path), None
    if stored:  # though the data may have moved
        conventions = stored.get("run", {}).get("conventions", 1)
        said = replace(said, conventions=conventions, inherited=frozenset())
    val: Split | None
    if data is not None:
        whole, val, dataset = read_dataset(data, targets), None, "imagenet"
    elif dataset == "synthetic":
        if path:
            raise InputError(
                f"DATA.DATASET is synthetic, which reads nothing from {path}; keep one."
            )
        whole, val = (_synthetic(cfg, training, targets) for training in (True, False))
    elif path is None or (dataset == "fashion_mnist" and builtin.idx_folder(path)):
        whole, val = (_fashion(path, training, targets) for training in (True, False))
    else:
        if dataset == "fashion_mnist":
            log.warning(
                f"{path} holds no Fashion-MNIST idx files, so it is read as labelled images."
            )
            dataset = "imagenet"
        if builtin.idx_folder(path):
            raise InputError(f"{path} holds idx files. Read them with DATA.DATASET fashion_mnist.")
        folder = DataFolder(path, cfg.DATA.ZIP_MODE, said)
        with said.findings.naming_encodings():
            whole, val = splits.training_and_validation(folder, targets, val_data is None)
        _check_keys_are_used(cfg, said, whole)
        whole = splits.as_stored(whole, stored) or _settled(cfg, whole).in_standard_order()
    if val_data is not None:
        val = _given_validation(val_data, said, targets)
    if val is not None and (folder or val_data is not None):
        with said.findings.naming_encodings():
            val = val.matched_to(whole.classes, "the training data")
        check_apart(whole, val)
        _warn_of_predictions(val)
    if folder:
        leftovers.report(folder, [whole] if val is None else [whole, val])

    train, held_out = whole, val is None
    if val is None:
        train, val = _hold_out(cfg, whole)
        if folder and folder.hold_out_warning:
            log.warning(folder.hold_out_warning)
    identity: dict[str, Any] = {"data": whole.fingerprint(), "validation": val.fingerprint()}
    identity["held_out"] = held_out
    identity["conventions"] = said.conventions
    identity["training_marks"] = training_marks(train)
    found_out: dict[str, Any] = {"DATA.DATASET": dataset}
    if train.classes:
        _check_classes(cfg, train)
        found_out["MODEL.NUM_CLASSES"] = len(train.classes)
    if path or data is not None:
        found_out[_PATH] = str(path or "")
    notes = {"validation": val.source} if cfg.DATA.VAL or val_data is not None else {}
    if note := _encoding_note(said, train):
        notes["encoding"] = note
    settled = with_overrides(cfg, found_out, "the data")
    return settled, Data(train, val, identity, notes, said.findings.ignored)


def _check_keys_are_used(cfg: CfgNode, said: Description, train: Split) -> None:
    unused = [f"DATA.{key}" for key in _TABLE_KEYS if cfg.DATA[key]]
    if unused and not any(train.source.startswith(table) for table in said.findings.tables):
        raise InputError(
            f"{unused[0]} is set, but {train.source} is not a table. Name one with DATA.TRAIN."
        )


def _encoding_note(said: Description, split: Split) -> str:
    read, names = said.findings.encodings_used, some_of(sorted(split.classes, key=str.isascii), 3)
    return read and f"{read}, which gives {names}. If that is wrong, set DATA.ENCODING."


def _settled(cfg: CfgNode, train: Split) -> Split:
    """How many outputs numbered classes get."""
    if not (train.numbered and train.labels.ndim == 1):
        return train
    if cfg.DATA.DATASET == "imagenet22K":  # some of its numbers have no image
        more = map(str, range(len(train.classes), cfg.MODEL.NUM_CLASSES))
        return replace(train, classes=[*train.classes, *more])
    counts = np.bincount(train.labels, minlength=len(train.classes))
    used = np.count_nonzero(counts)
    unused = np.flatnonzero(counts == 0).tolist()
    if named := [train.classes[n] for n in unused if train.classes[n] != str(n)]:
        log.warning(
            f"{train.source} has no image of {some_of(named)}. The number 0 is taken as "
            f"{train.classes[0]!r}, and so on in order."
        )
    if named or used == len(counts):
        return train
    wanted = cfg.MODEL.NUM_CLASSES if origin_of(cfg, "MODEL.NUM_CLASSES") else None
    if used < 2 or wanted == used or (len(counts) > 2 * used + 10 and wanted != len(counts)):
        log.info(f"{train.source}: its {used:,} numbers are taken as names, in ascending order.")
        return train.without_unused_classes()
    log.info(f"{train.source}: the number n is output n, so {len(counts) - used:,} have no image.")
    return train


def _hold_out(cfg: CfgNode, whole: Split) -> tuple[Split, Split]:
    train, val = whole.hold_out(cfg.DATA.VAL_SHARE, cfg.SEED)
    has_classes = whole.labels.ndim == 1 and whole.classes
    share = f"DATA.VAL_SHARE {cfg.DATA.VAL_SHARE:g}{' of each class' if has_classes else ''}"
    groups = "" if whole.groups is None else f", in whole groups of {cfg.DATA.GROUP_COLUMN!r}"
    log.info(
        f"{whole.source} has no validation split, so {len(val):,} of its {len(whole):,} images "
        f"are held out ({share}{groups}, by SEED)."
    )
    if has_classes and len(lone := np.setdiff1d(train.labels, val.labels)):
        names = some_of([train.classes[label] for label in lone])
        unit = "image" if whole.groups is None else "group"
        log.warning(f"These classes have one {unit}, and so none for validation: {names}.")
    return train, val


def _given_validation(data: Any, said: Description, targets: str) -> Split:
    if not isinstance(data, (str, os.PathLike)):
        return read_dataset(data, targets)
    inherited = frozenset(key.lower() for key in _DESCRIBING_KEYS)
    said = replace(said, train="", val="", inherited=inherited)
    folder = DataFolder(Path(os.path.abspath(os.path.expanduser(data))), said=said)
    return splits.validation(folder, targets) or splits.training(folder, targets)


def _synthetic(cfg: CfgNode, training: bool, targets: str) -> Split:
    classes = cfg.MODEL.NUM_CLASSES
    split = builtin.synthetic(cfg.DATA.SYNTHETIC_IMAGES, max(classes, 1), cfg.SEED, training)
    return _built_in(split, targets)


def _fashion(path: Path | None, training: bool, targets: str) -> Split:
    folder = (path and builtin.idx_folder(path)) or builtin.SAMPLE
    return _built_in(builtin.fashion(folder, training), targets)


def _built_in(split: Split, targets: str) -> Split:
    if targets == "none":
        return unlabelled_split(split.source, split.store, len(split))
    return split.one_hot() if targets in ("tags", "numbers") else split


def _check_classes(cfg: CfgNode, train: Split) -> None:
    count, origin = len(train.classes), origin_of(cfg, "MODEL.NUM_CLASSES")
    if count < 2 and train.labels.ndim == 1:
        raise InputError(
            f"{train.source} has only the class {some_of(train.classes)}; training needs two or "
            "more. Give the folder that holds a folder for each class."
        )
    if twins := look_alikes(train.classes):
        log.warning(f"{train.source}: these classes stay separate, though alike: {some_of(twins)}.")
    if origin and count != cfg.MODEL.NUM_CLASSES:
        raise InputError(
            f"{origin}: MODEL.NUM_CLASSES is {cfg.MODEL.NUM_CLASSES}, but {train.source} has "
            f"{count} classes. Make it {count}, or leave it out to have them counted."
        )


def evaluation_data(
    cfg: CfgNode,
    checkpoint: Mapping[str, Any] | None,
    data: Any = None,
    targets: str = "class",
    split: str = "val",
) -> Split:
    """`checkpoint` is one of ours, which knows what it was trained on. `data` is a Dataset."""
    training = split == "train"
    if data is not None:
        whole = read_dataset(data, targets)
        return _side_of_hold_out(whole, checkpoint, training) or whole
    path = _data_path(cfg)
    if path is None and cfg.DATA.DATASET == "synthetic":
        return _synthetic(cfg, training, targets)
    if path is None or builtin.idx_folder(path):
        return _fashion(path, training, targets)
    said = _describe(cfg, targets, checkpoint, path)
    folder = DataFolder(path, cfg.DATA.ZIP_MODE and origin_of(cfg, _PATH) != COMMAND_LINE, said)
    with said.findings.naming_encodings():
        found = _evaluated(folder, checkpoint, targets, training)
    if note := _encoding_note(said, found):
        log.info(f"Read {note}")
    _warn_of_predictions(found)
    return found


def _warn_of_predictions(split: Split) -> None:
    """`predict --wide` writes what looks like any table of labels."""
    path = Path(split.source)
    is_small = os.path.isfile(path) and path.stat().st_size < _HASHED_BYTES
    if is_small and is_earlier_output(path, "table of predictions"):
        log.warning(f"{path} holds swin's own predictions, so a score against it means little.")


def _evaluated(
    folder: DataFolder, checkpoint: Mapping[str, Any] | None, targets: str, training: bool
) -> Split:
    path, known = folder.path, sorted(folder.said.known_classes)
    held_out = checkpoint and checkpoint.get("run", {}).get("held_out")
    held_out = held_out and _is_its_data(checkpoint, path)
    whole = None
    if _is_its_data(checkpoint, path) and not folder.has(VAL) and folder.has(TRAIN):
        # It tells whether a test table is needed, and labelled.
        whole = splits.training(folder, targets)
    is_divided = whole is not None and whole.sides is not None
    if not (training or is_divided) and (val := splits.validation(folder, targets, known)):
        return val
    whole = whole or splits.training(folder, targets)
    if whole.sides is not None:
        return splits.divided(whole)[0 if training else 1]
    if part := _side_of_hold_out(whole, checkpoint, training):
        return part
    if held_out:
        raise InputError(
            f"{path} has changed since training, so its held-out images cannot be told from the "
            "training images. Pass --data-path with images that the model has not seen."
        )
    if not training and folder.has(TRAIN) and not folder.is_whole:
        raise InputError(
            f"{path} has a training split but no val/, val.csv or val.zip. Name one with DATA.VAL. "
            f"To score the training images, pass --data-path {whole.source}."
        )
    return whole


def _side_of_hold_out(
    whole: Split, checkpoint: Mapping[str, Any] | None, training: bool
) -> Split | None:
    if not (checkpoint and checkpoint.get("run", {}).get("held_out")):
        return None
    if (same := splits.as_stored(whole, checkpoint)) is None:
        return None
    if not training:
        log.info(f"{whole.source} trained this model, so only its held-out images are evaluated.")
    stored = checkpoint["config"]
    return same.hold_out(stored["DATA"]["VAL_SHARE"], stored["SEED"])[0 if training else 1]


def listed_images(cfg: CfgNode, table: Path) -> list[tuple[str, str]]:
    """Each row's id as written, and its file's path, in the table's order."""
    return splits.listed_images(_table_folder(cfg, table))[1]


def image_column(cfg: CfgNode, table: Path) -> str:
    """The title of the column that `listed_images` reads; `path` if the table has no header."""
    return splits.listed_images(_table_folder(cfg, table))[0]


def _table_folder(cfg: CfgNode, table: Path) -> DataFolder:
    """Keys that a checkpoint brings were set for its training table, and hold where they fit."""
    typed = {key for key in _DESCRIBING_KEYS if origin_of(cfg, f"DATA.{key}") == COMMAND_LINE}
    inherited = frozenset(key.lower() for key in _DESCRIBING_KEYS if key not in typed)
    said = replace(_describe(cfg, "none", None, None), inherited=inherited)
    return DataFolder(Path(os.path.abspath(table)), said=said)


def check_unseen(split: Split, checkpoint: Mapping[str, Any] | None, name: str) -> None:
    marks = (checkpoint or {}).get("run", {}).get("training_marks", [])
    warn_of_training_images(split, marks, name)
