"""Turns the config's DATA keys into a data path and the spec by which it is read."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping

from yacs.config import CfgNode

from swin.config import origin_of
from swin.config.load import COMMAND_LINE
from swin.data.sources.discover import DataFolder
from swin.data.sources.masks import MaskFolder
from swin.data.spec import DataSpec, MaskSpec
from swin.data.split import Split
from swin.data.target_kind import TargetKind
from swin.errors import InputError
from swin.resolve.migrations.data import stored_conventions, stored_encoding

PATH = "DATA.DATA_PATH"
_SPEC_KEYS = (
    *("TRAIN", "VAL", "IMAGE_DIRS", "IMAGE_COLUMN", "LABEL_SEPARATOR", "VAL_VALUE", "ENCODING"),
    *("LABEL_COLUMNS", "BLANK_LABEL", "UNCERTAIN_LABEL", "SPLIT_COLUMN", "GROUP_COLUMN"),
)


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def data_path(cfg: CfgNode) -> Path | None:
    """Return the data path, or None for a built-in set that needs none."""
    typed = cfg.DATA.DATA_PATH
    if typed.strip():
        if not os.path.exists(absolute(typed)):
            raise InputError(f"The data path {typed} does not exist. Give a folder of images.")
        return absolute(typed)
    if cfg.DATA.DATASET.startswith("imagenet") or origin_of(cfg, PATH) == COMMAND_LINE:
        raise InputError(f"The data path ({PATH}) is empty. Pass --data-path with your images.")
    return None


def trained_on(checkpoint: Mapping[str, Any] | None, path: Path | None) -> bool:
    """Return whether `path` is the data path with which the checkpoint was trained."""
    before = (checkpoint or {}).get("config", {}).get("DATA", {}).get("DATA_PATH")
    return bool(path and before and path.resolve() == Path(before).resolve())


def training_spec(cfg: CfgNode, targets: TargetKind, stored: Mapping[str, Any] | None) -> DataSpec:
    """Return the spec for a new run, or for the stored one, whose data may have moved."""
    keys = {key.lower(): cfg.DATA[key] for key in _SPEC_KEYS}
    separator = keys["label_separator"]
    keys["label_separator"] = {"space": " ", "tab": "\t"}.get(separator, separator)
    if keys["val_value"] and not keys["split_column"]:
        raise InputError("DATA.VAL_VALUE is set, so DATA.SPLIT_COLUMN must name its column.")
    for key in ("BLANK_LABEL", "UNCERTAIN_LABEL"):
        if cfg.DATA[key] and targets in (TargetKind.CLASS, TargetKind.NUMBERS):
            raise InputError(f"DATA.{key} is for tags. Set MODEL.TASK multilabel, or leave it out.")
    optional = targets == TargetKind.OPTIONAL_CLASS
    spec = DataSpec(TargetKind.CLASS if optional else TargetKind(targets), optional, **keys)
    if targets == TargetKind.MASK:
        spec = replace(spec, masks=_mask_spec(cfg))
    elif targets != TargetKind.NONE and any(cfg.DATA.SEG.values()):
        raise InputError("DATA.SEG.* is for masks. Set MODEL.TASK segmentation, or leave it out.")
    if not stored:
        return spec
    return replace(
        spec,
        known_classes=frozenset(stored.get("classes") or ()),
        conventions=stored_conventions(stored),
        encoding=spec.encoding or stored_encoding(stored),
    )


def _mask_spec(cfg: CfgNode) -> MaskSpec:
    keys = cfg.DATA.SEG
    rotates = cfg.DATA.EXIF_ROTATE if origin_of(cfg, "DATA.EXIF_ROTATE") else None
    return MaskSpec(
        keys.MASKS, keys.CLASSES, keys.IGNORE, keys.REDUCE_ZERO_LABEL, rotates, cfg.DATA.MAX_PIXELS
    )


def folder_of(path: Path, spec: DataSpec, prefer_zip: bool = False) -> DataFolder:
    """Return the reader of a data path for the spec's kind of target."""
    return (MaskFolder if spec.targets is TargetKind.MASK else DataFolder)(path, prefer_zip, spec)


def evaluation_spec(
    cfg: CfgNode, targets: TargetKind, checkpoint: Mapping[str, Any] | None, path: Path | None
) -> DataSpec:
    """Return the spec for scoring. On other data, a stored column that is absent is ignored."""
    spec = training_spec(cfg, targets, checkpoint)
    if not checkpoint or trained_on(checkpoint, path):
        return spec
    before = checkpoint.get("config", {}).get("DATA", {})
    same = frozenset(key.lower() for key in _SPEC_KEYS if cfg.DATA[key] == before.get(key))
    masks = replace(spec.masks, inherited=before.get("SEG") == cfg.DATA.SEG)
    return replace(spec, inherited=same, conventions=DataSpec.conventions, masks=masks)


def with_legend_of(train: Split, spec: DataSpec) -> DataSpec:
    """Return the spec by which other data's masks mean what the training split's do."""
    if train.masks is None:
        return spec
    legend = train.masks.legend
    masks = replace(spec.masks, classes=legend.classes, ignore=legend.ignore, inherited=True)
    return replace(spec, masks=masks)


def for_other_data(spec: DataSpec) -> DataSpec:
    """Return the training spec as it applies to validation data at a path of its own."""
    return replace(spec, train="", val="", inherited=frozenset(map(str.lower, _SPEC_KEYS)))


def prediction_spec(cfg: CfgNode) -> DataSpec:
    """Return the spec for a table of images to predict, where a stored key may not apply."""
    untyped = [key for key in _SPEC_KEYS if origin_of(cfg, f"DATA.{key}") != COMMAND_LINE]
    spec = training_spec(cfg, TargetKind.NONE, None)
    return replace(spec, inherited=frozenset(map(str.lower, untyped)))
