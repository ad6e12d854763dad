"""A checkpoint, or anyone's weights -> a config, a model, and a backend that predicts with it."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, replace
from typing import Any

from yacs.config import CfgNode

from swin.backends.base import Backend
from swin.builders import models
from swin.builders.backends import backend_for
from swin.builders.objectives import inference_objective
from swin.builders.pixels import build_preprocessing
from swin.config import from_sources, load_config, origin_of, stored_source, with_overrides
from swin.config.defaults import KEYS
from swin.config.load import Opts
from swin.config.read import architecture
from swin.data.split import Split
from swin.devices.base import Device
from swin.devices.capabilities import FLOAT, Precision
from swin.errors import InputError, some_of
from swin.model import SwinTransformer
from swin.objectives.base import Objective
from swin.objectives.embedding import Embedding
from swin.parallel.ranks import Ranks
from swin.resolve.layout import configured_precision
from swin.resolve.setup import Setup, allows, resolve
from swin.weights import geometry, imagenet
from swin.weights.fitting import head_rows, load_exactly, without_task
from swin.weights.opened import Weights, open_weights

log = logging.getLogger(__name__)

# What a checkpoint's config says about the machine and the way that trained it.
_OF_THAT_RUN = (
    *("MODEL.DEVICE", "MODEL.PRETRAINED", "MODEL.FREEZE_STAGES", "PRECISION", "AMP_ENABLE"),
    *("DATA.NUM_WORKERS", "TRAIN.COMPILE", "TRAIN.DETERMINISTIC", "TRAIN.DISTILL.", "TRAIN.PROBE"),
)


@dataclass(frozen=True)
class LoadedCheckpoint:
    cfg: CfgNode
    weights: Weights

    @property
    def inputs(self) -> list[str]:
        """The names of the weights and the config files, which no output may replace."""
        return [self.weights.name, *{origin_of(self.cfg, key) or "" for key in KEYS}]

    def model(self, device: str = "cpu") -> SwinTransformer:
        model = models.build_model(self.cfg, device)
        load_exactly(model, self.weights.state, self.weights.name)
        return self.described(model, self.class_names()).eval()

    def objective(self, can_stream: bool = False) -> Objective:
        objective = inference_objective(self.cfg, self.class_names(), can_stream)
        objective.load(self.weights.objective)
        return objective

    def standalone_model(self) -> SwinTransformer:
        """One whose outputs need no objective to be read."""
        model = self.model()
        self.objective().fold_into(model.head)
        return model

    def with_fresh_head(self, classes: int, device: str = "cpu") -> SwinTransformer:
        changes = {"MODEL.NUM_CLASSES": classes, "MODEL.TASK": "classification"}
        model = models.build_model(with_overrides(self.cfg, changes, "num_classes"), device)
        head = {f"head.{name}": value for name, value in model.head.state_dict().items()}
        load_exactly(model, {**without_task(self.weights.state), **head}, self.weights.name)
        return self.described(model, [str(number) for number in range(classes)]).eval()

    def described(self, model: SwinTransformer, classes: list[str]) -> SwinTransformer:
        model.classes, model.transform = classes, build_preprocessing(self.cfg).transform
        return model

    def class_names(self) -> list[str]:
        """A nameless head of ImageNet's size is taken to be ImageNet's; others are numbered."""
        rows = self.weights.head_rows
        return self.weights.classes or imagenet.synsets(rows) or [str(n) for n in range(rows)]


def load_checkpoint(
    checkpoint: str | os.PathLike[str], given: Any = None, opts: Opts = ()
) -> LoadedCheckpoint:
    """`given` is a config, in any form that `load_config` takes."""
    name, cfg = os.fspath(checkpoint), None if given is None else load_config(given, opts)
    weights = open_weights(name)
    if weights.checkpoint:
        if cfg is not None:
            log.warning(f"{name} brings its own config, so the given one is unused; use --opts.")
        stored = stored_source(name, weights.checkpoint["config"], _OF_THAT_RUN)
        values = dict(stored.values)
        if values.get("MODEL.KERNELS") == "triton":
            del values["MODEL.KERNELS"]
        return LoadedCheckpoint(from_sources([stored._replace(values=values)], opts), weights)

    if cfg is None:
        cfg = from_sources([], opts)
        if "DATA.IMG_SIZE" not in weights.settings and not origin_of(cfg, "DATA.IMG_SIZE"):
            raise InputError(
                f"{name} holds bare weights ({weights.layout} layout) that do not say their image "
                "size. Pass their config with --cfg, such as --cfg swin_t."
            )
    cfg = _with_its_head(models.with_weights_settings(cfg, weights.settings, name), weights)
    if weights.task:
        cfg = with_overrides(cfg, {"MODEL.TASK": weights.task}, name, underneath=True)
    for difference in geometry.differences(architecture(cfg), weights.layout):
        library = geometry.LIBRARIES[weights.layout]
        log.warning(f"Our logits for {name} differ from those of {library}: {difference}.")
    return LoadedCheckpoint(cfg, weights)


def pretrained_model(cfg: CfgNode) -> SwinTransformer:
    """As a run would start. The head stays, unless the config asks for another size."""
    if not cfg.MODEL.PRETRAINED:
        raise InputError(
            "pretrained is True, but MODEL.PRETRAINED is empty. Name the weights there."
        )
    weights = open_weights(cfg.MODEL.PRETRAINED)
    cfg = _with_its_head(
        models.with_weights_settings(cfg, models.settings_of(weights), weights.name), weights
    )
    trained, model = LoadedCheckpoint(cfg, weights), models.build_model(cfg)
    classes = [str(number) for number in range(cfg.MODEL.NUM_CLASSES)]
    keeps_head = len(classes) == weights.head_rows
    # Rows are matched by name, and a head's own names may repeat or be absent.
    models.load_pretrained(model, classes, replace(weights, classes=classes if keeps_head else []))
    return trained.described(model, trained.class_names() if keeps_head else classes)


def _with_its_head(cfg: CfgNode, weights: Weights) -> CfgNode:
    rows = {"MODEL.NUM_CLASSES": weights.head_rows} if weights.head_rows else {}
    return with_overrides(cfg, rows, weights.name, underneath=True)


def matched(trained: LoadedCheckpoint, split: Split) -> tuple[LoadedCheckpoint, Split]:
    """Brings the model's classes and the data's into one order."""
    weights = trained.weights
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
            return trained, split
    has_21k_head = usual and len(usual) == imagenet.CLASSES_21K and weights.classes in (None, usual)
    thousand = imagenet.synsets(imagenet.CLASSES_1K) if has_21k_head else None
    if thousand and set(split.classes) <= set(thousand):
        log.info("The data's classes are ImageNet-1k's, so the head keeps those 1,000 rows.")
        rows = list(head_rows(weights, thousand).values())
        head = {key: weights.state[key][rows] for key in ("head.weight", "head.bias")}
        weights = replace(weights, state={**weights.state, **head}, classes=thousand)
        cfg = with_overrides(trained.cfg, {"MODEL.NUM_CLASSES": len(thousand)}, split.source)
        trained = LoadedCheckpoint(cfg, weights)
    return trained, split.matched_to(trained.class_names(), weights.name)


def inference_setup(
    trained: LoadedCheckpoint, device: Device, ranks: Ranks, split: Split | None
) -> Setup:
    """In the precision of training on the kind of device that trained, so that the scores agree."""
    cfg, checkpoint = trained.cfg, trained.weights.checkpoint
    if not configured_precision(cfg):
        precision = FLOAT
        if checkpoint and checkpoint["config"]["MODEL"]["DEVICE"] == device.name:
            stored = Precision(*checkpoint["config"]["PRECISION"])
            precision = stored if allows(cfg, stored) and not device.lacks(stored) else FLOAT
        cfg = with_overrides(cfg, {"PRECISION": list(precision)}, trained.weights.name)
    return resolve(cfg, device, ranks, split=split, training=False)


def inference_backend(trained: LoadedCheckpoint, setup: Setup) -> Backend:
    log.info(f"Running {trained.weights.name} on {setup.device.describe()} in {setup.precision}.")
    objective = trained.objective(can_stream=not setup.device.capabilities.compiles_ahead)
    return backend_for(setup, trained.model(setup.device.name), objective, training=False)


def embedding_backend(trained: LoadedCheckpoint, setup: Setup) -> Backend:
    return backend_for(
        setup, trained.with_fresh_head(1, setup.device.name), Embedding(), training=False
    )
