"""Runs `swin check`, which compares a device and precision with float32 on the CPU."""

from __future__ import annotations

import contextlib
import platform
from typing import Any

import torch
from yacs.config import CfgNode

from swin import kernels
from swin.builders import loaders, models
from swin.builders.backends import backend_for
from swin.commands.checking import device_check
from swin.commands.checking.compare import Target
from swin.data.sources import builtin
from swin.engine.devices import open_device
from swin.engine.devices.base import Device
from swin.engine.devices.cpu import Cpu
from swin.engine.parallel.ranks import Ranks
from swin.resolve.layout import build_layout
from swin.resolve.pretrained import with_pretrained_shape
from swin.resolve.setup import choose_precision, resolve
from swin.resolve.trials import UPDATES, comparable_pair, unsharded, with_made_up_targets
from swin.version import __version__


def run_check(cfg: CfgNode) -> dict[str, Any]:
    cfg = with_pretrained_shape(cfg)
    device = open_device(cfg.MODEL.DEVICE, Ranks())
    with device.configured(cfg.TRAIN.DETERMINISTIC):
        return _check(cfg, device)


def _check(cfg: CfgNode, device: Device) -> dict[str, Any]:
    ranks = Ranks()
    build_layout(unsharded(cfg), device.name)
    precision = choose_precision(cfg, device)
    cfg, reference_cfg = comparable_pair(cfg, device.name, precision)

    torch.manual_seed(cfg.SEED)
    reference = models.build_model(reference_cfg, "cpu")
    model = models.build_model(cfg, device.name)
    device_check.randomise(reference, precision)
    model.load_state_dict(reference.state_dict())
    rows: list[device_check.Row] = []
    tolerance = device_check.tolerance_on(device, precision)
    if not device.capabilities.compiles_ahead:
        target = Target(device.torch_device, torch.float32, lambda: device.autocast(precision))
        rows += device_check.check_units(reference, model, target, tolerance)

    setup = resolve(cfg, device, ranks)
    expected = backend_for(resolve(reference_cfg, Cpu(ranks), ranks), reference)
    global_batch = setup.layout.global_batch
    noise = builtin.synthetic(UPDATES * global_batch, cfg.MODEL.NUM_CLASSES, cfg.SEED, True)
    loader = loaders.training_loader(
        cfg, with_made_up_targets(cfg, noise), loaders.shard_of(expected, 0), global_batch
    )
    batches = [loaded.batch for loaded in loader.batches(range(UPDATES))]
    with contextlib.closing(backend_for(setup, model)) as found:
        rows += device_check.check_updates(expected, found, batches, tolerance)

    failure = next((row.name for row in rows if not row.passes), None)
    return {
        "device": device.describe(),
        "precision": list(precision),
        "kernels": kernels.describe(model.kernels, device.torch_device),
        "units": [row.as_dict() for row in rows],
        "passed": failure is None,
        "first_failure": failure,
        "versions": {
            "swin": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            **device.versions(),
            "system": platform.platform(),
        },
    }
