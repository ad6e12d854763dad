"""Run a module forward and backward on two devices, and measure the relative error."""

from __future__ import annotations

import contextlib
import copy
import math
from typing import Any, Callable, ContextManager, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

# A tensor's norm counts as at least this fraction of the largest norm, as its terms may cancel.
_FLOOR = 0.05


class Target(NamedTuple):
    """The device, weight dtype and autocast under which a module runs."""

    device: torch.device = torch.device("cpu")
    dtype: torch.dtype = torch.float32  # of the weights
    autocast: Callable[[], ContextManager[Any]] = contextlib.nullcontext


class Errors(NamedTuple):
    """The largest relative errors, in the L2 norm, among the outputs and among the gradients."""

    forward: float
    backward: float


def compare(
    module: nn.Module, inputs: Sequence[Any], target: Target, candidate: nn.Module | None = None
) -> Errors:
    """Compare `module` on `target` with float32 on the CPU, leaving `module` unchanged.

    Inputs and outputs may be nested. Floating inputs are cast to the dtype of the weights. If
    `candidate` is given, it must be on the target already, and is compared with `module` itself,
    which must be float32 on the CPU.
    """
    if candidate is None:
        candidate = copy.deepcopy(module).to(target.device, target.dtype)
        module = copy.deepcopy(module).to("cpu", torch.float32)
    expected = _run(module, inputs, Target())
    found = _run(candidate, inputs, target)
    return Errors(*(relative_error(*pair) for pair in zip(expected, found)))


def relative_error(expected: Sequence[Tensor | None], found: Sequence[Tensor | None]) -> float:
    """Return the largest relative error, or inf if shapes differ or a value is not finite."""
    if [t is None or t.shape for t in expected] != [t is None or t.shape for t in found]:
        return math.inf
    pairs = [
        (a.double(), b.double()) for a, b in zip(expected, found) if a is not None and b is not None
    ]
    floor = max([_FLOOR * float(a.norm()) for a, _ in pairs] + [1e-30])
    errors = [float((b - a).norm()) / max(float(a.norm()), floor) for a, b in pairs]
    return max(errors, default=0.0) if all(map(math.isfinite, errors)) else math.inf


def _map(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the host
        orders = _map(function, (value.sorted_indices, value.unsorted_indices))
        return PackedSequence(function(value.data), value.batch_sizes, *orders)
    if isinstance(value, Mapping):
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [_map(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    _map(collect, value)
    return found


def _run(
    module: nn.Module, inputs: Sequence[Any], target: Target
) -> tuple[list[Tensor | None], list[Tensor | None]]:
    """Run forward and backward, and return the outputs and the gradients on the host."""

    def move(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor.to(target.device)
        return tensor.detach().to(target.dtype).to(target.device).requires_grad_()

    moved = _map(move, list(inputs))
    with target.autocast():
        outputs = _tensors(module(*moved))
    leaves = [t for t in (*_tensors(moved), *module.parameters()) if t.requires_grad]
    roots = [output for output in outputs if output.requires_grad]
    generator = torch.Generator().manual_seed(0)
    output_grads = [
        torch.randn(root.shape, generator=generator).to(root.dtype).to(root.device)
        for root in roots
    ]
    grads = torch.autograd.grad(roots, leaves, output_grads, allow_unused=True) if roots else ()
    return (
        [output.detach().cpu() for output in outputs],
        [None if grad is None else grad.cpu() for grad in grads],
    )
