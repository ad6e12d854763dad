"""A rank's units: from pixels or activations, to activations or weighted losses."""

from __future__ import annotations

from typing import Any, Callable, ContextManager

from torch import Tensor, nn

from swin.data.batch import Batch
from swin.data.transforms.normalize import Normalize
from swin.model.transformer import SwinTransformer, run_units
from swin.objectives.base import Objective


class StageModule(nn.Module):
    def __init__(
        self,
        model: SwinTransformer,
        objective: Objective,
        normalize: Normalize,
        units: range,
        autocast: Callable[[], ContextManager[Any]],
    ) -> None:
        super().__init__()
        self.model, self.normalize, self.autocast = model, normalize, autocast
        self.has_stem, self.has_head = units.start == 0, units.stop == len(model.arch.units)
        self.body = model.section(units[:-1] if self.has_head else units)
        self._model_input = objective.model_input
        if self.has_head:  # only there do its parameters and buffers go to the device
            self.objective = objective

    def enter(self, x: Tensor, batch: Batch) -> Any:
        return self._model_input(self.normalize(x), batch) if self.has_stem else x

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        with self.autocast():
            x = run_units(self.body, self.enter(x, batch), batch.keep)
            if self.has_head:
                return self.objective(self.model.head, x, batch) * batch.weights
        return x.float()

    def infer(self, x: Tensor, batch: Batch) -> Tensor:
        with self.autocast():
            x = run_units(self.body, self.enter(x, batch), None)
            return (self.objective.infer(self.model.head, x, batch) if self.has_head else x).float()
