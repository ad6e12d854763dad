"""Adapts the config to a modified Swin that a user passes as `model=`, and checks that model."""

from __future__ import annotations

import hashlib
from typing import Any, Iterator, Mapping, Sequence

from torch import Tensor, nn

from swin.config import Config, Layer, Level, needs
from swin.config.keys import KEYS
from swin.config.layers import USER_MODEL
from swin.errors import InputError, some_of
from swin.formats import Weights
from swin.model import SwinTransformer, changes
from swin.model.architecture import BLOCKS
from swin.model.drop import Drop
from swin.model.layers import Stage
from swin.objectives.base import Objective
from swin.run.build import numbered_classes
from swin.run.resolve.pretrained import model_settings
from swin.run.resolve.setup import Setup


def unwrapped(module: Any) -> SwinTransformer:
    """Return the Swin itself, from inside peft's or torch's data-parallel wrapper if need be."""
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        module = module.module
    if hasattr(module, "get_base_model"):
        module = module.get_base_model()
    if isinstance(module, SwinTransformer):
        return module
    remedy = "Change one that swin.load_model or swin.build_model gives"
    if isinstance(module, nn.Module):
        for name, part in module.named_modules():
            if isinstance(part, SwinTransformer):
                remedy = f"Pass its `{name}`, with any other layers moved into that"
    raise InputError(f"The model is a {type(module).__name__}, not a Swin of ours. {remedy}.")


def _shape_of(model: SwinTransformer) -> dict[str, Any]:
    """Return the config settings that describe the model's architecture, without its head."""
    arch = model.arch
    names = [name for name, spec in BLOCKS.items() if spec == arch.block]
    built_as = model.origin.settings.get("MODEL.TYPE")  # its class may be registered anew since
    if not (names or built_as):
        raise InputError("The model's kind of block has no name; pass it to swin.register_block.")
    shape = {
        "MODEL.STEM": arch.stem,
        "MODEL.ALWAYS_SHIFT": arch.always_shift,
        "DATA.IMG_SIZE": arch.img_size,
    }
    for name, value in {**vars(arch), **vars(arch.experts)}.items():
        key = f"{arch.block.section}.{name.upper()}"
        if key in KEYS and value != ():
            shape[key] = value
    parsed = {key: KEYS[key].kind(value) for key, value in shape.items()}
    return {"MODEL.TYPE": built_as or names[0], **parsed}


def settings_of(model: SwinTransformer) -> dict[str, Any]:
    """Return a model's architecture, preprocessing, dropout and kernel settings, by config key."""
    drop = model.drop
    settings = {
        **model_settings(model.origin.settings),
        **_shape_of(model),
        "MODEL.DROP_RATE": model.origin.settings.get("MODEL.DROP_RATE", 0.0),
        "MODEL.DROP_PATH_RATE": drop.rate,
        "MODEL.DROP.SCALE": drop.curve,
        "MODEL.DROP.LAYERS": drop.layers,
        "MODEL.DROP.UNIT": "block" if drop.whole_blocks else "branch",
        "MODEL.DROP.RESCALE": drop.rescale,
    }
    if model.kernels in ("torch", "plain", "triton"):
        settings["MODEL.KERNELS"] = model.kernels
    return settings


def with_model_settings(
    cfg: Config, model: SwinTransformer, stored: Mapping[str, Any] | None, *others: Layer
) -> Config:
    """Return the config merged with the settings of a user's model and the overrides `others`.

    `stored` is the checkpoint being resumed, if any. Training starts from the model's own weights,
    so MODEL.PRETRAINED only records where they came from.
    """
    wanted = cfg.model.pretrained
    loaded_from = model.origin.weights
    is_explicit = not loaded_from or cfg.is_argument("MODEL.PRETRAINED")
    if stored:
        loaded_from = stored["config"]["MODEL"]["PRETRAINED"]
    elif wanted and wanted != loaded_from and is_explicit:
        raise InputError(
            f"MODEL.PRETRAINED is {wanted}, but a run starts from the weights that its `model` "
            f"has, which came from {loaded_from or 'no file'}. Get the model from "
            'swin.load_model before you change it, or make MODEL.PRETRAINED "".'
        )
    settings = settings_of(model)
    _check_keys(cfg, {**_shape_of(model), "MODEL.DROP_RATE": settings["MODEL.DROP_RATE"]})
    cfg = cfg.with_layers(Layer.parse(USER_MODEL, Level.WEIGHTS, settings), *others)
    return cfg.with_values({"MODEL.PRETRAINED": loaded_from}, USER_MODEL)


def _check_keys(cfg: Config, settings: Mapping[str, Any]) -> None:
    for key, built in settings.items():
        wanted = cfg.values[key]
        if cfg.origin(key) and wanted != built:
            raise InputError(
                f"{cfg.origin(key)}: {key} is {wanted!r}, but `model` was built with "
                f"{built!r}. Make them agree; swin.load_model takes `opts`."
            )


def check_fits(model: SwinTransformer, weights: Weights, cfg: Config) -> None:
    """Raise InputError if a user's model differs in structure from the one that saved `weights`."""
    _check_keys(cfg, _shape_of(model))
    if weights.own_model:
        now = changes.replaced_modules(model)
        if difference := changes.first_difference(weights.own_model["modules"], now):
            raise InputError(
                f"`model` is not changed as the model of {weights.name} was: {difference}. "
                "Make the same changes."
            )


def described(record: Mapping[str, Any]) -> str:
    modules = record["modules"]
    return "a user's own model" + (f" (changed at {some_of(modules, 1)})" if modules else "")


def record_of(model: SwinTransformer) -> dict[str, Any]:
    """Return a user's model's replaced modules and a hash of its tensor shapes, for checkpoints."""
    state = model.state_dict(keep_vars=True)
    tensors = [(name, list(value.shape), value.requires_grad) for name, value in state.items()]
    digest = hashlib.sha256(repr(sorted(tensors)).encode()).hexdigest()[:16]
    return {"modules": changes.replaced_modules(model), "tensors": digest}


def change_between(before: Mapping[str, Any] | None, now: Mapping[str, Any] | None) -> str | None:
    """Describe, for an error message, how a user's model differs from the checkpoint's.

    `before` and `now` are results of `record_of`, or None for an unmodified Swin. Return None if
    they are equal.
    """
    if before == now:
        return None
    if before is None:
        return "it trained an unmodified Swin, and now has a `model`"
    if now is None:
        return f"it trained {described(before)}, which needs `model=` in swin.train"
    difference = changes.first_difference(before["modules"], now["modules"])
    return f"in its `model`, {difference or 'other tensors are stored or frozen now'}"


def check_runs(model: SwinTransformer, setup: Setup) -> None:
    """Raise InputError if a user's model has a head, stages or state that swin cannot run."""
    if setup.cfg.arch.head is not model.arch.head:
        raise InputError(
            f"MODEL.TASK is {setup.cfg.model.task}, and `model` has another task's head. Build it "
            "with that MODEL.TASK, or call model.reset_classifier(n) for a linear head."
        )
    stages: Any = list(model.layers)
    depths = [len(stage.blocks) if isinstance(stage, Stage) else None for stage in stages]
    if depths != list(model.arch.depths):
        raise InputError(
            f"`model` was built with stages of {list(model.arch.depths)} blocks, and now has "
            f"{depths}. Keep its stages, and put nn.Identity() in the place of a block to remove."
        )
    layout = setup.layout
    model.check_sections(layout.stages if layout.pipelined else ())
    state = model.state_dict()
    if others := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise InputError(f"`model` stores {some_of(others)}, but only tensors can be saved.")


def check_trains(model: SwinTransformer, setup: Setup, objective: Objective) -> None:
    """Raise InputError if a user's model cannot be trained, as when its head has the wrong size."""
    check_runs(model, setup)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("Every parameter of `model` is frozen, so there is nothing to train.")
    classes = objective.task.classes
    if model.arch.has_linear_head:
        outputs = changes.sample_output(model).shape[-1]
        if outputs != len(classes):
            raise InputError(
                f"`model` has {outputs:,} outputs, but the data needs {len(classes):,}. Call "
                f"model.reset_classifier({len(classes)}) before you change or wrap it."
            )
        needs.check(*needs.features_of(setup.cfg), *_head_features(model, setup.cfg, objective))
    elif model.arch.head.classifiers and model.arch.num_classes != len(classes):
        raise InputError(
            f"`model` has {model.arch.num_classes:,} classes, but the data has "
            f"{len(classes):,}. Build it with that MODEL.NUM_CLASSES."
        )
    if model.arch.has_linear_head or model.arch.head.classifiers:
        _check_frozen_head(model, classes)
    _check_drop_rates(model)
    if setup.layout.pipelined and (problem := next(_pipeline_problems(model), None)):
        raise InputError(f"A pipeline cannot take `model`, as {problem}. Leave `pipeline` out.")


def _check_frozen_head(model: SwinTransformer, classes: Sequence[str]) -> None:
    """Raise InputError if the head is frozen but untrained for `classes`, as LoRA can leave it."""
    parameters = dict(model.head.named_parameters())
    if not parameters or any(parameter.requires_grad for parameter in parameters.values()):
        return
    named = list(getattr(model, "classes", ()))
    # A new head's classes are numbered, as the data's may be too, and its biases are zero.
    is_new = named == numbered_classes(len(named)) and any(
        name.endswith("bias") and not parameter.any() for name, parameter in parameters.items()
    )
    if is_new or named != list(classes):
        raise InputError(
            f"The head of `model` is frozen, but was not trained for {some_of(classes)}. Unfreeze "
            'it; with peft, pass modules_to_save=["head"]. If it does predict those classes, set '
            "model.classes to their names."
        )


def _head_features(
    model: SwinTransformer, cfg: Config, objective: Objective
) -> Iterator[needs.Feature]:
    """Yield `Feature`s for `needs.check` that say what the head lacks and the task requires.

    For example, calibration requires an `nn.Linear` head, which a user may have replaced.
    """
    if not changes.has_linear_head(model):
        remedy = "keep its `head` an nn.Linear, and add your layers to `norm`"
        yield needs.Feature("the head of `model`", remedy, lacks=["linear_head"])
    elif not model.head.weight.requires_grad:
        yield needs.Feature("the frozen head of `model`", "unfreeze it", lacks=["trainable_head"])
    # Some objectives fold what they fit into the head. For probabilities, that is a temperature.
    if type(objective).fold_into is not Objective.fold_into:
        if not objective.has_confidence:
            yield needs.task_feature(cfg.model.task)._replace(needs=["linear_head"])
        elif cfg.test.calibrate:
            yield needs.Feature("TEST.CALIBRATE", "set it False", ["linear_head"])


def _check_drop_rates(model: SwinTransformer) -> None:
    for block, rate in zip(model.blocks(), model.drop.block_rates(model.arch.depth)):
        for drop in block.modules():
            if isinstance(drop, Drop) and drop.rate not in (0, rate):
                raise InputError(
                    f"A block of `model` has a drop rate of {drop.rate:g} instead of {rate:g}, "
                    "but a run takes the rates from the config. Set MODEL.DROP_PATH_RATE and "
                    "MODEL.DROP.* there."
                )


def _pipeline_problems(model: SwinTransformer) -> Iterator[str]:
    owners: dict[int, str] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        unit = model.unit_of(name)
        if unit not in model.arch.unit_names:
            yield f"{name} belongs to no block, merge, stem, norm or head"
        if owners.setdefault(id(value), unit) != unit:
            yield f"{name} is shared with {owners[id(value)]}"
        if isinstance(value, nn.Parameter) and not value.requires_grad:
            yield f"{name} is frozen"
