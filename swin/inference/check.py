"""Runs `swin check`, which compares a device and precision with float32 on the CPU."""

from __future__ import annotations

import contextlib
import math
import platform
from typing import Any, Callable, ContextManager, Dict, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor, nn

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
from swin.model.heads import HeadInput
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
# These bound the relative error of one unit. Rounding alone stays several times below them.
_TOLERANCE = {FLOAT: 1e-4, INT16: 1e-2, MIXED_HALF: 1e-2, HALF: 2e-2, BFLOAT16: 6e-2}
_WHOLE_MODEL = 5  # the whole model's tolerance is this many times one unit's
# A tensor's norm counts as at least this fraction of the largest norm, as its terms may cancel.
_FLOOR = 0.05
_SAMPLES = 3
_LR = 1e-3

Row = Dict[str, Any]  # of the check's table


def run_check(cfg: Config) -> dict[str, Any]:
    """Compare the configured device and precision with CPU float32, on a shrunk model.

    Returns what `swin check --json` prints, including each layer's relative errors and `passed`.
    """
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
    _randomize(reference, precision)
    model.load_state_dict(reference.state_dict())
    rows: list[Row] = []
    tolerance = max([_TOLERANCE[precision], *device.approximations().values()])
    if not device.capabilities.compiles_ahead:
        target = Target(device.torch_device, lambda: device.autocast(precision))
        rows += _check_units(reference, model, target, tolerance)

    setup = resolve_setup(cfg, device, ranks)
    on_cpu = resolve_setup(reference_cfg, Cpu(ranks), ranks)
    expected = build_backend(on_cpu, reference, build.build_objective(reference_cfg))
    global_batch = setup.layout.global_batch
    noise = builtin.synthetic(UPDATES * global_batch, cfg.model.num_classes, cfg.seed, True)
    split, shard = with_made_up_targets(cfg, noise), build.shard_of(expected, 0)
    loader = build.training_loader(cfg, split, shard, global_batch, expected.objective)
    batches = [loaded.batch for loaded in loader.batches(range(UPDATES))]
    with contextlib.closing(build_backend(setup, model, build.build_objective(cfg))) as tested:
        rows += _check_updates(expected, tested, batches, tolerance)

    failure = next((row["unit"] for row in rows if not row["passed"]), None)
    return {
        "device": device.describe(),
        "precision": list(precision),
        "kernels": kernels.describe(model.kernels, device.torch_device),
        "units": rows,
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
    """Return two configs of a shrunk model: the one to test, and its plain float32 reference.

    Both turn off whatever would differ between devices by chance, such as dropout.
    """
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


@torch.no_grad()
def _randomize(model: SwinTransformer, precision: Precision) -> None:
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


def _row(name: str, forward: float | None, backward: float | None, tolerance: float) -> Row:
    errors = {"forward": forward, "backward": backward}
    passed = all(error is None or error <= tolerance for error in errors.values())
    return {"unit": name, **errors, "tolerance": tolerance, "passed": passed}


class Target(NamedTuple):
    """The device and the autocast context in which `swin check` runs a module."""

    device: torch.device = torch.device("cpu")
    autocast: Callable[[], ContextManager[Any]] = contextlib.nullcontext


def compare(
    reference: nn.Module, inputs: Sequence[Any], target: Target, candidate: nn.Module
) -> tuple[float, float]:
    """Return the relative errors of `candidate` against `reference`, as (outputs, gradients).

    Both modules get `inputs`. `reference` runs in float32 on the CPU, and `candidate` on the device
    and under the autocast of `target`.
    """
    expected, actual = _run(reference, inputs, Target()), _run(candidate, inputs, target)
    return _relative_error(expected[0], actual[0]), _relative_error(expected[1], actual[1])


def _run(module: nn.Module, inputs: Sequence[Any], target: Target) -> tuple[list[Any], list[Any]]:
    """Run the module forward and backward on `target`, and return (outputs, gradients) on the CPU.

    The gradients are those of the inputs and the parameters, for seeded random output gradients.
    """

    def as_leaves(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().to(target.device).requires_grad_()
        return [as_leaves(item) for item in value]

    inputs = as_leaves(inputs)
    with target.autocast():
        outputs = _tensors(module(*inputs))
    leaves = [t for t in (*_tensors(inputs), *module.parameters()) if t.requires_grad]
    roots = [output for output in outputs if output.requires_grad]
    generator = torch.Generator().manual_seed(0)
    output_grads = [torch.randn(root.shape, generator=generator).to(root) for root in roots]
    grads = torch.autograd.grad(roots, leaves, output_grads, allow_unused=True) if roots else ()
    return [t.detach().cpu() for t in outputs], [None if g is None else g.cpu() for g in grads]


def _tensors(value: Any) -> list[Tensor]:
    """Return the tensors in nested lists, tuples and dicts."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _relative_error(expected: Sequence[Tensor | None], actual: Sequence[Any]) -> float:
    """Return the largest relative L2 error over pairs of tensors from `expected` and `actual`.

    Returns inf if any shapes differ or any value is not finite.
    """
    if [t is None or t.shape for t in expected] != [t is None or t.shape for t in actual]:
        return math.inf
    pairs = [(a.double(), b.double()) for a, b in zip(expected, actual) if a is not None]
    floor = max([_FLOOR * float(a.norm()) for a, _ in pairs] + [1e-30])
    errors = [float((b - a).norm()) / max(float(a.norm()), floor) for a, b in pairs]
    return max(errors, default=0.0) if all(map(math.isfinite, errors)) else math.inf


class _OneUnit(nn.Module):
    """Wraps one piece of the model, such as the stem or half a block, as a module to test alone.

    It exposes only that piece's parameters. `keep` is the fixed stochastic-depth mask.
    """

    def __init__(self, model: SwinTransformer, unit: Unit, keep: Tensor) -> None:
        super().__init__()
        self.weights = nn.ParameterList(
            p for n, p in model.named_parameters() if unit_of(n, model.arch.block) == unit.name
        )
        self.run = lambda x: unit.run(x, keep)

    def forward(self, x: Tensor) -> Tensor:
        return self.run(x)


def _check_units(
    reference: SwinTransformer, model: SwinTransformer, target: Target, tolerance: float
) -> Iterator[Row]:
    """Yield a result row with forward and backward errors for each piece of `model`.

    A piece is the stem, half a block, a patch merging, the final norm or the head. Each gets the
    input that it has in `reference`, so that errors do not accumulate.
    """
    arch = reference.arch
    model.to(target.device)
    mask = reference.drop.draw_mask(arch.depth, _SAMPLES, np.random.default_rng(0))
    keep = torch.from_numpy(mask)
    keep[0] = 1
    x = torch.randn(_SAMPLES, *arch.boundary_shapes[0])
    for expected, actual in zip(reference.units(), model.units()):
        plain, tested = _OneUnit(reference, expected, keep), _OneUnit(model, actual, keep)
        # A head on the pyramid is a deep network, whose ReLUs rounding may switch on or off.
        is_deep = expected.name == "head" and arch.head.takes is HeadInput.PYRAMID
        limit = _WHOLE_MODEL * tolerance if is_deep else tolerance
        yield _row(expected.name, *compare(plain, [x], target, tested), limit)
        with torch.no_grad():
            x = expected.run(x, keep)


def _check_updates(
    expected: Backend, tested: Backend, batches: Sequence[Batch], unit_tolerance: float
) -> Iterator[Row]:
    """Train both backends on `batches`, and yield result rows with the errors of `tested`.

    The rows compare the initial logits, each update's loss (forward) and gradient norm (backward),
    and the change in weights. Their limits are multiples of `unit_tolerance`, that of one layer.
    """
    tolerance = _WHOLE_MODEL * unit_tolerance
    pair = (expected, tested)
    logits = []
    for backend in pair:
        with backend.predicting() as predict:
            logits.append([predict(batches[0].images[: min(b.eval_batch_size for b in pair)])])
    yield _row("logits", _relative_error(*logits), None, tolerance)

    before = _all_weights(expected)
    for number, batch in enumerate(batches, 1):
        (wanted,) = expected.step(batch, _LR)
        (got,) = tested.step(batch, _LR)
        forward = _scalar_error(wanted.loss, got.loss)
        backward = _scalar_error(wanted.grad_norm, got.grad_norm)
        yield _row(f"update {number}", forward, backward, tolerance)
    moved = [[_all_weights(backend) - before] for backend in pair]
    # An update is small relative to a weight, so the weight's own rounding adds to its error.
    yield _row("change of the weights", None, _relative_error(*moved), 2 * tolerance)


def _scalar_error(expected: float | None, actual: float | None) -> float | None:
    if expected is None or actual is None:
        return None
    return _relative_error([torch.tensor(expected)], [torch.tensor(actual)])


def _all_weights(backend: Backend) -> Tensor:
    return torch.cat([value.flatten() for value in backend.state()["model"].values()])
