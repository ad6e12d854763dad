"""Runs `swin check`, which compares a device and precision with float32 on the CPU."""

from __future__ import annotations

import contextlib
import platform
from typing import Any

import torch

from swin import kernels
from swin.config import Config
from swin.data.sources import builtin
from swin.engine.devices import open_device
from swin.engine.devices.base import Device, Precision
from swin.engine.devices.cpu import Cpu
from swin.engine.parallel.ranks import Ranks
from swin.inference import agreement
from swin.inference.agreement import Target
from swin.run import build
from swin.run.backends import build_backend
from swin.run.dry_run import UPDATES, shrunk, unsharded, with_made_up_targets
from swin.run.resolve.layout import build_layout
from swin.run.resolve.pretrained import with_pretrained_shape
from swin.run.resolve.setup import choose_precision, resolve_setup
from swin.version import __version__

# With its usual epsilon, Adam turns the rounding of a gradient near zero into a whole step.
_EPS = 1e-2
_LOSS_SCALE = 128  # low enough that no update is lost to the scaler's search


def run_check(cfg: Config) -> dict[str, Any]:
    """Return what `swin check --json` prints."""
    cfg = with_pretrained_shape(cfg)
    device = open_device(cfg.model.device, Ranks())
    with device.configured(cfg.train.deterministic):
        return _check(cfg, device)


def _check(cfg: Config, device: Device) -> dict[str, Any]:
    ranks = Ranks()
    build_layout(unsharded(cfg), device.name)
    precision = choose_precision(cfg, device)
    cfg, reference_cfg = _comparable_pair(cfg, device.name, precision)

    torch.manual_seed(cfg.seed)
    reference = build.build_model(reference_cfg, "cpu")
    model = build.build_model(cfg, device.name)
    agreement.randomise(reference, precision)
    model.load_state_dict(reference.state_dict())
    rows: list[agreement.Row] = []
    tolerance = agreement.tolerance_on(device, precision)
    if not device.capabilities.compiles_ahead:
        target = Target(device.torch_device, torch.float32, lambda: device.autocast(precision))
        rows += agreement.check_units(reference, model, target, tolerance)

    setup = resolve_setup(cfg, device, ranks)
    on_cpu = resolve_setup(reference_cfg, Cpu(ranks), ranks)
    expected = build_backend(on_cpu, reference, build.build_objective(reference_cfg))
    global_batch = setup.layout.global_batch
    noise = builtin.synthetic(UPDATES * global_batch, cfg.model.num_classes, cfg.seed, True)
    loader = build.training_loader(
        cfg,
        with_made_up_targets(cfg, noise),
        build.shard_of(expected, 0),
        global_batch,
        expected.objective,
    )
    batches = [loaded.batch for loaded in loader.batches(range(UPDATES))]
    with contextlib.closing(build_backend(setup, model, build.build_objective(cfg))) as tested:
        rows += agreement.check_updates(expected, tested, batches, tolerance)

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


def _comparable_pair(cfg: Config, device: str, precision: Precision) -> tuple[Config, Config]:
    """Return a shrunk config without device-specific randomness, and its float32 reference."""
    cfg = unsharded(cfg)  # one process runs both
    comparable = {
        "MODEL.DROP_RATE": 0,  # each device has its own random numbers
        "TRAIN.EMA_DECAY": 0,
        "MODEL.HEAD.SAMPLED_CLASSES": 0,  # its outputs are ranks, which rounding may swap
        "TRAIN.OPTIMIZER.EPS": _EPS,
        "TRAIN.LOSS_SCALING": _LOSS_SCALE if precision.compute == "half" else None,
        "IPU.STOCHASTIC_ROUNDING": False,
    }
    if cfg.backbone.experts:  # each unit is compared on its own, without seeds or whole groups
        quiet = {
            "GATE_NOISE": 0,
            "IS_GSHARD_LOSS": True,
            "MOE_DROP": 0,
            "CAPACITY_FACTOR": 0,
            "GROUP_SIZE": 1,
        }
        comparable.update({f"MODEL.SWIN_MOE.{key}": value for key, value in quiet.items()})
    cfg = shrunk(cfg, device).with_values(comparable)
    plain = {"MODEL.KERNELS": "plain", "PRECISION": "float", "TRAIN.COMPILE": False}
    return cfg, cfg.with_values(plain)
