"""Resolves a checkpoint, or another library's weights, into a config to evaluate or export with."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Mapping

from swin.config import Config, Layer, Level, Opts, flatten, load, merge, needs, stored_values
from swin.config.keys import DEFAULTS, Scope, keys_in
from swin.config.layers import opts_layer
from swin.data import imagenet
from swin.data.spec import TargetKind
from swin.data.split import Split
from swin.engine.devices.base import FLOAT, Device, Precision
from swin.engine.parallel.ranks import Ranks
from swin.errors import InputError, counted, some_of
from swin.formats import FORMATS, Weights, differences, open_weights
from swin.formats.fitting import head_rows, load_exactly, resize_positions, without_task
from swin.formats.onnx import Graph
from swin.model import SwinTransformer
from swin.model.transformer import Origin
from swin.objectives import DEFAULT_TASK
from swin.objectives.base import Objective
from swin.run import build
from swin.run.resolve import user_model
from swin.run.resolve.pretrained import (
    architecture_of,
    load_pretrained,
    settings_of,
    with_pretrained_windows,
    with_weights_settings,
)
from swin.run.resolve.setup import Setup, can_run, resolve_setup

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedCheckpoint:
    """Weights in memory, with the config that describes their model."""

    cfg: Config
    weights: Weights
    module: SwinTransformer | None = None  # the user's model, into which `model` loads the weights

    @property
    def inputs(self) -> list[str]:
        """The paths of the weights and config files, which output files must not overwrite."""
        return [self.weights.name, *(layer.name for layer in self.cfg.layers)]

    @property
    def training_targets(self) -> TargetKind:
        """The kind of label (class, tags, mask, ...) with which this checkpoint was trained."""
        checkpoint = self.weights.checkpoint
        if not checkpoint:
            return self.cfg.target_kind
        return merge([Layer.parse("", Level.STORED, stored_values(checkpoint))]).target_kind

    def check_has_tensors(self) -> None:
        if self.weights.graph:
            raise InputError(
                f"{self.weights.name} gives only predictions. For embeddings, heat maps or a list "
                "of wrong labels, give the checkpoint that it came from."
            )

    def model(self, device: str = "cpu") -> SwinTransformer:
        self.check_has_tensors()
        model = build.build_model(self.cfg, device) if self.module is None else self.module
        load_exactly(model, self.weights.state, self.weights.name)
        model.arch = replace(model.arch, num_classes=self.cfg.model.num_classes)
        return self.described(model, self.class_names(), self.weights.objective).eval()

    def objective(self, can_chunk: bool = False) -> Objective:
        objective = build.inference_objective(self.cfg, self.class_names(), can_chunk)
        objective.load(self.weights.objective)
        return objective

    def standalone_model(self) -> SwinTransformer:
        """Return the model with any calibration or target scaling folded into its head."""
        model = self.model()
        objective = self.objective()
        objective.fold_into(model.head)
        model.origin = model.origin._replace(objective=objective.state())
        return model

    def with_fresh_head(self, classes: int, device: str = "cpu") -> SwinTransformer:
        self.check_has_tensors()
        if self.module is not None:
            self.model().reset_classifier(classes)
            return self.module
        changes = {key: DEFAULTS[key] for key in keys_in(Scope.DENSE)}
        changes.update({"MODEL.NUM_CLASSES": classes, "MODEL.TASK": DEFAULT_TASK})
        fresh = replace(self, cfg=self.cfg.with_values(changes, "num_classes"))
        model = build.build_model(fresh.cfg, device)
        head = {f"head.{name}": value for name, value in model.head.state_dict().items()}
        load_exactly(model, {**without_task(self.weights.state), **head}, self.weights.name)
        return fresh.described(model, build.numbered_classes(classes), {}).eval()

    def described(
        self, model: SwinTransformer, classes: list[str], objective: Mapping[str, Any]
    ) -> SwinTransformer:
        """Set the model's `classes`, `transform` and `origin` attributes, and return the model.

        `objective` is the task's fitted state, such as a calibration temperature.
        """
        model.classes = classes
        model.transform = self.cfg.preprocessing.transform
        # A user's model keeps the dropout that it was built with.
        built = {"MODEL.DROP_RATE": model.origin.settings.get("MODEL.DROP_RATE", 0.0)}
        model.origin = Origin({**self.cfg.values, **built}, self.weights.name, objective)
        return model

    def class_names(self) -> list[str]:
        """Return the stored class names, else ImageNet's if the head size fits, else "0", "1"..."""
        rows = self.weights.head_rows
        return self.weights.classes or imagenet.synsets(rows) or build.numbered_classes(rows)


def load_checkpoint(
    checkpoint: str | os.PathLike[str], given: Any = None, opts: Opts = (), model: Any = None
) -> LoadedCheckpoint:
    """Load the weights at a path or hub name, and return them with their config.

    `given` is the config for weights that store none, `opts` overrides config settings, and `model`
    is a user's modified Swin that is to receive the weights.
    """
    if not isinstance(checkpoint, (str, os.PathLike)):
        kind = type(checkpoint).__name__
        raise InputError(f"`checkpoint` is a {kind}; it must be a path or a hub name.")
    cfg = None if given is None else load(given, opts)
    module = None if model is None else user_model.unwrapped(model)
    return from_weights(open_weights(os.fspath(checkpoint)), cfg, opts, module)


def load_graph(name: str, opts: Opts) -> LoadedCheckpoint:
    """Open an ONNX export, which runs on the CPU and takes its config from its metadata."""
    try:
        graph = Graph(Path(name).expanduser().read_bytes(), name)
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from None
    fitted = {key: graph.metadata[key] for key in ("thresholds",) if key in graph.metadata}
    weights = Weights(name, {}, "onnx", {}, graph.classes, objective=fitted, graph=graph)
    cfg = merge([Layer.parse(name, Level.WEIGHTS, graph.settings), opts_layer(opts)])
    fixed = keys_in(Scope.SHAPE | Scope.COLOURS | Scope.FRAMING)
    if cfg.model.device not in ("auto", "cpu") or any(map(cfg.is_argument, fixed)):
        raise InputError(
            f"{name} runs on the CPU, with its own model and preprocessing. Leave their keys out."
        )
    here = {"MODEL.DEVICE": "cpu", "PRECISION": "float", "DATA.NUM_WORKERS": 0}
    return LoadedCheckpoint(cfg.with_values(here), weights)


def from_weights(
    weights: Weights, given: Config | None, opts: Opts, module: SwinTransformer | None
) -> LoadedCheckpoint:
    """Work out the config for weights that are already open, and return the two together.

    `given` is the config for weights that store none, `opts` overrides config settings, and
    `module` is a user's modified Swin that is to receive the weights.
    """
    if module is None and weights.own_model:
        raise InputError(
            f"{weights.name} holds {user_model.described(weights.own_model)}, so it needs "
            "`model=`. In Python, make the same model and pass it to swin.evaluate, "
            "load_predictor, load_model, export or train."
        )
    if weights.checkpoint and given is not None:
        raise InputError(
            f"{weights.name} is a swin checkpoint, which holds its config. Leave out --cfg "
            "(`cfg`), and change single keys with --opts."
        )
    if weights.checkpoint:
        cfg = _stored_config(weights.name, weights.checkpoint, opts)
    else:
        cfg = _published_config(weights, given, opts)
    cfg, weights = _resized(cfg, weights)
    if module is not None:
        user_model.check_fits(module, weights, cfg)
    return LoadedCheckpoint(cfg, weights, module)


def _stored_config(name: str, checkpoint: Mapping[str, Any], opts: Opts = ()) -> Config:
    """Return a swin checkpoint's config, with `opts` applied and run-specific settings dropped."""
    values = flatten(checkpoint["config"])
    for key in keys_in(Scope.ONE_RUN):
        values.pop(key, None)
    if values.get("MODEL.KERNELS") == "triton":  # which only a GPU can run
        del values["MODEL.KERNELS"]
    return merge([Layer.parse(name, Level.STORED, values), opts_layer(opts)])


def _published_config(weights: Weights, given: Config | None, opts: Opts) -> Config:
    """Return the config for another library's weights, from their files, `given` and `opts`.

    `given` is the user's config, if there is one.
    """
    name = weights.name
    cfg = given or merge([opts_layer(opts)])
    if not (given or "DATA.IMG_SIZE" in weights.settings or cfg.origin("DATA.IMG_SIZE")):
        raise InputError(
            f"{name} holds bare weights ({weights.layout} layout) that do not say their image "
            "size. Pass their config, such as --cfg swin_t, or set DATA.IMG_SIZE in --opts."
        )
    if weights.task:
        cfg = cfg.with_layers(Layer(name, Level.WEIGHTS, {"MODEL.TASK": weights.task}))
    cfg = with_weights_settings(cfg, weights.settings, name, _head_layer(weights))
    for difference in differences(cfg.arch, weights.layout):
        library = FORMATS[weights.layout].library
        log.warning(f"Our logits for {name} differ from those of {library}: {difference}.")
    return cfg


def _resized(cfg: Config, weights: Weights) -> tuple[Config, Weights]:
    """Resize the weights' position tables to the config's image and attention window sizes.

    Return the config, with any PRETRAINED_WINDOW_SIZES set, and the resized weights.
    """
    source = architecture_of(settings_of(weights), weights.name)
    if source is None:  # then a table of another size means a wrong config
        return cfg, weights
    cfg = with_pretrained_windows(cfg, source, weights.name)
    state = dict(weights.state)
    if resized := resize_positions(state, cfg.arch, source):
        log.info(f"Resized {counted(len(resized), 'position table')} of {weights.name}.")
    return cfg, replace(weights, state=state)


def random_model(cfg: Config) -> SwinTransformer:
    """Return a model with random weights, numbered classes and the config's preprocessing."""
    model = build.build_model(cfg)
    model.classes = build.numbered_classes(cfg.model.num_classes)
    model.transform = cfg.preprocessing.transform
    return model


def pretrained_model(cfg: Config) -> SwinTransformer:
    """Build a model with the MODEL.PRETRAINED weights, keeping their head if its size fits."""
    if not cfg.model.pretrained:
        raise InputError(
            "pretrained is True, but MODEL.PRETRAINED is empty. Name the weights there."
        )
    weights = open_weights(cfg.model.pretrained)
    cfg = with_weights_settings(cfg, settings_of(weights), weights.name, _head_layer(weights))
    loaded = LoadedCheckpoint(cfg, weights)
    model = build.build_model(cfg)
    classes = build.numbered_classes(cfg.model.num_classes)
    keeps_head = len(classes) == weights.head_rows
    # Rows are matched by name, and a head's own names may repeat or be absent.
    load_pretrained(model, classes, replace(weights, classes=classes if keeps_head else []))
    if not (keeps_head and model.arch.has_linear_head):
        return loaded.described(model, classes, {})
    trained = _stored_config(weights.name, weights.checkpoint) if weights.checkpoint else cfg
    objective = LoadedCheckpoint(trained, weights).objective()
    objective.fold_into(model.head)
    return loaded.described(model, loaded.class_names(), objective.state())


def _head_layer(weights: Weights) -> Layer:
    rows = {"MODEL.NUM_CLASSES": weights.head_rows} if weights.head_rows else {}
    return Layer.parse(weights.name, Level.WEIGHTS, rows)


def matched(loaded: LoadedCheckpoint, split: Split) -> tuple[LoadedCheckpoint, Split]:
    """Match the data's classes to the model's by name. Return the checkpoint and relabelled data.

    For ImageNet-1k data, an ImageNet-21k head is cut down to those 1,000 classes.
    """
    weights = loaded.weights
    is_imagenet = any(map(imagenet.is_synset, split.classes))
    usual = imagenet.synsets(weights.head_rows) if is_imagenet else None
    if weights.classes is None and usual is None:
        count = len(split.classes)
        if count != weights.head_rows and not split.numbered:
            raise InputError(
                f"{weights.name} has {weights.head_rows:,} classes and no names for them, so the "
                f"data needs as many; {split.source} has {count:,}."
            )
        if not (split.numbered or count < 2 or split.classes == loaded.class_names()):
            raise InputError(
                f"{weights.name} names no classes, so {some_of(split.classes, 3)} cannot be "
                "matched to its outputs. List the names in the order that it was trained with, "
                f"and evaluate the new file: swin.save(swin.load_model({weights.name!r}, cfg), "
                "'named.pth', classes=[...])"
            )
        if count == weights.head_rows:
            return loaded, split
    has_21k_head = usual and len(usual) == imagenet.CLASSES_21K and weights.classes in (None, usual)
    thousand = imagenet.synsets(imagenet.CLASSES_1K) if has_21k_head else None
    if thousand and set(split.classes) <= set(thousand):
        log.info("The data's classes are ImageNet-1k's, so the head keeps those 1,000 rows.")
        rows = list(head_rows(weights, thousand).values())
        head = {key: weights.state[key][rows] for key in ("head.weight", "head.bias")}
        weights = replace(weights, state={**weights.state, **head}, classes=thousand)
        cfg = loaded.cfg.with_values({"MODEL.NUM_CLASSES": len(thousand)}, split.source)
        loaded = replace(loaded, cfg=cfg, weights=weights)
    return loaded, split.matched_to(loaded.class_names(), weights.name)


def inference_setup(
    loaded: LoadedCheckpoint, device: Device, ranks: Ranks, split: Split | None
) -> Setup:
    """Return the `Setup` (parallel layout, precision, loader workers) for inference.

    The precision defaults to training's on the same device type, and otherwise to float32.
    """
    cfg = loaded.cfg
    checkpoint = loaded.weights.checkpoint
    if not cfg.fixed_precision:
        precision = FLOAT
        if checkpoint and checkpoint["config"]["MODEL"]["DEVICE"] == device.name:
            stored = Precision(*checkpoint["config"]["PRECISION"])
            precision = stored if can_run(cfg, device, stored) else FLOAT
        cfg = cfg.with_values({"PRECISION": list(precision)}, loaded.weights.name)
    if cfg.train.shard_size:
        log.info("TRAIN.SHARD_SIZE is for training; here each rank runs the whole model.")
        cfg = cfg.with_values({"TRAIN.SHARD_SIZE": 0}, "this command")
    features = [] if loaded.module is None else [needs.USER_MODEL]
    setup = resolve_setup(cfg, device, ranks, split=split, features=features, training=False)
    if loaded.module is not None:
        user_model.check_runs(loaded.module, setup)
    return setup
