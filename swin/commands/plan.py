"""Runs `swin plan`, which works out what a config asks of each device, without any of them."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Iterator

from yacs.config import CfgNode

from swin.config.read import architecture, training_sizes
from swin.engine.devices.capabilities import CAPABILITIES
from swin.errors import DeviceMissing
from swin.model.resolution import Curriculum
from swin.resolve.layout import build_layout, fewest_micro_batches, memory_model

if TYPE_CHECKING:
    from swin.builders.setup import Setup

_NODE = 8  # the ranks that `--shard` is planned for where nothing else decides
_WORTHWHILE = 0.8  # of a rank's present memory
_MOST_CARDS = 1024
_SHOWN_CARDS = (1, 2, 4, 8, 16, 32, 64)


def build_plan(cfg: CfgNode) -> dict[str, Any]:
    if cfg.MODEL.PRETRAINED:  # only then does planning import torch
        from swin.resolve.pretrained import with_pretrained_shape

        cfg = with_pretrained_shape(cfg)
    device = "cpu" if cfg.MODEL.DEVICE == "auto" else cfg.MODEL.DEVICE
    arch = architecture(cfg)
    wanted = cfg.TRAIN.SHARD_SIZE
    sharding = _sharding(cfg, device) if wanted or cfg.IPU.MEMORY_LIMIT_MB else None
    ranks = max(1, wanted) if wanted != "all" else (sharding or {}).get("fewest_cards") or _NODE
    layout = build_layout(cfg, device, ranks)
    if layout.is_sharded:  # then every rank runs the whole model, whatever the split
        layout = replace(layout, layers=[arch.depth], stages=[range(len(arch.units))])
    memory = replace(memory_model(cfg, device), shards=layout.shard_size)
    count = len(layout.stages)
    stages: list[dict[str, Any]] = []
    for index, units in enumerate(layout.stages):
        own = arch.units[units.start : units.stop]
        breakdown = memory.breakdown(own, index, count)
        stages.append(
            {
                "device": index,
                "units": [unit.name for unit in own],
                "parameters": sum(unit.parameters for unit in own),
                "flops": sum(unit.flops for unit in own),
                "bytes": sum(breakdown.values()),
                "memory": breakdown,
            }
        )
    flops = [stage["flops"] for stage in stages]
    # Devices wait while the pipeline fills and drains, and for its slowest stage throughout.
    slots = layout.accumulation + fewest_micro_batches(device, count) - 1
    busy = sum(flops) * layout.accumulation / (max(flops) * count * slots)
    return {
        "model": cfg.MODEL.NAME,
        "device": cfg.MODEL.DEVICE,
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
        "learning_rate": cfg.TRAIN.BASE_LR * layout.lr_scale(cfg.TRAIN.LR_REFERENCE_BATCH),
        "arithmetic": _arithmetic(cfg),
    }


def _arithmetic(cfg: CfgNode) -> dict[str, Any]:
    """Return the work that the whole run spends on one training image, and its share by size."""
    arch = architecture(cfg)
    sizes = training_sizes(cfg) or [arch.img_size]
    flops = Curriculum.of(arch, sizes, len(sizes)).flops
    epochs = cfg.TRAIN.EPOCHS / len(sizes)
    return {
        "sizes": [
            {"size": size, "epochs": epochs * sizes.count(size), "flops": cost}
            for size, cost in dict(zip(sizes, flops)).items()
        ],
        "full_size_epochs": epochs * sum(flops) / flops[-1],
        "flops_per_image": 3 * epochs * sum(flops),  # backward costs twice as much as forward
    }


def _sharding(cfg: CfgNode, device: str) -> dict[str, Any] | None:
    """Return a rank's memory for several numbers of cards, and the fewest cards that fit."""
    if CAPABILITIES[device].compiles_ahead:
        return None
    units = architecture(cfg).units
    memory = memory_model(cfg, device)
    limit = int(cfg.IPU.MEMORY_LIMIT_MB * 1e6) or _device_memory(cfg)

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


def _device_memory(cfg: CfgNode) -> int | None:
    """Return the bytes of this machine's card, or None if it has none of the configured kind."""
    if cfg.MODEL.DEVICE == "cpu":
        return None
    from swin.engine.devices import open_device
    from swin.engine.parallel.ranks import Ranks

    try:
        return open_device(cfg.MODEL.DEVICE, Ranks.from_environment()).memory()
    except DeviceMissing:
        return None


@contextlib.contextmanager
def advising_on_memory(setup: Setup) -> Iterator[None]:
    """Give any error a `memory_advice`, for the command line's out-of-memory message."""
    advice = _advice(setup)
    try:
        yield
    except Exception as error:
        error.memory_advice = advice  # type: ignore[attr-defined]
        raise


def _advice(setup: Setup) -> str:
    """Return a sentence on `--shard` if that would save much of this run's memory."""
    cfg = setup.cfg
    device = setup.device
    ranks = setup.ranks.world_size
    cannot_shard = (
        setup.layout.pipelined
        or device.capabilities.compiles_ahead
        or cfg.MODEL.HEAD.SAMPLED_CLASSES
        or architecture(cfg).head.per_pixel
        or (ranks == 1 and device.runs_on_host)
    )
    if cannot_shard:
        return ""
    shards = ranks if ranks > 1 else _NODE
    units = architecture(cfg).units
    memory = memory_model(cfg, device.name)
    now = replace(memory, shards=setup.layout.shard_size).total(units, 0, 1)
    then = replace(memory, shards=shards).total(units, 0, 1)
    if then > _WORTHWHILE * now:
        return ""
    return (
        f" With --shard on {shards} ranks, each would need about {then / 1e6:,.0f} MB instead of "
        f"{now / 1e6:,.0f}."
    )
