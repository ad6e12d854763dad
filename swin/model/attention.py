"""Attention within shifted windows: V1's dot products and V2's cosines."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin import compat
from swin.model import native
from swin.model.basic import Linear
from swin.model.windows import Windows, log_spaced_offsets, relative_position_index
from swin.spec.architecture import Architecture


class WindowAttention(nn.Module):
    """[batch, height, width, channels] -> the same. A subclass supplies qkv and the bias table."""

    relative_position_index: Tensor
    qkv: nn.Linear
    scale: float

    def __init__(
        self, arch: Architecture, level: int, shifted: bool, dropout: float, path: str
    ) -> None:
        super().__init__()
        geometry = arch.levels[level]
        self.heads = geometry.heads
        self.path = path
        self.windows = Windows(geometry.size, geometry.window, shifted)
        index = relative_position_index(geometry.window)
        self.register_buffer("relative_position_index", index, persistent=False)
        self._add_parameters(arch, level)
        self.proj = Linear(geometry.dim, geometry.dim, path)
        self.proj_drop = nn.Dropout(dropout)

    def _add_parameters(self, arch: Architecture, level: int) -> None:
        raise NotImplementedError

    def project(self, x: Tensor) -> Tensor:
        """[..., channels] -> [..., 3 * channels]: queries, keys and values."""
        raise NotImplementedError

    def bias_table(self) -> Tensor:
        """[offsets, heads]"""
        raise NotImplementedError

    def position_bias(self) -> Tensor:
        """[heads, N, N]"""
        # Ids repeat. The backward of `embedding` sums each id's gradients in a fixed order;
        # that of `table[index]` adds them in whatever order the threads arrive.
        return F.embedding(self.relative_position_index, self.bias_table()).permute(2, 0, 1)

    def forward(self, x: Tensor) -> Tensor:
        windows = self.windows.for_map(x)
        height, width = windows.size
        if windows.padded != windows.size:
            x = F.pad(x, (0, 0, 0, windows.padded[1] - width, 0, windows.padded[0] - height))
        bias = self.position_bias()

        if native.handles(self.path, x):
            qkv = self.project(x).float()
            x = native.attention(qkv, bias.float(), windows.tokens, windows.regions, self.scale)
        elif self.path == "plain" or compat.is_capturing():
            x = windows.join(self._attend(windows.split(x), bias, windows.mask))
        else:
            x = windows.scatter(self._attend(windows.gather(x), bias, windows.mask))

        if windows.padded != windows.size:
            x = x[:, :height, :width]
        return self.proj_drop(self.proj(x))

    def _attend(self, x: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
        """x: [batch * windows, N, channels]"""
        tokens, channels = x.shape[1:]
        head_dim = channels // self.heads
        qkv = self.project(x).reshape(-1, tokens, 3, self.heads, head_dim)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        bias = bias[None] if mask is None else bias + mask[:, None]  # [windows or 1, heads, N, N]

        if self.path == "fused":
            # Windows count as heads here, so that one bias broadcasts over the batch.
            q, k, v = (t.reshape(-1, len(bias) * self.heads, tokens, head_dim) for t in (q, k, v))
            if not math.isclose(self.scale, head_dim**-0.5):
                q = q * (self.scale * head_dim**0.5)  # torch 2.0 has no `scale=`
            bias = bias.reshape(1, -1, tokens, tokens).to(v.dtype).contiguous()
            x = F.scaled_dot_product_attention(q, k, v, bias)
        else:
            scores = ((q * self.scale) @ k.transpose(-2, -1)).reshape(-1, *bias.shape) + bias
            x = scores.softmax(-1).reshape(-1, self.heads, tokens, tokens) @ v
        x = x.reshape(-1, self.heads, tokens, head_dim).transpose(1, 2)
        return x.reshape(-1, tokens, channels)


class DotProductAttention(WindowAttention):
    def _add_parameters(self, arch: Architecture, level: int) -> None:
        geometry = arch.levels[level]
        offsets = (2 * geometry.window[0] - 1) * (2 * geometry.window[1] - 1)
        self.scale = arch.qk_scale or (geometry.dim // self.heads) ** -0.5
        self.relative_position_bias_table = nn.Parameter(0.02 * torch.randn(offsets, self.heads))
        self.qkv = Linear(geometry.dim, 3 * geometry.dim, self.path, bias=arch.qkv_bias)

    def project(self, x: Tensor) -> Tensor:
        return self.qkv(x)

    def bias_table(self) -> Tensor:
        return self.relative_position_bias_table


class CosineAttention(WindowAttention):
    relative_coords_table: Tensor

    def _add_parameters(self, arch: Architecture, level: int) -> None:
        geometry = arch.levels[level]
        self.scale = 1.0
        self.logit_scale = nn.Parameter(torch.full((self.heads, 1, 1), math.log(10)))
        self.q_bias = nn.Parameter(torch.zeros(geometry.dim)) if arch.qkv_bias else None
        self.v_bias = nn.Parameter(torch.zeros(geometry.dim)) if arch.qkv_bias else None
        self.cpb_mlp = nn.Sequential(
            nn.Linear(2, 512), nn.ReLU(), nn.Linear(512, self.heads, bias=False)
        )
        self.qkv = Linear(geometry.dim, 3 * geometry.dim, self.path, bias=False)
        offsets = log_spaced_offsets(geometry.window, arch.pretrained_window(level))
        self.register_buffer("relative_coords_table", offsets, persistent=False)

    def project(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, -1)
        if self.q_bias is not None and self.v_bias is not None:
            q, v = q + self.q_bias.to(q.dtype), v + self.v_bias.to(v.dtype)
        temperature = self.logit_scale.clamp(max=math.log(100)).exp().reshape(self.heads, 1)
        q, k = self._unit_heads(q) * temperature, self._unit_heads(k)
        return torch.cat([q.flatten(-2).to(v.dtype), k.flatten(-2).to(v.dtype), v], -1)

    def _unit_heads(self, x: Tensor) -> Tensor:
        # A padded token's key is all zeros, and 1e-12 is 0 in float16.
        eps = 1e-4 if x.dtype == torch.float16 else 1e-12
        x = x.reshape(*x.shape[:-1], self.heads, x.shape[-1] // self.heads)
        return F.normalize(x, dim=-1, eps=eps)

    def bias_table(self) -> Tensor:
        # Near 16, bfloat16 has steps of 1/16, which would move a probability by 6%.
        with compat.without_autocast(self.relative_coords_table.device.type):
            return 16 * torch.sigmoid(self.cpb_mlp(self.relative_coords_table))
