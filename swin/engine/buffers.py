"""Keeps what a model stores beside its parameters, such as a BatchNorm's statistics."""

from __future__ import annotations

from typing import Any, Callable, Collection, Mapping

import torch
from torch import Tensor, nn

from swin.model import SwinTransformer


class Buffers:
    """The persistent buffers of one rank's units. A stock Swin has none."""

    def __init__(self, model: SwinTransformer, elsewhere: Collection[str]) -> None:
        """`elsewhere` names the units that other ranks run."""
        self._model = model
        self._names: list[str] = []
        self._aliases: dict[str, str] = {}  # a shared parameter's other names -> its first
        first_names = {id(parameter): name for name, parameter in model.named_parameters()}
        for name, value in model.state_dict(keep_vars=True).items():
            if model.unit_of(name) in elsewhere:
                continue
            if not isinstance(value, nn.Parameter):
                self._names.append(name)
            elif first_names[id(value)] != name:
                self._aliases[name] = first_names[id(value)]

    def __bool__(self) -> bool:
        return bool(self._names)

    def tensors(self) -> list[Tensor]:
        """Return the live tensors. They are looked up, as a module may assign a new one."""
        state = self._model.state_dict() if self._names else {}
        return [state[name] for name in self._names]

    def snapshot(self) -> Callable[[], None]:
        """Return a function that gives the buffers their present values again."""
        copies = {name: tensor.clone() for name, tensor in zip(self._names, self.tensors())}
        return lambda: self.load(copies)

    def add_to(self, weights: dict[str, Any]) -> None:
        """Complete a dict of parameters to a state dict."""
        weights.update(zip(self._names, (tensor.cpu() for tensor in self.tensors())))
        weights.update({alias: weights[name] for alias, name in self._aliases.items()})

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, tensor in zip(self._names, self.tensors()):
            tensor.copy_(weights[name])
