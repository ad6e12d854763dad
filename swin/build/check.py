"""`swin check`: the configured device and precision beside float32 on the CPU."""

from __future__ import annotations

import contextlib
import platform
from typing import Any

import torch
from yacs.config import CfgNode

from swin import __version__
from swin.backends.devices import Cpu
from swin.backends.ranks import Ranks
from swin.build import backends, data, models
from swin.build.layout import build_layout
from swin.build.trials import UPDATES, shrunk
from swin.checking import device_check
from swin.checking.compare import Target
from swin.config import amended
from swin.config.load import COMMAND_LINE
from swin.data import builtin
from swin.spec.devices import FLOAT

# With its usual epsilon, Adam turns the rounding of a gradient near zero into a whole step.
_EPS = 1e-2
_LOSS_SCALE = 128  # low enough that no update is lost to the scaler's search


def run_check(cfg: CfgNode) -> dict[str, Any]:
    ranks = Ranks()
    device = backends.open_device(cfg.MODEL.DEVICE, ranks)
    build_layout(cfg, device.name)
    precision = backends.choose_precision(cfg, device)
    comparable = {
        "MODEL.DROP_RATE": 0,  # each device has its own random numbers
        "TRAIN.EMA_DECAY": 0,
        "TRAIN.OPTIMIZER.EPS": _EPS,
        "TRAIN.LOSS_SCALING": _LOSS_SCALE if precision.compute == "half" else None,
        "IPU.STOCHASTIC_ROUNDING": False,
    }
    cfg = amended(shrunk(cfg, device.name), comparable, COMMAND_LINE)
    plain = {"MODEL.KERNELS": "plain", "PRECISION": "float", "TRAIN.COMPILE": False}
    reference_cfg = amended(cfg, plain, COMMAND_LINE)

    torch.manual_seed(cfg.SEED)
    reference, model = (
        models.build_model(reference_cfg, "cpu"),
        models.build_model(cfg, device.name),
    )
    device_check.randomise(reference, precision)
    model.load_state_dict(reference.state_dict())
    kernels = backends.describe_kernels(model)
    rows: list[device_check.Row] = []
    if device.name != "ipu":  # which runs only whole programs
        target = Target(device.place, torch.float32, lambda: device.autocast(precision))
        rows += device_check.check_units(reference, model, target, precision)

    layout = build_layout(cfg, device.name)
    reference_layout = build_layout(reference_cfg, "cpu")
    expected = backends.build_backend(
        reference_cfg, reference, Cpu(ranks), ranks, reference_layout, FLOAT
    )
    noise = builtin.synthetic(UPDATES * layout.global_batch, cfg.MODEL.NUM_CLASSES, cfg.SEED, True)
    loader = data.training_loader(cfg, noise, data.share_of(expected, 0), layout.global_batch)
    batches = [loaded.batch for loaded in loader.batches(range(UPDATES))]
    with contextlib.closing(
        backends.build_backend(cfg, model, device, ranks, layout, precision)
    ) as found:
        rows += device_check.check_updates(expected, found, batches, precision)

    failure = next((row.name for row in rows if not row.passes), None)
    return {
        "device": device.describe(),
        "precision": list(precision),
        "kernels": kernels,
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
