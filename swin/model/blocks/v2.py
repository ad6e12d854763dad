"""Swin V2's block: cosine attention, a learned position bias, and the norm after each layer."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from swin.model.attention import WindowAttention
from swin.model.blocks import Block
from swin.model.drop import Branch, Drop
from swin.model.geometry import Cost, Geometry, StageShape
from swin.model.replaceable import LayerNorm, Linear, replaceable
from swin.utils import compat


class CosineAttention(WindowAttention):
    """Swin V2's attention: cosines of queries and keys, plus a position bias from a small MLP."""

    def _add_parameters(self, arch: Geometry, stage: int) -> None:
        dim = arch.stages[stage].dim
        self.scale = 1.0
        self.logit_scale = nn.Parameter(torch.full((self.heads, 1, 1), math.log(10)))
        self.q_bias = nn.Parameter(torch.zeros(dim)) if arch.qkv_bias else None
        self.v_bias = nn.Parameter(torch.zeros(dim)) if arch.qkv_bias else None
        self._add_bias_mlp(arch, stage)
        self.qkv = Linear(dim, 3 * dim, bias=False)

    def project(self, x: Tensor, padded: bool) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, -1)
        if self.q_bias is not None and self.v_bias is not None:
            q = q + self.q_bias.to(q.dtype)
            v = v + self.v_bias.to(v.dtype)
        heads = (*q.shape[:-1], self.heads, q.shape[-1] // self.heads)
        q = self.unit_length(q.reshape(heads), padded) * self.temperatures()[:, None]
        k = self.unit_length(k.reshape(heads), padded)
        return torch.cat([q.flatten(-2).to(v.dtype), k.flatten(-2).to(v.dtype), v], -1)

    @staticmethod
    def unit_length(x: Tensor, may_be_zero: bool) -> Tensor:
        """Return x with each vector along the last axis scaled to length 1.

        Set `may_be_zero` if x has padding tokens. Zero vectors then stay zero, and get no gradient.
        """
        eps = 1e-4 if x.dtype == torch.float16 else 1e-12  # the latter is 0 in float16
        if not may_be_zero:  # PopTorch cannot trace the `clamp_min` of `F.normalize`
            return x / x.norm(2, -1, keepdim=True).clamp(min=eps)
        empty = (x.detach().abs().sum(-1, keepdim=True) == 0).to(x.dtype)
        return CosineAttention.unit_length(x + empty, may_be_zero=False) * (1 - empty)

    def temperatures(self) -> Tensor:
        """Return each head's learned factor on its cosine similarities, which is at most 100."""
        # PopTorch cannot clamp a parameter from above only. At the lower bound, exp is 0 already.
        return self.logit_scale.clamp(-1e4, math.log(100)).exp().reshape(self.heads)

    def bias_table(self) -> Tensor:
        # Near 16, bfloat16 has steps of 1/16, which would move a probability by 6%.
        with compat.without_autocast(self.relative_coords_table.device.type):
            return 16 * torch.sigmoid(self.cpb_mlp(self.relative_coords_table))


class BlockV2(Block):
    """Swin V2's block. Its norms' weights start at zero, so a new block is the identity."""

    attention_class = CosineAttention
    version = 2
    section = "MODEL.SWINV2"
    not_decayed = ("cpb_mlp", "logit_scale")

    def __init__(self, arch: Geometry, stage: int, index: int, drop: Drop, dropout: float) -> None:
        super().__init__(arch, stage, index, drop, dropout)
        nn.init.zeros_(self.norm1.weight)
        nn.init.zeros_(self.norm2.weight)
        self.norm3 = LayerNorm(arch.stages[stage].dim) if arch.has_extra_norm(index) else None

    def mlp_half(self, x: Tensor, keep: Tensor | None) -> Tensor:
        x = super().mlp_half(x, keep)
        return x if self.norm3 is None else self.norm3(x)  # of every sample, dropped or not

    @replaceable("post-norm branch")
    def branch(self, layer: nn.Module, norm: nn.Module, x: Tensor) -> Branch:
        return Branch(lambda x: norm(layer(x).to(x.dtype)))

    @classmethod
    def estimate_costs(cls, arch: Geometry, stage: int, index: int) -> tuple[Cost, Cost]:
        attention, mlp = super().estimate_costs(arch, stage, index)
        if arch.has_extra_norm(index):
            shape = arch.stages[stage]
            activations = mlp.activations + shape.tokens * shape.dim
            mlp = Cost(mlp.parameters + 2 * shape.dim, mlp.flops, activations)
        return attention, mlp

    @staticmethod
    def _bias_parameters(arch: Geometry, shape: StageShape) -> int:
        return shape.heads + (3 + shape.heads) * 512 + (2 * shape.dim if arch.qkv_bias else 0)
