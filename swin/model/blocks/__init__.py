"""Swin V1's block, which is the base class of every other kind, and Swin-MLP's block."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.model import equivalence
from swin.model.attention import DotProductAttention, WindowAttention
from swin.model.drop import Branch, Drop, LayerDropout
from swin.model.geometry import Cost, Geometry, StageShape, ceil_div, shift_for
from swin.model.replaceable import Layer, LayerNorm, Linear, checkpoint, replaceable


class Mlp(Layer):
    """Two linear layers with a GELU between them."""

    def __init__(self, dim: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.fc1 = Linear(dim, hidden)
        self.act = nn.GELU()
        self.fc2 = Linear(hidden, dim)
        self.drop = nn.Dropout(dropout)

    @replaceable("mlp")
    def forward(self, x: Tensor) -> Tensor:
        return self.drop(self.fc2(self.drop(self.act(self.fc1(x)))))


class Block(nn.Module):
    """Adds window attention and then an MLP to a map of [batch, height, width, channels].

    A pipeline may cut a block between `attention_half` and `mlp_half`, unless its `forward` is
    changed. If a subclass sets `has_auxiliary_loss`, either half may store a float32 [batch] in
    `auxiliary_loss`, which training adds to each sample's loss.

    Args:
        arch: The model's sizes.
        stage: The index of the block's stage.
        index: The block's index within its stage. Blocks with an odd index shift their windows.
        drop: The stochastic depth module for both residual branches.
        dropout: The dropout rate within the attention and the MLP.

    Example:
        >>> class SiluBlock(Block):
        ...     def __init__(self, arch, stage, index, drop, dropout):
        ...         super().__init__(arch, stage, index, drop, dropout)
        ...         self.mlp.act = nn.SiLU()
        >>> swin.register_block("silu", SiluBlock)
    """

    attention_class: type[WindowAttention] = DotProductAttention
    version = 1  # In version 2, patch merging normalizes last.
    section = "MODEL.SWIN"  # the config section that holds the sizes
    first_half = ("norm1", "attn")  # the submodules of the attention half; all others are the MLP's
    not_decayed: tuple[str, ...] = ("relative_position_bias_table",)  # parts of parameters' names
    stacked: tuple[str, ...] = ()  # 3-D parameters that Muon treats as stacks of matrices
    shrinks = True  # The parameters also serve a smaller window, which TRAIN.IMG_SIZES needs.
    has_auxiliary_loss = False

    auxiliary_loss: Tensor | None = None
    seeds: Tensor | None = None  # [batch]: each sample's seed for any noise in the next call
    checkpointing = False  # Recompute each branch in backward.
    drops_whole = False  # Without `keep`, draw one mask for both branches.

    def __init__(self, arch: Geometry, stage: int, index: int, drop: Drop, dropout: float) -> None:
        super().__init__()
        dim = arch.stages[stage].dim
        self.norm1 = LayerNorm(dim)
        self.attn = self.attention_class(arch, stage, index % 2 == 1, dropout)
        self.norm2 = LayerNorm(dim)
        self.mlp = Mlp(dim, arch.hidden_dim(dim), dropout)
        self.drop_path = drop

    def forward(self, x: Tensor, keep: Tensor | None = None) -> Tensor:
        """Run the attention half and then the MLP half.

        `keep` is the stochastic depth mask, [batch, 2], with 1 where a sample runs that half.
        """
        if keep is None and self.drops_whole and self.drop_path.is_active:
            keep = self.drop_path.draw(x)[:, None].expand(-1, 2)
        first, second = (None, None) if keep is None else keep.unbind(1)
        return self.mlp_half(self.attention_half(x, first), second)

    def attention_half(self, x: Tensor, keep: Tensor | None) -> Tensor:
        return self.residual(self.attn, self.norm1, x, keep)

    def mlp_half(self, x: Tensor, keep: Tensor | None) -> Tensor:
        return self.residual(self.mlp, self.norm2, x, keep)

    def residual(self, layer: nn.Module, norm: nn.Module, x: Tensor, keep: Tensor | None) -> Tensor:
        """Return `x + layer(norm(x))`, or V2's post-norm form, with stochastic depth.

        `keep` is [batch], with 0 for a sample that skips the branch. If None, it is drawn at
        random.
        """

        def add_branch(x: Tensor) -> Tensor:
            branch = self.branch(layer, norm, x)
            return self.drop_path(branch, x, keep, add=True, owners=(layer, norm))

        if self.checkpointing and self.training and torch.is_grad_enabled():
            return checkpoint(add_branch, x)
        return add_branch(x)

    @replaceable("pre-norm branch")
    def branch(self, layer: nn.Module, norm: nn.Module, x: Tensor) -> Branch:
        """Return the residual branch `layer(norm(x))`, not yet run, as a `Branch` object."""
        return Branch(lambda x: layer(norm(x)))

    @classmethod
    def costs(cls, arch: Geometry, stage: int, index: int) -> tuple[Cost, Cost]:
        """Return the parameters, FLOPs and activations of a block's attention and of its MLP.

        The block is number `index` in `stage`. A user's subclass is instantiated to count its
        parameters, and inherits the estimates of FLOPs and activations.
        """
        estimates = cls.estimate_costs(arch, stage, index)
        if cls.__module__.startswith(__name__):
            return estimates
        return counted_costs(cls, arch, stage, index, estimates)

    @classmethod
    def estimate_costs(cls, arch: Geometry, stage: int, index: int) -> tuple[Cost, Cost]:
        """Estimate the parameters, FLOPs and activations of a block's attention and of its MLP."""
        shape = arch.stages[stage]
        dim, tokens = shape.dim, shape.tokens
        padded = math.prod(shape.padded)
        window = math.prod(shape.window)
        hidden = arch.hidden_dim(dim)
        attention = Cost(
            parameters=4 * dim * dim + 3 * dim + cls._bias_parameters(arch, shape),
            flops=2 * dim * (padded * (3 * dim + 2 * window) + tokens * dim),
            activations=2 * tokens * dim + padded * (4 * dim + window * shape.heads),
        )
        mlp_parameters = 2 * dim * hidden + hidden + 3 * dim
        return attention, Cost(
            mlp_parameters, 4 * tokens * dim * hidden, 2 * tokens * (dim + hidden)
        )

    @staticmethod
    def _bias_parameters(arch: Geometry, shape: StageShape) -> int:
        offsets = (2 * shape.window[0] - 1) * (2 * shape.window[1] - 1)
        return offsets * shape.heads + (3 * shape.dim if arch.qkv_bias else 0)


class SpatialMlp(nn.Module):
    """Swin-MLP's token mixing: a learned matrix for each head, applied within each window.

    The input is [batch, height, width, channels]. The parameters have the shapes of Microsoft's
    grouped convolution.
    """

    def __init__(self, arch: Geometry, stage: int, shifted: bool) -> None:
        super().__init__()
        geometry = arch.stages[stage]
        self.heads = geometry.heads
        self.window = geometry.window
        self.shifted = shifted
        self.always_shift = arch.always_shift
        tokens = self.window[0] * self.window[1]
        self.weight = nn.Parameter(0.02 * torch.randn(self.heads * tokens, tokens, 1))
        self.bias = nn.Parameter(torch.zeros(self.heads * tokens))

    def forward(self, x: Tensor) -> Tensor:
        _, height, width, channels = x.shape
        tall, wide = self.window
        # Nothing wraps around: a shift pads the map with zeros, above and to the left.
        shift = shift_for((height, width), self.window, self.always_shift)
        down, across = shift if self.shifted else (0, 0)
        top = -down % tall
        left = -across % wide
        bottom = -(top + height) % tall
        right = -(left + width) % wide
        if top or left or bottom or right:
            x = F.pad(x, (0, 0, left, right, top, bottom))
        rows = (top + height + bottom) // tall
        columns = (left + width + right) // wide

        tokens = tall * wide
        x = x.reshape(-1, rows, tall, columns, wide, channels).transpose(2, 3)
        x = x.reshape(-1, tokens, self.heads, channels // self.heads).permute(2, 1, 0, 3)
        x = x.reshape(self.heads, tokens, -1)  # one matmul for each head, over all windows
        x = self.weight.reshape(-1, tokens, tokens) @ x + self.bias.reshape(-1, tokens, 1)
        x = x.reshape(self.heads, tokens, -1, channels // self.heads).permute(2, 1, 0, 3)
        x = x.reshape(-1, rows, columns, tall, wide, channels).transpose(2, 3)
        x = x.reshape(-1, rows * tall, columns * wide, channels)
        return x[:, top : top + height, left : left + width]


class BlockMlp(Block):
    """Swin-MLP's block, which mixes a window's tokens by a learned matrix instead of attention."""

    section = "MODEL.SWIN_MLP"
    first_half = ("norm1", "spatial_mlp")
    shrinks = False

    def __init__(self, arch: Geometry, stage: int, index: int, drop: Drop, dropout: float) -> None:
        super().__init__(arch, stage, index, drop, dropout)
        del self.attn
        self.spatial_mlp = SpatialMlp(arch, stage, index % 2 == 1)

    def attention_half(self, x: Tensor, keep: Tensor | None) -> Tensor:
        return self.residual(self.spatial_mlp, self.norm1, x, keep)

    @classmethod
    def estimate_costs(cls, arch: Geometry, stage: int, index: int) -> tuple[Cost, Cost]:
        shape = arch.stages[stage]
        window = math.prod(shape.window)
        shift = shape.shift if index % 2 else (0, 0)
        sides = zip(shape.size, shift, shape.window)
        padded = math.prod(ceil_div(size + -by % side, side) * side for size, by, side in sides)
        mixing = Cost(
            parameters=shape.heads * window * (window + 1) + 2 * shape.dim,
            flops=2 * padded * window * shape.dim,
            activations=(shape.tokens + padded) * shape.dim,
        )
        return mixing, super().estimate_costs(arch, stage, index)[1]


equivalence.remember(Block.forward)


def has_halves(block: nn.Module) -> bool:
    """Return whether calling `attention_half` and then `mlp_half` equals the block's `forward`."""
    return _inherits_forward(block) and _forward_matches_halves()


def _inherits_forward(block: nn.Module) -> bool:
    return isinstance(block, Block) and not equivalence.patched(block, "forward")


@equivalence.compared_once
def _forward_matches_halves() -> bool:
    block = Block(equivalence.TINY, 0, 1, LayerDropout(0.5), 0.0)
    keep = torch.tensor([[1, 1], [1, 0], [0, 1]])
    return equivalence.agree(
        block,
        (3, *equivalence.TINY.img_size, equivalence.TINY.embed_dim),
        lambda x: block.forward(x, keep),
        lambda x: block.mlp_half(block.attention_half(x, keep[:, 0]), keep[:, 1]),
    )


def is_custom(module: nn.Module) -> bool:
    """Return whether the module is a registered block that is not a subclass of `Block`."""
    return "is_registered" in module.__dict__


def counted_costs(
    build: Any, arch: Geometry, stage: int, index: int, estimates: tuple[Cost, Cost]
) -> tuple[Cost, Cost]:
    """Return `estimates`, the costs of a block's attention and MLP, with true parameter counts.

    `build` is the block's class, which is instantiated to count them. A block that overrides
    `forward` cannot be split, so its whole cost goes in the first entry.
    """
    with torch.random.fork_rng(devices=[]):
        block = build(arch, stage, index, LayerDropout(0), 0.0)
    attention, mlp = estimates
    counts = {name: parameter.numel() for name, parameter in block.named_parameters()}
    total = sum(counts.values())
    if not _inherits_forward(block):
        both = Cost(total, attention.flops + mlp.flops, attention.activations + mlp.activations)
        return both, Cost(0, 0, 0)
    first = sum(count for name, count in counts.items() if name.split(".")[0] in block.first_half)
    return attention._replace(parameters=first), mlp._replace(parameters=total - first)
