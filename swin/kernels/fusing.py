"""Runs half a block as one CPU kernel.

The kernel calls no module, so it is used only where all are stock. A layer offers itself with a
`fuses_as` of its own class, which a subclass does not inherit.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin import kernels
from swin.kernels import guards
from swin.kernels.cpu.branches import Options, Weights, branch
from swin.kernels.cpu.constants import once
from swin.kernels.layers import LayerNorm, Linear
from swin.model import stock
from swin.model import windows as windows_module
from swin.model.drop import Branch, Layer


@stock.mirrored
def pre_norm_branch(layer: Any, norm: nn.Module, x: Tensor) -> Branch:
    """Return the branch `layer(norm(x))`, fused with its residual sum where that is possible."""

    def unfused(x: Tensor) -> Tensor:
        return layer(norm(x))

    return _fused(unfused, layer, norm, x, norms_last=False)


@stock.mirrored
def post_norm_branch(layer: Any, norm: nn.Module, x: Tensor) -> Branch:
    """Return the branch `norm(layer(x))`, fused with its residual sum where that is possible."""

    def unfused(x: Tensor) -> Tensor:
        return norm(layer(x).to(x.dtype))

    return _fused(unfused, layer, norm, x, norms_last=True)


def fused_mlp(mlp: Any, x: Tensor) -> Tensor | None:
    """Return the MLP's output from one kernel, or None where it must run module by module."""
    arguments = kernels.is_native_matmul(mlp.kernels, x) and _mlp_arguments(mlp)
    return branch(x, *arguments) if arguments else None


def _fused(unfused: Layer, layer: Any, norm: Any, x: Tensor, norms_last: bool) -> Branch:
    kind = getattr(type(layer), "fuses_as", None)
    is_native = kind and kernels.is_native_matmul(layer.kernels, x)
    if not (is_native and stock.allows_kernel(layer, _changed_half(layer, norm))):
        return Branch(unfused)
    arguments = _mlp_arguments(layer) if kind == "mlp" else _attention_arguments(layer, x)
    if not arguments:
        return Branch(unfused)
    weights = arguments[0]._replace(norm=norm.weight, norm_bias=norm.bias)
    options = arguments[1]._replace(eps=norm.eps, norms_last=norms_last)
    return _FusedBranch(unfused, weights, options)


def _changed_half(layer: nn.Module, norm: nn.Module) -> str | None:
    if "fuses_as" not in vars(type(layer)):
        return "it is a subclass of ours"
    return (
        stock.changed_call(layer, type(layer), "module")
        or stock.changed_call(norm, LayerNorm, "norm")
        or guards.layer_norm(norm)
        or stock.changed_code(Branch, "added_to")
        or stock.changed_code(sys.modules[__name__], "pre_norm_branch", "post_norm_branch")
    )


def _mlp_arguments(mlp: Any) -> tuple[Weights, Options] | None:
    reason = (
        stock.changed_methods(mlp, "forward")
        or stock.changed_call(mlp.act, nn.GELU, "act")
        or (mlp.act.approximate != "none" and "its GELU is approximate")
        or stock.changed_code(F, "gelu")
        or _changed_linears(mlp, "fc1", "fc2", "drop")
    )
    if not stock.allows_kernel(mlp, reason) or _drops(mlp.drop):
        return None
    return Weights(mlp.fc1.weight, mlp.fc1.bias, mlp.fc2.weight, mlp.fc2.bias), Options()


def _attention_arguments(attention: Any, x: Tensor) -> tuple[Weights, Options] | None:
    is_cosine = attention.fuses_as == "cosine attention"
    reason = (
        guards.within_windows(attention)
        or stock.changed_methods(attention, "project", "position_bias")
        or _changed_linears(attention, "qkv", "proj", "proj_drop")
        or (stock.changed_code(windows_module, "unit_length") if is_cosine else None)
    )
    if not stock.allows_kernel(attention, reason) or _drops(attention.proj_drop):
        return None
    windows = attention.windows.for_map(x)

    def transposed_bias() -> Tensor:  # laid out as the kernel reads it, which then needs no copy
        return attention.position_bias().mT.contiguous().mT

    bias = once(attention.bias_table(), windows.tokens.shape, transposed_bias)
    qkv = attention.qkv
    proj = attention.proj
    weights = Weights(qkv.weight, qkv.bias, proj.weight, proj.bias, position_bias=bias)
    if is_cosine:
        weights = weights._replace(
            first_bias=_cosine_bias(attention), temperatures=attention.temperatures()
        )
    return weights, Options(windows=windows, attention_scale=attention.scale)


def _cosine_bias(attention: Any) -> Tensor | None:
    """Return the bias of queries, keys and values together. V2's keys have none of their own."""
    shared = attention.qkv.bias  # None, unless a user has added one
    if attention.q_bias is None or attention.v_bias is None:
        return shared
    own = torch.cat([attention.q_bias, torch.zeros_like(attention.q_bias), attention.v_bias])
    return own if shared is None else own + shared


def _changed_linears(layer: nn.Module, first: str, second: str, dropout: str) -> str | None:
    for name in (first, second):
        linear = getattr(layer, name)
        if reason := stock.changed_call(linear, Linear, name) or guards.linear(linear):
            return reason
    changed = stock.changed_call(getattr(layer, dropout), nn.Dropout, dropout)
    return changed or stock.changed_code(F, "dropout")


def _drops(dropout: nn.Dropout) -> bool:
    return dropout.training and dropout.p > 0


class _FusedBranch(Branch):
    def __init__(self, layer: Layer, weights: Weights, options: Options) -> None:
        super().__init__(layer)
        self._weights = weights
        self._options = options

    def added_to(self, x: Tensor, scale: float = 1.0, kept: Tensor | None = None) -> Tensor:
        kept = None if kept is None else kept.cpu()
        return branch(x, self._weights, self._options._replace(scale=scale, kept=kept))
