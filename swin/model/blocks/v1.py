"""Swin V1's block, which is also the base of every other kind."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from swin import kernels
from swin.kernels import fusing
from swin.kernels.layers import LayerNorm, Linear
from swin.model import stock
from swin.model.architecture import BlockSpec, Cost
from swin.model.attention import DotProductAttention, WindowAttention
from swin.model.drop import Branch, Drop, LayerDropout
from swin.model.geometry import Geometry
from swin.model.stock import mirrored


class Mlp(kernels.Layer):
    """Two linear layers with a GELU between them."""

    fuses_as = "mlp"

    def __init__(self, dim: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.fc1 = Linear(dim, hidden)
        self.act = nn.GELU()
        self.fc2 = Linear(hidden, dim)
        self.drop = nn.Dropout(dropout)

    @mirrored
    def forward(self, x: Tensor) -> Tensor:
        if (fused := fusing.fused_mlp(self, x)) is not None:
            return fused
        return self.drop(self.fc2(self.drop(self.act(self.fc1(x)))))


class Block(nn.Module, BlockSpec):
    """Adds window attention and then an MLP to a map of [batch, height, width, channels].

    A pipeline may cut a block between `attention_half` and `mlp_half`, unless its `forward` is
    changed. If a subclass sets `has_auxiliary_loss`, either half may store a float32 [batch] in
    `auxiliary_loss`, which training adds to each sample's loss.
    """

    attention_class: type[WindowAttention] = DotProductAttention
    auxiliary_loss: Tensor | None = None
    seeds: Tensor | None = None  # [batch], for the next call, if the drop mask came with any
    tally: Tensor | None = None  # the tokens that each expert took, and last those that none did
    checkpointing = False  # recompute each branch in backward
    drops_whole = False  # with no `keep`, draw once for both branches

    def __init__(self, arch: Geometry, stage: int, index: int, drop: Drop, dropout: float) -> None:
        """Build block `index` of a stage. Every second one shifts its windows."""
        super().__init__()
        dim = arch.stages[stage].dim
        self.norm1 = LayerNorm(dim)
        self.attn = self.attention_class(arch, stage, index % 2 == 1, dropout)
        self.norm2 = LayerNorm(dim)
        self.mlp = Mlp(dim, arch.hidden_dim(dim), dropout)
        self.drop_path = drop

    @classmethod
    def costs(cls, arch: Geometry, stage: int, index: int) -> tuple[Cost, Cost]:
        """Count each half's parameters, and take the stock block's FLOPs and activations."""
        with torch.random.fork_rng(devices=[]):
            block = cls(arch, stage, index, LayerDropout(0), 0.0)
        return counted_costs(block, super().costs(arch, stage, index))

    @mirrored
    def forward(self, x: Tensor, keep: Tensor | None = None) -> Tensor:
        """Run both halves. `keep` is [batch, 2], with 1 where a sample runs that half."""
        if keep is None and self.drops_whole and self.drop_path.is_active:
            keep = self.drop_path.draw(x)[:, None].expand(-1, 2)
        first, second = (None, None) if keep is None else keep.unbind(1)
        return self.mlp_half(self.attention_half(x, first), second)

    def attention_half(self, x: Tensor, keep: Tensor | None) -> Tensor:
        return self.residual(self.attn, self.norm1, x, keep)

    def mlp_half(self, x: Tensor, keep: Tensor | None) -> Tensor:
        return self.residual(self.mlp, self.norm2, x, keep)

    def residual(self, layer: nn.Module, norm: nn.Module, x: Tensor, keep: Tensor | None) -> Tensor:
        """Return x plus the normalized layer's output, for the samples that `keep` marks."""

        def add_branch(x: Tensor) -> Tensor:
            branch = self.branch(layer, norm, x)
            return self.drop_path(branch, x, keep, add=True, owners=(layer, norm))

        if self.checkpointing and self.training and torch.is_grad_enabled():
            return kernels.checkpoint(add_branch, x)
        return add_branch(x)

    def branch(self, layer: nn.Module, norm: nn.Module, x: Tensor) -> Branch:
        """Return the function that `residual` adds to x. V1 normalizes before the layer."""
        return fusing.pre_norm_branch(layer, norm, x)


def has_halves(block: nn.Module) -> bool:
    """Return whether the block's `forward` does nothing but run its two halves."""
    return isinstance(block, Block) and not stock.changed_methods(block, "forward")


def counted_costs(block: Any, estimates: tuple[Cost, Cost]) -> tuple[Cost, Cost]:
    """Put the block's parameter counts into the estimates. One without halves is all first half."""
    attention, mlp = estimates
    counts = {name: parameter.numel() for name, parameter in block.named_parameters()}
    total = sum(counts.values())
    if not has_halves(block):
        whole = Cost(total, attention.flops + mlp.flops, attention.activations + mlp.activations)
        return whole, Cost(0, 0, 0)
    first = sum(count for name, count in counts.items() if name.split(".")[0] in block.first_half)
    return attention._replace(parameters=first), mlp._replace(parameters=total - first)
