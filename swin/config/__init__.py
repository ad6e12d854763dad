"""Merges config values from files, flags and checkpoints into one frozen, validated `Config`."""

from __future__ import annotations

import copy
import os
import re
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Mapping, Sequence

from yacs.config import CfgNode

from swin.config import needs
from swin.config.keys import DEFAULTS, Keys, field_values
from swin.config.layers import (
    COMMAND_LINE,
    Layer,
    Level,
    Opts,
    dump,
    file_layers,
    flatten,
    nest,
    opts_layer,
)
from swin.data.spec import TargetKind
from swin.data.transforms.augment import Augmentation
from swin.data.transforms.mixing import Mixing
from swin.data.transforms.preprocess import LARGEST_UNCROPPED, Preprocessing
from swin.engine.devices.base import FLOAT, Precision
from swin.errors import InputError, raise_all
from swin.model.architecture import BLOCKS, Architecture
from swin.model.blocks import Block
from swin.model.blocks.moe import Experts
from swin.model.blocks.v2 import BlockV2
from swin.model.drop import DropSchedule
from swin.model.geometry import Size
from swin.objectives import OBJECTIVES, objective_class
from swin.objectives.base import Objective

__all__ = ["Layer", "Level", "Opts", "dump", "flatten", "nest"]  # beside the names defined here

_DATASET_CLASSES = {"fashion_mnist": 10, "imagenet22K": 21_841}
# Microsoft's files leave these settings of the paper to their code's defaults, which ours are not.
_MICROSOFT_DEFAULTS = {"AUG.HFLIP": 0.5, "DATA.COPIES": "keep"}
_MICROSOFT_NAME = re.compile(
    r"swin(v2|_mlp|_moe)?_(tiny|small|base|large)(_c\d+)?_patch4_window\d\w*"
    r"|simmim_(pretrain|finetune)"
)


@dataclass(frozen=True, eq=False, repr=False)
class Config(Keys):
    """The merged config: a field for each config key, and the settings derived from the keys.

    It is merged from `layers`, each of which holds the values of one source, such as a YAML file.
    """

    layers: Sequence[Layer] = ()  # in order of precedence, the weakest first
    values: Mapping[str, Any] = field(default_factory=dict)  # by KEY.PATH, to store and to show
    origins: Mapping[str, int] = field(default_factory=dict)  # KEY.PATH -> index into `layers`

    def origin(self, key: str) -> str | None:
        """Return the name of the source (such as a file) that set a key, or None for a default."""
        return self.layers[self.origins[key]].name if key in self.origins else None

    def level(self, key: str) -> int:
        """Return the precedence `Level` of the source that set a key, or 0 for a default value."""
        return self.layers[self.origins[key]].level if key in self.origins else 0

    def is_argument(self, key: str) -> bool:
        """Return whether `key` was set by a flag, by --opts or by a Python call's arguments."""
        return self.origin(key) == COMMAND_LINE

    def is_set_later(self, key: str, other: str) -> bool:
        """Return whether the source that set `key` overrides the source that set key `other`."""
        return self.origins.get(key, -1) > self.origins.get(other, -1)

    def with_layers(self, *layers: Layer) -> Config:
        """Return a validated config with more sources of values merged in by their precedence."""
        added = [layer for layer in layers if layer.values or layer.problems]
        return merge([*self.layers, *added]) if added else self

    def with_values(self, values: Mapping[str, Any], origin: str = "this run") -> Config:
        """Return a config in which `values` that swin derived override all other sources.

        Conflicts between keys are not checked. `origin` names the values' source in messages.
        """
        layer = Layer.parse(origin, Level.RESOLVED, values)
        raise_all(layer.problems)
        return _overlay([*self.layers, layer])

    @property
    def objective_class(self) -> type[Objective]:
        return objective_class(self.model.task)

    @property
    def task_settings(self) -> dict[str, Any]:
        """The values of the keys that the task lists in its `config_keys`."""
        return {key: self.values[key] for key in self.objective_class.config_keys}

    @property
    def target_kind(self) -> TargetKind:
        """The kind of label that each image needs. Pure distillation makes labels optional."""
        if self.train.distill.teacher and self.train.distill.weight == 1:
            return TargetKind.OPTIONAL_CLASS
        return TargetKind(self.objective_class.targets)

    @property
    def shape_section(self) -> str:
        """The config section with the architecture keys of MODEL.TYPE, such as `MODEL.SWINV2`."""
        return BLOCKS[self.model.type].section

    @property
    def fixed_precision(self) -> Precision | None:
        """The precision that the config asks for, or None if the device is to choose."""
        if self.precision:
            return Precision(*self.precision)
        return None if self.amp_enable else FLOAT

    @property
    def training_sizes(self) -> list[Size]:
        """The (height, width) of each entry of TRAIN.IMG_SIZES; empty if training uses one size."""
        return [_height_and_width(size) for size in self.train.img_sizes]

    @cached_property
    def backbone(self) -> Architecture:
        """The architecture with a linear head, whatever the task."""
        model = self.model
        block = BLOCKS[model.type]
        section = getattr(model, self.shape_section.rpartition(".")[2].lower())
        shape = {name: _as_tuples(value) for name, value in vars(section).items()}
        experts = {f.name: shape.pop(f.name) for f in fields(Experts) if f.name in shape}
        return Architecture(
            block.version,
            _height_and_width(self.data.img_size),
            num_classes=model.num_classes,
            sampled_classes=min(model.head.sampled_classes, model.num_classes),
            custom_block=None if block in (Block, BlockV2) else block,
            experts=Experts(**experts),
            stem=model.stem,
            always_shift=model.always_shift,
            head_channels=model.seg.channels,
            auxiliary_channels=model.seg.aux_channels,
            head_norm=model.seg.norm,
            **shape,
        )

    @cached_property
    def arch(self) -> Architecture:
        """The architecture with the task's head."""
        return replace(self.backbone, head=self.objective_class.head)

    @cached_property
    def drop_schedule(self) -> DropSchedule:
        drop = self.model.drop
        return DropSchedule(
            self.model.drop_path_rate,
            drop.scale,
            drop.layers,
            drop.unit == "block",
            drop.rescale,
            with_seeds=bool(self.backbone.experts),
        )

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """How an image is decoded, resized and normalized for the model."""
        data = self.data
        size = self.backbone.img_size
        channels = self.backbone.in_chans
        crops = self.test.crop and max(size) > LARGEST_UNCROPPED
        if data.resize:
            crops = data.resize == "crop"
        preprocessing = Preprocessing(
            size,
            channels,
            mean=_per_channel(data.mean, channels),
            std=_per_channel(data.std, channels),
            interpolation=data.interpolation,
            crop_pct=self.test.crop_pct if crops else None,
            pads=data.resize == "pad",
            exif_rotate=data.exif_rotate,
            max_pixels=data.max_pixels,
            pixel_range=(data.pixel_range[0], data.pixel_range[1]) if data.pixel_range else None,
            bands=tuple(data.bands),
            rounds_deep=data.round_to_8_bits,
            crop_squash=self.test.crop_squash,
            crop_rounding=self.test.crop_rounding,
        )
        if data.resize == "keep":
            return replace(preprocessing, whole="keep")
        return self.objective_class.adapt_preprocessing(preprocessing, self.task_settings)

    @cached_property
    def augmentation(self) -> Augmentation:
        aug = self.aug
        return Augmentation(
            crop_scale=aug.crop_scale,
            crop_ratio=aug.crop_ratio,
            crops_follow_image=self.data.resize in ("squash", "pad"),
            zoom=aug.zoom,
            object_crops=aug.object_crops,
            shift=aug.shift,
            hflip=aug.hflip,
            vflip=aug.vflip,
            rotation=aug.rotate,
            quarter_turn=aug.rot90,
            policy=aug.auto_augment,
            colour_jitter=aug.color_jitter,
            erase_chance=aug.reprob,
            erase_mode=aug.remode,
            erase_count=aug.recount,
            reduced_decode=self.data.reduced_decode,
        )

    @cached_property
    def mixing(self) -> Mixing:
        aug = self.aug
        return Mixing(
            mixup=aug.mixup,
            cutmix=aug.cutmix,
            cutmix_sides=aug.cutmix_minmax,
            chance=aug.mixup_prob,
            cutmix_chance=aug.mixup_switch_prob,
            mode=aug.mixup_mode,
        )


def load(source: Any, opts: Opts = ()) -> Config:
    """Return the `Config` from a path, a bundled config's name, a CfgNode or another Config.

    `opts` are overrides of single keys, as a dict or as KEY VALUE pairs.
    """
    if isinstance(source, Config):
        return source.with_layers(opts_layer(opts))
    if isinstance(source, CfgNode):
        return merge([*_layers_of(source), opts_layer(opts)])
    if isinstance(source, (str, os.PathLike)):
        return merge([*file_layers(os.fspath(source)), opts_layer(opts)])
    raise InputError(
        f"`cfg` is a {type(source).__name__}; it must be a path, a shipped config's name or a "
        "CfgNode. Give single keys as `opts`."
    )


def merge(layers: Sequence[Layer]) -> Config:
    """Merge the values of each config source (a `Layer`) over the defaults, into a `Config`.

    Raise one InputError that lists all invalid values and conflicting keys.
    """
    cfg = _overlay(layers)
    problems = [problem for layer in cfg.layers for problem in layer.problems]
    # A key that could not be parsed keeps its earlier value, which must not be blamed.
    unparsed = {key for layer in layers for key in layer.unparsed}
    for key, problem, others in needs.conflicts(cfg):
        if not unparsed & {key, *others}:
            problems.append(f"{cfg.origin(key) or 'the defaults'}: {problem}")
    raise_all(problems)
    return cfg


def _overlay(layers: Sequence[Layer]) -> Config:
    """Merge the values of each config source (a `Layer`) over the defaults, without validation."""
    layers = sorted(layers, key=lambda layer: layer.level)
    origins = {key: index for index, layer in enumerate(layers) for key in layer.values}
    given = {key: layers[index].values[key] for key, index in origins.items()}
    defaults = {**DEFAULTS, **_implied_defaults(layers, given)}
    task = given.get("MODEL.TASK", defaults["MODEL.TASK"])
    # The task's defaults win over the shipped files, up to the first layer that names the task.
    tasks = [layer.values.get("MODEL.TASK") for layer in layers]
    first_for_task = [*tasks, task].index(task)
    for key, value in (objective_class(task).defaults if task in OBJECTIVES else {}).items():
        defaults[key] = value
        index = origins.get(key, first_for_task)
        if index < first_for_task and layers[index].level is Level.SHIPPED:
            del origins[key], given[key]
    values = {**defaults, **given}
    for key in needs.keys_of_other_blocks(values["MODEL.TYPE"], given):
        values[key] = DEFAULTS[key]
    values = copy.deepcopy(values)
    return Config(**field_values(Keys, values), layers=layers, values=values, origins=origins)


def _implied_defaults(layers: Sequence[Layer], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return config defaults that follow from other keys, such as a dataset's number of classes.

    `given` holds the values that the config sources (`layers`) set. A MODEL.NAME from Microsoft's
    Swin repository also implies the defaults of Microsoft's code.
    """
    values = {**DEFAULTS, **given}
    implied: dict[str, Any] = {}
    if values["DATA.DATASET"] in _DATASET_CLASSES:
        implied["MODEL.NUM_CLASSES"] = _DATASET_CLASSES[values["DATA.DATASET"]]
    names = [layer.values.get("MODEL.NAME", "") for layer in layers if layer.name != COMMAND_LINE]
    if any(map(_MICROSOFT_NAME.fullmatch, names)):
        implied.update(_MICROSOFT_DEFAULTS)
    # Microsoft's files give the number of experts only in their name, and never name a task.
    experts = re.search(r"_(\d{1,3})expert_", values["MODEL.NAME"])
    if experts and values["MODEL.TYPE"] == "swin_moe":
        implied["MODEL.SWIN_MOE.NUM_EXPERTS"] = int(experts[1])
    if any(key.startswith(("DATA.MASK_", "MODEL.SIMMIM.")) for key in given):
        implied["MODEL.TASK"] = "simmim"
    return implied


def as_yacs(cfg: Config) -> CfgNode:
    """Convert a config to a frozen yacs CfgNode, whose `layers` attribute keeps its sources."""
    node = CfgNode(nest(cfg.values))
    node.__dict__["layers"] = cfg.layers  # an attribute would become a key
    node.freeze()
    return node


def _layers_of(node: CfgNode) -> list[Layer]:
    """Return the config sources that a CfgNode was merged from, plus one with any later edits."""
    layers = node.__dict__.get("layers", [])
    merged = _overlay(layers).values
    edits = {key: value for key, value in flatten(node).items() if value != merged.get(key)}
    return [*layers, Layer.parse("the config", Level.USER, edits)]


def stored_values(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's config as a flat dict, with defaults for the keys that it lacks."""
    return {**DEFAULTS, **flatten(checkpoint["config"])}


def _height_and_width(size: Any) -> Size:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _per_channel(values: list[float], channels: int) -> tuple[float, ...]:
    return tuple(values) if len(values) == channels else (sum(values) / len(values),) * channels


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
