"""A checkpoint, or anyone's weights -> a config, a model, and a backend that predicts with it."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Any, Sequence

from yacs.config import CfgNode

from swin.backends.base import Backend
from swin.backends.devices import Device
from swin.backends.ranks import Ranks
from swin.build import backends, models
from swin.build.layout import build_layout, configured_precision
from swin.config import amended, from_sources, load_config, origin_of, stored_source
from swin.config.read import architecture
from swin.data.split import Split
from swin.errors import InputError, some_of
from swin.model import SwinTransformer
from swin.spec.devices import FLOAT, Precision
from swin.weights import geometry, imagenet
from swin.weights.fitting import head_rows, load_exactly
from swin.weights.opened import Weights, open_weights

log = logging.getLogger(__name__)

# What a checkpoint's config says about the machine that trained it.
_OF_THAT_MACHINE = (
    *("MODEL.DEVICE", "MODEL.PRETRAINED", "MODEL.FREEZE_STAGES", "PRECISION", "AMP_ENABLE"),
    *("DATA.NUM_WORKERS", "TRAIN.COMPILE", "TRAIN.DETERMINISTIC"),
)


@dataclass(frozen=True)
class Trained:
    cfg: CfgNode
    weights: Weights

    def model(self, device: str = "cpu") -> SwinTransformer:
        model = models.build_model(self.cfg, device)
        load_exactly(model, self.weights.state, self.weights.name)
        return model.eval()

    def class_names(self) -> list[str]:
        """A nameless head of ImageNet's size is taken to be ImageNet's; others are numbered."""
        rows = self.weights.head_rows
        return self.weights.classes or imagenet.synsets(rows) or [str(n) for n in range(rows)]


def open_trained(
    name: str, given: str | CfgNode | None = None, opts: Sequence[Any] = ()
) -> Trained:
    cfg = load_config(given, opts) if isinstance(given, str) else given
    weights = open_weights(name)
    if weights.checkpoint:
        if cfg is not None:
            log.warning(f"{name} brings its own config, so the given one is unused; use --opts.")
        stored = stored_source(name, weights.checkpoint["config"], _OF_THAT_MACHINE)
        return Trained(from_sources([stored], opts), weights)

    if cfg is None:
        cfg = from_sources([], opts)
        if "DATA.IMG_SIZE" not in weights.settings and not origin_of(cfg, "DATA.IMG_SIZE"):
            raise InputError(
                f"{name} holds bare weights ({weights.layout} layout) that do not say their image "
                "size. Pass their config with --cfg, such as --cfg swin_t."
            )
    cfg = models.adopted(cfg, weights.settings, name)
    if weights.head_rows:
        cfg = amended(cfg, {"MODEL.NUM_CLASSES": weights.head_rows}, name, underneath=True)
    for difference in geometry.differences(architecture(cfg), weights.layout):
        library = geometry.LIBRARIES[weights.layout]
        log.warning(f"Our logits for {name} differ from those of {library}: {difference}.")
    return Trained(cfg, weights)


def matched(trained: Trained, split: Split) -> tuple[Trained, Split]:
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
        cfg = amended(trained.cfg, {"MODEL.NUM_CLASSES": len(thousand)}, split.source)
        trained = Trained(cfg, weights)
    return trained, split.matched_to(trained.class_names(), weights.name)


def predicting_backend(trained: Trained, device: Device, ranks: Ranks) -> Backend:
    cfg = trained.cfg
    layout = build_layout(cfg, device.name, ranks.count, training=False)
    model, precision = trained.model(device.name), _precision(trained, device)
    log.info(f"Running {trained.weights.name} on {device.describe()} in {precision}.")
    return backends.build_backend(cfg, model, device, ranks, layout, precision, training=False)


def _precision(trained: Trained, device: Device) -> Precision:
    """That of training, on the kind of device that trained it, so that the scores agree."""
    checkpoint = trained.weights.checkpoint
    if configured_precision(trained.cfg):
        return backends.choose_precision(trained.cfg, device)
    if checkpoint and checkpoint["config"]["MODEL"]["DEVICE"] == device.name:
        stored = Precision(*checkpoint["config"]["PRECISION"])
        return FLOAT if device.lacks(stored) else stored
    return FLOAT
