"""Turns the config's DATA settings into a data path and a `DataSpec` of reading options."""

from __future__ import annotations

import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Mapping

from swin.config import Config, Level, stored_values
from swin.config.keys import KEYS
from swin.data.spec import DataSpec, MaskSpec, TargetKind
from swin.data.split import Split
from swin.errors import InputError

PATH = "DATA.DATA_PATH"
# The fields of a DataSpec that are DATA keys of the same name.
_SPEC_KEYS = [each.name for each in fields(DataSpec) if f"DATA.{each.name.upper()}" in KEYS]


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def data_path(cfg: Config) -> Path | None:
    """Return DATA.DATA_PATH as an absolute path, or None for a built-in data set without one."""
    typed = cfg.data.data_path
    if typed.strip():
        if not os.path.exists(absolute(typed)):
            raise InputError(f"The data path {typed} does not exist. Give a folder of images.")
        return absolute(typed)
    if cfg.data.dataset.startswith("imagenet") or cfg.is_argument(PATH):
        raise InputError(f"The data path ({PATH}) is empty. Pass --data-path with your images.")
    return None


def trained_on(checkpoint: Mapping[str, Any] | None, path: Path | None) -> bool:
    """Return whether `path` is the data path with which the checkpoint was trained."""
    before = (checkpoint or {}).get("config", {}).get("DATA", {}).get("DATA_PATH")
    return bool(path and before and path.resolve() == Path(before).resolve())


def training_spec(cfg: Config, targets: TargetKind, stored: Mapping[str, Any] | None) -> DataSpec:
    """Return the options for reading the training data, with labels of the kind `targets`.

    `stored` is the checkpoint being resumed, if any, whose classes and reading rules are kept.
    """
    keys = {name: getattr(cfg.data, name) for name in _SPEC_KEYS}
    separator = keys["label_separator"]
    keys["label_separator"] = {"space": " ", "tab": "\t"}.get(separator, separator)
    if keys["val_value"] and not keys["split_column"]:
        raise InputError("DATA.VAL_VALUE is set, so DATA.SPLIT_COLUMN must name its column.")
    for key in ("BLANK_LABEL", "UNCERTAIN_LABEL"):
        if cfg.values[f"DATA.{key}"] and targets in (TargetKind.CLASS, TargetKind.NUMBERS):
            raise InputError(f"DATA.{key} is for tags. Set MODEL.TASK multilabel, or leave it out.")
    optional = targets == TargetKind.OPTIONAL_CLASS
    spec = DataSpec(TargetKind.CLASS if optional else TargetKind(targets), optional, **keys)
    if spec.targets.is_spatial:
        spec = replace(spec, masks=_mask_spec(cfg))
    elif spec.annotations and targets != TargetKind.NONE:
        raise InputError(f"MODEL.TASK {cfg.model.task} reads no DATA.ANNOTATIONS. Leave that out.")
    if targets not in (TargetKind.NONE, TargetKind.MASK) and any(vars(cfg.data.seg).values()):
        raise InputError(f"DATA.SEG.* is for masks, and MODEL.TASK {cfg.model.task} reads none.")
    if not stored:
        return spec
    # Other groups would hold out other images, so a resume need not repeat this key.
    group = spec.group_column or stored.get("config", {}).get("DATA", {}).get("GROUP_COLUMN", "")
    rules = stored.get("run", {}).get("spec", {}).get("rules", {})
    return replace(spec, known_classes=frozenset(stored["classes"]), group_column=group, **rules)


def stored_sources(
    cfg: Config, checkpoint: Mapping[str, Any] | None, path: Path
) -> Mapping[str, Any] | None:
    """Return the checkpoint's record of the files and folders that held each data split.

    Return None if there is no record, or if the data path or a setting for reading it has changed.
    """
    if not (checkpoint and trained_on(checkpoint, path)):
        return None
    before = stored_values(checkpoint)
    keys = ["DATA.ZIP_MODE", "DATA.SEG.MASKS", *(f"DATA.{name.upper()}" for name in _SPEC_KEYS)]
    is_changed = any(cfg.values[key] and cfg.values[key] != before[key] for key in keys)
    return None if is_changed else checkpoint.get("run", {}).get("spec", {}).get("sources")


def _mask_spec(cfg: Config) -> MaskSpec:
    keys = cfg.data.seg
    rotates = cfg.data.exif_rotate if cfg.level("DATA.EXIF_ROTATE") > Level.WEIGHTS else None
    return MaskSpec(
        keys.masks,
        keys.classes,
        keys.ignore,
        keys.reduce_zero_label,
        rotates,
        cfg.data.max_pixels,
        keys.run_order,
    )


def evaluation_spec(
    cfg: Config, targets: TargetKind, checkpoint: Mapping[str, Any] | None, path: Path | None
) -> DataSpec:
    """Return the options for reading the evaluation data at `path`, with `targets` as labels.

    On data other than the checkpoint's own, the table columns that its config names may be absent.
    """
    spec = training_spec(cfg, targets, checkpoint)
    if not checkpoint or trained_on(checkpoint, path):
        return spec
    before = stored_values(checkpoint)
    unchanged = {key for key, value in cfg.values.items() if value == before[key]}
    inherited = frozenset(name for name in _SPEC_KEYS if f"DATA.{name.upper()}" in unchanged)
    same_masks = all(key in unchanged for key in KEYS if key.startswith("DATA.SEG."))
    return replace(spec, inherited=inherited, masks=replace(spec.masks, inherited=same_masks))


def with_legend_of(train: Split, spec: DataSpec) -> DataSpec:
    """Return `spec` changed to read segmentation masks with the training set's label map."""
    if train.masks is None:
        return spec
    legend = train.masks.legend
    masks = replace(spec.masks, classes=legend.classes, ignore=legend.ignore, inherited=True)
    return replace(spec, masks=masks)


def for_other_data(spec: DataSpec) -> DataSpec:
    """Adapt the training data's reading options to validation data at a separate path."""
    return replace(spec, train="", val="", inherited=frozenset(_SPEC_KEYS))


def prediction_spec(cfg: Config) -> DataSpec:
    """Return the options for reading an unlabelled table of images to predict.

    Table columns that the config names may be absent, unless this command's arguments name them.
    """
    untyped = [name for name in _SPEC_KEYS if not cfg.is_argument(f"DATA.{name.upper()}")]
    spec = training_spec(cfg, TargetKind.NONE, None)
    return replace(spec, inherited=frozenset(untyped))
