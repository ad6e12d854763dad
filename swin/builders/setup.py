"""The resolved facts from which the builders make a backend, its loaders and the trainer."""

from __future__ import annotations

from dataclasses import dataclass

from yacs.config import CfgNode

from swin.engine.devices.base import Device
from swin.engine.devices.capabilities import Precision
from swin.engine.parallel.layout import Layout
from swin.engine.parallel.ranks import Ranks


@dataclass(frozen=True)
class Setup:
    """A final config, with the device, layout and precision that were chosen for it."""

    cfg: CfgNode
    device: Device
    ranks: Ranks
    layout: Layout
    precision: Precision
    workers: int  # loader processes on each rank

    @property
    def holds_weights(self) -> bool:
        """Whether this rank builds and loads the whole model."""
        return self.ranks.is_main or not self.layout.is_sharded
