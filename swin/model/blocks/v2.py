"""Swin V2's block: cosine attention, a learned position bias, and the norm after each layer."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from swin.kernels import fusing
from swin.kernels.layers import LayerNorm, Linear
from swin.model import windows
from swin.model.architecture import BlockSpecV2
from swin.model.attention import WindowAttention
from swin.model.blocks.v1 import Block
from swin.model.drop import Branch, Drop
from swin.model.geometry import Geometry
from swin.model.stock import mirrored
from swin.utils import compat


class CosineAttention(WindowAttention):
    """Scores by the cosine of query and key, with a position bias from a small MLP."""

    fuses_as = "cosine attention"
    relative_coords_table: Tensor

    def _add_parameters(self, arch: Geometry, stage: int) -> None:
        geometry = arch.stages[stage]
        self.scale = 1.0
        self.logit_scale = nn.Parameter(torch.full((self.heads, 1, 1), math.log(10)))
        self.q_bias = nn.Parameter(torch.zeros(geometry.dim)) if arch.qkv_bias else None
        self.v_bias = nn.Parameter(torch.zeros(geometry.dim)) if arch.qkv_bias else None
        self.cpb_mlp = nn.Sequential(
            nn.Linear(2, 512), nn.ReLU(), nn.Linear(512, self.heads, bias=False)
        )
        self.qkv = Linear(geometry.dim, 3 * geometry.dim, bias=False)
        offsets = windows.log_spaced_offsets(geometry.window, arch.pretrained_window(stage))
        self.register_buffer("relative_coords_table", offsets, persistent=False)

    @mirrored
    def project(self, x: Tensor, padded: bool) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, -1)
        if self.q_bias is not None and self.v_bias is not None:
            q = q + self.q_bias.to(q.dtype)
            v = v + self.v_bias.to(v.dtype)
        heads = (*q.shape[:-1], self.heads, q.shape[-1] // self.heads)
        q = windows.unit_length(q.reshape(heads), padded) * self.temperatures()[:, None]
        k = windows.unit_length(k.reshape(heads), padded)
        return torch.cat([q.flatten(-2).to(v.dtype), k.flatten(-2).to(v.dtype), v], -1)

    def temperatures(self) -> Tensor:
        """Return the factor on each head's cosines."""
        # PopTorch cannot clamp a parameter from above only. At the lower bound, exp is 0 already.
        return self.logit_scale.clamp(-1e4, math.log(100)).exp().reshape(self.heads)

    def bias_table(self) -> Tensor:
        # Near 16, bfloat16 has steps of 1/16, which would move a probability by 6%.
        with compat.without_autocast(self.relative_coords_table.device.type):
            return 16 * torch.sigmoid(self.cpb_mlp(self.relative_coords_table))


class BlockV2(Block, BlockSpecV2):
    """Swin V2's block. Its norms start at zero, so a fresh one is the identity."""

    attention_class = CosineAttention

    def __init__(self, arch: Geometry, stage: int, index: int, drop: Drop, dropout: float) -> None:
        super().__init__(arch, stage, index, drop, dropout)
        nn.init.zeros_(self.norm1.weight)
        nn.init.zeros_(self.norm2.weight)
        self.norm3 = LayerNorm(arch.stages[stage].dim) if arch.has_extra_norm(index) else None

    def mlp_half(self, x: Tensor, keep: Tensor | None) -> Tensor:
        x = super().mlp_half(x, keep)
        return x if self.norm3 is None else self.norm3(x)  # of every sample, dropped or not

    def branch(self, layer: nn.Module, norm: nn.Module, x: Tensor) -> Branch:
        return fusing.post_norm_branch(layer, norm, x)
