"""Replaces a linear layer, a layer norm, an MLP or half a block by one C kernel on the CPU.

Each public function takes the arguments of the method that it replaces, and returns None wherever
that method has to run as written.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.kernels import cpu, guards
from swin.kernels.cpu.branches import Options, Weights, branch, formula
from swin.kernels.cpu.state import once
from swin.model.attention import DotProductAttention, WindowAttention
from swin.model.blocks import Block, Mlp
from swin.model.blocks.moe import ContinuousBiasAttention
from swin.model.blocks.v2 import BlockV2, CosineAttention
from swin.model.drop import Branch, LayerDropout
from swin.model.equivalence import TINY, agree, compared_once, patched
from swin.model.replaceable import LayerNorm, Linear
from swin.utils import compat

# A subclass of these may compute anything, so it is not fused with its norm and residual.
_FUSABLE = (Mlp, DotProductAttention, CosineAttention, ContinuousBiasAttention)


def linear(layer: Linear, x: Tensor) -> Tensor | None:
    """Compute `layer(x)` with the C matmul, or return None if that kernel does not apply."""
    if not _has_matmul(layer, x):
        return None
    if not guards.allows_kernel(layer, guards.changed_linear(layer) or _edited(Linear)):
        return None
    return cpu.linear(x, layer.weight, layer.bias)


def layer_norm(norm: LayerNorm, x: Tensor) -> Tensor | None:
    """Compute `norm(x)` with the C kernel, or return None if that kernel does not apply."""
    if guards.choose(norm.kernels, x) != "native":
        return None
    if not guards.allows_kernel(norm, guards.changed_layer_norm(norm) or _edited(LayerNorm)):
        return None
    return cpu.layer_norm(x, norm.weight, norm.bias, norm.eps)


def mlp(layer: Mlp, x: Tensor) -> Tensor | None:
    """Compute `layer(x)` in one fused C kernel, or return None if that kernel does not apply."""
    if not _has_matmul(layer, x):
        return None
    if not guards.allows_kernel(layer, guards.changed_mlp(layer) or _edited(Mlp)):
        return None
    return None if _drops(layer.drop) else branch(x, _mlp_weights(layer), Options())


def pre_norm_branch(block: Block, layer: Any, norm: Any, x: Tensor) -> Branch | None:
    """Return a `Branch` that fuses `x + layer(norm(x))` in one C kernel, or None if it cannot."""
    return _fused_branch(block, Block, layer, norm, x)


def post_norm_branch(block: Block, layer: Any, norm: Any, x: Tensor) -> Branch | None:
    """Return a `Branch` that fuses `x + norm(layer(x))` in one C kernel, or None if it cannot."""
    return _fused_branch(block, BlockV2, layer, norm, x)


def _fused_branch(
    block: Block, kind: type[Block], layer: Any, norm: Any, x: Tensor
) -> Branch | None:
    if not (isinstance(layer, _FUSABLE) and _has_matmul(layer, x)):
        return None
    is_mlp = isinstance(layer, Mlp)
    change = (
        (type(layer) not in _FUSABLE and "it is a subclass of a built-in layer")
        or guards.changed_call(layer, type(layer), "module")
        or guards.changed_call(norm, LayerNorm, "norm")
        or guards.changed_layer_norm(norm)
        or patched(kind, "branch")
        or patched(Branch, "added_to")
        or (guards.changed_mlp(layer) if is_mlp else guards.changed_attention(layer))
    )
    if not change and not _branch_matches(kind, type(layer)):
        change = "the source of its half of the block is edited"
    if not guards.allows_kernel(layer, change) or _drops(layer.drop if is_mlp else layer.proj_drop):
        return None
    unfused = kind.branch(block, layer=layer, norm=norm, x=x)  # Keywords bypass the kernels.
    return _FusedBranch(unfused, *_branch_arguments(kind, layer, norm, x))


class _FusedBranch(Branch):
    """A residual branch whose norm, layer and addition run as one kernel."""

    def __init__(self, unfused: Branch, weights: Weights, options: Options) -> None:
        super().__init__(unfused.layer)  # `NpuDropPath` calls the layer without the addition.
        self._weights = weights
        self._options = options

    def added_to(self, x: Tensor, scale: float = 1.0, kept: Tensor | None = None) -> Tensor:
        kept = None if kept is None else kept.cpu()
        return branch(x, self._weights, self._options._replace(scale=scale, kept=kept))


def _has_matmul(layer: Any, x: Tensor) -> bool:
    """Return whether `layer` may use the C matmul for `x`, under the current autocast dtype."""
    is_native = guards.choose(layer.kernels, x) == "native"
    return is_native and cpu.multiplies_in(compat.cpu_autocast_dtype())


def _drops(dropout: Any) -> bool:
    return dropout.training and dropout.p > 0


def _mlp_weights(layer: Mlp) -> Weights:
    return Weights(layer.fc1.weight, layer.fc1.bias, layer.fc2.weight, layer.fc2.bias)


def _branch_arguments(
    block: type[Block], layer: Any, norm: Any, x: Tensor
) -> tuple[Weights, Options]:
    """Return the fused C kernel's parameters and options for an MLP or attention and its norm."""
    options = Options(eps=norm.eps, norms_last=block is BlockV2)
    if isinstance(layer, Mlp):
        return _mlp_weights(layer)._replace(norm=norm.weight, norm_bias=norm.bias), options
    windows = layer.windows.for_map(x)

    def transposed_bias() -> Tensor:  # laid out as the kernel reads it, which then needs no copy
        return layer.position_bias().mT.contiguous().mT

    bias = once(layer.bias_table(), windows.tokens.shape, transposed_bias)
    qkv, proj = layer.qkv, layer.proj
    weights = Weights(qkv.weight, qkv.bias, proj.weight, proj.bias, norm.weight, norm.bias, bias)
    if isinstance(layer, CosineAttention):
        weights = weights._replace(
            first_bias=_cosine_bias(layer), temperatures=layer.temperatures()
        )
    return weights, options._replace(windows=windows, attention_scale=layer.scale)


def _cosine_bias(attention: Any) -> Tensor | None:
    """Return the bias of V2's queries, keys and values as one vector, with zeros for the keys."""
    added = attention.qkv.bias  # None, unless a user has added one
    if attention.q_bias is None or attention.v_bias is None:
        return added
    bias = torch.cat([attention.q_bias, torch.zeros_like(attention.q_bias), attention.v_bias])
    return bias if added is None else bias + added


def _edited(kind: type[nn.Module]) -> str | None:
    """Return a phrase for a warning if the layer class `kind` differs from its kernel, or None."""
    return None if _layer_matches(kind) else f"the source of {kind.__name__} is edited"


@compared_once
def _layer_matches(kind: type[nn.Module]) -> bool:
    width = TINY.embed_dim
    sizes = {Linear: (width, width), LayerNorm: (width,), Mlp: (width, 2 * width, 0.0)}
    layer: Any = kind(*sizes[kind])

    def kernel_formula(x: Tensor) -> Tensor:
        if kind is Linear:
            return F.linear(x, layer.weight, layer.bias)
        if kind is LayerNorm:
            return F.layer_norm(x, (width,), layer.weight, layer.bias, layer.eps)
        return formula(Options(), x, *_mlp_weights(layer))

    return agree(layer, (2, *TINY.img_size, width), layer.forward, kernel_formula)


@compared_once
def _branch_matches(block_class: type[Block], layer_class: type[nn.Module]) -> bool:
    """Return whether a block's residual branch still equals the fused kernel, on test inputs.

    This detects edits to the source. `layer_class` is the branch's MLP or attention class.
    """

    def matches(size: tuple[int, int], index: int, scale: float, kept: Tensor | None) -> bool:
        arch = replace(TINY, img_size=size)
        block = block_class(arch, 0, index, LayerDropout(0), 0.0)
        layer: nn.Module = block.mlp
        norm = block.norm2
        if issubclass(layer_class, WindowAttention):
            layer = block.attn = layer_class(arch, 0, index == 1, 0.0)
            norm = block.norm1

        def written(x: Tensor) -> Tensor:
            return block.branch(layer, norm, x).added_to(x, scale, kept)

        def kernel_formula(x: Tensor) -> Tensor:
            weights, options = _branch_arguments(block_class, layer, norm, x)
            return formula(options._replace(scale=scale, kept=kept), x, *weights)

        return agree(block, (2, *size, arch.embed_dim), written, kernel_formula)

    return (
        matches((3, 5), 1, 1.5, torch.tensor([1]))  # padded and shifted, with a dropped sample
        and matches((2, 4), 0, 1.5, None)
        and matches((2, 4), 1, 1.0, None)
    )
