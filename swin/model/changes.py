"""Describes how a user's model differs from an unmodified model of the same architecture."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping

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
    """Describe the first difference between two results of `replaced_modules`, if any."""
    for name in [*before, *now]:
        if before.get(name) != now.get(name):
            old, new = (side.get(name, "as in a stock Swin") for side in (before, now))
            return f"{name} was {old} and is now {new}"
    return None


def why_not_stock(model: SwinTransformer) -> str | None:
    """Describe how the model differs from an unmodified Swin with its weights, or return None.

    The model must be on the CPU.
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
    """Return the model's output for one image of noise, which is always the same."""
    noise = torch.randn(1, *model.arch.input_shape, generator=torch.Generator().manual_seed(0))
    with model.evaluating_plainly():
        return model(noise.to(next(model.parameters())))


@torch.no_grad()
def has_linear_head(model: SwinTransformer) -> bool:
    """Return whether the head computes `F.linear(x, head.weight, head.bias)` and trains no more.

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
    x = torch.randn(2, linear[0].shape[-1], generator=torch.Generator().manual_seed(0)).to(
        linear[0]
    )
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
