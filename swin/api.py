"""The Python call behind each command. Each raises instead of exiting, and can be repeated.

`cfg` is a path, a shipped name or a `CfgNode`; `opts` is `KEY VALUE ...` or a dict.
"""

from __future__ import annotations

import contextlib
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, ContextManager, Iterator, Sequence, Union

from yacs.config import CfgNode

from swin import config
from swin.config import search
from swin.config.load import Opts, as_words
from swin.errors import InputError
from swin.utils import console

if TYPE_CHECKING:  # what needs torch is imported by the call, after the config's checks
    from torch import nn

    from swin.commands.folds import Folds
    from swin.commands.predict import Predictor
    from swin.commands.train import Run
    from swin.data.transforms.own import Transform
    from swin.objectives.base import Loss
    from swin.training.trainer import Callback

    PathLike = Union[str, os.PathLike[str]]
    Config = Union[PathLike, CfgNode]
    Checkpoints = Union[PathLike, Sequence[PathLike]]


def load_config(path: Config, opts: Opts = ()) -> CfgNode:
    """Return a checked, frozen config."""
    if not isinstance(path, (str, os.PathLike, CfgNode)):
        raise InputError(
            f"`cfg` is a {type(path).__name__}; it must be a path, a shipped config's name or a "
            "CfgNode. Give single keys as `opts`."
        )
    return config.load_config(path, opts)


def train(
    cfg: Config,
    opts: Opts = (),
    *,
    data: Any = None,
    val_data: Any = None,
    output: PathLike | None = None,
    tag: str | None = None,
    pretrained: PathLike | None = None,
    max_steps: int | None = None,
    model: Any = None,
    transform: Transform | None = None,
    loss: Loss | None = None,
    callbacks: Sequence[Callback] = (),
    pipeline: bool = False,
    profile: bool = False,
) -> Run:
    """Train a model, or resume the run in that folder.

    `data` and `val_data` are paths, or map-style Datasets of (PIL image or uint8 array, target).
    `transform` augments each training image: a PIL image in, and one or a uint8 array out.
    `loss(outputs, targets)` returns a value for each sample. A callback is called with each line
    of `metrics.jsonl`, and may raise `swin.StopTraining`. `model` is your changed Swin, which
    holds the last checkpoint's weights when the call returns.
    """
    loaded, dataset = _training_config(cfg, opts, data, output, tag, pretrained)
    callbacks = _checked_arguments(max_steps, transform, loss, callbacks)
    with _call():
        from swin.commands.train import train
        from swin.resolve.own_model import unwrapped
        from swin.resolve.run import TrainArgs

        own = None if model is None else unwrapped(model)
        args = TrainArgs(
            dataset, val_data, loss, callbacks, max_steps, pipeline, profile, own, transform
        )
        return train(loaded, args)


def cross_validate(
    cfg: Config,
    opts: Opts = (),
    *,
    data: Any = None,
    folds: int = 5,
    output: PathLike | None = None,
    tag: str | None = None,
    pretrained: PathLike | None = None,
    max_steps: int | None = None,
    model: Any = None,
    transform: Transform | None = None,
    loss: Loss | None = None,
    callbacks: Sequence[Callback] = (),
    pipeline: bool = False,
    profile: bool = False,
) -> Folds:
    """Train or resume a run for each fold of the training images, and score them out of fold.

    The other arguments are those of `train`. Each fold trains a copy of `model`.
    """
    if not isinstance(folds, int) or folds < 2:
        raise InputError(f"--folds is {folds!r}; it must be a whole number of at least 2.")
    loaded, dataset = _training_config(cfg, opts, data, output, tag, pretrained)
    callbacks = _checked_arguments(max_steps, transform, loss, callbacks)
    with _call():
        from swin.commands.folds import cross_validate
        from swin.resolve.own_model import unwrapped
        from swin.resolve.run import TrainArgs

        own = None if model is None else unwrapped(model)
        args = TrainArgs(
            dataset, None, loss, callbacks, max_steps, pipeline, profile, own, transform
        )
        return cross_validate(loaded, args, folds)


def evaluate(
    checkpoint: Checkpoints,
    data: Any = None,
    *,
    cfg: Config | None = None,
    opts: Opts = (),
    report: PathLike | None = None,
    split: str = "val",
    overwrite: bool = False,
    model: Any = None,
    tta: bool = False,
) -> dict[str, Any]:
    """Return the scores that `swin eval --json` prints. `report` is a folder for the report.

    A list of checkpoints is an ensemble. `tta` averages over the flips that training used.
    """
    _check_paths(report=report)
    path, dataset = _path_or_dataset(data)
    with _call():
        from swin.commands.evaluate import evaluate
        from swin.resolve.ensemble import load_members

        opts = _with_keys(opts, {"DATA.DATA_PATH": path})
        members = load_members(checkpoint, cfg, opts, model)
        return evaluate(
            members, dataset, Path(report).expanduser() if report else None, split, overwrite, tta
        )


def inspect_data(
    cfg: Config,
    opts: Opts = (),
    *,
    data: PathLike | None = None,
    report: PathLike | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Return what training would read, as `swin data --json` prints it. `report` is a folder."""
    _check_paths(data=data, report=report)
    loaded = load_config(cfg, _with_keys(opts, {"DATA.DATA_PATH": data}))
    with _call():
        from swin.commands.data import inspect_data

        return inspect_data(loaded, Path(report).expanduser() if report else None, overwrite)


def plan(cfg: Config, opts: Opts = ()) -> dict[str, Any]:
    """Return what each device would carry, as `swin plan --json` prints it."""
    from swin.commands.plan import build_plan

    with console.logging_to_console():
        return build_plan(load_config(cfg, opts))


def check(cfg: Config, opts: Opts = ()) -> dict[str, Any]:
    """Compare the device with float32 on the CPU, and return what `swin check --json` prints."""
    loaded = load_config(cfg, opts)
    with _call():
        from swin.commands.check import run_check

        return run_check(loaded)


def export(
    checkpoint: PathLike | nn.Module,
    format: str,
    out: PathLike,
    *,
    cfg: Config | None = None,
    opts: Opts = (),
    overwrite: bool = False,
    int8: bool = False,
    model: Any = None,
) -> None:
    """Write the model as `official`, `timm`, `torchvision`, `hf` or `onnx`. Only ONNX has int8.

    `checkpoint` may be the model itself.
    """
    with _call():
        from swin.commands.export import export
        from swin.commands.save import as_loaded
        from swin.resolve.checkpoint import load_checkpoint

        if isinstance(checkpoint, (str, os.PathLike)):
            trained = load_checkpoint(checkpoint, cfg, opts, model)
        elif cfg is None and model is None:
            trained = as_loaded(checkpoint, opts)
        else:
            raise InputError("A model brings its config and its code; leave out `cfg` and `model`.")
        export(trained, format, Path(out).expanduser(), overwrite, int8)


def save(module: nn.Module, path: PathLike, *, classes: Sequence[str] | None = None) -> None:
    """Write a model from your own loop as a checkpoint, with its classes and preprocessing."""
    _check_paths(path=path)
    with _call():
        from swin.commands.save import save

        save(module, Path(path).expanduser(), classes)


def autocast() -> ContextManager[None]:
    """Return a context that computes in the precision that `train` would choose on this device."""
    from swin.engine.devices import autocast

    return autocast()


def register_block(name: str, block: type[nn.Module]) -> None:
    """Make `MODEL.TYPE name` build the model from that class of block, sized by MODEL.SWIN.*."""
    from swin.model.blocks.foreign import register

    register(name, block)


def load_predictor(
    checkpoint: Checkpoints, cfg: Config | None = None, opts: Opts = (), *, model: Any = None
) -> Predictor:
    """Return an object that predicts and embeds with those weights. A list is an ensemble."""
    with _call():
        from swin.commands.predict import Predictor
        from swin.resolve.ensemble import load_members

        return Predictor(*load_members(checkpoint, cfg, opts, model))


def load_model(
    checkpoint: PathLike,
    cfg: Config | None = None,
    *,
    opts: Opts = (),
    num_classes: int | None = None,
    features_only: bool = False,
    out_indices: Sequence[int] | None = None,
    model: Any = None,
) -> Any:
    """Return the model on the CPU, in eval mode, with its `classes` and `transform`.

    `num_classes` resets the head. `features_only` or `out_indices` give a backbone, as in timm.
    With `model`, the weights go into that changed Swin, wherever it is.
    """
    with _call():
        from swin.model.backbone import Backbone
        from swin.resolve.checkpoint import load_checkpoint

        trained = load_checkpoint(checkpoint, cfg, opts, model)
        if features_only or out_indices is not None:
            return Backbone(trained.with_fresh_head(1), out_indices)
        if num_classes is None:
            return trained.standalone_model()
        return trained.with_fresh_head(num_classes)


def build_model(
    cfg: Config,
    pretrained: bool = False,
    *,
    features_only: bool = False,
    out_indices: Sequence[int] | None = None,
) -> Any:
    """Return a model on the CPU, with random weights or with those of `MODEL.PRETRAINED`."""
    loaded = load_config(cfg)
    from swin.model.backbone import Backbone
    from swin.resolve.checkpoint import pretrained_model, random_model

    if loaded.MODEL.PRETRAINED and not pretrained:
        warnings.warn(
            f"This model has random weights. To load MODEL.PRETRAINED ({loaded.MODEL.PRETRAINED}), "
            "pass pretrained=True.",
            stacklevel=2,
        )
    model = pretrained_model(loaded) if pretrained else random_model(loaded)
    return Backbone(model, out_indices) if features_only or out_indices is not None else model


# The calls below serve the command line only.


def names_no_data(cfg: CfgNode) -> bool:
    """Return whether the config needs a data path and has none, so that it can only rehearse."""
    from swin.resolve.data import names_no_data

    return names_no_data(cfg)


def dry_run(cfg: CfgNode, pipeline: bool, compile_only: bool) -> None:
    """Rehearse a few updates on sample images, or only compile for the IPU."""
    from swin.commands.dry_run import compile_for_ipu, rehearse

    with _call():
        if compile_only:
            compile_for_ipu(cfg)
        else:
            rehearse(cfg, pipeline)


def compare_runs(folders: Sequence[PathLike]) -> list[dict[str, Any]]:
    """Return the best scores, the time and the differing keys of the runs in those folders."""
    with _call():
        from swin.commands.compare import compare_runs

        return compare_runs([Path(folder).expanduser() for folder in folders])


def find_keys(words: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return the default and the meaning of each config key that matches all the words."""
    return search.find_keys(words)


def predict_files(checkpoint: Checkpoints, cfg: Config | None, opts: Opts, **options: Any) -> None:
    """Predict for the files of `swin predict`, and write its CSV and heat maps."""
    from swin.commands.predict_files import predict_files

    with contextlib.closing(load_predictor(checkpoint, cfg, opts)) as predictor:
        predict_files(predictor, **options)


def embed_files(checkpoint: PathLike, cfg: Config | None, opts: Opts, **options: Any) -> None:
    """Write the embeddings of the files of `swin embed`."""
    from swin.commands.predict_files import embed_files

    with contextlib.closing(load_predictor(checkpoint, cfg, opts)) as predictor:
        embed_files(predictor, **options)


@contextlib.contextmanager
def _call() -> Iterator[None]:
    import torch

    from swin.utils.seeding import keeping_random_state

    # The caller may have turned gradients off.
    with torch.inference_mode(False), torch.enable_grad():
        with console.logging_to_console(), keeping_random_state():
            yield


def _training_config(
    cfg: Config, opts: Opts, data: Any, output: Any, tag: Any, pretrained: Any
) -> tuple[CfgNode, Any]:
    """Return the config with the keys that those arguments set, and `data` if it is a Dataset."""
    _check_paths(output=output, pretrained=pretrained)
    path, dataset = _path_or_dataset(data)
    keys = {"DATA.DATA_PATH": path, "OUTPUT": output, "TAG": tag, "MODEL.PRETRAINED": pretrained}
    return load_config(cfg, _with_keys(opts, keys)), dataset


def _checked_arguments(max_steps: Any, transform: Any, loss: Any, callbacks: Any) -> list[Callback]:
    """Refuse an argument of the wrong kind, and return the callbacks as a list."""
    if max_steps is not None and (not isinstance(max_steps, int) or max_steps < 1):
        raise InputError(f"max_steps is {max_steps!r}; it must be a whole number of at least 1.")
    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    if not all(map(callable, callbacks if loss is None else [*callbacks, loss])):
        raise InputError(
            f"`loss` and `callbacks` must be functions; found {loss!r}, {callbacks!r}."
        )
    if not (transform is None or callable(transform)):
        raise InputError(f"`transform` must be a function of one image; found {transform!r}.")
    return callbacks


def _check_paths(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None and not isinstance(value, (str, os.PathLike)):
            raise InputError(f"`{name}` is a {type(value).__name__}; it must be a path or a name.")


def _path_or_dataset(data: Any) -> tuple[Any, Any]:
    return (data, None) if isinstance(data, (str, os.PathLike)) else (None, data)


def _with_keys(opts: Opts, keys: dict[str, Any]) -> list[Any]:
    given = {key: value for key, value in keys.items() if value is not None}
    return as_words(given) + as_words(opts)
