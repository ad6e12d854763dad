"""Loads any library's weights into a `Weights` record, and lists the supported file formats."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Mapping, Sequence

from torch import Tensor

from swin.data import imagenet
from swin.engine.parallel.ranks import outline
from swin.errors import DamagedFile, InputError, some_of
from swin.formats import checkpoint, files, hf, mmlab, official, onnx, timm, torchvision
from swin.formats.base import Settings, State, look_up, needs_of, without_none
from swin.model.architecture import Architecture

# Weights are read by the first format that matches them. Microsoft's matches any state dict.
FORMATS = {
    module.FORMAT.name: module.FORMAT for module in (mmlab, torchvision, hf, timm, official, onnx)
}


@dataclass(frozen=True)
class Weights:
    """A loaded state dict with Microsoft's parameter names, and the metadata from its file."""

    name: str  # as the user typed it, but without the credentials of a URL
    state: State
    layout: str  # a key of FORMATS, or "swin" for our checkpoints
    settings: Settings  # empty for our checkpoints, which hold a full config
    classes: list[str] | None
    checkpoint: checkpoint.Checkpoint | None = None
    task: str | None = None  # set only if another library's file names it
    objective: Mapping[str, Any] = field(default_factory=dict)  # what the task fitted: thresholds
    graph: onnx.Graph | None = None  # which then stands in for `state`

    @property
    def own_model(self) -> Mapping[str, Any] | None:
        """The checkpoint's record of a user's custom model, or None for an unmodified Swin."""
        return (self.checkpoint or {}).get("run", {}).get("model")

    @property
    def head_rows(self) -> int:
        """The number of classes that the stored head predicts, or 0 if there is no head."""
        return _head_rows(self.state)

    def outlined(self) -> Weights:
        """Return a copy whose tensors are on the meta device, and so take no memory."""
        stored = self.checkpoint and checkpoint.outlined(self.checkpoint)
        return replace(self, state=outline(self.state), checkpoint=stored)


def open_weights(name: str) -> Weights:
    """Load and convert the weights at a file, folder, URL or Hugging Face hub name.

    Raises an InputError if any tensor holds inf or NaN.
    """
    located = files.locate(name)
    name = files.without_secrets(name)
    try:
        content = _read_shards(located.shards) or official.read_joined(located.weights)
    except DamagedFile as error:
        if "://" not in name:
            raise
        located.weights.unlink()  # it is our cached download, and the next try fetches it again
        raise DamagedFile(str(error).replace(str(located.weights), name)) from None
    if checkpoint.is_checkpoint(content):
        weights = from_checkpoint(name, checkpoint.checked(content, name))
    else:
        weights = _from_library(name, content, located)
    if non_finite := checkpoint.first_non_finite(weights.state):
        raise InputError(f"{name}: {non_finite} holds inf or NaN. Use an earlier checkpoint.")
    return weights


def _read_shards(shards: Sequence[Path]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for path in shards:
        part = files.read_file(path)
        if not isinstance(part, Mapping):
            raise InputError(f"{path} holds a {type(part).__name__}, not a part of a state dict.")
        state.update(part)
    return state


def from_checkpoint(name: str, content: checkpoint.Checkpoint) -> Weights:
    """Wrap a loaded swin checkpoint as `Weights`, dropping the state that only resuming needs.

    `name` is what messages call the checkpoint.
    """
    kept = {key: value for key, value in content.items() if key != "backend"}
    state = content["model"]
    objective = content.get("objective", {})
    return Weights(name, state, "swin", {}, content["classes"], kept, objective=objective)


def _from_library(name: str, content: Any, located: files.Located) -> Weights:
    """Convert another library's loaded file to `Weights`, inferring the model's config from it.

    `content` is what the file held, and `name` is what messages call the file.
    """
    state = official.unwrapped(_state_dict_in(content, name))
    format = next(format for format in FORMATS.values() if format.matches(state))
    state = official.without_tutel_constants(format.read(state))
    state = {key: value.float().contiguous() for key, value in state.items()}
    settings = official.settings_from_shapes(state, name)
    settings.update(without_none(_stored_settings(name, content, located, state)))

    entries = located.config or content
    classes = class_names(entries, _head_rows(state))
    task = "simmim" if "head.proj.weight" in state else hf.task_of(entries, state)
    objective = {"thresholds": entries["thresholds"]} if task and "thresholds" in entries else {}
    return Weights(name, state, format.name, settings, classes, task=task, objective=objective)


def _stored_settings(name: str, content: Any, located: files.Located, state: State) -> Settings:
    """Return swin config values, by dotted key, from the config saved with another library's file.

    That config is a config.json beside the file, or an entry of the file's loaded `content`.
    """
    if "architecture" in located.config:
        return timm.read_settings(located.config, state)
    if located.config or hf.UPERNET_CLASSIFIER in state:
        return hf.read_settings(located.config, located.preprocessor, state, name)
    if isinstance(content.get("config"), Mapping):
        return official.read_settings(content["config"], state)
    return timm.read_settings(timm.config_of_checkpoint(content), state)


def _state_dict_in(content: Any, name: str) -> Mapping[str, Tensor]:
    """Return a loaded file's `model` or `state_dict` entry, or else the whole of its `content`.

    Raises an InputError that names the file `name` if the result is not a state dict.
    """
    if not isinstance(content, Mapping):
        raise InputError(f"{name} holds a {type(content).__name__}, not a state dict.")
    nested = [key for key in ("model", "state_dict") if isinstance(content.get(key), Mapping)]
    state = content[nested[0]] if nested else content
    others = [k for k, v in state.items() if not (isinstance(k, str) and isinstance(v, Tensor))]
    if others:
        raise InputError(
            f"{name} is not a state dict, and has none under `model` or `state_dict`: "
            f"{some_of(others)} are not tensors."
        )
    return state


def _head_rows(state: State) -> int:
    names = ("head.weight", hf.UPERNET_CLASSIFIER, "head.classifier.weight")
    return next((len(state[name]) for name in names if name in state), 0)


def class_names(metadata: Mapping[str, Any], count: int) -> list[str] | None:
    """Return the class names in a weights file's metadata, for a head with `count` outputs.

    Returns None if the names are missing, are not `count` in number, or are placeholders (LABEL_0).
    """
    names = metadata.get("label_names") or metadata.get("classes")
    for key in ("meta.dataset_meta.classes", "meta.CLASSES"):  # OpenMMLab's, new and old
        if isinstance(stored := look_up(metadata, key), (list, tuple)):
            names = list(stored)
    if isinstance(metadata.get("id2label"), Mapping):
        names = [metadata["id2label"].get(str(index)) for index in range(count)]
    if not count or not isinstance(names, list) or len(names) != count or None in names:
        return None
    return None if str(names[0]) == "LABEL_0" else imagenet.as_synsets(list(map(str, names)))


def differences(arch: Architecture, format_name: str) -> list[str]:
    """List the reasons why the library `format_name` would compute other outputs than swin does.

    The list is empty if both compute the same from the same weights of the architecture `arch`.
    """
    format = FORMATS[format_name]
    lacking = [wording for need, wording in needs_of(arch).items() if need not in format.offers]
    return [*(f"it has no option like {option}" for option in lacking), *format.differences(arch)]
