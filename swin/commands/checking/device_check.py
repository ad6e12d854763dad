"""Compare a Swin on a device with its CPU reference, unit by unit and over a few updates."""

from __future__ import annotations

import math
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from swin.commands.checking.compare import Target, compare, relative_error
from swin.data.batch import Batch
from swin.engine.base import Backend
from swin.engine.devices.base import Device
from swin.engine.devices.capabilities import BFLOAT16, FLOAT, HALF, INT16, MIXED_HALF, Precision
from swin.model import SwinTransformer, Unit
from swin.model.architecture import unit_of

# These bound the relative error of one unit. Rounding alone stays several times below them.
_TOLERANCE = {FLOAT: 1e-4, INT16: 1e-2, MIXED_HALF: 1e-2, HALF: 2e-2, BFLOAT16: 6e-2}
_WHOLE_MODEL = 5  # the whole model's tolerance is this many times one unit's
_SAMPLES = 3
_LR = 1e-3


class Row(NamedTuple):
    """One line of the check's table: the forward and backward errors, and their tolerance."""

    name: str
    forward: float | None
    backward: float | None
    tolerance: float

    @property
    def passes(self) -> bool:
        return all(error is None or error <= self.tolerance for error in self[1:3])  # type: ignore

    def as_dict(self) -> dict[str, Any]:
        return {
            "unit": self.name,
            "forward": self.forward,
            "backward": self.backward,
            "tolerance": self.tolerance,
            "passed": self.passes,
        }


def tolerance_on(device: Device, precision: Precision) -> float:
    """Return the relative error that one unit may have on this device and precision."""
    return max([_TOLERANCE[precision], *device.approximations().values()])


@torch.no_grad()
def randomise(model: SwinTransformer, precision: Precision) -> None:
    """Randomize all weights, as initial ones would hide a fault: V2's branches start at zero."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            is_gain = name.endswith("weight")
            parameter.normal_(1.0 if is_gain else 0.0, 0.1)
        elif name.endswith("weight"):
            parameter.normal_(0, 0.5 / math.sqrt(parameter[0].numel()))
        elif not name.endswith("logit_scale"):
            parameter.normal_(0, 0.5)
        if precision == HALF:
            parameter.copy_(parameter.half())


class _OneUnit(nn.Module):
    """One unit of a model as a module, with only that unit's parameters and a fixed drop mask."""

    def __init__(self, model: SwinTransformer, unit: Unit, keep: Tensor) -> None:
        super().__init__()
        self.own = nn.ParameterList(
            p for n, p in model.named_parameters() if unit_of(n, model.arch.block) == unit.name
        )
        self.run = lambda x: unit.run(x, keep)

    def forward(self, x: Tensor) -> Tensor:
        return self.run(x)


def check_units(
    reference: SwinTransformer, model: SwinTransformer, target: Target, tolerance: float
) -> Iterator[Row]:
    """Compare each unit on the reference's input, so that errors do not propagate."""
    arch = reference.arch
    model.to(target.device)
    keep = torch.from_numpy(
        reference.drop.draw_mask(arch.depth, _SAMPLES, np.random.default_rng(0))
    )
    keep[0] = 1
    x = torch.randn(_SAMPLES, *arch.boundary_shapes[0])
    for expected, found in zip(reference.units(), model.units()):
        errors = compare(
            _OneUnit(reference, expected, keep), [x], target, _OneUnit(model, found, keep)
        )
        yield Row(expected.name, *errors, tolerance)
        with torch.no_grad():
            x = expected.run(x, keep)


def check_updates(
    expected: Backend, found: Backend, batches: Sequence[Batch], unit_tolerance: float
) -> Iterator[Row]:
    """Compare two backends' logits, their first updates and the resulting weights.

    An update's forward error is that of the loss, and its backward error that of the gradient norm.
    """
    tolerance = _WHOLE_MODEL * unit_tolerance
    pair = (expected, found)
    logits = []
    for backend in pair:
        with backend.predicting() as predict:
            logits.append([predict(batches[0].images[: min(b.eval_batch_size for b in pair)])])
    yield Row("logits", relative_error(*logits), None, tolerance)

    before = _all_weights(expected)
    for number, batch in enumerate(batches, 1):
        (wanted,) = expected.step(batch, _LR)
        (got,) = found.step(batch, _LR)
        errors = (
            _scalar_error(wanted.loss, got.loss),
            _scalar_error(wanted.grad_norm, got.grad_norm),
        )
        yield Row(f"update {number}", *errors, tolerance)
    moved = [[_all_weights(backend) - before] for backend in pair]
    # An update is small relative to a weight, so the weight's own rounding adds to its error.
    yield Row("change of the weights", None, relative_error(*moved), 2 * tolerance)


def _scalar_error(expected: float | None, found: float | None) -> float | None:
    if expected is None or found is None:
        return None
    return relative_error([torch.tensor(expected)], [torch.tensor(found)])


def _all_weights(backend: Backend) -> Tensor:
    return torch.cat([value.flatten() for value in backend.state()["model"].values()])
