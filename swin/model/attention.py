"""Attention within shifted windows: the base class, V1's form, and a recorder of its weights."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.model.geometry import Geometry
from swin.model.replaceable import Layer, Linear, ProvisionalLinear, replaceable
from swin.model.windows import Windows, log_spaced_offsets, relative_position_index


class WindowAttention(Layer):
    """The base class of window attention on a feature map of [batch, height, width, channels].

    A subclass supplies the queries, keys and values, and the table of position biases.
    """

    relative_position_index: Tensor
    relative_coords_table: Tensor  # only with `_add_bias_mlp`
    qkv: nn.Linear

    def __init__(self, arch: Geometry, stage: int, shifted: bool, dropout: float) -> None:
        super().__init__()
        geometry = arch.stages[stage]
        self.heads = geometry.heads
        self.scale = arch.qk_scale or (geometry.dim // self.heads) ** -0.5
        self.windows = Windows(geometry.size, geometry.window, shifted, arch.always_shift)
        index = relative_position_index(geometry.window)
        self.register_buffer("relative_position_index", index, persistent=False)
        self._add_parameters(arch, stage)
        self.softmax = nn.Softmax(-1)
        self.proj = Linear(geometry.dim, geometry.dim)
        self.proj_drop = nn.Dropout(dropout)

    def _add_parameters(self, arch: Geometry, stage: int) -> None:
        raise NotImplementedError

    def _add_bias_mlp(self, arch: Geometry, stage: int) -> None:
        """Create `cpb_mlp`, Swin V2's MLP from a relative position to each head's bias."""
        self.cpb_mlp = nn.Sequential(
            ProvisionalLinear(2, 512), nn.ReLU(), ProvisionalLinear(512, self.heads, bias=False)
        )
        offsets = log_spaced_offsets(self.windows.window, arch.pretrained_window(stage))
        self.register_buffer("relative_coords_table", offsets, persistent=False)

    def project(self, x: Tensor, padded: bool) -> Tensor:
        """Return the concatenated q, k and v, [..., 3 * channels], of tokens [..., channels].

        `padded` says that x may include all-zero padding tokens.
        """
        raise NotImplementedError

    def bias_table(self) -> Tensor:
        """Return the bias of each relative position, as [offsets, heads]."""
        raise NotImplementedError

    def position_bias(self) -> Tensor:
        """Return the relative position bias [heads, N, N] for an attention window of N tokens."""
        # Ids repeat. The backward of `embedding` sums each id's gradients in a fixed order;
        # that of `table[index]` adds them in whatever order the threads arrive.
        return F.embedding(self.relative_position_index, self.bias_table()).permute(2, 0, 1)

    def forward(self, x: Tensor) -> Tensor:
        windows = self.windows.for_map(x)
        x = self.attend(windows.pad(x), self.position_bias(), windows)
        return self.proj_drop(self.proj(windows.crop(x)))

    @replaceable("attention")
    def attend(self, x: Tensor, bias: Tensor, windows: Windows) -> Tensor:
        """Compute softmax(scale * Q K^T + bias + mask) V within each window of a padded map."""
        x = windows.split(x)  # [batch * windows, N, channels]
        tokens, channels = x.shape[1:]
        head_dim = channels // self.heads
        qkv = self.project(x, windows.padded != windows.size)
        q, k, v = qkv.reshape(-1, tokens, 3, self.heads, head_dim).permute(2, 0, 3, 1, 4).unbind(0)

        mask = windows.mask
        bias = bias[None] if mask is None else bias + mask[:, None]  # [windows or 1, heads, N, N]
        scores = ((q * self.scale) @ k.transpose(-2, -1)).reshape(-1, *bias.shape) + bias
        x = self.softmax(scores).reshape(-1, self.heads, tokens, tokens) @ v

        x = x.reshape(-1, self.heads, tokens, head_dim).transpose(1, 2)
        return windows.join(x.reshape(-1, tokens, channels))


class DotProductAttention(WindowAttention):
    """Swin V1's attention: scaled dot products, plus a learned table of position biases."""

    def _add_parameters(self, arch: Geometry, stage: int) -> None:
        geometry = arch.stages[stage]
        offsets = (2 * geometry.window[0] - 1) * (2 * geometry.window[1] - 1)
        self.relative_position_bias_table = nn.Parameter(0.02 * torch.randn(offsets, self.heads))
        self.qkv = Linear(geometry.dim, 3 * geometry.dim, bias=arch.qkv_bias)

    def project(self, x: Tensor, padded: bool) -> Tensor:
        return self.qkv(x)

    def bias_table(self) -> Tensor:
        return self.relative_position_bias_table


def record_attention(blocks: Sequence[nn.Module], run: Callable[[], Any]) -> list[Tensor | None]:
    """Call `run`, a forward pass, and return the attention that tokens received in each block.

    Each entry is [batch, heads, height, width], a token's attention weights summed over all
    queries. The entry is None for a block that ran no window attention.
    """
    recorders = [_Recorder() for _ in blocks]
    with contextlib.ExitStack() as stack:
        for block, recorder in zip(blocks, recorders):
            for layer in block.modules():
                if isinstance(layer, WindowAttention):
                    stack.enter_context(layer.register_forward_pre_hook(recorder.note_windows))
                    stack.enter_context(layer.softmax.register_forward_hook(recorder.note_weights))
        run()
    return [recorder.map for recorder in recorders]


class _Recorder:
    """Forward hooks that record the total attention that each token of one block receives."""

    windows: Windows
    map: Tensor | None = None

    def note_windows(self, attention: Any, inputs: tuple[Tensor, ...]) -> None:
        self.windows = attention.windows.for_map(inputs[0])

    def note_weights(self, softmax: nn.Module, inputs: Any, weights: Tensor) -> None:
        windows = self.windows
        real = windows.pad(torch.ones(1, *windows.size, 1, device=weights.device))
        is_query = windows.split(real)  # [windows, N, 1]: what padding attends to is discarded
        weights = weights.reshape(-1, len(is_query), *weights.shape[-3:]).float()
        received = (weights * is_query[:, None]).sum(-2)  # [batch, windows, heads, N]
        joined = windows.join(received.transpose(2, 3).flatten(0, 1))
        self.map = windows.crop(joined).permute(0, 3, 1, 2).contiguous()
