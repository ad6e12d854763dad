"""Checks the rules that span several keys. The rules about a device are checked with its layout."""

from __future__ import annotations

from typing import TYPE_CHECKING, Iterable, Iterator, Sequence, Tuple

from swin.config import needs
from swin.config.keys import DEFAULTS, KEYS
from swin.config.layers import Level
from swin.errors import counted
from swin.model.architecture import BLOCKS, SECTIONS, Architecture
from swin.model.drop import select_blocks
from swin.objectives import OBJECTIVES

if TYPE_CHECKING:
    from swin.config.merge import Config

# The key at fault, a sentence that says why, and the other keys that the rule read.
Conflict = Tuple[str, str, Sequence[str]]


def conflicts(cfg: Config) -> Iterator[Conflict]:
    """Yield every conflict among the keys of a merged config."""
    shape_keys = ["MODEL.TYPE", *(key for key in KEYS if key.startswith(f"{cfg.shape_section}."))]
    for key, problem in [*_model(cfg), *_unused_shape_keys(cfg)]:
        yield key, f"{key} {problem}", shape_keys
    for key, problem, others in _training(cfg):
        yield key, f"{key} {problem}", others
    if (task := cfg.model.task) not in OBJECTIVES:
        yield (
            "MODEL.TASK",
            f"MODEL.TASK is {task!r}; it must be one of {', '.join(OBJECTIVES)}, or a task that "
            "your code has registered; run that with --import.",
            (),
        )
        return
    for key, problem in cfg.objective_class.check_settings(cfg.task_settings, cfg.backbone):
        yield key, f"{key} {problem}", ["MODEL.TASK"]
    for feature, other, refusal in needs.unmet(needs.features_of(cfg)):
        yield feature.key, refusal, [other.key]


def _model(cfg: Config) -> Iterator[tuple[str, str]]:
    section = cfg.shape_section
    arch = cfg.backbone
    stages = len(arch.depths)
    if not 1 <= stages <= 8:
        yield f"{section}.DEPTHS", f"has {stages} stages; it must have 1 to 8."
        return
    per_stage = f"but DEPTHS has {counted(stages, 'stage')}; give one entry for each."
    if len(arch.num_heads) != stages:
        yield f"{section}.NUM_HEADS", f"is {list(arch.num_heads)}, {per_stage}"
    for index, stage in enumerate(arch.stages):
        if stage.dim % stage.heads:
            given = f"gives stage {index} {stage.heads} heads"
            yield f"{section}.NUM_HEADS", f"{given}; they must divide its width, {stage.dim}."
            break
    if arch.hidden_dim(arch.embed_dim) < 1:
        yield f"{section}.MLP_RATIO", f"is {arch.mlp_ratio}, which leaves the MLP no width."
    windows = arch.pretrained_window_sizes
    if any(windows) and len(windows) != stages:
        yield f"{section}.PRETRAINED_WINDOW_SIZES", f"is {list(windows)}, {per_stage}"
    if arch.experts:
        yield from ((f"{section}.{key}", problem) for key, problem in _experts(arch, per_stage))
    if arch.patch_size > min(arch.img_size):
        yield "DATA.IMG_SIZE", f"is {cfg.data.img_size}, less than one patch of {arch.patch_size}."
    if arch.stem == "conv" and 2 ** (len(arch.stem_widths) - 1) != max(2, arch.patch_size):
        problem = "MODEL.STEM conv halves the image in steps, so use 2, 4, 8 or 16."
        yield f"{section}.PATCH_SIZE", f"is {arch.patch_size}; {problem}"
    if stages < cfg.model.freeze_stages:
        yield "MODEL.FREEZE_STAGES", f"is {cfg.model.freeze_stages}; the model has {stages} stages."
    try:
        select_blocks(cfg.model.drop.layers, arch.depth)
    except ValueError as expected:
        yield "MODEL.DROP.LAYERS", f"is {cfg.model.drop.layers!r}; it must be {expected}."
    for key in ("DATA.MEAN", "DATA.STD"):
        values = cfg.values[key]
        if len(values) not in (1, arch.in_chans) and values != DEFAULTS[key]:
            yield key, f"has {len(values)} values; give one, or one per channel ({arch.in_chans})."


def _unused_shape_keys(cfg: Config) -> Iterator[tuple[str, str]]:
    """Refuse keys that size another kind of block, unless a later layer chose this kind."""
    for key in keys_of_other_blocks(cfg.model.type, cfg.origins):
        given = cfg.layers[cfg.origins[key]].values[key]
        if given != DEFAULTS[key] and not cfg.is_set_later("MODEL.TYPE", key):
            counterpart = f"{cfg.shape_section}.{key.rpartition('.')[2]}"
            remedy = f"set {counterpart}" if counterpart in KEYS else "leave it out"
            yield key, f"has no effect, as MODEL.TYPE is {cfg.model.type}; {remedy}."


def keys_of_other_blocks(block: str, keys: Iterable[str]) -> list[str]:
    """Return those of the keys that size another kind of block than `block`."""
    others = tuple(f"{name}." for name in SECTIONS if name != BLOCKS[block].section)
    return [key for key in keys if key.startswith(others)]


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


def _training(cfg: Config) -> Iterator[Conflict]:
    resize = cfg.data.resize
    contradicts = resize and (resize == "crop") != cfg.test.crop
    if contradicts and cfg.is_set_later("TEST.CROP", "DATA.RESIZE"):
        problem = f"has no effect, as DATA.RESIZE is {resize}; set that key instead."
        yield "TEST.CROP", problem, ("DATA.RESIZE",)
    if resize == "keep" and cfg.level("DATA.RESIZE") > Level.WEIGHTS:
        yield "DATA.RESIZE", "is keep, which only an ONNX file can be; use crop, squash or pad.", ()
    scheduler = cfg.train.lr_scheduler
    if scheduler.name == "multistep" and not scheduler.multisteps:
        problem = "is empty; the multistep schedule needs epochs, such as [30, 60]."
        yield "TRAIN.LR_SCHEDULER.MULTISTEPS", problem, ()
    if cfg.data.folds == 1:
        yield "DATA.FOLDS", "is 1; it must be at least 2, or 0 for none.", ()
    elif max(1, cfg.data.folds) <= cfg.data.fold:
        problem = f"is {cfg.data.fold}; it must be less than DATA.FOLDS, {cfg.data.folds}."
        yield "DATA.FOLD", problem, ("DATA.FOLDS",)
    if not cfg.amp_enable and cfg.precision not in ([], ["float", "float"]):
        yield "AMP_ENABLE", f"is False, but PRECISION is {cfg.precision}; keep one.", ()

    split = cfg.ipu.layers_per_ipu
    devices = cfg.ipu.ipus
    if split == "auto" and not devices:
        yield "IPU.IPUS", "must give the number of devices when LAYERS_PER_IPU is auto.", ()
    if split != "auto" and devices not in (0, len(split) or 1):
        problem = (
            f"is {devices}, but LAYERS_PER_IPU is {split}; make that auto, or make them agree."
        )
        yield "IPU.IPUS", problem, ("IPU.LAYERS_PER_IPU",)
