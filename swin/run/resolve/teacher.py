"""Opens the model that TRAIN.DISTILL.TEACHER names, and matches its classes to the student's."""

from __future__ import annotations

import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import Any, Sequence

from torch import nn

from swin.config import Config
from swin.data import imagenet
from swin.errors import InputError, some_of
from swin.formats import class_names, files
from swin.formats.files import read_file
from swin.objectives import DEFAULT_TASK
from swin.objectives.base import Objective
from swin.objectives.distillation import Distillation, Teacher
from swin.run.build import numbered_classes
from swin.run.resolve.checkpoint import load_checkpoint


@dataclass(frozen=True)
class OpenedTeacher:
    """A distillation teacher, with its class names, input shape and input normalization."""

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
    located = files.locate(where)
    name = files.without_secrets(name)
    if not str(located.config.get("architecture", "swin")).startswith("swin"):
        return _from_timm(name, located)
    loaded = load_checkpoint(where)
    if loaded.cfg.model.task != DEFAULT_TASK:
        raise InputError(
            f"The teacher {name} was trained for {loaded.cfg.model.task}. Give a classifier."
        )
    model = loaded.model()
    inputs = loaded.cfg.preprocessing
    return OpenedTeacher(name, model, model.classes, inputs.shape, inputs.mean, inputs.std)


def _from_timm(name: str, located: files.Located) -> OpenedTeacher:
    import timm

    config = located.config
    recipe: Any = config.get("pretrained_cfg") or config
    try:
        count = config["num_classes"]
        shape = tuple(recipe["input_size"])
        options = {"in_chans": shape[0], **config.get("model_args", {}), "num_classes": count}
        model = timm.create_model(config["architecture"], **options)
        model.load_state_dict(read_file(located.weights))
    except (KeyError, RuntimeError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"timm cannot build the teacher {name} ({cause}). Try a newer timm."
        ) from None
    classes = class_names(config, count) or imagenet.synsets(count) or numbered_classes(count)
    return OpenedTeacher(name, model, classes, shape, recipe["mean"], recipe["std"])


def with_teacher(
    cfg: Config, objective: Objective, opened: OpenedTeacher, has_val_labels: bool
) -> Objective:
    """Return the objective wrapped to add a distillation loss from the teacher `opened`."""
    classes = objective.task.classes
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
    channels = cfg.arch.in_chans, opened.shape[0]
    if channels[0] != channels[1] and set(channels) != {1, 3}:
        raise InputError(
            f"The teacher {opened.name} takes {channels[1]} channels, and the student "
            f"{channels[0]}. They must agree, or be grey and colour."
        )
    teacher = Teacher(opened.model, opened.shape, opened.mean, opened.std, order)
    distill = cfg.train.distill
    return Distillation(objective, teacher, distill.weight, distill.temperature, has_val_labels)
