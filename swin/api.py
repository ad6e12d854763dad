"""The public Python API. Each function raises on errors instead of exiting, and can be rerun.

Each function imports what it needs, so that importing `swin` does not import torch.
"""

from __future__ import annotations

import contextlib
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ContextManager, Iterator, Sequence, Union

from swin.errors import InputError
from swin.utils import console

if TYPE_CHECKING:
    from torch import nn
    from yacs.config import CfgNode

    from swin.config import Config, Opts
    from swin.data.transforms.augment import Transform
    from swin.inference.predictor import Predictor
    from swin.objectives.parts import Loss
    from swin.run.folds import Folds
    from swin.run.resolve.plan import Callback, TrainArgs
    from swin.run.train import Run

    PathLike = Union[str, os.PathLike[str]]
    AnyConfig = Union[PathLike, CfgNode, Config]
    Checkpoints = Union[PathLike, Sequence[PathLike]]


def load_config(path: AnyConfig, opts: Opts = ()) -> CfgNode:
    """Return a checked, frozen config, which you may edit after `defrost()`.

    Args:
        path: A YAML file, a shipped config's name, or a CfgNode.
        opts: Config overrides, as a dict or as a list of keys and values.

    Example:
        >>> swin.load_config("swin_t", {"TRAIN.EPOCHS": 100}).TRAIN.EPOCHS
    """
    from swin.config import as_yacs

    return as_yacs(_load(path, opts))


def train(
    cfg: AnyConfig,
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
    """Train a model, or resume the run in its folder, and return the run's paths and metrics.

    Args:
        cfg: A YAML file, a shipped config's name, or a CfgNode.
        opts: Config overrides, as a dict or as a list of keys and values.
        data: A path, or a map-style Dataset of (PIL image or uint8 array, target).
        val_data: The same for validation. By default it comes from `data`.
        output: The folder under which the run's folder, `MODEL.NAME/tag`, is made.
        tag: The name of this run.
        pretrained: A file, folder, URL or hub name of the weights to start from.
        max_steps: The optimizer step after which to save and return.
        model: Your modified Swin module, which holds the last checkpoint's weights afterwards.
        transform: A function from a training image in PIL to another, or to a uint8 array.
        loss: A function of (outputs, targets) that returns a value for each sample.
        callbacks: Called with each record of `metrics.jsonl`. They may raise `swin.StopTraining`.
        pipeline: Whether to use pipeline parallelism, with stages set by IPU.LAYERS_PER_IPU.
        profile: Whether to write a profiler trace of a few updates.

    Example:
        >>> swin.train("finetune", {"TRAIN.EPOCHS": 5}, data="photos").best_score
    """
    from swin.run.resolve.plan import TrainArgs
    from swin.run.train import train

    loaded, dataset = _training_config(cfg, opts, data, output, tag, pretrained)
    args = TrainArgs(
        dataset, val_data, loss, callbacks, max_steps, pipeline, profile, model, transform
    )
    with isolated():
        return train(loaded, _checked(args))[0]


def cross_validate(
    cfg: AnyConfig,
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
    """Run k-fold cross-validation, training or resuming each fold, and return the folds' results.

    Args:
        folds: The number of folds. The other arguments are those of `train`, and each fold trains
            a copy of `model`.

    Example:
        >>> swin.cross_validate("probe", data="photos", folds=3).mean
    """
    from swin.inference.report import report_texts
    from swin.run.folds import cross_validate
    from swin.run.resolve.plan import TrainArgs

    if not isinstance(folds, int) or folds < 2:
        raise InputError(f"The number of folds is {folds!r}; it must be a whole number from 2.")
    loaded, dataset = _training_config(cfg, opts, data, output, tag, pretrained)
    args = _checked(
        TrainArgs(dataset, None, loss, callbacks, max_steps, pipeline, profile, model, transform)
    )
    with isolated():
        return cross_validate(loaded, args, folds, report_texts)


def evaluate(
    checkpoint: Checkpoints,
    data: Any = None,
    *,
    cfg: AnyConfig | None = None,
    opts: Opts = (),
    report: PathLike | None = None,
    split: str = "val",
    overwrite: bool = False,
    model: Any = None,
    tta: bool = False,
    by: str | None = None,
) -> dict[str, Any]:
    """Score a checkpoint, and return what `swin eval --json` prints.

    Args:
        checkpoint: A file, folder, URL or hub name. A list of them is an ensemble.
        data: A path or a Dataset. By default it is the data that trained the checkpoint.
        cfg: A config, for weights that come without one.
        opts: Config overrides, as a dict or as a list of keys and values.
        report: A folder for an HTML report and a CSV of the predictions.
        split: `val`, `test` or `train`.
        overwrite: Whether the report may replace files that swin did not write.
        model: Your modified Swin module, if the checkpoint was trained with one.
        tta: Whether to average with the mirror image, and vertical flips if training used them.
        by: A column of the label table. The result's `slices` has scores for each of its values.

    Example:
        >>> swin.evaluate(run.best, "more_photos", report="report")["top1"]
    """
    _check_paths(report=report)
    path, dataset = _path_or_dataset(data)
    with isolated():
        from swin.inference.ensemble import load_members
        from swin.inference.evaluate import evaluate

        opts = _with_keys(opts, {"DATA.DATA_PATH": path})
        members = load_members(checkpoint, cfg, opts, model)
        folder = Path(report).expanduser() if report else None
        return evaluate(members, dataset, folder, split, overwrite, tta, by)


def inspect_data(
    cfg: AnyConfig,
    opts: Opts = (),
    *,
    data: PathLike | None = None,
    report: PathLike | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Return the data set's class counts, statistics and problems, as `swin data --json` does.

    Args:
        cfg: The config, whose task and DATA keys say how the data is read.
        opts: Config overrides, as a dict or as a list of keys and values.
        data: The data path.
        report: A folder for an HTML page of examples.
        overwrite: Whether that page may replace a file that swin did not write.

    Example:
        >>> swin.inspect_data("finetune", data="photos")["counts"]
    """
    _check_paths(data=data, report=report)
    loaded = _load(cfg, _with_keys(opts, {"DATA.DATA_PATH": data}))
    with isolated():
        from swin.inference.inspect_data import inspect_data

        return inspect_data(loaded, Path(report).expanduser() if report else None, overwrite)


def plan(cfg: AnyConfig, opts: Opts = ()) -> dict[str, Any]:
    """Return each device's blocks, FLOPs and memory, as `swin plan --json` prints them.

    Args:
        cfg: The config. Its device need not be present.
        opts: Config overrides, as a dict or as a list of keys and values.

    Example:
        >>> swin.plan("swin_b_ipu")["layers_per_ipu"]
    """
    from swin.inference.plan import build_plan

    with console.logging_to_console():
        return build_plan(_load(cfg, opts))


def check(cfg: AnyConfig, opts: Opts = ()) -> dict[str, Any]:
    """Compare the device with float32 on the CPU, and return what `swin check --json` prints.

    Args:
        cfg: The config, which gives the model, the device and the precision.
        opts: Config overrides, as a dict or as a list of keys and values.

    Example:
        >>> swin.check("swin_t", {"MODEL.DEVICE": "cuda"})["passed"]
    """
    loaded = _load(cfg, opts)
    with isolated():
        from swin.inference.check import run_check

        return run_check(loaded)


def export(
    checkpoint: PathLike | nn.Module,
    format: str,
    out: PathLike,
    *,
    cfg: AnyConfig | None = None,
    opts: Opts = (),
    overwrite: bool = False,
    int8: bool = False,
    end_to_end: bool = False,
    model: Any = None,
) -> None:
    """Export a model in another library's format, or as an ONNX graph.

    Args:
        checkpoint: A file, folder, URL or hub name, or the model itself.
        format: `official`, `timm`, `torchvision`, `hf` or `onnx`.
        out: The file or folder to write.
        cfg: A config, for weights that come without one.
        opts: Config overrides, as a dict or as a list of keys and values.
        overwrite: Whether to replace files that swin did not write.
        int8: Whether to quantize the matmuls, which only ONNX can hold.
        end_to_end: Whether the ONNX graph includes the preprocessing and the postprocessing.
        model: Your modified Swin module, if the checkpoint was trained with one.

    Example:
        >>> swin.export(run.best, "onnx", "model.onnx")
    """
    with isolated():
        from swin.inference.export import export
        from swin.inference.save import as_loaded
        from swin.run.resolve.checkpoint import load_checkpoint

        if isinstance(checkpoint, (str, os.PathLike)):
            trained = load_checkpoint(checkpoint, cfg, opts, model)
        elif cfg is None and model is None:
            trained = as_loaded(checkpoint, opts)
        else:
            raise InputError("A model brings its config and its code; leave out `cfg` and `model`.")
        export(trained, format, Path(out).expanduser(), overwrite, int8, end_to_end)


def save(module: nn.Module, path: PathLike, *, classes: Sequence[str] | None = None) -> None:
    """Save a model from your own training loop as a checkpoint, with classes and preprocessing.

    Args:
        module: A model from `load_model` or `build_model`.
        path: The file to write.
        classes: The names of the head's outputs. By default they are `module.classes`.

    Example:
        >>> swin.save(model, "mine.pth", classes=["cat", "dog"])
    """
    _check_paths(path=path)
    with isolated():
        from swin.inference.save import save

        save(module, Path(path).expanduser(), classes)


def autocast() -> ContextManager[None]:
    """Return an autocast context with the precision that `train` would choose on this device.

    Example:
        >>> with swin.autocast():
        ...     loss = F.cross_entropy(model(images), labels)
    """
    from swin.engine.devices import autocast

    return autocast()


def register_block(name: str, block: type[nn.Module]) -> None:
    """Register a custom block class as MODEL.TYPE `name`. MODEL.SWIN.* sets the model's sizes.

    Args:
        name: The value of MODEL.TYPE that selects the block.
        block: A subclass of `swin.model.Block`, or a module with the same constructor and forward.

    Example:
        >>> swin.register_block("qk_norm", QkNormBlock)
    """
    from swin.model.architecture import register

    register(name, block)


def load_predictor(
    checkpoint: Checkpoints, cfg: AnyConfig | None = None, opts: Opts = (), *, model: Any = None
) -> Predictor:
    """Load a checkpoint as a Predictor, whose `predict` and `embed` methods take images.

    Args:
        checkpoint: A file, folder, URL or hub name. A list of them is an ensemble.
        cfg: A config, for weights that come without one.
        opts: Config overrides, as a dict or as a list of keys and values.
        model: Your modified Swin module, if the checkpoint was trained with one.

    Example:
        >>> swin.load_predictor(run.best).predict(["rose.jpg"])
    """
    with isolated():
        from swin.inference.ensemble import load_members
        from swin.inference.predictor import Predictor

        return Predictor(*load_members(checkpoint, cfg, opts, model))


def load_model(
    checkpoint: PathLike,
    cfg: AnyConfig | None = None,
    *,
    opts: Opts = (),
    num_classes: int | None = None,
    features_only: bool = False,
    out_indices: Sequence[int] | None = None,
    model: Any = None,
) -> Any:
    """Return the model on the CPU, in eval mode, with its `classes` and `transform`.

    Args:
        checkpoint: A file, folder, URL or hub name.
        cfg: A config, for weights that come without one.
        opts: Config overrides. With another image or window size, position tables are resized.
        num_classes: The size of a fresh head, which replaces the stored one.
        features_only: Whether to return a backbone that gives feature maps, as in timm.
        out_indices: The stages whose feature maps the backbone returns. Implies `features_only`.
        model: Your modified Swin module to load the weights into. It stays on its device.

    Example:
        >>> model = swin.load_model("microsoft/swin-tiny-patch4-window7-224", num_classes=3)
    """
    with isolated():
        from swin.model.backbone import Backbone
        from swin.run.resolve.checkpoint import load_checkpoint

        trained = load_checkpoint(checkpoint, cfg, opts, model)
        if features_only or out_indices is not None:
            return Backbone(trained.with_fresh_head(1), out_indices)
        if num_classes is None:
            return trained.standalone_model()
        return trained.with_fresh_head(num_classes)


def build_model(
    cfg: AnyConfig,
    pretrained: bool = False,
    *,
    features_only: bool = False,
    out_indices: Sequence[int] | None = None,
) -> Any:
    """Return a model on the CPU, with random weights or with those of `MODEL.PRETRAINED`.

    Args:
        cfg: A YAML file, a shipped config's name, or a CfgNode.
        pretrained: Whether to load MODEL.PRETRAINED.
        features_only: Whether to return a backbone that gives feature maps, as in timm.
        out_indices: The stages whose feature maps the backbone returns. Implies `features_only`.

    Example:
        >>> logits = swin.build_model("swin_t")(torch.zeros(1, 3, 224, 224))
    """
    loaded = _load(cfg)
    from swin.model.backbone import Backbone
    from swin.run.resolve.checkpoint import pretrained_model, random_model

    if loaded.model.pretrained and not pretrained:
        warnings.warn(
            f"This model has random weights. To load MODEL.PRETRAINED ({loaded.model.pretrained}), "
            "pass pretrained=True.",
            stacklevel=2,
        )
    model = pretrained_model(loaded) if pretrained else random_model(loaded)
    return Backbone(model, out_indices) if features_only or out_indices is not None else model


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Run the block with gradients enabled and console logging, then restore the random state."""
    import torch

    from swin.utils.seeding import keeping_random_state

    # The caller may have turned gradients off.
    with torch.inference_mode(False), torch.enable_grad():
        with console.logging_to_console(), keeping_random_state():
            yield


def _load(cfg: AnyConfig, opts: Opts = ()) -> Config:
    from swin.config import load

    return load(cfg, opts)


def _training_config(
    cfg: AnyConfig, opts: Opts, data: Any, output: Any, tag: Any, pretrained: Any
) -> tuple[Config, Any]:
    """Load the config, with the data path, `output`, `tag` and `pretrained` applied as overrides.

    Returns (config, dataset), where dataset is `data` if that is a Dataset, and otherwise None.
    """
    _check_paths(output=output, pretrained=pretrained)
    path, dataset = _path_or_dataset(data)
    keys = {"DATA.DATA_PATH": path, "OUTPUT": output, "TAG": tag, "MODEL.PRETRAINED": pretrained}
    return _load(cfg, _with_keys(opts, keys)), dataset


def _checked(args: TrainArgs) -> TrainArgs:
    """Validate the arguments of `train`, and return them with the user's model unwrapped."""
    from swin.run.resolve.user_model import unwrapped

    steps, loss, transform = args.max_steps, args.loss, args.transform
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise InputError(f"max_steps is {steps!r}; it must be a whole number of at least 1.")
    callbacks: Any = [args.callbacks] if callable(args.callbacks) else list(args.callbacks)
    if not all(map(callable, callbacks if loss is None else [*callbacks, loss])):
        raise InputError(
            f"`loss` and `callbacks` must be functions; found {loss!r}, {callbacks!r}."
        )
    if not (transform is None or callable(transform)):
        raise InputError(f"`transform` must be a function of one image; found {transform!r}.")
    model = None if args.model is None else unwrapped(args.model)
    return replace(args, callbacks=callbacks, model=model)


def _check_paths(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None and not isinstance(value, (str, os.PathLike)):
            raise InputError(f"`{name}` is a {type(value).__name__}; it must be a path or a name.")


def _path_or_dataset(data: Any) -> tuple[Any, Any]:
    return (data, None) if isinstance(data, (str, os.PathLike)) else (None, data)


def _with_keys(opts: Opts, keys: dict[str, Any]) -> list[Any]:
    from swin.config.layers import as_words

    given = {key: value for key, value in keys.items() if value is not None}
    return as_words(given) + as_words(opts)
