"""Works out how much attention each token of each block receives."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.model.attention import WindowAttention
from swin.model.windows import Windows


def record(blocks: Sequence[nn.Module], run: Callable[[], Any]) -> list[Tensor | None]:
    """Call `run`, and return each block's map, or None where no window attention ran a softmax."""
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
    """Reduces one block's attention weights to a map at once, as they are large."""

    windows: Windows
    map: Tensor | None = None

    def note_windows(self, attention: Any, inputs: tuple[Tensor, ...]) -> None:
        self.windows = attention.windows.for_map(inputs[0])

    def note_weights(self, softmax: nn.Module, inputs: Any, weights: Tensor) -> None:
        windows = self.windows
        height, width = windows.size
        padding = (0, 0, 0, windows.padded[1] - width, 0, windows.padded[0] - height)
        real = F.pad(torch.ones(1, height, width, 1, device=weights.device), padding)
        is_query = windows.split(real)  # [windows, N, 1]: what padding attends to is discarded
        weights = weights.reshape(-1, len(is_query), *weights.shape[-3:]).float()
        received = (weights * is_query[:, None]).sum(-2)  # [batch, windows, heads, N]
        joined = windows.join(received.transpose(2, 3).flatten(0, 1))
        self.map = joined[:, :height, :width].permute(0, 3, 1, 2).contiguous()
