"""What the commands do, as calls. Each raises instead of exiting, and can be repeated.

`cfg` is a path, a shipped name or a `CfgNode`; `opts` is `KEY VALUE ...` or a dict.
"""

from __future__ import annotations

import contextlib
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator, Sequence, Union

from swin import config
from swin.config.load import Opts, as_words
from swin.errors import InputError
from swin.utils import console

if TYPE_CHECKING:  # what needs torch is imported by the call, after the config's checks
    from yacs.config import CfgNode

    from swin.commands.predict import Predictor
    from swin.commands.train import Run
    from swin.objectives.base import Loss
    from swin.training.trainer import Callback

    Place = Union[str, os.PathLike[str]]
    Config = Union[Place, CfgNode]


def load_config(path: Config, opts: Opts = ()) -> CfgNode:
    """A checked, frozen config."""
    return config.load_config(path, opts)


def train(
    cfg: Config,
    opts: Opts = (),
    *,
    data: Any = None,
    val_data: Any = None,
    output: Place | None = None,
    tag: str | None = None,
    pretrained: Place | None = None,
    max_steps: int | None = None,
    loss: Loss | None = None,
    callbacks: Sequence[Callback] = (),
    pipeline: bool = False,
    profile: bool = False,
) -> Run:
    """Trains, or resumes the run in that folder.

    `data` and `val_data` are paths, or map-style Datasets of (PIL image or uint8 array, target).
    `loss(outputs, targets)` returns a value for each sample. A callback is called with each line
    of `metrics.jsonl`, and may raise `swin.StopTraining`.
    """
    path, dataset = _path_or_dataset(data)
    keys = {"DATA.DATA_PATH": path, "OUTPUT": output, "TAG": tag, "MODEL.PRETRAINED": pretrained}
    loaded = load_config(cfg, _with_keys(opts, keys))
    if max_steps is not None and (not isinstance(max_steps, int) or max_steps < 1):
        raise InputError(f"max_steps is {max_steps!r}; it must be a whole number of at least 1.")
    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    if not all(map(callable, callbacks if loss is None else [*callbacks, loss])):
        raise InputError(
            f"`loss` and `callbacks` must be functions; found {loss!r}, {callbacks!r}."
        )
    with _call():
        from swin.commands.train import train
        from swin.resolve.run import TrainArgs

        request = TrainArgs(dataset, val_data, loss, callbacks, max_steps, pipeline, profile)
        return train(loaded, request)


def evaluate(
    checkpoint: Place,
    data: Any = None,
    *,
    cfg: Config | None = None,
    opts: Opts = (),
    report: Place | None = None,
    split: str = "val",
    overwrite: bool = False,
) -> dict[str, Any]:
    """The scores, as `swin eval --json` prints them. `report` is a folder."""
    path, dataset = _path_or_dataset(data)
    with _call():
        from swin.commands.evaluate import evaluate
        from swin.resolve.checkpoint import load_checkpoint

        trained = load_checkpoint(checkpoint, cfg, _with_keys(opts, {"DATA.DATA_PATH": path}))
        return evaluate(
            trained, dataset, Path(report).expanduser() if report else None, split, overwrite
        )


def inspect_data(
    cfg: Config,
    opts: Opts = (),
    *,
    data: Place | None = None,
    report: Place | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """What training would read, as `swin data --json` prints it. `report` is a folder."""
    loaded = load_config(cfg, _with_keys(opts, {"DATA.DATA_PATH": data}))
    with _call():
        from swin.commands.data import inspect_data

        return inspect_data(loaded, Path(report).expanduser() if report else None, overwrite)


def export(
    checkpoint: Place,
    format: str,
    out: Place,
    *,
    cfg: Config | None = None,
    opts: Opts = (),
    overwrite: bool = False,
    int8: bool = False,
) -> None:
    """`format` is `official`, `timm`, `torchvision`, `hf` or `onnx`, which `int8` quantises."""
    with _call():
        from swin.commands.export import export
        from swin.resolve.checkpoint import load_checkpoint

        trained = load_checkpoint(checkpoint, cfg, opts)
        export(trained, format, Path(out).expanduser(), overwrite, int8)


def load_predictor(checkpoint: Place, cfg: Config | None = None, opts: Opts = ()) -> Predictor:
    with _call():
        from swin.commands.predict import Predictor
        from swin.resolve.checkpoint import load_checkpoint

        return Predictor(load_checkpoint(checkpoint, cfg, opts))


def load_model(
    checkpoint: Place,
    cfg: Config | None = None,
    *,
    opts: Opts = (),
    num_classes: int | None = None,
    features_only: bool = False,
    out_indices: Sequence[int] | None = None,
) -> Any:
    """On the CPU, in eval mode, with `classes` and `transform`. `num_classes` resets the head.

    `features_only` or `out_indices` give a backbone, as in timm.
    """
    with _call():
        from swin.model.backbone import Backbone
        from swin.resolve.checkpoint import load_checkpoint

        trained = load_checkpoint(checkpoint, cfg, opts)
        if features_only or out_indices is not None:
            return Backbone(trained.with_fresh_head(1), out_indices)
        return (
            trained.standalone_model()
            if num_classes is None
            else trained.with_fresh_head(num_classes)
        )


def build_model(
    cfg: Config,
    pretrained: bool = False,
    *,
    features_only: bool = False,
    out_indices: Sequence[int] | None = None,
) -> Any:
    """On the CPU, with random weights from torch's generator, or else `MODEL.PRETRAINED`."""
    loaded = load_config(cfg)
    from swin.builders import models
    from swin.model.backbone import Backbone
    from swin.resolve import checkpoint as trained

    if loaded.MODEL.PRETRAINED and not pretrained:
        warnings.warn(
            f"This model has random weights. To load MODEL.PRETRAINED ({loaded.MODEL.PRETRAINED}), "
            "pass pretrained=True.",
            stacklevel=2,
        )
    model = trained.pretrained_model(loaded) if pretrained else models.build_model(loaded)
    return Backbone(model, out_indices) if features_only or out_indices is not None else model


@contextlib.contextmanager
def _call() -> Iterator[None]:
    from swin.utils.seeding import keeping_random_state

    with console.logging_to_console(), keeping_random_state():
        yield


def _path_or_dataset(data: Any) -> tuple[Any, Any]:
    return (data, None) if isinstance(data, (str, os.PathLike)) else (None, data)


def _with_keys(opts: Opts, keys: dict[str, Any]) -> list[Any]:
    return as_words({key: value for key, value in keys.items() if value is not None}) + as_words(
        opts
    )
