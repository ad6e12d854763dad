"""Rejects settings that cannot be combined: incompatible features, and conflicting config keys.

A feature is a config key in use, an argument, a task, a device, a parallel layout or an export
format. Two features are incompatible if one needs a capability in `NEEDS` that the other lists as
lacking. docs/reference.md and the tests of feature pairs are generated from these tables.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, Collection, Iterable, Iterator, NamedTuple

from swin.config.keys import DEFAULTS, KEYS, Scope, keys_in
from swin.config.layers import Level
from swin.errors import counted, raise_all
from swin.model.architecture import BLOCKS, SECTIONS, Architecture
from swin.model.drop import select_blocks
from swin.model.heads import HeadInput
from swin.objectives import OBJECTIVES, objective_class
from swin.objectives.base import IMAGE_AUGMENTATION_OFF, TASK_OFFERS, Objective

if TYPE_CHECKING:
    from swin.config import Config

# Each capability, in the words that complete the sentence "this feature needs ...". The export
# formats have further ones, which `swin.formats.base.needs_of` lists.
NEEDS = {
    "varying_shapes": "tensor shapes that change between updates",
    "routed_shapes": "tensor shapes that depend on the images",
    "torch_compile": "torch.compile",
    "cpu_kernels": "swin's compiled CPU kernels",
    "eager_torch": "code that torch runs eagerly",
    "host_step": "a step on the host in every update",
    "eval_targets": "targets in evaluation",
    "model_input": "its own `model_input`",
    "all_stages": "every stage's feature map",
    "second_model": "a second model on the device",
    "unsharded_model": "weights that are not sharded",
    "sharding": "torch's sharding of weights (the IPU has TRAIN.OPTIMIZER.RTS instead)",
    "frozen_stages": "frozen stages",
    "row_updates": "updates of single rows of the head",
    "muon": "the Muon optimizer",
    "all_logits": "the logits of all classes in training",
    "updates": "optimizer updates",
    "linear_head": "a head that is one linear layer",
    "trainable_head": "a head that trains",
    **TASK_OFFERS,
}


class Feature(NamedTuple):
    """An option, task or device in use, with the capabilities that it needs and that it lacks.

    Two features cannot be combined if one needs a capability that the other lacks.
    """

    name: str  # as the user wrote it, such as "TRAIN.PROBE first"
    remedy: str  # how to do without it, as an imperative without a capital
    needs: Collection[str] = ()
    lacks: Collection[str] = ()
    key: str = ""  # the config key that turns it on


class KeyFeature(NamedTuple):
    """Declares the capabilities that a config key needs, and rules out, when it is turned on.

    The key is on if its value is in `on`, or, where `on` is empty, if its value is not `off`.
    """

    key: str
    off: Any
    needs: Collection[str] = ()
    lacks: Collection[str] = ()
    on: Collection[Any] = ()
    in_inference: bool = False  # it also applies to `eval` and `predict`

    def is_on(self, value: Any) -> bool:
        return value in self.on if self.on else value != self.off

    def feature(self, value: Any) -> Feature:
        remedy = f"set {self.key} {self.off if self.off != '' else repr('')}"
        shown = f"[{', '.join(map(str, value))}]" if isinstance(value, list) else value
        return Feature(f"{self.key} {shown}".strip(), remedy, self.needs, self.lacks, self.key)


KEY_FEATURES = [
    KeyFeature(
        "MODEL.HEAD.SAMPLED_CLASSES",
        0,
        needs=[
            *("class_logits", "host_step", "row_updates", "unsharded_model"),
            *("linear_head", "trainable_head"),
        ],
        lacks=["all_logits"],
    ),
    KeyFeature(
        "TRAIN.DISTILL.TEACHER", "", ["class_logits", "all_logits", "second_model", "updates"]
    ),
    KeyFeature("TRAIN.PROBE", "none", ["probe", "all_logits", "linear_head", "trainable_head"]),
    KeyFeature("TRAIN.PROBE", "none", lacks=["updates"], on=["only"]),
    KeyFeature("TRAIN.BALANCE", "none", ["balancing"]),
    KeyFeature("TRAIN.IMG_SIZES", [], ["resizing", "varying_shapes", "updates"]),
    KeyFeature("TRAIN.SHARD_SIZE", 0, ["sharding"], lacks=["unsharded_model"]),
    KeyFeature("TRAIN.OPTIMIZER.NAME", "adamw", lacks=["row_updates"], on=["lamb", "muon"]),
    KeyFeature("TRAIN.OPTIMIZER.NAME", "adamw", ["muon"], on=["muon"]),
    KeyFeature("MODEL.FREEZE_STAGES", 0, ["frozen_stages"]),
    KeyFeature("MODEL.DROP.TYPE", "npu_drop_path", ["varying_shapes"], on=["layer_dropout"]),
    KeyFeature("TEST.CALIBRATE", False, ["image_outputs"]),
    KeyFeature(
        "TRAIN.COMPILE",
        False,
        needs=["torch_compile"],
        lacks=["routed_shapes", "cpu_kernels"],
        in_inference=True,
    ),
    KeyFeature("MODEL.KERNELS", "auto", lacks=["cpu_kernels"], in_inference=True),
    KeyFeature("MODEL.KERNELS", "auto", ["eager_torch"], on=["triton"], in_inference=True),
    KeyFeature("PRECISION", "float", ["cpu_kernels"], on=[["int16", "float"]], in_inference=True),
    *(KeyFeature(key, off, ["image_augmentation"]) for key, off in IMAGE_AUGMENTATION_OFF.items()),
    *(
        KeyFeature(key, DEFAULTS[key], ["zooming" if key == "AUG.ZOOM" else "dense_output"])
        for key in keys_in(Scope.DENSE)
    ),
]

DEVICE_LACKS = {
    "cpu": [],
    "cuda": [],
    "npu": ["varying_shapes", "routed_shapes", "torch_compile"],
    "ipu": [
        *("varying_shapes", "routed_shapes", "torch_compile", "eager_torch", "host_step", "muon"),
        *("eval_targets", "model_input", "all_stages", "second_model", "sharding"),
    ],
}

PIPELINE = Feature(
    "--pipeline", "leave out --pipeline", ["unsharded_model"], ["all_stages", "frozen_stages"]
)
USER_MODEL = Feature(
    "`model`", "put your change into a block for swin.register_block", ["eager_torch"]
)
TRAINED_USER_MODEL = USER_MODEL._replace(needs=["eager_torch", "unsharded_model"])
USER_LOSS = Feature("`loss`", "leave out `loss`", ["targets", "all_logits"])
USER_TRANSFORM = Feature("`transform`", "use the AUG keys instead", ["image_augmentation"])
TTA = Feature("--tta", "leave out --tta", ["averaging"])
ENSEMBLE = Feature("An ensemble", "give one checkpoint", ["averaging"])
# `eval` runs an ensemble's models in turn, but `predict` keeps them all on the device.
PREDICTING_ENSEMBLE = ENSEMBLE._replace(needs=[*ENSEMBLE.needs, "second_model"])
MIN_CONFIDENCE = Feature("--min-confidence", "leave out --min-confidence", ["confidence"])
HEATMAPS = Feature("--heatmaps", "leave out --heatmaps", ["linear_head"])
FILE_FLAGS = {  # with which `predict` writes a task's own files
    "masks": Feature("--masks", "leave out --masks", ["dense_output"]),
    "probabilities": Feature("--probabilities", "leave out --probabilities", ["dense_output"]),
    "boxes": Feature("--boxes", "leave out --boxes", ["objects"]),
    "coco": Feature("--coco", "leave out --coco", ["objects"]),
}


def device_feature(device: str) -> Feature:
    return Feature(f"MODEL.DEVICE {device}", "use another device", lacks=DEVICE_LACKS[device])


def task_feature(task: str) -> Feature:
    """Return a `Feature` with the capabilities that a task needs and those it does not support."""
    objective = objective_class(task)
    needs = {
        "eval_targets": objective.needs_targets,
        "host_step": objective.needs_host,
        "model_input": objective.model_input is not Objective.model_input,
        "all_stages": objective.head.takes is HeadInput.PYRAMID,
        **dict.fromkeys(objective.needs, True),
    }
    lacks = TASK_OFFERS.keys() - objective.all_offers()
    if objective.head is not Objective.head:
        lacks.add("linear_head")
    needed = [need for need, is_needed in needs.items() if is_needed]
    return Feature(f"MODEL.TASK {task}", "choose another task", needed, lacks, "MODEL.TASK")


def block_feature(block: str, has_experts: bool) -> Feature:
    """Return a `Feature` with the capabilities that the MODEL.TYPE `block` needs and lacks.

    A model that `has_experts` (a mixture of experts) needs support for data-dependent tensor
    shapes.
    """
    needs = ["routed_shapes"] if has_experts else []
    lacks = [] if BLOCKS[block].shrinks else ["resizing"]
    return Feature(f"MODEL.TYPE {block}", "choose another MODEL.TYPE", needs, lacks, "MODEL.TYPE")


def features_of(cfg: Config, training: bool = True) -> list[Feature]:
    """Return the config's active options, task and model type, to check for compatibility.

    If `training` is False, the options that affect only training are left out.
    """
    features = []
    for declared in KEY_FEATURES:
        value = cfg.values[declared.key]
        if declared.is_on(value) and (training or declared.in_inference):
            features.append(declared.feature(value))
    block = block_feature(cfg.model.type, bool(cfg.backbone.experts))
    return [*features, task_feature(cfg.model.task), block]


def unmet(features: Iterable[Feature]) -> Iterator[tuple[Feature, Feature, str]]:
    """Yield (feature, other, error message) wherever `other` lacks a capability `feature` needs."""
    for feature, other in itertools.permutations(features, 2):
        if missing := [need for need in feature.needs if need in other.lacks]:
            # Changing the task is the last resort.
            first, second = sorted([feature, other], key=lambda one: one.key == "MODEL.TASK")
            remedies = f"{first.remedy[0].upper()}{first.remedy[1:]}, or {second.remedy}"
            need = NEEDS.get(missing[0], "support in the library that loads the file")
            text = f"{feature.name} needs {need}, which {other.name} does not offer. {remedies}."
            yield feature, other, text


def check(*features: Feature) -> None:
    """Raise one InputError that lists each pair of `features` that is incompatible, if any is."""
    raise_all([text for _, _, text in unmet(features)])


def conflicts(cfg: Config) -> Iterator[tuple[str, str, Collection[str]]]:
    """Yield (key at fault, error message, other keys involved) for each conflict in a config.

    The conflicts that depend on the device or the ranks are found by `build_layout`.
    """
    shape_keys = ["MODEL.TYPE", *(key for key in KEYS if key.startswith(f"{cfg.shape_section}."))]
    for key, problem in [*_model_conflicts(cfg), *_unused_shape_keys(cfg)]:
        yield key, f"{key} {problem}", shape_keys
    for key, problem in _training_conflicts(cfg):
        yield key, f"{key} {problem}", ["DATA.RESIZE", "DATA.FOLDS", "IPU.LAYERS_PER_IPU"]
    if cfg.model.task not in OBJECTIVES:
        problem = (
            f"MODEL.TASK is {cfg.model.task!r}; it must be one of {', '.join(OBJECTIVES)}, or a "
            "task that your code has registered; run that with --import."
        )
        yield "MODEL.TASK", problem, []
        return
    for key, problem in cfg.objective_class.check_settings(cfg.task_settings, cfg.backbone):
        yield key, f"{key} {problem}", ["MODEL.TASK"]
    optimizer = cfg.train.optimizer
    has_pyramid = cfg.objective_class.head.takes is HeadInput.PYRAMID
    has_part = {"blocks": True, "stem": cfg.model.stem == "conv", "head": has_pyramid}
    if optimizer.name == "muon" and not any(has_part[part] for part in optimizer.muon_parts):
        key = "TRAIN.OPTIMIZER.MUON_PARTS"
        problem = f"is {optimizer.muon_parts}, which gives Muon no weights of this model"
        yield key, f"{key} {problem}; add blocks.", ["MODEL.TASK", "MODEL.STEM"]
    for feature, other, refusal in unmet(features_of(cfg)):
        yield feature.key, refusal, [other.key]


def _model_conflicts(cfg: Config) -> Iterator[tuple[str, str]]:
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
        for key, problem in _expert_conflicts(arch, per_stage):
            yield f"{section}.{key}", problem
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
    """Yield (key, error text) for each architecture key that was set but that MODEL.TYPE ignores.

    An example is MODEL.SWIN.DEPTHS with `swinv2`. It is no error if MODEL.TYPE was set by a config
    source that overrides the key's source.
    """
    for key in keys_of_other_blocks(cfg.model.type, cfg.origins):
        given = cfg.layers[cfg.origins[key]].values[key]
        if given != DEFAULTS[key] and not cfg.is_set_later("MODEL.TYPE", key):
            counterpart = f"{cfg.shape_section}.{key.rpartition('.')[2]}"
            remedy = f"set {counterpart}" if counterpart in KEYS else "leave it out"
            yield key, f"has no effect, as MODEL.TYPE is {cfg.model.type}; {remedy}."


def keys_of_other_blocks(block: str, keys: Iterable[str]) -> list[str]:
    """Return the config `keys` in the architecture section of a MODEL.TYPE other than `block`."""
    others = tuple(f"{name}." for name in SECTIONS if name != BLOCKS[block].section)
    return [key for key in keys if key.startswith(others)]


def _expert_conflicts(arch: Architecture, per_stage: str) -> Iterator[tuple[str, str]]:
    experts = arch.experts
    blocks = [list(indices) for indices in experts.moe_blocks]
    if len(blocks) != len(arch.depths):
        yield "MOE_BLOCKS", f"is {blocks}, {per_stage}"
    for stage, (indices, depth) in enumerate(zip(blocks, arch.depths)):
        if max(indices) >= depth:
            problem = f"names block {max(indices)} of stage {stage}, which has 0 to {depth - 1}."
            yield "MOE_BLOCKS", problem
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
        yield "GATE_NOISE", "is 0, which the load loss divides by. Raise it, or set IS_GSHARD_LOSS."


def _training_conflicts(cfg: Config) -> Iterator[tuple[str, str]]:
    resize = cfg.data.resize
    contradicts = resize and (resize == "crop") != cfg.test.crop
    if contradicts and cfg.is_set_later("TEST.CROP", "DATA.RESIZE"):
        yield "TEST.CROP", f"has no effect, as DATA.RESIZE is {resize}; set that key instead."
    if resize == "keep" and cfg.level("DATA.RESIZE") > Level.WEIGHTS:
        yield "DATA.RESIZE", "is keep, which only an ONNX file can be; use crop, squash or pad."
    scheduler = cfg.train.lr_scheduler
    if scheduler.name == "multistep" and not scheduler.multisteps:
        problem = "is empty; the multistep schedule needs epochs, such as [30, 60]."
        yield "TRAIN.LR_SCHEDULER.MULTISTEPS", problem
    if cfg.data.folds == 1:
        yield "DATA.FOLDS", "is 1; it must be at least 2, or 0 for none."
    elif max(1, cfg.data.folds) <= cfg.data.fold:
        yield "DATA.FOLD", f"is {cfg.data.fold}; it must be less than DATA.FOLDS, {cfg.data.folds}."
    if not cfg.amp_enable and cfg.precision not in ([], ["float", "float"]):
        yield "AMP_ENABLE", f"is False, but PRECISION is {cfg.precision}; keep one."

    split = cfg.ipu.layers_per_ipu
    devices = cfg.ipu.ipus
    if split == "auto" and not devices:
        yield "IPU.IPUS", "must give the number of devices when LAYERS_PER_IPU is auto."
    if split != "auto" and devices not in (0, len(split) or 1):
        remedy = "make that auto, or make them agree"
        yield "IPU.IPUS", f"is {devices}, but LAYERS_PER_IPU is {split}; {remedy}."
