"""Subclasses of torch's basic layers that run on our kernels wherever those take the input."""

from __future__ import annotations

from torch import Tensor, nn

from swin import kernels
from swin.kernels import guards
from swin.model import stock


class LayerNorm(nn.LayerNorm, kernels.Layer):
    """A `torch.nn.LayerNorm` that uses our CPU kernel where it can."""

    @stock.mirrored
    def forward(self, input: Tensor) -> Tensor:
        is_native = kernels.is_native(self.kernels, input)
        if is_native and stock.allows_kernel(self, guards.layer_norm(self)):
            return kernels.cpu.layer_norm(input, self.weight, self.bias, self.eps)
        return super().forward(input)


class Linear(nn.Linear, kernels.Layer):
    """A `torch.nn.Linear` that uses our CPU kernel where it can."""

    @stock.mirrored
    def forward(self, input: Tensor) -> Tensor:
        is_native = kernels.is_native_matmul(self.kernels, input)
        if is_native and stock.allows_kernel(self, guards.linear(self)):
            return kernels.cpu.linear(input, self.weight, self.bias)
        return super().forward(input)
