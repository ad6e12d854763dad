"""Runs `swin check`, which compares a device and precision with float32 on the CPU."""

from __future__ import annotations

import contextlib
import copy
import math
import platform
from typing import Any, Callable, ContextManager, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from swin import kernels
from swin.config import Config
from swin.data.batch import Batch
from swin.data.sources import builtin
from swin.engine.base import Backend
from swin.engine.devices import open_device
from swin.engine.devices.base import BFLOAT16, FLOAT, HALF, INT16, MIXED_HALF, Device, Precision
from swin.engine.devices.cpu import Cpu
from swin.engine.parallel.ranks import Ranks
from swin.model import SwinTransformer, Unit
from swin.model.architecture import unit_of
from swin.run import build
from swin.run.backends import build_backend
from swin.run.dry_run import UPDATES, shrunk, unsharded, with_made_up_targets
from swin.run.resolve.layout import build_layout
from swin.run.resolve.pretrained import with_pretrained_shape
from swin.run.resolve.setup import choose_precision, resolve_setup
from swin.version import __version__

# With its usual epsilon, Adam turns the rounding of a gradient near zero into a whole step.
_EPS = 1e-2
_LOSS_SCALE = 128  # low enough that no update is lost to the scaler's search


def run_check(cfg: Config) -> dict[str, Any]:
    """Return what `swin check --json` prints."""
    cfg = with_pretrained_shape(cfg)
    device = open_device(cfg.model.device, Ranks())
    with device.configured(cfg.train.deterministic):
        return _check(cfg, device)


def _check(cfg: Config, device: Device) -> dict[str, Any]:
    ranks = Ranks()
    build_layout(unsharded(cfg), device.name)
    precision = choose_precision(cfg, device)
    cfg, reference_cfg = _comparable_pair(cfg, device.name, precision)

    torch.manual_seed(cfg.seed)
    reference = build.build_model(reference_cfg, "cpu")
    model = build.build_model(cfg, device.name)
    randomise(reference, precision)
    model.load_state_dict(reference.state_dict())
    rows: list[Row] = []
    tolerance = tolerance_on(device, precision)
    if not device.capabilities.compiles_ahead:
        target = Target(device.torch_device, torch.float32, lambda: device.autocast(precision))
        rows += check_units(reference, model, target, tolerance)

    setup = resolve_setup(cfg, device, ranks)
    on_cpu = resolve_setup(reference_cfg, Cpu(ranks), ranks)
    expected = build_backend(on_cpu, reference, build.build_objective(reference_cfg))
    global_batch = setup.layout.global_batch
    noise = builtin.synthetic(UPDATES * global_batch, cfg.model.num_classes, cfg.seed, True)
    loader = build.training_loader(
        cfg,
        with_made_up_targets(cfg, noise),
        build.shard_of(expected, 0),
        global_batch,
        expected.objective,
    )
    batches = [loaded.batch for loaded in loader.batches(range(UPDATES))]
    with contextlib.closing(build_backend(setup, model, build.build_objective(cfg))) as tested:
        rows += check_updates(expected, tested, batches, tolerance)

    failure = next((row.name for row in rows if not row.passes), None)
    return {
        "device": device.describe(),
        "precision": list(precision),
        "kernels": kernels.describe(model.kernels, device.torch_device),
        "units": [row.as_dict() for row in rows],
        "passed": failure is None,
        "first_failure": failure,
        "versions": {
            "swin": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            **device.versions(),
            "system": platform.platform(),
        },
    }


def _comparable_pair(cfg: Config, device: str, precision: Precision) -> tuple[Config, Config]:
    """Return a shrunk config without device-specific randomness, and its float32 reference."""
    cfg = unsharded(cfg)  # one process runs both
    comparable = {
        "MODEL.DROP_RATE": 0,  # each device has its own random numbers
        "TRAIN.EMA_DECAY": 0,
        "MODEL.HEAD.SAMPLED_CLASSES": 0,  # its outputs are ranks, which rounding may swap
        "TRAIN.OPTIMIZER.EPS": _EPS,
        "TRAIN.LOSS_SCALING": _LOSS_SCALE if precision.compute == "half" else None,
        "IPU.STOCHASTIC_ROUNDING": False,
    }
    if cfg.backbone.experts:  # each unit is compared on its own, without seeds or whole groups
        quiet = {
            "GATE_NOISE": 0,
            "IS_GSHARD_LOSS": True,
            "MOE_DROP": 0,
            "CAPACITY_FACTOR": 0,
            "GROUP_SIZE": 1,
        }
        comparable.update({f"MODEL.SWIN_MOE.{key}": value for key, value in quiet.items()})
    cfg = shrunk(cfg, device).with_values(comparable)
    plain = {"MODEL.KERNELS": "plain", "PRECISION": "float", "TRAIN.COMPILE": False}
    return cfg, cfg.with_values(plain)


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
