"""Lays a config out on a kind of device and its ranks, with every check that needs no hardware."""

from __future__ import annotations

from typing import Iterator

from yacs.config import CfgNode

from swin.config import origin_of
from swin.config.load import COMMAND_LINE
from swin.config.read import architecture, backbone, training_sizes
from swin.engine.devices.capabilities import CAPABILITIES, FLOAT, Precision
from swin.engine.parallel.layout import Layout
from swin.errors import InputError, counted, raise_all
from swin.model.architecture import HeadInput
from swin.model.partition import MemoryModel, Splitter
from swin.model.resolution import fitting_sizes
from swin.objectives import DEFAULT_TASK, objective_class

_IPUS_PER_PROCESS = 64


def configured_precision(cfg: CfgNode) -> Precision | None:
    """Return the precision that the config asks for, or None if the device is to choose."""
    if cfg.PRECISION:
        return Precision(*cfg.PRECISION)
    return None if cfg.AMP_ENABLE else FLOAT


def fewest_micro_batches(device: str, stages: int) -> int:
    """Return how many micro-batches keep every pipeline stage busy."""
    # On the IPU, forward and backward are stages of their own.
    return 2 * stages - 1 if CAPABILITIES[device].compiles_ahead else stages


def sets_own_accumulation(cfg: CfgNode) -> bool:
    return origin_of(cfg, "TRAIN.ACCUMULATION_STEPS") == COMMAND_LINE


def build_layout(
    cfg: CfgNode, device: str, ranks: int = 1, pipeline: bool = False, training: bool = True
) -> Layout:
    """Return the layout, or raise one InputError that lists all that stands in its way."""
    problems = list(_device_problems(cfg, device, training))
    try:
        layers, stages = _split(cfg, device)
    except InputError as error:
        raise_all([*problems, str(error)])
        raise
    is_ipu = CAPABILITIES[device].compiles_ahead
    accumulation = cfg.TRAIN.ACCUMULATION_STEPS
    replicas = cfg.IPU.NUM_LOCALREPLICA
    pipelined = pipeline and not is_ipu
    dp_size = ranks
    if is_ipu:
        dp_size = replicas
        problems += _ipu_problems(len(stages), replicas, ranks)
    elif pipelined:
        dp_size = max(1, ranks // len(stages))
        problems += _pipeline_problems(cfg, len(stages), ranks)
    if training and replicas > dp_size and not sets_own_accumulation(cfg):
        micro_batches = accumulation * replicas
        accumulation = micro_batches // dp_size
        if micro_batches % dp_size:
            problems.append(
                f"IPU.NUM_LOCALREPLICA x accumulation is {micro_batches}, which {dp_size} "
                "replicas cannot share evenly. Pass --accumulation-steps."
            )
    shards = ranks if cfg.TRAIN.SHARD_SIZE == "all" else max(1, cfg.TRAIN.SHARD_SIZE)
    if cfg.TRAIN.SHARD_SIZE:
        problems += _shard_problems(cfg, device, shards, ranks, pipeline)
    batch = cfg.DATA.BATCH_SIZE, accumulation, dp_size
    layout = Layout(device, layers, stages, pipelined, *batch, shards)
    raise_all([*problems, *_batch_problems(cfg, layout)] if training else problems)
    return layout


def _batch_problems(cfg: CfgNode, layout: Layout) -> Iterator[str]:
    device = layout.device
    fewest = fewest_micro_batches(device, len(layout.stages))
    if (layout.pipelined or CAPABILITIES[device].compiles_ahead) and layout.accumulation < fewest:
        yield (
            f"TRAIN.ACCUMULATION_STEPS (IPU.GRADIENT_ACCUMULATION_STEPS) is {layout.accumulation}; "
            f"a pipeline of {len(layout.stages)} stages on the {device} needs at least {fewest}."
        )
    experts = backbone(cfg).experts
    if experts and layout.micro_batch % experts.group_size:
        yield (
            f"DATA.BATCH_SIZE is {layout.micro_batch}, and a routing group cannot span two passes. "
            f"Make it a multiple of MODEL.SWIN_MOE.GROUP_SIZE, {experts.group_size}."
        )
    sampled = cfg.MODEL.HEAD.SAMPLED_CLASSES
    if 0 < sampled < min(layout.global_batch, cfg.MODEL.NUM_CLASSES):
        yield (
            f"MODEL.HEAD.SAMPLED_CLASSES is {sampled:,}, but a global batch can hold "
            f"{layout.global_batch:,} classes. Make it at least that; several times is better."
        )


def memory_model(cfg: CfgNode, device: str) -> MemoryModel:
    precision = configured_precision(cfg) or FLOAT
    weight_bytes = 2 if precision.weights == "half" else 4
    optimizer_bytes: float = {"sgd": 4, "muon": 4}.get(cfg.TRAIN.OPTIMIZER.NAME, weight_bytes + 4)
    if CAPABILITIES[device].compiles_ahead:
        optimizer_bytes /= cfg.IPU.NUM_LOCALREPLICA if cfg.TRAIN.OPTIMIZER.RTS else 1
    elif cfg.TRAIN.EMA_DECAY:
        optimizer_bytes += 4
    return MemoryModel(
        cfg.DATA.BATCH_SIZE,
        cfg.TRAIN.ACCUMULATION_STEPS,
        weight_bytes,
        4 if precision.compute in ("float", "int16") else 2,
        optimizer_bytes,
        recomputes=CAPABILITIES[device].compiles_ahead,
        checkpointing=cfg.TRAIN.USE_CHECKPOINT,
    )


def _split(cfg: CfgNode, device: str) -> tuple[list[int], list[range]]:
    arch = architecture(cfg)
    layers = cfg.IPU.LAYERS_PER_IPU
    if layers != "auto":
        layers = layers or [arch.depth]
        return layers, Splitter(arch, len(layers), cfg.IPU.MAPPING_FOR_21K).stages(layers)
    splitter = Splitter(arch, cfg.IPU.IPUS, cfg.IPU.MAPPING_FOR_21K)
    limit = cfg.IPU.MEMORY_LIMIT_MB
    layers = splitter.best(memory_model(cfg, device), limit * 1e6)
    if layers:
        return layers, splitter.stages(layers)
    if splitter.best():
        raise InputError(
            f"No split over IPU.IPUS {cfg.IPU.IPUS} keeps every device under IPU.MEMORY_LIMIT_MB "
            f"{limit:g}. Raise one of them, or lower DATA.BATCH_SIZE."
        )
    raise InputError(
        f"IPU.IPUS is {cfg.IPU.IPUS}, which {arch.depth} blocks cannot fill; "
        f"use {arch.depth} or fewer."
    )


def _device_problems(cfg: CfgNode, device: str, training: bool) -> Iterator[str]:
    can = CAPABILITIES[device]
    precision = configured_precision(cfg)
    if precision and precision not in can.precisions:
        offered = " or ".join(map(str, can.precisions))
        yield f"PRECISION is {precision}, which the {device} cannot do; use {offered}."
    if cfg.TRAIN.COMPILE and not can.compiles:
        yield f"TRAIN.COMPILE is True, but the {device} does not use torch.compile; make it False."
    if can.compiles_ahead and cfg.MODEL.KERNELS == "triton":
        yield f"MODEL.KERNELS is triton, which needs a CUDA device, not the {device}; use auto."
    if backbone(cfg).experts and (can.compiles_ahead or cfg.TRAIN.COMPILE):
        compiler, remedy = "TRAIN.COMPILE", "Make that False"
        if can.compiles_ahead:
            compiler, remedy = f"the {device}", "Use another device"
        yield (
            f"MODEL.TYPE is {cfg.MODEL.TYPE}, whose experts take varying numbers of tokens, and "
            f"{compiler} needs fixed shapes. {remedy}."
        )
    if can.compiles_ahead and (need := _unmet_need(cfg)):
        yield (
            f"MODEL.TASK is {cfg.MODEL.TASK}, which needs {need}, and the {device}'s program "
            "cannot give that. Train on another device; fine-tuning the result works here."
        )
    if not training:
        return
    if cfg.TRAIN.IMG_SIZES:
        yield from _size_problems(cfg, device)
    if can.compiles_ahead and cfg.MODEL.HEAD.SAMPLED_CLASSES:
        yield (
            f"MODEL.HEAD.SAMPLED_CLASSES needs an optimizer for single rows, which the {device} "
            "lacks. Make it 0, and give the head a device of its own with IPU.MAPPING_FOR_21K."
        )
    if can.compiles_ahead and cfg.TRAIN.DISTILL.TEACHER:
        yield (
            f"TRAIN.DISTILL.TEACHER is set, but the {device}'s split has no room for a second "
            "model. Distil on another device."
        )
    optimizer = cfg.TRAIN.OPTIMIZER.NAME
    if optimizer not in can.optimizers:
        offered = ", ".join(can.optimizers)
        yield f"TRAIN.OPTIMIZER.NAME is {optimizer}; the {device} has only {offered}."
    elif cfg.TRAIN.CLIP_GRAD and optimizer not in can.clipping:
        yield (
            f"TRAIN.CLIP_GRAD is {cfg.TRAIN.CLIP_GRAD}, but the {device} cannot clip the gradients "
            f"of {optimizer}; use 0, or TRAIN.OPTIMIZER.NAME {' or '.join(can.clipping)}."
        )
    if can.static_shapes and cfg.MODEL.DROP.TYPE == "layer_dropout":
        yield (
            f"MODEL.DROP.TYPE is layer_dropout, whose shapes vary, and the {device} needs fixed "
            "ones. Use npu_drop_path, which gives the same results."
        )


def _size_problems(cfg: CfgNode, device: str) -> Iterator[str]:
    arch = backbone(cfg)
    sizes = training_sizes(cfg)
    fitting = fitting_sizes(arch)
    found = f"TRAIN.IMG_SIZES is {cfg.TRAIN.IMG_SIZES}"
    if CAPABILITIES[device].static_shapes:
        yield f"{found}, but the {device} needs fixed shapes. Make it []."
    elif not arch.block.shrinks:
        yield f"{found}, but the windows of MODEL.TYPE {cfg.MODEL.TYPE} cannot shrink. Make it []."
    elif sizes[-1] != arch.img_size:
        yield f"{found}; it must end in DATA.IMG_SIZE, {cfg.DATA.IMG_SIZE}."
    elif not set(sizes) <= set(fitting):
        offered = (str(high) if high == wide else f"{high}x{wide}" for high, wide in fitting)
        yield (
            f"{found}. The window shrinks with the image, and must still divide every map; for "
            f"this model, that leaves {', '.join(offered)}."
        )


def _unmet_need(cfg: CfgNode) -> str | None:
    """Name something that the task needs and a compiled IPU program lacks, such as the host."""
    if cfg.MODEL.TASK == DEFAULT_TASK:  # which has none, so planning it needs no torch
        return None
    objective = objective_class(cfg.MODEL.TASK)
    needs = {
        "targets in evaluation": objective.needs_targets,
        "its own `model_input`": objective.has_own_model_input(),
        "the host in every update": objective.needs_host,
        "every stage's feature map": objective.head.takes is HeadInput.PYRAMID,
    }
    return next((need for need, is_needed in needs.items() if is_needed), None)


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


def _shard_problems(
    cfg: CfgNode, device: str, shards: int, ranks: int, pipeline: bool
) -> Iterator[str]:
    found = f"TRAIN.SHARD_SIZE (--shard) is {cfg.TRAIN.SHARD_SIZE}"
    if CAPABILITIES[device].compiles_ahead:
        yield f"{found}, but the {device} divides only its optimizer: use TRAIN.OPTIMIZER.RTS."
    elif ranks % shards:
        yield (
            f"{found}, and the job has {counted(ranks, 'rank')}. Start a multiple of {shards}, as "
            f"with `scripts/train_node.sh {shards}`, or make it all."
        )
    if pipeline:
        yield f"{found}, which cannot go with --pipeline. Both divide the model; keep one."
    if architecture(cfg).head.per_pixel:
        yield (
            f"{found}, but MODEL.TASK {cfg.MODEL.TASK} evaluates images of any size, in passes "
            "that shards cannot make together. Make it 0."
        )
    if cfg.MODEL.HEAD.SAMPLED_CLASSES:
        yield (
            f"{found}, but MODEL.HEAD.SAMPLED_CLASSES needs the whole head on every rank. "
            "Make one of them 0."
        )


def _pipeline_problems(cfg: CfgNode, stages: int, ranks: int) -> Iterator[str]:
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
    if cfg.MODEL.FREEZE_STAGES:
        yield "MODEL.FREEZE_STAGES does not work with --pipeline; make it 0, or leave the flag out."
    if architecture(cfg).head.takes is HeadInput.PYRAMID:
        yield (
            f"MODEL.TASK is {cfg.MODEL.TASK}, which needs every stage's feature map, and "
            "--pipeline passes only one along. Leave the flag out."
        )
