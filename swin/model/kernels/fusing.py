"""Runs half a block as one CPU kernel.

The kernel calls no module, so it is used only where none has been hooked or replaced. A layer
offers itself with a `fuses_as` of its own class, which a subclass does not inherit.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as every_module

from swin.model import kernels
from swin.model.drop import Branch, Layer
from swin.model.kernels.cpu.branches import Options, Weights, branch
from swin.model.kernels.cpu.constants import once
from swin.model.kernels.layers import LayerNorm, Linear

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def pre_norm_branch(layer: Any, norm: nn.Module, x: Tensor) -> Branch:
    """Return the branch `layer(norm(x))`, fused with its residual sum where that is possible."""

    def unfused(x: Tensor) -> Tensor:
        return layer(norm(x))

    kind = getattr(type(layer), "fuses_as", None)
    if not (
        kind and kernels.is_native_matmul(layer.kernels, x) and "fuses_as" in vars(type(layer))
    ):
        return Branch(unfused)
    if not (_is_untouched(layer, type(layer)) and _is_untouched(norm, LayerNorm)):
        return Branch(unfused)
    arguments = _mlp_arguments(layer) if kind == "mlp" else _attention_arguments(layer, x)
    return _FusedBranch(unfused, norm, *arguments) if arguments else Branch(unfused)


def fused_mlp(mlp: Any, x: Tensor) -> Tensor | None:
    """Return the MLP's output from one kernel, or None where it must run module by module."""
    arguments = kernels.is_native_matmul(mlp.kernels, x) and _mlp_arguments(mlp)
    return branch(x, *arguments) if arguments else None


def _mlp_arguments(mlp: Any) -> tuple[Weights, Options] | None:
    is_gelu = _is_untouched(mlp.act, nn.GELU) and mlp.act.approximate == "none"
    weights = _linear_weights(mlp.fc1, mlp.fc2, mlp.drop)
    return (weights, Options()) if is_gelu and weights else None


def _attention_arguments(attention: Any, x: Tensor) -> tuple[Weights, Options] | None:
    windows = attention.windows.for_map(x)
    weights = _linear_weights(attention.qkv, attention.proj, attention.proj_drop)
    if not weights or windows.padded != windows.size:
        return None

    def transposed_bias() -> Tensor:  # laid out as the kernel reads it, which then needs no copy
        return attention.position_bias().mT.contiguous().mT

    bias = once(attention.bias_table(), windows.tokens.shape, transposed_bias)
    options = Options(windows=windows, attention_scale=attention.scale)
    return weights._replace(position_bias=bias), options


def _linear_weights(first: Any, second: Any, dropout: Any) -> Weights | None:
    is_idle = _is_untouched(dropout, nn.Dropout) and not (dropout.training and dropout.p)
    if is_idle and _is_untouched(first, Linear) and _is_untouched(second, Linear):
        return Weights(first.weight, first.bias, second.weight, second.bias)
    return None


def _is_untouched(module: nn.Module, kind: type) -> bool:
    """Return whether calling the module would run the `forward` of that class and nothing else."""
    own = vars(module)
    return (
        type(module) is kind
        and not ("forward" in own or any(own[hooks] for hooks in _HOOKS))
        and not any(vars(every_module)[f"_global{hooks}"] for hooks in _HOOKS)
    )


class _FusedBranch(Branch):
    def __init__(self, layer: Layer, norm: Any, weights: Weights, options: Options) -> None:
        super().__init__(layer)
        self._weights = weights._replace(norm=norm.weight, norm_bias=norm.bias)
        self._options = options._replace(eps=norm.eps)

    def added_to(self, x: Tensor, scale: float = 1.0, kept: Tensor | None = None) -> Tensor:
        kept = None if kept is None else kept.cpu()
        return branch(x, self._weights, self._options._replace(scale=scale, kept=kept))
