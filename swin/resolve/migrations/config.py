"""Keeps a stored run's config values where the defaults have changed, or depend on the machine."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Mapping

from yacs.config import CfgNode

from swin.config import files, flatten, origin_of, with_overrides
from swin.config.defaults import KEYS
from swin.engine.devices.base import Device
from swin.engine.devices.capabilities import CAPABILITIES, Precision
from swin.resolve.layout import configured_precision
from swin.resolve.setup import allows

log = logging.getLogger(__name__)

# A shipped config whose recipe has changed -> a key that came with the new recipe
_RECIPES_SINCE = {"finetune.yaml": "TRAIN.PROBE", "fashion_mnist.yaml": "MODEL.STEM"}


def with_stored_choices(cfg: CfgNode, device: Device, stored: Mapping[str, Any]) -> CfgNode:
    """Return the config under which the run of that checkpoint continues as it began."""
    values = _earlier_recipes(cfg, stored)
    if Path(origin_of(cfg, "TEST.CALIBRATE") or "").resolve().parent == files.SHIPPED.resolve():
        # The shipped configs of 0.2.0 did not calibrate.
        values["TEST.CALIBRATE"] = flatten(stored["config"]).get("TEST.CALIBRATE", False)
    if not configured_precision(cfg) and stored["run"]["device"] == device.name:
        # The default precision depends on the chip and on the release, and a run may outlast both.
        precision = Precision(*stored["config"]["PRECISION"])
        if device.lacks(precision) or device.emulates(precision) or not allows(cfg, precision):
            log.warning(
                f"The run's PRECISION {precision} does not suit here, so it takes the default."
            )
        else:
            values["PRECISION"] = list(precision)
    return with_overrides(cfg, values, "the checkpoint")


def _earlier_recipes(cfg: CfgNode, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's own values for the keys that a shipped recipe has changed since it began."""
    earlier = flatten(stored["config"])
    changed = [files.SHIPPED / name for name, key in _RECIPES_SINCE.items() if key not in earlier]
    paths = {path.resolve() for path in changed}
    keys = [name for name in KEYS if Path(origin_of(cfg, name) or "").resolve() in paths]
    return {name: earlier.get(name, KEYS[name].default) for name in keys if name != "MODEL.NAME"}


def with_drop_type(cfg: CfgNode, device: str, stored: Mapping[str, Any] | None) -> CfgNode:
    """Resolve MODEL.DROP.TYPE auto where the device masks. A stored run keeps its own."""
    if cfg.MODEL.DROP.TYPE != "auto" or not CAPABILITIES[device].prefers_masking:
        return cfg
    chosen = "npu_drop_path"
    if stored and stored["run"]["device"] == device:
        earlier = flatten(stored["config"])
        chosen = earlier["MODEL.DROP.TYPE"]
        if chosen == "auto":  # as 0.1.0 stored it, when it masked only to compile
            chosen = "npu_drop_path" if earlier["TRAIN.COMPILE"] else "layer_dropout"
    return with_overrides(cfg, {"MODEL.DROP.TYPE": chosen}, "this run")
