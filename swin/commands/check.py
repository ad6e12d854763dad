"""`swin check`: the configured device and precision beside float32 on the CPU."""

from __future__ import annotations

import contextlib
import platform
from typing import Any

import torch
from yacs.config import CfgNode

from swin.builders import loaders, models
from swin.builders.backends import backend_for
from swin.commands.checking import device_check
from swin.commands.checking.compare import Target
from swin.commands.dry_run import UPDATES, shrunk, with_made_up_targets
from swin.config import with_overrides
from swin.config.load import COMMAND_LINE
from swin.data.sources import builtin
from swin.devices.base import Device
from swin.devices.cpu import Cpu
from swin.devices.opening import open_device
from swin.model import kernels
from swin.parallel.ranks import Ranks
from swin.resolve.layout import build_layout
from swin.resolve.setup import choose_precision, resolve
from swin.version import __version__

# With its usual epsilon, Adam turns the rounding of a gradient near zero into a whole step.
_EPS = 1e-2
_LOSS_SCALE = 128  # low enough that no update is lost to the scaler's search


def run_check(cfg: CfgNode) -> dict[str, Any]:
    device = open_device(cfg.MODEL.DEVICE, Ranks())
    with device.configured(cfg.TRAIN.DETERMINISTIC):
        return _check(cfg, device)


def _check(cfg: CfgNode, device: Device) -> dict[str, Any]:
    ranks = Ranks()
    build_layout(cfg, device.name)
    precision = choose_precision(cfg, device)
    comparable = {
        "MODEL.DROP_RATE": 0,  # each device has its own random numbers
        "TRAIN.EMA_DECAY": 0,
        "MODEL.HEAD.SAMPLED_CLASSES": 0,  # its outputs are ranks, which rounding may swap
        "TRAIN.OPTIMIZER.EPS": _EPS,
        "TRAIN.LOSS_SCALING": _LOSS_SCALE if precision.compute == "half" else None,
        "IPU.STOCHASTIC_ROUNDING": False,
    }
    cfg = with_overrides(shrunk(cfg, device.name), comparable, COMMAND_LINE)
    plain = {"MODEL.KERNELS": "plain", "PRECISION": "float", "TRAIN.COMPILE": False}
    reference_cfg = with_overrides(cfg, plain, COMMAND_LINE)

    torch.manual_seed(cfg.SEED)
    reference, model = (
        models.build_model(reference_cfg, "cpu"),
        models.build_model(cfg, device.name),
    )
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
