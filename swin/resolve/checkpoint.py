"""Resolves a checkpoint, or another library's weights, into a config to evaluate or export with."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, replace
from typing import Any, Mapping

from yacs.config import CfgNode

from swin.builders import models
from swin.builders.objectives import inference_objective, training_target_kind
from swin.builders.pixels import build_preprocessing
from swin.builders.setup import Setup
from swin.config import flatten, from_sources, load_config, origin_of, stored_source, with_overrides
from swin.config.defaults import KEYS
from swin.config.load import Opts
from swin.config.read import architecture
from swin.data.split import Split
from swin.data.target_kind import TargetKind
from swin.engine.devices.base import Device
from swin.engine.devices.capabilities import FLOAT, Precision
from swin.engine.parallel.ranks import Ranks
from swin.errors import InputError, counted, some_of
from swin.formats import geometry, imagenet
from swin.formats.fitting import head_rows, load_exactly, resize_positions, without_task
from swin.formats.opened import Weights, open_weights
from swin.model import SwinTransformer
from swin.model.architecture import PER_PIXEL_KEYS
from swin.model.transformer import Origin
from swin.objectives import DEFAULT_TASK
from swin.objectives.base import Objective
from swin.resolve import own_model
from swin.resolve.layout import configured_precision
from swin.resolve.pretrained import (
    architecture_of,
    load_pretrained,
    pretrained_windows,
    settings_of,
    with_weights_settings,
)
from swin.resolve.setup import allows, resolve

log = logging.getLogger(__name__)

# What a checkpoint's config says about the machine and the way that trained it.
OF_THAT_RUN = (
    *("MODEL.DEVICE", "MODEL.PRETRAINED", "MODEL.FREEZE_STAGES", "PRECISION", "AMP_ENABLE"),
    *("DATA.NUM_WORKERS", "TRAIN.COMPILE", "TRAIN.DETERMINISTIC", "TRAIN.DISTILL.", "TRAIN.PROBE"),
    "TRAIN.SHARD_SIZE",
)


@dataclass(frozen=True)
class LoadedCheckpoint:
    """Weights in memory, with the config that describes their model."""

    cfg: CfgNode
    weights: Weights
    module: SwinTransformer | None = None  # the user's own, which `model` changes in place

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
        model = models.build_model(self.cfg, device) if self.module is None else self.module
        load_exactly(model, self.weights.state, self.weights.name)
        model.arch = replace(model.arch, num_classes=self.cfg.MODEL.NUM_CLASSES)
        return self.described(model, self.class_names(), self.weights.objective).eval()

    def objective(self, can_chunk: bool = False) -> Objective:
        objective = inference_objective(self.cfg, self.class_names(), can_chunk)
        objective.load(self.weights.objective)
        return objective

    def standalone_model(self) -> SwinTransformer:
        """Return the model with a head whose outputs are in the user's units."""
        model = self.model()
        objective = self.objective()
        objective.fold_into(model.head)
        model.origin = model.origin._replace(objective=objective.state())
        return model

    def with_fresh_head(self, classes: int, device: str = "cpu") -> SwinTransformer:
        if self.module is not None:
            self.model().reset_classifier(classes)
            return self.module
        changes = {key: KEYS[key].default for key in KEYS if key.startswith(PER_PIXEL_KEYS)}
        changes.update({"MODEL.NUM_CLASSES": classes, "MODEL.TASK": DEFAULT_TASK})
        fresh = replace(self, cfg=with_overrides(self.cfg, changes, "num_classes"))
        model = models.build_model(fresh.cfg, device)
        head = {f"head.{name}": value for name, value in model.head.state_dict().items()}
        load_exactly(model, {**without_task(self.weights.state), **head}, self.weights.name)
        return fresh.described(model, [str(number) for number in range(classes)], {}).eval()

    def described(
        self, model: SwinTransformer, classes: list[str], objective: Mapping[str, Any]
    ) -> SwinTransformer:
        """Attach what travels with a model: its classes, preprocessing and origin."""
        model.classes = classes
        model.transform = build_preprocessing(self.cfg).transform
        # A user's model keeps the dropout that it was built with.
        built = {"MODEL.DROP_RATE": model.origin.settings.get("MODEL.DROP_RATE", 0.0)}
        model.origin = Origin({**flatten(self.cfg), **built}, self.weights.name, objective)
        return model

    def class_names(self) -> list[str]:
        """Return the stored names; else ImageNet's, for a head of its size; else numbers."""
        rows = self.weights.head_rows
        return self.weights.classes or imagenet.synsets(rows) or [str(n) for n in range(rows)]


def load_checkpoint(
    checkpoint: str | os.PathLike[str], given: Any = None, opts: Opts = (), model: Any = None
) -> LoadedCheckpoint:
    """Open the weights. `given` is the config for weights that bring none of their own."""
    if not isinstance(checkpoint, (str, os.PathLike)):
        found = type(checkpoint).__name__
        raise InputError(f"`checkpoint` is a {found}; it must be a path or a hub name.")
    cfg = None if given is None else load_config(given, opts)
    module = None if model is None else own_model.unwrapped(model)
    return from_weights(open_weights(os.fspath(checkpoint)), cfg, opts, module)


def from_weights(
    weights: Weights, given: CfgNode | None, opts: Opts, module: SwinTransformer | None
) -> LoadedCheckpoint:
    """Return the weights with their config, for a stock model or for the user's `module`."""
    if module is None and weights.own_model:
        raise own_model.needs_model(weights.name, weights.own_model)
    loaded = _with_config(weights, given, opts)
    if module is not None:
        own_model.check_fits(module, weights, loaded.cfg)
    return replace(loaded, module=module)


def _with_config(weights: Weights, cfg: CfgNode | None, opts: Opts) -> LoadedCheckpoint:
    name = weights.name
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
    if weights.task:
        cfg = with_overrides(cfg, {"MODEL.TASK": weights.task}, name, underneath=True)
    cfg = _with_its_head(with_weights_settings(cfg, weights.settings, name), weights)
    for difference in geometry.differences(architecture(cfg), weights.layout):
        library = geometry.LIBRARIES[weights.layout]
        log.warning(f"Our logits for {name} differ from those of {library}: {difference}.")
    return _at_its_size(cfg, weights)


def _with_own_config(weights: Weights, opts: Opts = ()) -> LoadedCheckpoint:
    assert weights.checkpoint is not None
    stored = stored_source(weights.name, weights.checkpoint["config"], OF_THAT_RUN)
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


def random_model(cfg: CfgNode) -> SwinTransformer:
    """Return a model with random weights, numbered classes and the config's preprocessing."""
    model = models.build_model(cfg)
    model.classes = [str(number) for number in range(cfg.MODEL.NUM_CLASSES)]
    model.transform = build_preprocessing(cfg).transform
    return model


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
    if not (keeps_head and model.arch.has_linear_head):
        return loaded.described(model, classes, {})
    objective = (_with_own_config(weights) if weights.checkpoint else loaded).objective()
    objective.fold_into(model.head)
    return loaded.described(model, loaded.class_names(), objective.state())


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
        loaded = replace(loaded, cfg=cfg, weights=weights)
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
    if cfg.TRAIN.SHARD_SIZE:
        log.info("TRAIN.SHARD_SIZE is for training; here each rank runs the whole model.")
        cfg = with_overrides(cfg, {"TRAIN.SHARD_SIZE": 0}, "this command")
    setup = resolve(cfg, device, ranks, split=split, training=False)
    if loaded.module is not None:
        own_model.check_runs(loaded.module, setup)
    return setup
