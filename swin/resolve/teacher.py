"""TRAIN.DISTILL.TEACHER -> a frozen model whose outputs are in the student's order."""

from __future__ import annotations

import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import Any, Sequence

from torch import nn
from yacs.config import CfgNode

from swin.builders.objectives import build_task
from swin.builders.pixels import build_preprocessing
from swin.config.read import architecture
from swin.errors import InputError, some_of
from swin.objectives.base import Loss
from swin.objectives.distillation import Distillation, Teacher
from swin.resolve.checkpoint import load_checkpoint
from swin.weights import descriptions, imagenet, sources
from swin.weights.files import read_file


@dataclass(frozen=True)
class OpenedTeacher:
    name: str
    model: nn.Module
    classes: list[str]
    shape: Sequence[int]
    mean: Sequence[float]
    std: Sequence[float]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.classes, self.shape, self.mean, self.std)).encode())
        for value in self.model.state_dict().values():
            digest.update(value.contiguous().numpy().tobytes())
        return digest.hexdigest()[:16]


def open_teacher(name: str) -> OpenedTeacher:
    import timm

    where = name
    if timm.is_model(name):
        published = timm.models.get_pretrained_cfg(name)
        where = (published and published.hf_hub_id) or f"timm/{name}"
    located = sources.locate(where)
    if not str(located.config.get("architecture", "swin")).startswith("swin"):
        return _from_timm(name, located)
    trained = load_checkpoint(where)
    if trained.cfg.MODEL.TASK != "classification":
        raise InputError(
            f"The teacher {name} was trained for {trained.cfg.MODEL.TASK}. Give a classifier."
        )
    model, seen = trained.model(), build_preprocessing(trained.cfg)
    return OpenedTeacher(name, model, model.classes, seen.shape, seen.mean, seen.std)


def _from_timm(name: str, located: sources.Located) -> OpenedTeacher:
    import timm

    config = located.config
    recipe: Any = config.get("pretrained_cfg") or config
    try:
        count, shape = config["num_classes"], tuple(recipe["input_size"])
        options = {"in_chans": shape[0], **config.get("model_args", {}), "num_classes": count}
        model = timm.create_model(config["architecture"], **options)
        model.load_state_dict(read_file(located.weights))
    except (KeyError, RuntimeError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"timm cannot build the teacher {name} ({cause}). Try a newer timm."
        ) from None
    classes = descriptions.class_names(config, count) or imagenet.synsets(count)
    numbered = [str(number) for number in range(count)]
    return OpenedTeacher(name, model, classes or numbered, shape, recipe["mean"], recipe["std"])


def build_distillation(
    cfg: CfgNode,
    opened: OpenedTeacher,
    classes: Sequence[str],
    loss: Loss | None,
    has_val_labels: bool,
) -> Distillation:
    counts = Counter(opened.classes)
    rows = {name: row for row, name in enumerate(opened.classes) if counts[name] == 1}
    if list(classes) == opened.classes:
        order = list(range(len(classes)))
    elif unknown := [name for name in classes if name not in rows]:
        raise InputError(
            f"The teacher {opened.name} lacks the classes {some_of(unknown)}. They are matched by "
            f"name, and it has {some_of(opened.classes)}. Fine-tune it on your classes first."
        )
    else:
        order = [rows[name] for name in classes]
    channels = architecture(cfg).in_chans, opened.shape[0]
    if channels[0] != channels[1] and set(channels) != {1, 3}:
        raise InputError(
            f"The teacher {opened.name} takes {channels[1]} channels, and the student "
            f"{channels[0]}. They must agree, or be grey and colour."
        )
    teacher = Teacher(opened.model, opened.shape, opened.mean, opened.std, order)
    task, distill = build_task(cfg, classes, loss), cfg.TRAIN.DISTILL
    return Distillation(task, teacher, distill.WEIGHT, distill.TEMPERATURE, has_val_labels)
