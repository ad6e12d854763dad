"""Detects users' changes to code that a fast kernel or a split into pipeline stages would bypass.

Hooks and monkey patches may come at any time, so they are looked for at each call. An edit of the
source is found by running the code and its substitute on a small random input, once per process.
That comparison misses an edit that shows only on rare inputs, or that only has side effects.
"""

from __future__ import annotations

import logging
from concurrent.futures import ThreadPoolExecutor
from types import CodeType
from typing import Any, Callable, Sequence

import torch
from torch import Tensor, nn

from swin.model.geometry import Geometry
from swin.model.replaceable import Layer
from swin.utils import compat

log = logging.getLogger(__name__)

# The shape of the modules that comparisons build. Its map of 3 x 5 tokens is padded and shifted.
TINY = Geometry(
    img_size=(3, 5), patch_size=1, embed_dim=8, depths=(2,), num_heads=(2,), window_size=2
)

_ORIGINALS: dict[Any, CodeType | None] = {}  # A function that is written in C has no code object.
_COMPARED: dict[tuple[Any, ...], bool] = {}
_LOGGED: set[tuple[str, str]] = set()


def remember(*functions: Any) -> None:
    """Record functions as unmodified, so that `patched` can detect a later monkey patch."""
    for function in functions:
        _ORIGINALS[function] = getattr(function, "__code__", None)


def patched(owner: Any, *names: str) -> str | None:
    """Return a phrase naming the first monkey-patched function among `names`, or None.

    `owner` holds the functions. It is a class, a Python module, or an `nn.Module` instance, in
    which case both the instance and its class are checked.
    """
    if isinstance(owner, nn.Module):
        for name in names:
            if name in owner.__dict__:
                return f"the {name} of one {type(owner).__name__} is replaced"
        owner = type(owner)
    is_compiling = compat.is_compiling()  # A compiler cannot read a function's code object.
    for name in names:
        function = getattr(owner, name)
        # A notebook's autoreload puts new code into the old function.
        is_original = function in _ORIGINALS and (
            is_compiling or getattr(function, "__code__", None) is _ORIGINALS[function]
        )
        if not is_original:
            return f"{owner.__name__}.{name} is replaced"
    return None


def hooked_or_patched(module: nn.Module) -> str | None:
    """Return a phrase for an error if the module has a hook or a patched `forward`, or None."""
    if compat.has_hooks(module):
        return f"a {type(module).__name__} has a hook"
    return patched(module, "forward")


def compared_once(comparison: Callable[..., bool]) -> Callable[..., bool]:
    """Decorate a check that two implementations agree, to cache its result and isolate its run.

    The check runs in a new thread, free of the caller's autocast, grad mode and checkpointing, and
    torch's random state is restored afterwards. An exception counts as False.
    """

    def run(*arguments: Any) -> bool:
        with torch.random.fork_rng(devices=[]):
            try:
                return comparison(*arguments)
            except Exception:  # Edited code may fail in any way on the comparison's input.
                log.debug(f"{comparison.__name__}{arguments} failed.", exc_info=True)
                return False

    def result(*arguments: Any) -> bool:
        key = (comparison, *arguments)
        if key not in _COMPARED:
            with ThreadPoolExecutor(1) as thread:
                _COMPARED[key] = thread.submit(run, *arguments).result()
        return _COMPARED[key]

    return compat.constant_when_compiled(result)


def agree(
    module: nn.Module,
    shape: Sequence[int],
    written: Callable[[Tensor], Tensor],
    substitute: Callable[[Tensor], Tensor],
) -> bool:
    """Return whether two functions give the same output and gradients on an input of `shape`.

    `written` is the model's code, and `substitute` would replace it. Both use `module`, whose
    parameters are overwritten by random float64 values. Training and eval mode are both checked.
    """
    generator = torch.Generator().manual_seed(0)
    x = torch.empty(*shape, dtype=torch.float64, device="cpu", requires_grad=True)
    inputs = [x, *module.to(x).requires_grad_().parameters()]
    for tensor in inputs:
        deviation = 2 if tensor is x else tensor.shape[-1] ** -0.5
        tensor.detach().normal_(0, deviation, generator=generator)
    for layer in module.modules():
        if isinstance(layer, Layer):
            layer.kernels = "plain"

    def results(function: Callable[[Tensor], Tensor]) -> Tensor:
        with torch.random.fork_rng(devices=[]):  # Both functions get the same dropout.
            output = function(x.clone())
        grads = torch.autograd.grad(output.sin().sum(), inputs, allow_unused=True)
        return torch.cat([tensor.flatten() for tensor in (output, *grads) if tensor is not None])

    for training in (True, False):
        module.train(training)
        if not torch.allclose(results(written), results(substitute), rtol=1e-7, atol=1e-9):
            return False
    return True


def log_once(subject: str, reason: str, message: str) -> None:
    """Log a warning, unless this process has logged one for the same subject and reason."""
    if (subject, reason) not in _LOGGED:
        _LOGGED.add((subject, reason))
        log.warning(message)
