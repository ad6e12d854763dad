"""Keeps a stored run's config values where the defaults have changed, or depend on the machine."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Mapping

from yacs.config import CfgNode

from swin.config import files, flatten, origin_of, with_overrides
from swin.config.defaults import KEYS
from swin.devices.base import Device
from swin.devices.capabilities import CAPABILITIES, Precision
from swin.resolve.layout import configured_precision
from swin.resolve.setup import allows

log = logging.getLogger(__name__)


def with_stored_choices(cfg: CfgNode, device: Device, stored: Mapping[str, Any]) -> CfgNode:
    """Return the config under which the run of that checkpoint continues as it began."""
    values = _first_finetune_recipe(cfg, stored)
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


def _first_finetune_recipe(cfg: CfgNode, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a 0.1.0 run's own values for the keys that today's shipped `finetune` sets."""
    if "PROBE" in stored["config"].get("TRAIN", {}):  # a key that came with the new recipe
        return {}
    shipped = (files.SHIPPED / "finetune.yaml").resolve()
    earlier = flatten(stored["config"])
    keys = [name for name in KEYS if Path(origin_of(cfg, name) or "").resolve() == shipped]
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
