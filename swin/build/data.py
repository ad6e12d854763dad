"""Config -> splits, preprocessing and loaders."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Mapping

from yacs.config import CfgNode

from swin import host
from swin.backends.base import Backend
from swin.config import amended, origin_of
from swin.config.load import COMMAND_LINE
from swin.config.read import architecture, drop_schedule, image_size, shape_section
from swin.data import builtin
from swin.data.augment import Augmentation
from swin.data.decode import MODES
from swin.data.discover import TEST, TRAIN, VAL, DataFolder, check_apart, find_validation
from swin.data.loader import EvaluationLoader, Share, TrainingLoader
from swin.data.mixing import Mixing
from swin.data.overlap import training_marks, warn_of_training_images
from swin.data.preprocess import LARGEST_UNCROPPED, Preprocessing
from swin.data.split import Split, look_alikes
from swin.data.stores import Encoded, Noise
from swin.errors import InputError, some_of

log = logging.getLogger(__name__)

_PATH = "DATA.DATA_PATH"
_CORES_PER_CPU_WORKER = 4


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


def training_data(cfg: CfgNode) -> tuple[CfgNode, Data]:
    """Also returns the config with the data's place and number of classes."""
    path, dataset, held_out = _data_path(cfg), cfg.DATA.DATASET, False
    if dataset == "synthetic":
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
        whole, found = _labelled_images(cfg, path)
        held_out = found is None
        val = found or whole

    train = whole
    if held_out:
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
    found_out = {"DATA.DATASET": dataset, "MODEL.NUM_CLASSES": len(train.classes)}
    cfg = amended(cfg, {**found_out, **({_PATH: str(path)} if path else {})}, "the data")
    return cfg, Data(train, val, identity)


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


def evaluation_data(cfg: CfgNode, checkpoint: Mapping[str, Any] | None) -> Split:
    """`checkpoint` is one of ours, which knows what it was trained on."""
    path = _data_path(cfg)
    if path is None and cfg.DATA.DATASET == "synthetic":
        return _synthetic(cfg, False)
    if path is None or builtin.idx_folder(path):
        return builtin.fashion((path and builtin.idx_folder(path)) or builtin.SAMPLE, False)
    folder = DataFolder(path, cfg.DATA.ZIP_MODE and origin_of(cfg, _PATH) != COMMAND_LINE)
    if (val := find_validation(folder)) is not None:
        return val

    whole = folder.find(TRAIN) or folder.whole()
    run, stored = (checkpoint.get("run", {}), checkpoint["config"]) if checkpoint else ({}, {})
    if run.get("held_out") and whole.fingerprint() == run["data"]:
        log.info(f"{whole.source} trained this model, so only its held-out images are evaluated.")
        return whole.hold_out(stored["DATA"]["VAL_SHARE"], stored["SEED"])[1]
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


def check_unseen(split: Split, checkpoint: Mapping[str, Any] | None, name: str) -> None:
    marks = (checkpoint or {}).get("run", {}).get("training_marks", [])
    warn_of_training_images(split, marks, name)


def build_preprocessing(cfg: CfgNode) -> Preprocessing:
    size, channels = image_size(cfg), architecture(cfg).in_chans

    def per_channel(values: list[float]) -> tuple[float, ...]:
        return tuple(values) if len(values) == channels else (sum(values) / len(values),) * channels

    crops = cfg.TEST.CROP and max(size) > LARGEST_UNCROPPED
    return Preprocessing(
        size,
        channels,
        per_channel(cfg.DATA.MEAN),
        per_channel(cfg.DATA.STD),
        cfg.DATA.INTERPOLATION,
        cfg.TEST.CROP_PCT if crops else None,
        cfg.DATA.EXIF_ROTATE,
        cfg.DATA.MAX_PIXELS,
    )


def check_channels(cfg: CfgNode, split: Split | None = None, training: bool = False) -> None:
    channels, key = architecture(cfg).in_chans, f"{shape_section(cfg)}.IN_CHANS"
    if split is not None and isinstance(split.store, Noise):
        return
    if channels not in MODES:
        raise InputError(f"{key} is {channels}, but image files have 1 to 4 channels.")
    if training and channels in (2, 4) and _augmentation(cfg).recolours:
        raise InputError(
            f"{key} is {channels}, but colour augmentation needs 1 or 3 channels. "
            "Set AUG.AUTO_AUGMENT none and AUG.COLOR_JITTER 0."
        )


def worker_count(cfg: CfgNode, device: str, split: Split, ranks_on_node: int) -> int:
    if origin_of(cfg, "DATA.NUM_WORKERS"):
        return cfg.DATA.NUM_WORKERS
    cores = max(1, host.cores() // ranks_on_node)
    if device != "cpu":
        return min(cfg.DATA.NUM_WORKERS, max(1, cores - 1))
    # Here a worker takes a core from the model, whose threads then all wait for that one.
    decodes = isinstance(split.store, Encoded)
    return min(cfg.DATA.NUM_WORKERS, (cores - 1) // _CORES_PER_CPU_WORKER) if decodes else 0


def share_of(backend: Backend, workers: int) -> Share:
    return Share(backend.copy, backend.copies, backend.reads_images, workers * backend.reads_images)


def evaluation_loader(cfg: CfgNode, split: Split, share: Share) -> EvaluationLoader:
    return EvaluationLoader(split, build_preprocessing(cfg), share)


def training_loader(cfg: CfgNode, split: Split, share: Share, global_batch: int) -> TrainingLoader:
    aug = cfg.AUG
    mixing = Mixing(
        aug.MIXUP,
        aug.CUTMIX,
        aug.CUTMIX_MINMAX,
        aug.MIXUP_PROB,
        aug.MIXUP_SWITCH_PROB,
        aug.MIXUP_MODE,
    )
    return TrainingLoader(
        split,
        build_preprocessing(cfg),
        share,
        _augmentation(cfg),
        mixing,
        drop_schedule(cfg),
        architecture(cfg).depth,
        global_batch,
        cfg.SEED,
    )


def _augmentation(cfg: CfgNode) -> Augmentation:
    aug = cfg.AUG
    return Augmentation(
        aug.CROP_SCALE,
        aug.CROP_RATIO,
        aug.SHIFT,
        aug.HFLIP,
        aug.AUTO_AUGMENT,
        aug.COLOR_JITTER,
        aug.REPROB,
        aug.REMODE,
        aug.RECOUNT,
        cfg.DATA.REDUCED_DECODE,
    )
