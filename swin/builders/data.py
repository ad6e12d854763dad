"""Config -> the splits to train on and to score."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Mapping

from yacs.config import CfgNode

from swin.config import origin_of, with_overrides
from swin.config.load import COMMAND_LINE
from swin.data import builtin
from swin.data.datasets import read_dataset
from swin.data.discover import TEST, TRAIN, VAL, DataFolder, check_apart, find_validation
from swin.data.overlap import training_marks, warn_of_training_images
from swin.data.split import Split, look_alikes
from swin.errors import InputError, some_of

log = logging.getLogger(__name__)

_PATH = "DATA.DATA_PATH"


@dataclass(frozen=True)
class Data:
    train: Split
    val: Split
    identity: dict[str, Any]  # by which a checkpoint knows this data again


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


def training_data(cfg: CfgNode, data: Any = None, val_data: Any = None) -> tuple[CfgNode, Data]:
    """Also returns the config with the data's place and number of classes.

    `data` is a user's Dataset, in the place of the data path. `val_data` is one too, or a path.
    """
    path, dataset = _data_path(cfg) if data is None else None, cfg.DATA.DATASET
    val: Split | None
    if data is not None:
        whole, val, dataset = read_dataset(data), None, "imagenet"
    elif dataset == "synthetic":
        if path:
            raise InputError(
                f"DATA.DATASET is synthetic, which reads nothing from {path}; keep one."
            )
        whole, val = _synthetic(cfg, True), _synthetic(cfg, False)
    elif path is None or (dataset == "fashion_mnist" and builtin.idx_folder(path)):
        idx = (path and builtin.idx_folder(path)) or builtin.SAMPLE
        whole, val = builtin.fashion(idx, True), builtin.fashion(idx, False)
    else:
        if dataset == "fashion_mnist":
            log.warning(
                f"{path} holds no Fashion-MNIST idx files, so it is read as labelled images."
            )
            dataset = "imagenet"
        whole, val = _labelled_images(cfg, path)
    if val_data is not None:
        val = _given_validation(val_data).matched_to(whole.classes, "the training data")
        check_apart(whole, val)

    train, held_out = whole, val is None
    if val is None:
        train, val = whole.hold_out(cfg.DATA.VAL_SHARE, cfg.SEED)
        log.info(
            f"{whole.source} has no validation split, so {len(val):,} of its {len(whole):,} images "
            f"are held out (DATA.VAL_SHARE {cfg.DATA.VAL_SHARE:g} of each class, by SEED)."
        )
        if lone := sorted(set(train.labels.tolist()) - set(val.labels.tolist())):
            names = some_of([train.classes[label] for label in lone])
            log.warning(f"These classes have one image, and so none for validation: {names}.")
    _check_classes(cfg, train)
    identity: dict[str, Any] = {"data": whole.fingerprint(), "validation": val.fingerprint()}
    identity["held_out"] = held_out
    identity["training_marks"] = training_marks(train)
    found_out: dict[str, Any] = {"DATA.DATASET": dataset, "MODEL.NUM_CLASSES": len(train.classes)}
    if path or data is not None:
        found_out[_PATH] = str(path or "")
    return with_overrides(cfg, found_out, "the data"), Data(train, val, identity)


def _given_validation(data: Any) -> Split:
    if not isinstance(data, (str, os.PathLike)):
        return read_dataset(data)
    folder = DataFolder(Path(os.path.abspath(os.path.expanduser(data))))
    return find_validation(folder) or folder.whole()


def _synthetic(cfg: CfgNode, training: bool) -> Split:
    return builtin.synthetic(cfg.DATA.SYNTHETIC_IMAGES, cfg.MODEL.NUM_CLASSES, cfg.SEED, training)


def _labelled_images(cfg: CfgNode, path: Path) -> tuple[Split, Split | None]:
    if builtin.idx_folder(path):
        raise InputError(f"{path} holds idx files. Read them with DATA.DATASET fashion_mnist.")
    folder = DataFolder(path, cfg.DATA.ZIP_MODE)
    train = folder.find(TRAIN)
    if train is None:
        if folder.has(VAL) or folder.has(TEST):
            raise InputError(
                f"{path} has a validation split but no train/, train.csv or train.zip."
            )
        return folder.whole(), None
    if cfg.DATA.DATASET == "imagenet22K" and train.numbered:  # some of its numbers have no image
        unused = map(str, range(len(train.classes), cfg.MODEL.NUM_CLASSES))
        train = replace(train, classes=[*train.classes, *unused])
    val = find_validation(folder)
    if val is not None:
        val = val.matched_to(train.classes, "the training data")
        check_apart(train, val)
    return train, val


def _check_classes(cfg: CfgNode, train: Split) -> None:
    count, origin = len(train.classes), origin_of(cfg, "MODEL.NUM_CLASSES")
    if count < 2:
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


def evaluation_data(cfg: CfgNode, checkpoint: Mapping[str, Any] | None, data: Any = None) -> Split:
    """`checkpoint` is one of ours, which knows what it was trained on. `data` is a Dataset."""
    run, stored = (checkpoint.get("run", {}), checkpoint["config"]) if checkpoint else ({}, {})
    if data is not None:
        whole = read_dataset(data)
        return _held_out_part(whole, run, stored) or whole
    path = _data_path(cfg)
    if path is None and cfg.DATA.DATASET == "synthetic":
        return _synthetic(cfg, False)
    if path is None or builtin.idx_folder(path):
        return builtin.fashion((path and builtin.idx_folder(path)) or builtin.SAMPLE, False)
    folder = DataFolder(path, cfg.DATA.ZIP_MODE and origin_of(cfg, _PATH) != COMMAND_LINE)
    if (val := find_validation(folder)) is not None:
        return val

    whole = folder.find(TRAIN) or folder.whole()
    if held_out := _held_out_part(whole, run, stored):
        return held_out
    if run.get("held_out") and path.resolve() == Path(stored["DATA"]["DATA_PATH"]).resolve():
        raise InputError(
            f"{path} has changed since training, so its held-out images cannot be told from the "
            "training images. Pass --data-path with images that the model has not seen."
        )
    if folder.has(TRAIN):
        raise InputError(
            f"{path} has a training split but no val/, val.csv or val.zip. "
            f"To score the training images, pass --data-path {whole.source}."
        )
    return whole


def _held_out_part(whole: Split, run: Mapping[str, Any], stored: Mapping[str, Any]) -> Split | None:
    if not run.get("held_out") or whole.fingerprint() != run["data"]:
        return None
    log.info(f"{whole.source} trained this model, so only its held-out images are evaluated.")
    return whole.hold_out(stored["DATA"]["VAL_SHARE"], stored["SEED"])[1]


def check_unseen(split: Split, checkpoint: Mapping[str, Any] | None, name: str) -> None:
    marks = (checkpoint or {}).get("run", {}).get("training_marks", [])
    warn_of_training_images(split, marks, name)
