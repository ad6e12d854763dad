"""Marks the functions that a fast kernel may replace, and defines such a Linear and LayerNorm.

The model works without kernels. `swin.kernels` registers them in `REPLACEMENTS`, and each kernel
checks at every call that it would give the same result as the model's own code.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, TypeVar, cast

import torch.utils.checkpoint
from torch import Tensor, nn

Function = TypeVar("Function", bound=Callable[..., Any])

# The values of MODEL.KERNELS. `auto` is the fastest, `torch` the fastest that uses only torch's
# operators, and `plain` the code as it is written.
SETTINGS = ("auto", "torch", "triton", "native", "fused", "gather", "plain")

# A replacement takes the arguments of the function, and returns its result, or None to decline.
REPLACEMENTS: dict[str, Callable[..., Any]] = {}


def replaceable(name: str) -> Callable[[Function], Function]:
    """Return a decorator that lets the fast kernel `REPLACEMENTS[name]` run instead of a function.

    The function itself runs if that kernel is missing or returns None, or if the call has keywords.
    """

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            replacement = None if kwargs else REPLACEMENTS.get(name)
            result = None if replacement is None else replacement(*args)
            return function(*args, **kwargs) if result is None else result

        return cast(Function, call)

    return decorate


class Layer(nn.Module):
    """The base class of modules that a fast kernel may replace, as their `kernels` setting says."""

    kernels = "auto"  # one of SETTINGS
    label = ""  # the module's name in the model, for log messages


class ProvisionalLinear(nn.Linear):
    """An `nn.Linear` that `SwinTransformer` re-initializes, unless a user's code has set it."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._default_sums = self._sums()

    def initialize(self, std: float) -> None:
        """Draw the weight from N(0, std^2) and zero the bias, unless a user's code has set them."""
        untouched = dict(self._sums().items() & self._default_sums.items())
        if "weight" in untouched:
            nn.init.normal_(self.weight, std=std)
        if "bias" in untouched:
            nn.init.zeros_(self.bias)

    def _sums(self) -> dict[str, float]:
        parameters = self.named_parameters(recurse=False)
        return {name: 0.0 if p.is_meta else p.sum().item() for name, p in parameters}


class Linear(ProvisionalLinear, Layer):
    """A `torch.nn.Linear` whose forward pass uses a faster C kernel on the CPU where it can."""

    @replaceable("linear")
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input)


class LayerNorm(nn.LayerNorm, Layer):
    """A `torch.nn.LayerNorm` whose forward pass uses a faster C kernel on the CPU where it can."""

    @replaceable("layer norm")
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input)


def checkpoint(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return `function(x)`, and recompute its activations in backward instead of storing them."""
    x = x.view_as(x)  # A view drops the attributes that kernels put on x, as a restored x would.
    return torch.utils.checkpoint.checkpoint(_in_this_precision(function), x, use_reentrant=False)


@replaceable("precision")
def _in_this_precision(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Return `function`, to be recomputed by gradient checkpointing in the current precision.

    Torch restores autocast itself. `swin.kernels` replaces this no-op to restore int16 matmuls too.
    """
    return function
