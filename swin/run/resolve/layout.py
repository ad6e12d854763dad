"""Plans how the model and the batch are divided among devices, without opening any hardware."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator, Sequence

from swin.config import Config, needs
from swin.engine.devices.base import CAPABILITIES, FLOAT
from swin.engine.parallel import Layout
from swin.errors import InputError, counted, raise_all
from swin.model.partition import MemoryModel, Splitter
from swin.model.resolution import fitting_sizes

RANKS_PER_NODE = 8  # for which `--shard` is planned where nothing else decides
_WORTHWHILE = 0.8  # sharding is advised if it leaves at most this share of a rank's memory
_IPUS_PER_PROCESS = 64


def fewest_micro_batches(device: str, stages: int) -> int:
    """Return the fewest micro-batches per step that fill a pipeline of `stages` stages."""
    # On the IPU, forward and backward are stages of their own.
    return 2 * stages - 1 if CAPABILITIES[device].compiles_ahead else stages


def build_layout(
    cfg: Config,
    device: str,
    ranks: int = 1,
    features: Sequence[needs.Feature] = (),
    training: bool = True,
) -> Layout:
    """Return the parallel layout: pipeline stages, replicas, shards and gradient accumulation.

    Raise one InputError that lists every conflict. `ranks` is the world size, and `features` are
    options that the command turns on outside the config, such as `needs.PIPELINE`.
    """
    is_ipu = CAPABILITIES[device].compiles_ahead
    pipelined = needs.PIPELINE in features and not is_ipu  # the IPU has a pipeline of its own
    in_use = [feature for feature in features if pipelined or feature != needs.PIPELINE]
    in_use += [*needs.features_of(cfg, training), needs.device_feature(device)]
    problems = [refusal for _, _, refusal in needs.unmet(in_use)]
    problems += _device_problems(cfg, device, training)
    try:
        layers, stages = _split(cfg, device)
    except InputError as error:
        raise_all([*problems, str(error)])
        raise
    accumulation = cfg.train.accumulation_steps
    replicas = cfg.ipu.num_localreplica
    dp_size = ranks
    if is_ipu:
        dp_size = replicas
        problems += _ipu_problems(len(stages), replicas, ranks)
    elif pipelined:
        dp_size = max(1, ranks // len(stages))
        problems += _pipeline_problems(len(stages), ranks)
    if training and replicas > dp_size and not cfg.is_argument("TRAIN.ACCUMULATION_STEPS"):
        micro_batches = accumulation * replicas
        accumulation = micro_batches // dp_size
        if micro_batches % dp_size:
            problems.append(
                f"IPU.NUM_LOCALREPLICA x accumulation is {micro_batches}, which {dp_size} "
                "replicas cannot share evenly. Pass --accumulation-steps."
            )
    shards = ranks if cfg.train.shard_size == "all" else max(1, cfg.train.shard_size)
    if ranks % shards and not is_ipu:
        problems.append(
            f"TRAIN.SHARD_SIZE (--shard) is {shards}, and the job has {counted(ranks, 'rank')}. "
            f"Start a multiple of {shards}, as with `scripts/train_node.sh {shards}`, or make "
            "the key all."
        )
    batch = cfg.data.batch_size, accumulation, dp_size
    layout = Layout(device, layers, stages, pipelined, *batch, shards)
    raise_all([*problems, *_batch_problems(cfg, layout)] if training else problems)
    return layout


def _batch_problems(cfg: Config, layout: Layout) -> Iterator[str]:
    device = layout.device
    fewest = fewest_micro_batches(device, len(layout.stages))
    if (layout.pipelined or CAPABILITIES[device].compiles_ahead) and layout.accumulation < fewest:
        yield (
            f"TRAIN.ACCUMULATION_STEPS (IPU.GRADIENT_ACCUMULATION_STEPS) is {layout.accumulation}; "
            f"a pipeline of {len(layout.stages)} stages on the {device} needs at least {fewest}."
        )
    experts = cfg.backbone.experts
    if experts and layout.micro_batch % experts.group_size:
        yield (
            f"DATA.BATCH_SIZE is {layout.micro_batch}, and a routing group cannot span two passes. "
            f"Make it a multiple of MODEL.SWIN_MOE.GROUP_SIZE, {experts.group_size}."
        )
    sampled = cfg.model.head.sampled_classes
    if 0 < sampled < min(layout.global_batch, cfg.model.num_classes):
        yield (
            f"MODEL.HEAD.SAMPLED_CLASSES is {sampled:,}, but a global batch can hold "
            f"{layout.global_batch:,} classes. Make it at least that; several times is better."
        )


def memory_model(cfg: Config, device: str) -> MemoryModel:
    precision = cfg.fixed_precision or FLOAT
    weight_bytes = 2 if precision.weights == "half" else 4
    optimizer_bytes: float = {"sgd": 4, "muon": 4}.get(cfg.train.optimizer.name, weight_bytes + 4)
    if CAPABILITIES[device].compiles_ahead:
        optimizer_bytes /= cfg.ipu.num_localreplica if cfg.train.optimizer.rts else 1
    elif cfg.train.ema_decay:
        optimizer_bytes += 4
    return MemoryModel(
        cfg.data.batch_size,
        cfg.train.accumulation_steps,
        weight_bytes,
        4 if precision.compute in ("float", "int16") else 2,
        optimizer_bytes,
        recomputes=CAPABILITIES[device].compiles_ahead,
        checkpointing=cfg.train.use_checkpoint,
    )


def _split(cfg: Config, device: str) -> tuple[list[int], list[range]]:
    arch = cfg.arch
    layers = cfg.ipu.layers_per_ipu
    if layers != "auto":
        layers = layers or [arch.depth]
        return layers, Splitter(arch, len(layers), cfg.ipu.mapping_for_21k).stages(layers)
    splitter = Splitter(arch, cfg.ipu.ipus, cfg.ipu.mapping_for_21k)
    limit = cfg.ipu.memory_limit_mb
    layers = splitter.best(memory_model(cfg, device), limit * 1e6)
    if layers:
        return layers, splitter.stages(layers)
    if splitter.best():
        raise InputError(
            f"No split over IPU.IPUS {cfg.ipu.ipus} keeps every device under IPU.MEMORY_LIMIT_MB "
            f"{limit:g}. Raise one of them, or lower DATA.BATCH_SIZE."
        )
    raise InputError(
        f"IPU.IPUS is {cfg.ipu.ipus}, but the model has only {arch.depth} blocks to divide among "
        f"the devices. Make it {arch.depth} or fewer."
    )


def _device_problems(cfg: Config, device: str, training: bool) -> Iterator[str]:
    can = CAPABILITIES[device]
    precision = cfg.fixed_precision
    if precision and precision not in can.precisions:
        offered = " or ".join(map(str, can.precisions))
        yield f"PRECISION is {precision}, which the {device} cannot do; use {offered}."
    if training and cfg.train.img_sizes:
        yield from _size_problems(cfg)
    optimizer = cfg.train.optimizer.name
    if training and cfg.train.clip_grad and optimizer in can.cannot_clip:
        yield (
            f"TRAIN.CLIP_GRAD is {cfg.train.clip_grad}, but the {device} cannot clip the gradients "
            f"of {optimizer}; use 0, or TRAIN.OPTIMIZER.NAME adamw."
        )


def _size_problems(cfg: Config) -> Iterator[str]:
    arch = cfg.backbone
    sizes = cfg.training_sizes
    fitting = fitting_sizes(arch)
    given = f"TRAIN.IMG_SIZES is {cfg.train.img_sizes}"
    if sizes[-1] != arch.img_size:
        yield f"{given}; it must end in DATA.IMG_SIZE, {cfg.data.img_size}."
    elif not set(sizes) <= set(fitting):
        offered = (str(high) if high == wide else f"{high}x{wide}" for high, wide in fitting)
        yield (
            f"{given}. The window shrinks with the image, and must still divide every map; for "
            f"this model, that leaves {', '.join(offered)}."
        )


def _ipu_problems(stages: int, replicas: int, ranks: int) -> Iterator[str]:
    if ranks > 1:
        yield (
            f"{ranks} ranks were started, but one process drives all IPUs. "
            "Start it without torchrun, and set IPU.NUM_LOCALREPLICA."
        )
    if stages * replicas > _IPUS_PER_PROCESS:
        yield (
            f"IPU.NUM_LOCALREPLICA {replicas} x {stages} stages is {stages * replicas} IPUs; "
            f"one process can hold {_IPUS_PER_PROCESS}."
        )


def _pipeline_problems(stages: int, ranks: int) -> Iterator[str]:
    if stages == 1:
        yield (
            "--pipeline needs a split into two stages or more, and IPU.LAYERS_PER_IPU has one. "
            f"Try --opts IPU.LAYERS_PER_IPU auto IPU.IPUS {max(2, ranks)}."
        )
    elif ranks % stages:
        yield (
            f"--pipeline has {stages} stages (IPU.LAYERS_PER_IPU) and {ranks} ranks. "
            f"Start a multiple of {stages}, as with `torchrun --nproc-per-node {stages}`."
        )


def sharding_advice(cfg: Config, layout: Layout, ranks: int) -> str:
    """Return a hint to use `--shard` for an out-of-memory error, or "" if it would not help."""
    sharded = cfg.with_values({"TRAIN.SHARD_SIZE": "all"})
    features = [*needs.features_of(sharded), needs.device_feature(layout.device)]
    if layout.pipelined or any(needs.unmet(features)) or (ranks == 1 and layout.device == "cpu"):
        return ""
    shards = ranks if ranks > 1 else RANKS_PER_NODE
    memory = memory_model(cfg, layout.device)
    now = replace(memory, shards=layout.shard_size).total(cfg.arch.units, 0, 1)
    then = replace(memory, shards=shards).total(cfg.arch.units, 0, 1)
    if then > _WORTHWHILE * now:
        return ""
    return (
        f" With --shard on {shards} ranks, each would need about {then / 1e6:,.0f} MB instead of "
        f"{now / 1e6:,.0f}."
    )
