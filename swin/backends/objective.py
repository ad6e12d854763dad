"""The two ends of a step that every backend shares: normalising the images, and the loss."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor, nn


class Normalise(nn.Module):
    """uint8 pixels -> the model's input, on the device."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).reshape(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).reshape(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images.to(self.mean.dtype) / 255 - self.mean) / self.std


def weighted_losses(
    logits: Tensor, labels: Tensor, share: Tensor, weights: Tensor, smoothing: float
) -> Tensor:
    """float32 [rows]: cross entropy against mixed, smoothed targets, which are never built."""
    log_probabilities = logits.float().log_softmax(-1)
    chosen = log_probabilities.gather(1, labels)
    likelihood = share * chosen[:, 0] + (1 - share) * chosen[:, 1]
    if smoothing:
        likelihood = (1 - smoothing) * likelihood + smoothing * log_probabilities.mean(-1)
    return -likelihood * weights
