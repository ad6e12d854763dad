"""Open our checkpoints and other libraries' weights into one common form."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Mapping, Sequence

from torch import Tensor

from swin.engine.parallel.serialization import outline
from swin.errors import DamagedFile, InputError, some_of
from swin.formats import checkpoint, descriptions, layouts, sources, upernet
from swin.formats.experts import read_joined, without_leftovers
from swin.formats.files import read_file


@dataclass(frozen=True)
class Weights:
    """A state dict under Microsoft's names, with what its file says about the model."""

    name: str  # as the user typed it
    state: layouts.State
    layout: str
    settings: descriptions.Settings  # empty for our checkpoints, which hold a full config
    classes: list[str] | None
    checkpoint: checkpoint.Checkpoint | None = None
    task: str | None = None  # set only if another library's file names it
    objective: Mapping[str, Any] = field(default_factory=dict)  # that task's state

    @property
    def own_model(self) -> Mapping[str, Any] | None:
        """What the checkpoint records of a user's own model, or None if its model is stock."""
        return (self.checkpoint or {}).get("run", {}).get("model")

    @property
    def head_rows(self) -> int:
        return len(self.state.get("head.weight", self.state.get(upernet.CLASSIFIER, ())))

    def outlined(self) -> Weights:
        """Return these weights with the shapes of their tensors, but not the values."""
        stored = self.checkpoint and checkpoint.outlined(self.checkpoint)
        return replace(self, state=outline(self.state), checkpoint=stored)


def open_weights(name: str) -> Weights:
    """Open a file, folder, URL or hub name, and refuse weights that are not finite."""
    located = sources.locate(name)
    try:
        content = _read_shards(located.shards) if located.shards else read_joined(located.weights)
    except DamagedFile as error:
        if "://" not in name:
            raise
        located.weights.unlink()  # it is our cached download, and the next try fetches it again
        raise DamagedFile(str(error).replace(str(located.weights), name)) from None
    if checkpoint.is_checkpoint(content):
        weights = from_checkpoint(name, checkpoint.checked(content, name))
    else:
        weights = _foreign(name, content, located)
    if non_finite := checkpoint.first_non_finite(weights.state):
        raise InputError(f"{name}: {non_finite} holds inf or NaN. Use an earlier checkpoint.")
    return weights


def _read_shards(shards: Sequence[Path]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for path in shards:
        part = read_file(path)
        if not isinstance(part, Mapping):
            raise InputError(f"{path} holds a {type(part).__name__}, not a part of a state dict.")
        state.update(part)
    return state


def from_checkpoint(name: str, content: checkpoint.Checkpoint) -> Weights:
    """Return the weights of one of our checkpoints, without its training state."""
    kept = {key: value for key, value in content.items() if key != "backend"}
    state = content["model"]
    objective = content.get("objective", {})
    return Weights(name, state, "swin", {}, content["classes"], kept, objective=objective)


def _foreign(name: str, content: Any, located: sources.Located) -> Weights:
    if not isinstance(content, Mapping):
        raise InputError(f"{name} holds a {type(content).__name__}, not a state dict.")
    nested = [key for key in ("model", "state_dict") if isinstance(content.get(key), Mapping)]
    found = content[nested[0]] if nested else content
    others = [k for k, v in found.items() if not (isinstance(k, str) and isinstance(v, Tensor))]
    if others:
        raise InputError(
            f"{name} is not a state dict, and has none under `model` or `state_dict`: "
            f"{some_of(others)} are not tensors."
        )
    is_dense = upernet.is_transformers(found)
    state, layout = (upernet.from_hf(dict(found)), "hf") if is_dense else layouts.to_official(found)
    state = {key: value.float().contiguous() for key, value in without_leftovers(state).items()}
    settings = descriptions.from_shapes(state, name)
    config = located.config
    if is_dense:
        settings.update(upernet.settings_of(state, config or {}, name))
        config = config and upernet.backbone_config(config, located.preprocessor)
    if config:
        settings.update(descriptions.from_hub_files(config, located.preprocessor, state, name))
    elif found is not content:
        settings.update(descriptions.from_training_file(content, state))
    metadata = located.config or content
    outputs = len(state.get(upernet.CLASSIFIER if is_dense else "head.weight", ()))
    classes = descriptions.class_names(metadata, outputs)
    task = "simmim" if "head.proj.weight" in state else descriptions.task_of(metadata, outputs)
    task = "segmentation" if is_dense else task
    objective = {"thresholds": metadata["thresholds"]} if task and "thresholds" in metadata else {}
    return Weights(name, state, layout, settings, classes, task=task, objective=objective)
