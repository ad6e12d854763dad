"""Attention within shifted windows: V1's dot products and V2's cosines."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.architecture.shape import Architecture
from swin.model import kernels
from swin.model.kernels.cpu.branches import Options, Weights
from swin.model.kernels.cpu.constants import once
from swin.model.kernels.fusing import is_idle, is_untouched
from swin.model.kernels.layers import Linear
from swin.model.kernels.second_order import TwiceDifferentiable
from swin.model.windows import Windows, log_spaced_offsets, relative_position_index
from swin.utils import compat


class WindowAttention(kernels.Layer):
    """[batch, height, width, channels] -> the same. A subclass supplies qkv and the bias table."""

    relative_position_index: Tensor
    qkv: nn.Linear
    scale: float

    def __init__(self, arch: Architecture, stage: int, shifted: bool, dropout: float) -> None:
        super().__init__()
        geometry = arch.stages[stage]
        self.heads = geometry.heads
        self.windows = Windows(geometry.size, geometry.window, shifted)
        index = relative_position_index(geometry.window)
        self.register_buffer("relative_position_index", index, persistent=False)
        self._add_parameters(arch, stage)
        self.proj = Linear(geometry.dim, geometry.dim)
        self.proj_drop = nn.Dropout(dropout)

    def _add_parameters(self, arch: Architecture, stage: int) -> None:
        raise NotImplementedError

    def project(self, x: Tensor, padded: bool) -> Tensor:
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
        padded = windows.padded != windows.size
        if padded:
            x = F.pad(x, (0, 0, 0, windows.padded[1] - width, 0, windows.padded[0] - height))
        bias, chosen = self.position_bias(), kernels.choose(self.kernels, x)

        if chosen in kernels.READING_THE_MAP:
            x = kernels.attention(chosen, self.project(x, padded), bias, windows, self.scale)
        elif chosen == "plain":
            x = windows.join(self._attend(windows.split(x), bias, windows))
        else:
            x = self._attend(windows.gather(x), bias, windows, fused=chosen == "fused")
            x = windows.scatter(x)

        if padded:
            x = x[:, :height, :width]
        return self.proj_drop(self.proj(x))

    def _attend(self, x: Tensor, bias: Tensor, windows: Windows, fused: bool = False) -> Tensor:
        """x: [batch * windows, N, channels]"""
        (tokens, channels), mask = x.shape[1:], windows.mask
        head_dim = channels // self.heads
        qkv = self.project(x, windows.padded != windows.size).reshape(
            -1, tokens, 3, self.heads, head_dim
        )
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        bias = bias[None] if mask is None else bias + mask[:, None]  # [windows or 1, heads, N, N]

        if fused:
            # Windows count as heads here, so that one bias broadcasts over the batch.
            q, k, v = (t.reshape(-1, len(bias) * self.heads, tokens, head_dim) for t in (q, k, v))
            if not math.isclose(self.scale, head_dim**-0.5):
                q = q * (self.scale * head_dim**0.5)  # torch 2.0 has no `scale=`
            # V2's bias lies near 16, where bfloat16 is coarse. A softmax ignores the shift.
            bias = bias - bias.detach().amax(-1, keepdim=True)
            bias = bias.reshape(1, -1, tokens, tokens).to(v.dtype).contiguous()
            x = kernels.fused_attention(q, k, v, bias)
            x = TwiceDifferentiable.apply(x, _plain_attention, q, k, v, bias)
        else:
            scores = ((q * self.scale) @ k.transpose(-2, -1)).reshape(-1, *bias.shape) + bias
            x = scores.softmax(-1).reshape(-1, self.heads, tokens, tokens) @ v
        x = x.reshape(-1, self.heads, tokens, head_dim).transpose(1, 2)
        return x.reshape(-1, tokens, channels)


def _plain_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    return (q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5 + bias).softmax(-1) @ v


class DotProductAttention(WindowAttention):
    def _add_parameters(self, arch: Architecture, stage: int) -> None:
        geometry = arch.stages[stage]
        offsets = (2 * geometry.window[0] - 1) * (2 * geometry.window[1] - 1)
        self.scale = arch.qk_scale or (geometry.dim // self.heads) ** -0.5
        self.relative_position_bias_table = nn.Parameter(0.02 * torch.randn(offsets, self.heads))
        self.qkv = Linear(geometry.dim, 3 * geometry.dim, bias=arch.qkv_bias)

    def project(self, x: Tensor, padded: bool) -> Tensor:
        return self.qkv(x)

    def bias_table(self) -> Tensor:
        return self.relative_position_bias_table

    def for_kernel(self, x: Tensor) -> tuple[Weights, Options] | None:
        qkv, proj, windows = self.qkv, self.proj, self.windows.for_map(x)
        untouched = is_untouched(qkv, Linear) and is_untouched(proj, Linear)
        if not (untouched and is_idle(self.proj_drop) and windows.padded == windows.size):
            return None
        # Laid out as the kernel reads it, which then needs no copy.
        bias = once(
            self.bias_table(), windows.tokens.shape, lambda: self.position_bias().mT.contiguous().mT
        )
        weights = Weights(qkv.weight, qkv.bias, proj.weight, proj.bias, position_bias=bias)
        return weights, Options(windows=windows, attention_scale=self.scale)


class CosineAttention(WindowAttention):
    relative_coords_table: Tensor

    def _add_parameters(self, arch: Architecture, stage: int) -> None:
        geometry = arch.stages[stage]
        self.scale = 1.0
        self.logit_scale = nn.Parameter(torch.full((self.heads, 1, 1), math.log(10)))
        self.q_bias = nn.Parameter(torch.zeros(geometry.dim)) if arch.qkv_bias else None
        self.v_bias = nn.Parameter(torch.zeros(geometry.dim)) if arch.qkv_bias else None
        self.cpb_mlp = nn.Sequential(
            nn.Linear(2, 512), nn.ReLU(), nn.Linear(512, self.heads, bias=False)
        )
        self.qkv = Linear(geometry.dim, 3 * geometry.dim, bias=False)
        offsets = log_spaced_offsets(geometry.window, arch.pretrained_window(stage))
        self.register_buffer("relative_coords_table", offsets, persistent=False)

    def project(self, x: Tensor, padded: bool) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, -1)
        if self.q_bias is not None and self.v_bias is not None:
            q, v = q + self.q_bias.to(q.dtype), v + self.v_bias.to(v.dtype)
        # PopTorch cannot clamp a parameter from above only. At the lower bound, exp is 0 already.
        temperature = self.logit_scale.clamp(-1e4, math.log(100)).exp().reshape(self.heads, 1)
        q, k = self._unit_heads(q, padded) * temperature, self._unit_heads(k, padded)
        return torch.cat([q.flatten(-2).to(v.dtype), k.flatten(-2).to(v.dtype), v], -1)

    def _unit_heads(self, x: Tensor, padded: bool) -> Tensor:
        eps = 1e-4 if x.dtype == torch.float16 else 1e-12  # the latter is 0 in float16
        x = x.reshape(*x.shape[:-1], self.heads, x.shape[-1] // self.heads)
        if not padded:
            return F.normalize(x, dim=-1, eps=eps)
        # A padded token's key is all zeros, where a norm has no derivative.
        empty = (x.detach().abs().sum(-1, keepdim=True) == 0).to(x.dtype)
        return F.normalize(x + empty, dim=-1, eps=eps) * (1 - empty)

    def bias_table(self) -> Tensor:
        # Near 16, bfloat16 has steps of 1/16, which would move a probability by 6%.
        with compat.without_autocast(self.relative_coords_table.device.type):
            return 16 * torch.sigmoid(self.cpb_mlp(self.relative_coords_table))
