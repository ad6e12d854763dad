"""torch's basic layers, on our kernels wherever those can take the input."""

from __future__ import annotations

from torch import Tensor, nn

from swin.model import native


class LayerNorm(nn.LayerNorm):
    def __init__(self, dim: int, path: str) -> None:
        super().__init__(dim)
        self.path = path

    def forward(self, input: Tensor) -> Tensor:
        if native.handles(self.path, input):
            return native.layer_norm(input, self.weight, self.bias, self.eps)
        return super().forward(input)


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, path: str, bias: bool = True) -> None:
        super().__init__(inputs, outputs, bias)
        self.path = path

    def forward(self, input: Tensor) -> Tensor:
        if native.handles_products(self.path, input):
            return native.linear(input, self.weight, self.bias)
        return super().forward(input)
