"""Resolves a checkpoint, or another library's weights, into a config to evaluate or export with."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, replace
from typing import Any

from yacs.config import CfgNode

from swin.builders import models
from swin.builders.objectives import inference_objective, training_target_kind
from swin.builders.pixels import build_preprocessing
from swin.builders.setup import Setup
from swin.config import from_sources, load_config, origin_of, stored_source, with_overrides
from swin.config.defaults import KEYS
from swin.config.load import Opts
from swin.config.read import architecture
from swin.data.split import Split
from swin.data.target_kind import TargetKind
from swin.devices.base import Device
from swin.devices.capabilities import FLOAT, Precision
from swin.errors import InputError, counted, some_of
from swin.model import SwinTransformer
from swin.objectives import DEFAULT_TASK
from swin.objectives.base import Objective
from swin.parallel.ranks import Ranks
from swin.resolve.layout import configured_precision
from swin.resolve.pretrained import (
    architecture_of,
    load_pretrained,
    pretrained_windows,
    settings_of,
    with_weights_settings,
)
from swin.resolve.setup import allows, resolve
from swin.weights import geometry, imagenet
from swin.weights.fitting import head_rows, load_exactly, resize_positions, without_task
from swin.weights.opened import Weights, open_weights

log = logging.getLogger(__name__)

# What a checkpoint's config says about the machine and the way that trained it.
_OF_THAT_RUN = (
    *("MODEL.DEVICE", "MODEL.PRETRAINED", "MODEL.FREEZE_STAGES", "PRECISION", "AMP_ENABLE"),
    *("DATA.NUM_WORKERS", "TRAIN.COMPILE", "TRAIN.DETERMINISTIC", "TRAIN.DISTILL.", "TRAIN.PROBE"),
)


@dataclass(frozen=True)
class LoadedCheckpoint:
    """Weights in memory, with the config that describes their model."""

    cfg: CfgNode
    weights: Weights

    @property
    def inputs(self) -> list[str]:
        """The names of the weights and the config files, which no output may replace."""
        return [self.weights.name, *{origin_of(self.cfg, key) or "" for key in KEYS}]

    @property
    def training_targets(self) -> TargetKind:
        """The kind of target that the run which wrote these weights asked of its data."""
        checkpoint = self.weights.checkpoint
        stored = checkpoint and from_sources([stored_source("", checkpoint["config"])])
        return training_target_kind(stored or self.cfg)

    def model(self, device: str = "cpu") -> SwinTransformer:
        model = models.build_model(self.cfg, device)
        load_exactly(model, self.weights.state, self.weights.name)
        return self.described(model, self.class_names()).eval()

    def objective(self, can_chunk: bool = False) -> Objective:
        objective = inference_objective(self.cfg, self.class_names(), can_chunk)
        objective.load(self.weights.objective)
        return objective

    def standalone_model(self) -> SwinTransformer:
        """Return the model with a head whose outputs are in the user's units."""
        model = self.model()
        self.objective().fold_into(model.head)
        return model

    def with_fresh_head(self, classes: int, device: str = "cpu") -> SwinTransformer:
        changes = {"MODEL.NUM_CLASSES": classes, "MODEL.TASK": DEFAULT_TASK}
        model = models.build_model(with_overrides(self.cfg, changes, "num_classes"), device)
        head = {f"head.{name}": value for name, value in model.head.state_dict().items()}
        load_exactly(model, {**without_task(self.weights.state), **head}, self.weights.name)
        return self.described(model, [str(number) for number in range(classes)]).eval()

    def described(self, model: SwinTransformer, classes: list[str]) -> SwinTransformer:
        model.classes = classes
        model.transform = build_preprocessing(self.cfg).transform
        return model

    def class_names(self) -> list[str]:
        """Return the stored names; else ImageNet's, for a head of its size; else numbers."""
        rows = self.weights.head_rows
        return self.weights.classes or imagenet.synsets(rows) or [str(n) for n in range(rows)]


def load_checkpoint(
    checkpoint: str | os.PathLike[str], given: Any = None, opts: Opts = ()
) -> LoadedCheckpoint:
    """Open the weights. `given` is the config for weights that bring none of their own."""
    if not isinstance(checkpoint, (str, os.PathLike)):
        found = type(checkpoint).__name__
        raise InputError(f"`checkpoint` is a {found}; it must be a path or a hub name.")
    name = os.fspath(checkpoint)
    cfg = None if given is None else load_config(given, opts)
    weights = open_weights(name)
    if weights.checkpoint:
        if cfg is not None:
            log.warning(f"{name} brings its own config, so the given one is unused; use --opts.")
        return _with_own_config(weights, opts)

    if cfg is None:
        cfg = from_sources([], opts)
        if "DATA.IMG_SIZE" not in weights.settings and not origin_of(cfg, "DATA.IMG_SIZE"):
            raise InputError(
                f"{name} holds bare weights ({weights.layout} layout) that do not say their image "
                "size. Pass their config with --cfg, such as --cfg swin_t."
            )
    cfg = _with_its_head(with_weights_settings(cfg, weights.settings, name), weights)
    if weights.task:
        cfg = with_overrides(cfg, {"MODEL.TASK": weights.task}, name, underneath=True)
    for difference in geometry.differences(architecture(cfg), weights.layout):
        library = geometry.LIBRARIES[weights.layout]
        log.warning(f"Our logits for {name} differ from those of {library}: {difference}.")
    return _at_its_size(cfg, weights)


def _with_own_config(weights: Weights, opts: Opts = ()) -> LoadedCheckpoint:
    assert weights.checkpoint is not None
    stored = stored_source(weights.name, weights.checkpoint["config"], _OF_THAT_RUN)
    values = dict(stored.values)
    if values.get("MODEL.KERNELS") == "triton":
        del values["MODEL.KERNELS"]
    return _at_its_size(from_sources([stored._replace(values=values)], opts), weights)


def _at_its_size(cfg: CfgNode, weights: Weights) -> LoadedCheckpoint:
    """Fit the weights to the config's image and window sizes, as fine-tuning does."""
    source = architecture_of(settings_of(weights), weights.name)
    if source is None:  # then a table of another size means a wrong config
        return LoadedCheckpoint(cfg, weights)
    for key, sides in pretrained_windows(cfg, source).items():
        if origin_of(cfg, key) == weights.name:
            cfg = with_overrides(cfg, {key: sides}, weights.name)
    state = dict(weights.state)
    if resized := resize_positions(state, architecture(cfg), source):
        log.info(f"Resized {counted(len(resized), 'position table')} of {weights.name}.")
    return LoadedCheckpoint(cfg, replace(weights, state=state))


def pretrained_model(cfg: CfgNode) -> SwinTransformer:
    """Return the model that a run starts from. Its head stays unless the config resizes it."""
    if not cfg.MODEL.PRETRAINED:
        raise InputError(
            "pretrained is True, but MODEL.PRETRAINED is empty. Name the weights there."
        )
    weights = open_weights(cfg.MODEL.PRETRAINED)
    cfg = _with_its_head(with_weights_settings(cfg, settings_of(weights), weights.name), weights)
    loaded = LoadedCheckpoint(cfg, weights)
    model = models.build_model(cfg)
    classes = [str(number) for number in range(cfg.MODEL.NUM_CLASSES)]
    keeps_head = len(classes) == weights.head_rows
    # Rows are matched by name, and a head's own names may repeat or be absent.
    load_pretrained(model, classes, replace(weights, classes=classes if keeps_head else []))
    if keeps_head and weights.checkpoint and model.arch.has_linear_head:
        _with_own_config(weights).objective().fold_into(model.head)
    return loaded.described(model, loaded.class_names() if keeps_head else classes)


def _with_its_head(cfg: CfgNode, weights: Weights) -> CfgNode:
    rows = {"MODEL.NUM_CLASSES": weights.head_rows} if weights.head_rows else {}
    return with_overrides(cfg, rows, weights.name, underneath=True)


def matched(loaded: LoadedCheckpoint, split: Split) -> tuple[LoadedCheckpoint, Split]:
    """Bring the model's classes and the data's into one order."""
    weights = loaded.weights
    is_imagenet = any(map(imagenet.is_synset, split.classes))
    usual = imagenet.synsets(weights.head_rows) if is_imagenet else None
    if weights.classes is None and usual is None:
        if len(split.classes) != weights.head_rows and not split.numbered:
            raise InputError(
                f"{weights.name} has {weights.head_rows:,} classes and no names for them, so the "
                f"data needs as many; {split.source} has {len(split.classes):,}."
            )
        if len(split.classes) == weights.head_rows:
            log.warning(
                f"{weights.name} names no classes; taking {some_of(split.classes, 3)} in order. "
                "If it was trained in another order, the score is wrong."
            )
            return loaded, split
    has_21k_head = usual and len(usual) == imagenet.CLASSES_21K and weights.classes in (None, usual)
    thousand = imagenet.synsets(imagenet.CLASSES_1K) if has_21k_head else None
    if thousand and set(split.classes) <= set(thousand):
        log.info("The data's classes are ImageNet-1k's, so the head keeps those 1,000 rows.")
        rows = list(head_rows(weights, thousand).values())
        head = {key: weights.state[key][rows] for key in ("head.weight", "head.bias")}
        weights = replace(weights, state={**weights.state, **head}, classes=thousand)
        cfg = with_overrides(loaded.cfg, {"MODEL.NUM_CLASSES": len(thousand)}, split.source)
        loaded = LoadedCheckpoint(cfg, weights)
    return loaded, split.matched_to(loaded.class_names(), weights.name)


def inference_setup(
    loaded: LoadedCheckpoint, device: Device, ranks: Ranks, split: Split | None
) -> Setup:
    """Resolve for inference. On training's kind of device, keep its precision and so its scores."""
    cfg = loaded.cfg
    checkpoint = loaded.weights.checkpoint
    if not configured_precision(cfg):
        precision = FLOAT
        if checkpoint and checkpoint["config"]["MODEL"]["DEVICE"] == device.name:
            stored = Precision(*checkpoint["config"]["PRECISION"])
            precision = stored if allows(cfg, stored) and not device.lacks(stored) else FLOAT
        cfg = with_overrides(cfg, {"PRECISION": list(precision)}, loaded.weights.name)
    return resolve(cfg, device, ranks, split=split, training=False)
