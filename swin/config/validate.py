"""Checks the rules that span several keys. `swin.resolve.layout` has those about the device."""

from __future__ import annotations

from typing import Iterable, Iterator, Mapping, Tuple

from yacs.config import CfgNode

from swin.config.defaults import KEYS, WITHOUT_MASKS
from swin.config.read import architecture, backbone, shape_section, value_of
from swin.errors import counted
from swin.model.architecture import BLOCKS, PER_PIXEL_KEYS, SECTIONS, Architecture
from swin.model.drop import select_blocks
from swin.objectives import DEFAULT_TASK, OBJECTIVES, objective_class

# The key at fault, the rest of the sentence, and the other keys that the rule read.
Conflict = Tuple[str, str, Tuple[str, ...]]

# Features that a task must list in its objective's `works_with`
_FEATURES = (
    "MODEL.HEAD.SAMPLED_CLASSES",
    "TRAIN.DISTILL.TEACHER",
    "TRAIN.BALANCE",
    "TRAIN.PROBE",
    "TRAIN.IMG_SIZES",
)


def conflicts(cfg: CfgNode, origins: Mapping[str, str]) -> Iterator[Conflict]:
    section = shape_section(cfg)
    shape_keys = ("MODEL.TYPE", *(key for key in KEYS if key.startswith(f"{section}.")))
    for key, problem in _model(cfg, section, origins):
        yield key, problem, shape_keys
    yield from _training(cfg)
    yield from _geometry(cfg, origins)
    for key, problem in _task(cfg):
        yield key, problem, ("MODEL.TASK",)


def _model(cfg: CfgNode, section: str, origins: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    arch = backbone(cfg)
    stages = len(arch.depths)
    if not 1 <= stages <= 8:
        yield f"{section}.DEPTHS", f"has {stages} stages; it must have 1 to 8."
        return
    per_stage = f"but DEPTHS has {counted(stages, 'stage')}; give one entry for each."
    if len(arch.num_heads) != stages:
        yield f"{section}.NUM_HEADS", f"is {list(arch.num_heads)}, {per_stage}"
    for index, stage in enumerate(arch.stages):
        if stage.dim % stage.heads:
            found = f"gives stage {index} {stage.heads} heads"
            yield f"{section}.NUM_HEADS", f"{found}; they must divide its width, {stage.dim}."
            break
    if arch.hidden_dim(arch.embed_dim) < 1:
        yield f"{section}.MLP_RATIO", f"is {arch.mlp_ratio}, which leaves the MLP no width."
    windows = arch.pretrained_window_sizes
    if any(windows) and len(windows) != stages:
        yield f"{section}.PRETRAINED_WINDOW_SIZES", f"is {list(windows)}, {per_stage}"
    if arch.experts:
        yield from ((f"{section}.{key}", problem) for key, problem in _experts(arch, per_stage))
    if arch.patch_size > min(arch.img_size):
        yield "DATA.IMG_SIZE", f"is {cfg.DATA.IMG_SIZE}, less than one patch of {arch.patch_size}."
    if arch.stem == "conv" and 2 ** (len(arch.stem_widths) - 1) != max(2, arch.patch_size):
        problem = "MODEL.STEM conv halves the image in steps, so use 2, 4, 8 or 16."
        yield f"{section}.PATCH_SIZE", f"is {arch.patch_size}; {problem}"
    if stages < cfg.MODEL.FREEZE_STAGES:
        yield "MODEL.FREEZE_STAGES", f"is {cfg.MODEL.FREEZE_STAGES}; the model has {stages} stages."
    try:
        select_blocks(cfg.MODEL.DROP.LAYERS, arch.depth)
    except ValueError as expected:
        yield "MODEL.DROP.LAYERS", f"is {cfg.MODEL.DROP.LAYERS!r}; it must be {expected}."
    for key in ("DATA.MEAN", "DATA.STD"):
        values = value_of(cfg, key)
        if len(values) not in (1, arch.in_chans) and values != KEYS[key].default:
            yield key, f"has {len(values)} values; give one, or one per channel ({arch.in_chans})."

    # Another type's keys may come from a BASE file, but a later source means them to count.
    order = list(dict.fromkeys(origins.values()))
    type_set_at = order.index(origins["MODEL.TYPE"]) if "MODEL.TYPE" in origins else 0
    for key in unused_keys(cfg.MODEL.TYPE, origins):
        if value_of(cfg, key) != KEYS[key].default and order.index(origins[key]) >= type_set_at:
            own = f"{section}.{key.rpartition('.')[2]}"
            remedy = f"set {own}" if own in KEYS else "leave it out"
            yield key, f"has no effect, as MODEL.TYPE is {cfg.MODEL.TYPE}; {remedy}."


def _experts(arch: Architecture, per_stage: str) -> Iterator[tuple[str, str]]:
    experts = arch.experts
    blocks = [list(indices) for indices in experts.moe_blocks]
    if len(blocks) != len(arch.depths):
        yield "MOE_BLOCKS", f"is {blocks}, {per_stage}"
    for stage, (indices, depth) in enumerate(zip(blocks, arch.depths)):
        if max(indices) >= depth:
            yield (
                "MOE_BLOCKS",
                f"names block {max(indices)} of stage {stage}, which has 0 to {depth - 1}.",
            )
    if experts.num_experts < 2:
        hint = "At Microsoft, they are NUM_LOCAL_EXPERTS x the ranks."
        yield "NUM_EXPERTS", f"is {experts.num_experts}; give the experts in all, from 2. {hint}"
    elif experts.top_value > experts.num_experts:
        yield "TOP_VALUE", f"is {experts.top_value}, but there are {experts.num_experts} experts."
    elif experts.capacity_factor:
        used = [shape for shape, indices in zip(arch.stages, blocks) if max(indices) >= 0]
        if any(not experts.capacity(experts.group_size * shape.tokens) for shape in used):
            problem = "which leaves an expert no token; raise it."
            yield "CAPACITY_FACTOR", f"is {experts.capacity_factor}, {problem}"
    if not (experts.gate_noise or experts.is_gshard_loss):
        yield (
            "GATE_NOISE",
            "is 0, and the load loss divides by it. Raise it, or set IS_GSHARD_LOSS.",
        )


def unused_keys(model_type: str, keys: Iterable[str]) -> list[str]:
    """Return those of the keys that size another type of model."""
    others = tuple(f"{name}." for name in SECTIONS if name != BLOCKS[model_type].section)
    return [key for key in keys if key.startswith(others)]


def _task(cfg: CfgNode) -> Iterator[tuple[str, str]]:
    task = cfg.MODEL.TASK
    if task not in OBJECTIVES:
        yield "MODEL.TASK", f"is {task!r}; it must be one of {', '.join(OBJECTIVES)}."
        return
    in_use = [key for key in _FEATURES if value_of(cfg, key) != KEYS[key].default]
    for key in in_use:
        if task != DEFAULT_TASK and key not in objective_class(task).works_with:
            tasks = " and ".join(t for t in OBJECTIVES if key in objective_class(t).works_with)
            yield key, f"is {value_of(cfg, key)!r}, but MODEL.TASK is {task}; it is for {tasks}."
    sampled = "MODEL.HEAD.SAMPLED_CLASSES"
    if sampled in in_use:
        for key in ("TRAIN.PROBE", "TRAIN.DISTILL.TEACHER"):
            if key in in_use:
                yield key, f"cannot go with {sampled}; make it {KEYS[key].default!r}."
        if (optimizer := cfg.TRAIN.OPTIMIZER.NAME) not in ("adamw", "sgd"):
            yield "TRAIN.OPTIMIZER.NAME", f"is {optimizer}; {sampled} needs adamw or sgd."
    for key in ("TRAIN.DISTILL.TEACHER", "TRAIN.IMG_SIZES"):
        if cfg.TRAIN.PROBE == "only" and key in in_use:
            yield key, "has no effect, as TRAIN.PROBE only makes no updates; keep one."
    if task == "segmentation":
        for key, off in {**WITHOUT_MASKS, "TEST.CALIBRATE": False}.items():
            if value_of(cfg, key) != off:
                yield key, f"is {value_of(cfg, key)}, which MODEL.TASK {task} lacks; make it {off}."
    if not architecture(cfg).head.per_pixel:
        for key in KEYS:
            if key.startswith(PER_PIXEL_KEYS) and value_of(cfg, key) != KEYS[key].default:
                remedy = f"it is for segmentation, so make it {KEYS[key].default}."
                yield key, f"has no effect, as MODEL.TASK is {task}; {remedy}"
    elif cfg.DATA.ZOOM != 1 and not cfg.TEST.SLIDING_WINDOW:
        yield "DATA.ZOOM", "is for segmentation with TEST.SLIDING_WINDOW; set that, or make it 1."
    cell, patch = cfg.DATA.MASK_PATCH_SIZE, backbone(cfg).patch_size
    if task == "simmim" and cell % patch:
        yield "DATA.MASK_PATCH_SIZE", f"is {cell}; it must be a multiple of a patch, {patch}."


def _geometry(cfg: CfgNode, origins: Mapping[str, str]) -> Iterator[Conflict]:
    resize = cfg.DATA.RESIZE
    if resize and "TEST.CROP" in origins and (resize == "crop") != cfg.TEST.CROP:
        order = list(dict.fromkeys(origins.values()))
        if order.index(origins["TEST.CROP"]) > order.index(origins["DATA.RESIZE"]):
            problem = f"has no effect, as DATA.RESIZE is {resize}; set that key instead."
            yield "TEST.CROP", problem, ("DATA.RESIZE",)


def _training(cfg: CfgNode) -> Iterator[Conflict]:
    scheduler = cfg.TRAIN.LR_SCHEDULER
    if scheduler.NAME == "multistep" and not scheduler.MULTISTEPS:
        problem = "is empty; the multistep schedule needs epochs, such as [30, 60]."
        yield "TRAIN.LR_SCHEDULER.MULTISTEPS", problem, ()
    if cfg.DATA.FOLDS == 1:
        yield "DATA.FOLDS", "is 1; it must be at least 2, or 0 for none.", ()
    elif max(1, cfg.DATA.FOLDS) <= cfg.DATA.FOLD:
        problem = f"is {cfg.DATA.FOLD}; it must be less than DATA.FOLDS, {cfg.DATA.FOLDS}."
        yield "DATA.FOLD", problem, ("DATA.FOLDS",)
    if not cfg.AMP_ENABLE and cfg.PRECISION not in ([], ["float", "float"]):
        yield "AMP_ENABLE", f"is False, but PRECISION is {cfg.PRECISION}; keep one.", ()
    if "int16" in cfg.PRECISION and not allows_int16(cfg):
        problem = "is int16, which needs MODEL.KERNELS auto and TRAIN.COMPILE False."
        yield "PRECISION", problem, ("MODEL.KERNELS", "TRAIN.COMPILE")

    split = cfg.IPU.LAYERS_PER_IPU
    devices = cfg.IPU.IPUS
    if split == "auto" and not devices:
        yield "IPU.IPUS", "must give the number of devices when LAYERS_PER_IPU is auto.", ()
    if split != "auto" and devices not in (0, len(split) or 1):
        problem = (
            f"is {devices}, but LAYERS_PER_IPU is {split}; make that auto, or make them agree."
        )
        yield "IPU.IPUS", problem, ("IPU.LAYERS_PER_IPU",)


def allows_int16(cfg: CfgNode) -> bool:
    return bool(cfg.MODEL.KERNELS == "auto" and not cfg.TRAIN.COMPILE)
