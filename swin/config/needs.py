"""Decides which features can be combined, by comparing what each needs with what the others offer.

A feature is a config key in use, an argument, a task, a device, a layout or an export format. It
offers every capability in `NEEDS` that it does not list as lacking. docs/reference.md and the tests
of pairs are generated from these tables.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Collection, Iterable, Iterator, NamedTuple

from swin.config.keys import DEFAULTS, Scope, keys_in
from swin.errors import raise_all
from swin.model.architecture import BLOCKS
from swin.model.heads import HeadInput
from swin.objectives import objective_class
from swin.objectives.base import IMAGE_AUGMENTATION_OFF, TASK_OFFERS, Objective

if TYPE_CHECKING:
    from swin.config.merge import Config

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
    """Something that a command uses, with the capabilities that it needs and those it lacks."""

    name: str  # as the user wrote it, such as "TRAIN.PROBE first"
    remedy: str  # how to do without it, as an imperative without a capital
    needs: Collection[str] = ()
    lacks: Collection[str] = ()
    key: str = ""  # the config key that turns it on


class KeyFeature(NamedTuple):
    """A feature that a config key turns on, by any value but `off`, or only by the values `on`."""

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
# The flags with which `predict` writes a task's own files
_FILES = {
    "masks": "dense_output",
    "probabilities": "dense_output",
    "boxes": "objects",
    "coco": "objects",
}
FILE_FLAGS = {
    flag: Feature(f"--{flag}", f"leave out --{flag}", [need]) for flag, need in _FILES.items()
}


def device_feature(device: str) -> Feature:
    return Feature(f"MODEL.DEVICE {device}", "use another device", lacks=DEVICE_LACKS[device])


def task_feature(task: str) -> Feature:
    """Return what a task needs and lacks, as the members of its objective declare."""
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
    """Return what a kind of block needs and lacks. Experts take varying numbers of tokens."""
    needs = ["routed_shapes"] if has_experts else []
    lacks = [] if BLOCKS[block].shrinks else ["resizing"]
    return Feature(f"MODEL.TYPE {block}", "choose another MODEL.TYPE", needs, lacks, "MODEL.TYPE")


def features_of(cfg: Config, training: bool = True) -> list[Feature]:
    """Return the features that a config uses, in training or else in inference."""
    features = []
    for declared in KEY_FEATURES:
        value = cfg.values[declared.key]
        if declared.is_on(value) and (training or declared.in_inference):
            features.append(declared.feature(value))
    block = block_feature(cfg.model.type, bool(cfg.backbone.experts))
    return [*features, task_feature(cfg.model.task), block]


def unmet(features: Iterable[Feature]) -> Iterator[tuple[Feature, Feature, str]]:
    """Yield each feature with another that lacks something it needs, and the refusal's text."""
    listed = list(features)
    for feature in listed:
        for other in listed:
            missing = [need for need in feature.needs if need in other.lacks]
            if missing and other is not feature:
                # Changing the task is the last resort.
                first, second = sorted([feature, other], key=lambda one: one.key == "MODEL.TASK")
                remedies = f"{first.remedy[0].upper()}{first.remedy[1:]}, or {second.remedy}"
                need = NEEDS.get(missing[0], "support in the library that loads the file")
                text = (
                    f"{feature.name} needs {need}, which {other.name} does not offer. {remedies}."
                )
                yield feature, other, text


def check(*features: Feature) -> None:
    """Raise one InputError that names every pair of these features that cannot be combined."""
    raise_all([text for _, _, text in unmet(features)])
