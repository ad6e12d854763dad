"""Describes how a user's model differs from a standard one, and undoes a run's changes to it."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any, Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.errors import some_of
from swin.model.drop import LayerDropout, NpuDropPath
from swin.model.transformer import SwinTransformer
from swin.utils import compat

_ROUNDING = 1e-6  # relative to the largest output


def replaced_modules(model: SwinTransformer) -> dict[str, str]:
    """Return the class name of each module that the user added or replaced, by module name."""
    return _replaced(model, _unmodified_twin(model))


def first_difference(before: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """Return a phrase that names the first module whose class has changed, or None if none has.

    `before` and `now` map the names of user-replaced modules to their class names.
    """
    for name in [*before, *now]:
        if before.get(name) != now.get(name):
            old, new = (side.get(name, "unmodified") for side in (before, now))
            return f"{name} was {old} and is now {new}"
    return None


def describe_modification(model: SwinTransformer) -> str | None:
    """Return a phrase for how the user has modified the model, or None if it is a standard Swin.

    Modules, hooks, tensor shapes and the output on a test image are checked. The model must be on
    the CPU.
    """
    twin = _unmodified_twin(model)
    for name, kind in _replaced(model, twin).items():
        return f"{name} is changed ({kind})"
    for name, module in model.named_modules():
        if compat.has_hooks(module):
            return f"{name or 'the model'} has a hook"
    state = model.state_dict()
    wanted = twin.state_dict()
    shapes = [{(key, value.shape) for key, value in side.items()} for side in (state, wanted)]
    if mismatched := sorted({key for key, _ in shapes[0] ^ shapes[1]}):
        return f"{some_of(mismatched, 3)} would not fit"
    twin.load_state_dict(state)
    output, expected = (sample_output(side) for side in (model, twin))
    if (output - expected).abs().max() > _ROUNDING * expected.abs().max():
        return "its outputs are not those of an unmodified model with its weights"
    return None


@torch.no_grad()
def sample_output(model: SwinTransformer) -> Tensor:
    """Return the model's output in eval mode for one random image, drawn from a fixed seed."""
    noise = torch.randn(1, *model.arch.input_shape, generator=torch.Generator().manual_seed(0))
    with model.evaluating_plainly():
        return model(noise.to(next(model.parameters())))


@torch.no_grad()
def has_linear_head(model: SwinTransformer) -> bool:
    """Return whether the head acts as a linear layer, and trains only its `weight` and `bias`.

    A wrapper around a linear layer, such as peft's, can qualify.
    """
    head = model.head
    linear: list[Any] = [getattr(head, name, None) for name in ("weight", "bias")]
    if not all(isinstance(tensor, nn.Parameter) for tensor in linear):
        return False
    if any(
        p.requires_grad and p is not linear[0] and p is not linear[1] for p in head.parameters()
    ):
        return False
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, linear[0].shape[-1], generator=generator).to(linear[0])
    with model.evaluating_plainly():
        return torch.allclose(head(x), F.linear(x, *linear), atol=1e-5)


def _unmodified_twin(model: SwinTransformer) -> SwinTransformer:
    with torch.random.fork_rng(devices=[]):
        return SwinTransformer(replace(model.arch, num_classes=max(1, model.arch.num_classes)))


def _replaced(model: nn.Module, twin: nn.Module) -> dict[str, str]:
    modules, originals = (
        {name or "the model": module for name, module in side.named_modules(remove_duplicate=False)}
        for side in (model, twin)
    )
    replaced = {}
    for name, module in modules.items():
        kind = type(module)
        patched = [key for key in vars(module) if callable(getattr(kind, key, None))]
        is_unmodified = kind is type(originals.get(name)) or (
            name in originals and kind is NpuDropPath
        )
        if patched:
            replaced[name] = f"{kind.__name__} with its own {patched[0]}"
        elif not is_unmodified:
            replaced[name] = LayerDropout.__name__ if kind is NpuDropPath else kind.__name__
    for name in originals:
        parent = name.rpartition(".")[0] or "the model"
        if name not in modules and parent in modules and parent not in replaced:
            replaced[name] = "missing"
    return replaced


class Snapshot:
    """Records a model's attributes, hooks and tensors by reference, to restore them later.

    A deep copy would not do, as a patched method or a hook may refer to the original's modules.
    """

    def __init__(self, model: nn.Module) -> None:
        tables: list[dict[Any, Any]] = []
        for module in model.modules():
            tables.append(vars(module))
            # Submodules, buffers and hooks lie one level down.
            tables += [value for value in vars(module).values() if isinstance(value, dict)]
        self._tables = [(table, dict(table)) for table in tables]
        self._parameters = [(p, p.data, p.grad, p.requires_grad) for p in model.parameters()]

    def restore(self) -> None:
        for table, content in self._tables:
            table.clear()
            table.update(content)
        for parameter, data, grad, requires_grad in self._parameters:
            parameter.grad = None
            parameter.data = data
            parameter.requires_grad_(requires_grad)
            parameter.grad = grad


@contextlib.contextmanager
def restoring(model: nn.Module) -> Iterator[None]:
    """Undo all changes to the model when the context ends, except in-place writes to tensors."""
    before = Snapshot(model)
    try:
        yield
    finally:
        before.restore()


@contextlib.contextmanager
def temporarily_loaded(model: object) -> Iterator[None]:
    """Temporarily swap a module's tensors for float32 CPU copies, and undo all changes on exit.

    If `model` is not an `nn.Module`, such as None or a loss function, nothing happens.
    """
    if not isinstance(model, nn.Module):
        yield
        return
    with restoring(model):
        for parameter in model.parameters():
            parameter.grad = None
            parameter.data = parameter.data.to("cpu", copy=True)
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to("cpu", copy=True))
        model.float()
        yield
