"""Runs `swin plan`, which estimates each device's memory and FLOPs, without needing the devices."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from swin.config import Config
from swin.engine.devices import open_device
from swin.engine.devices.base import CAPABILITIES
from swin.engine.parallel.ranks import Ranks
from swin.errors import DeviceMissing
from swin.model.resolution import Curriculum
from swin.run.resolve.layout import RANKS_PER_NODE, build_layout, fewest_micro_batches, memory_model
from swin.run.resolve.pretrained import with_pretrained_shape

_MOST_CARDS = 1024
_SHOWN_CARDS = (1, 2, 4, 8, 16, 32, 64)


def build_plan(cfg: Config) -> dict[str, Any]:
    """Return each device's layers, parameters, FLOPs and estimated memory for training with `cfg`.

    The result, which `swin plan --json` prints, also has the global batch and the learning rate.
    """
    cfg = with_pretrained_shape(cfg)
    device = "cpu" if cfg.model.device == "auto" else cfg.model.device
    arch = cfg.arch
    wanted = cfg.train.shard_size
    sharding = _sharding(cfg, device) if wanted or cfg.ipu.memory_limit_mb else None
    fewest = sharding["fewest_cards"] if sharding else None
    ranks = (fewest or RANKS_PER_NODE) if wanted == "all" else max(1, wanted)
    layout = build_layout(cfg, device, ranks)
    if layout.is_sharded:  # then every rank runs the whole model, whatever the split
        layout = replace(layout, layers=[arch.depth], stages=[range(len(arch.units))])
    memory = replace(memory_model(cfg, device), shards=layout.shard_size)
    count = len(layout.stages)
    stages: list[dict[str, Any]] = []
    for index, units in enumerate(layout.stages):
        part = arch.units[units.start : units.stop]
        breakdown = memory.breakdown(part, index, count)
        stages.append(
            {
                "device": index,
                "units": [unit.name for unit in part],
                "parameters": sum(unit.parameters for unit in part),
                "flops": sum(unit.flops for unit in part),
                "bytes": sum(breakdown.values()),
                "memory": breakdown,
            }
        )
    flops = [stage["flops"] for stage in stages]
    # Devices wait while the pipeline fills and drains, and for its slowest stage throughout.
    slots = layout.accumulation + fewest_micro_batches(device, count) - 1
    busy = sum(flops) * layout.accumulation / (max(flops) * count * slots)
    return {
        "model": cfg.model.name,
        "device": cfg.model.device,
        "parameters": sum(stage["parameters"] for stage in stages),
        "layers_per_ipu": layout.layers,
        "stages": stages,
        "shard_size": layout.shard_size,
        "sharding": sharding,
        "slowest_stage": flops.index(max(flops)),
        "idle_share": 1 - busy,
        "resolutions": [
            {"map": shape.size, "padded": shape.padded, "window": shape.window, "width": shape.dim}
            for shape in arch.stages
        ],
        "global_batch": layout.global_batch,
        "batch": layout.describe_batch(),
        "learning_rate": cfg.train.base_lr * layout.lr_scale(cfg.train.lr_reference_batch),
        "arithmetic": _training_flops(cfg),
    }


def _training_flops(cfg: Config) -> dict[str, Any]:
    """Return the FLOPs spent on one image over all epochs, with a breakdown by input resolution."""
    arch = cfg.arch
    sizes = cfg.training_sizes or [arch.img_size]
    flops = Curriculum.of(arch, sizes, len(sizes)).flops
    epochs = cfg.train.epochs / len(sizes)
    return {
        "sizes": [
            {"size": size, "epochs": epochs * sizes.count(size), "flops": cost}
            for size, cost in dict(zip(sizes, flops)).items()
        ],
        "full_size_epochs": epochs * sum(flops) / flops[-1],
        "flops_per_image": 3 * epochs * sum(flops),  # backward costs twice as much as forward
    }


def _sharding(cfg: Config, device: str) -> dict[str, Any] | None:
    """Estimate the bytes per device when the model is sharded over 1, 2, 4 or more devices.

    The result also has the memory limit, and the fewest devices that fit within it (None if the
    limit is unknown or never met). Returns None for ahead-of-time compiled devices, such as IPUs.
    """
    if CAPABILITIES[device].compiles_ahead:
        return None
    units = cfg.arch.units
    memory = memory_model(cfg, device)
    limit = int(cfg.ipu.memory_limit_mb * 1e6) or _device_memory(cfg)

    def needed(cards: int) -> int:
        return replace(memory, shards=cards).total(units, 0, 1)

    fitting = (cards for cards in range(1, _MOST_CARDS + 1) if limit and needed(cards) <= limit)
    fewest = next(fitting, None)
    shown = sorted({*_SHOWN_CARDS, fewest or 1})
    return {
        "limit": limit,
        "fewest_cards": fewest,
        "ranks": [{"cards": cards, "bytes": needed(cards)} for cards in shown],
    }


def _device_memory(cfg: Config) -> int | None:
    """Return the local accelerator's memory in bytes, or None for the CPU or a missing device."""
    if cfg.model.device == "cpu":
        return None
    try:
        return open_device(cfg.model.device, Ranks.from_environment()).memory()
    except DeviceMissing:
        return None
