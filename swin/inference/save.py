"""Turns a model from a user's own loop into a checkpoint, for `swin.save` and `swin.export`."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, Sequence

import torch

from swin.config import Layer, Level, Opts, merge, nest
from swin.config.keys import Scope, keys_in
from swin.config.layers import USER_MODEL
from swin.data.transforms.preprocess import Preprocessing
from swin.errors import InputError, some_of
from swin.formats import checkpoint, from_checkpoint
from swin.formats.files import read_file
from swin.inference.export import without_paths
from swin.model import SwinTransformer, changes
from swin.model.changes import temporarily_loaded
from swin.objectives import DEFAULT_TASK
from swin.run.resolve import user_model
from swin.run.resolve.checkpoint import LoadedCheckpoint, from_weights
from swin.utils.outputs import Outputs
from swin.version import __version__

log = logging.getLogger(__name__)

_KIND = "saved model"
# The model may have been trained on anything since it was loaded.
_FORGOTTEN = ["MODEL.HEAD.SAMPLED_CLASSES", *keys_in(Scope.ONE_RUN)]


def save(module: Any, path: Path, classes: Sequence[str] | None) -> None:
    """Write the model as a swin checkpoint, with `classes` or else its own class names.

    An existing file is replaced only if this function wrote it.
    """
    if path.is_file() and not _was_saved(path):
        raise InputError(f"{path} exists, and swin.save did not write it. Give another path.")
    content = _checkpoint_of(user_model.unwrapped(module), classes)
    if "model" in content["run"]:
        log.info(f"{path} will hold {user_model.described(content['run']['model'])}.")
    with Outputs(overwrite=True).open(path, _KIND) as file:
        torch.save({"written_by": "swin.save", **content}, file)


def _was_saved(path: Path) -> bool:
    """Return whether `swin.save` wrote the file, which it may then replace."""
    try:
        content = read_file(path)
    except InputError:
        return False
    return isinstance(content, dict) and content.get("written_by") == "swin.save"


def as_loaded(module: Any, opts: Opts) -> LoadedCheckpoint:
    """Wrap an in-memory model as a LoadedCheckpoint, as if it had been saved and loaded again."""
    model = user_model.unwrapped(module)
    content = _checkpoint_of(model, None)
    is_changed = "model" in content["run"]
    weights = from_checkpoint(USER_MODEL, content)
    return from_weights(weights, None, opts, model if is_changed else None)


def _checkpoint_of(model: SwinTransformer, classes: Sequence[str] | None) -> dict[str, Any]:
    with temporarily_loaded(model):
        state = dict(model.state_dict())
        if name := checkpoint.first_non_finite(state):
            raise InputError(f"The model's {name} holds inf or NaN, so nothing was written.")
        names = _class_names(model, classes)
        if names:
            model.arch = replace(model.arch, num_classes=len(names))
        run: dict[str, Any] = {"swin_version": __version__}
        if changes.describe_modification(model):
            run["model"] = user_model.record_of(model)
        settings: dict[str, Any] = {"MODEL.TASK": DEFAULT_TASK, **model.origin.settings}
        settings.update(user_model.settings_of(model))
        settings["MODEL.NUM_CLASSES"] = model.arch.num_classes
    kept = {key: value for key, value in settings.items() if key not in _FORGOTTEN}
    cfg = merge([Layer.parse(USER_MODEL, Level.STORED, kept)])
    if cfg.arch.head is not model.arch.head:
        raise InputError("The model's head names no task. Get the model from swin.build_model.")
    _check_transform(getattr(model, "transform", None), cfg.preprocessing)
    has_same_outputs = len(names) == model.origin.settings.get("MODEL.NUM_CLASSES")
    return {
        "config": nest(without_paths(cfg.values)),
        "classes": names,
        "run": run,
        "step": 0,
        "model": state,
        "objective": dict(model.origin.objective) if has_same_outputs else {},
        "format_version": checkpoint.FORMAT_VERSION,
    }


def _check_transform(transform: Any, stored: Preprocessing) -> None:
    """Raise an InputError if the user replaced `model.transform`, which a checkpoint cannot store.

    `stored` is the preprocessing that the checkpoint will record instead.
    """
    used = getattr(transform, "__self__", None)
    colours = (used.mean, used.std) if isinstance(used, Preprocessing) else None
    if transform and colours != (stored.mean, stored.std):
        raise InputError(
            "model.transform was replaced, and a checkpoint holds only config keys. Describe yours "
            "in the `opts` of swin.load_model (DATA.MEAN, DATA.STD, DATA.RESIZE), or `del "
            f"model.transform` to store the original, by which an image is {stored.describe()}."
        )


def _class_names(model: SwinTransformer, given: Sequence[str] | None) -> list[str]:
    known = list(getattr(model, "classes", ()))
    if isinstance(given, (str, set, dict)):
        raise InputError(f"`classes` is a {type(given).__name__}; list them in the head's order.")
    names = [str(name) for name in (known if given is None else given)]
    if not model.arch.has_linear_head:
        return names
    outputs = changes.sample_output(model).shape[-1]
    if given is None and names in ([], [str(number) for number in range(len(names))]):
        return [str(number) for number in range(outputs)]
    if len(names) != outputs:
        source = "model.classes" if given is None else "`classes`"
        raise InputError(
            f"The model has {outputs:,} outputs, but {source} has {len(names):,} names "
            f"({some_of(names, 3)}). Give one for each."
        )
    if given is not None and len(set(names)) < len(names):
        repeated = sorted({name for name in names if names.count(name) > 1})
        raise InputError(f"`classes` repeats {some_of(repeated)}. Give each output its own name.")
    return names
