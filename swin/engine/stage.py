"""The part of the model and the objective that one rank runs, as a module for DDP to wrap."""

from __future__ import annotations

from typing import Any, Callable, ContextManager

import torch
from torch import Tensor, nn

from swin.data.batch import Batch
from swin.data.transforms.normalize import Normalize
from swin.model.transformer import SwinTransformer, run_units
from swin.objectives.base import Objective


class StageModule(nn.Module):
    """Runs one rank's units: from pixels or activations, to activations or weighted losses."""

    def __init__(
        self,
        model: SwinTransformer,
        objective: Objective,
        normalize: Normalize,
        units: range,
        autocast: Callable[[], ContextManager[Any]],
    ) -> None:
        super().__init__()
        self.model = model
        self.normalize = normalize
        self.autocast = autocast
        self.has_stem = units.start == 0
        self.has_head = units.stop == len(model.arch.units)
        self.body = model.section(units[:-1] if self.has_head else units)
        self._model_input = objective.model_input
        if self.has_head:  # only there do its parameters and buffers go to the device
            self.objective = objective

    def enter(self, x: Tensor, batch: Batch) -> Any:
        """Return the first unit's input. On the first stage, x holds pixels."""
        return self._model_input(self.normalize(x), batch) if self.has_stem else x

    def forward(self, x: Tensor, batch: Batch, auxiliary: Tensor | None = None) -> Any:
        """Train on one micro-batch. `auxiliary` is the loss that earlier stages' blocks added."""
        self.model.give_seeds(batch.keep)
        with self.autocast():
            x = run_units(self.body, self.enter(x, batch), batch.keep)
            if self.model.arch.block.has_auxiliary_loss:
                if auxiliary is None:
                    auxiliary = torch.zeros_like(batch.weights, requires_grad=True)
                auxiliary = self.model.take_auxiliary_loss(auxiliary.clone())
            if self.has_head:
                losses = self.objective(self.model.head, x, batch)
                return (losses if auxiliary is None else losses + auxiliary) * batch.weights
        x = x.float().contiguous()
        return x if auxiliary is None else (x, auxiliary)

    def infer(self, x: Tensor, batch: Batch) -> Tensor:
        with self.autocast():
            x = run_units(self.body, self.enter(x, batch), None)
            return (self.objective.infer(self.model.head, x, batch) if self.has_head else x).float()
