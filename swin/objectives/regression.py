"""The regression task, which predicts one or more continuous values for each image."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np
import torch
from torch import Tensor

from swin.data.batch import Batch
from swin.data.spec import TargetKind
from swin.errors import InputError
from swin.objectives import metrics
from swin.objectives.base import IMAGE_AUGMENTATION_OFF
from swin.objectives.columns import ColumnObjective
from swin.objectives.parts import LOSS, Metric, Records, Task


class Regression(ColumnObjective):
    """Trains by squared error on standardized targets, and predicts in the user's own units."""

    metrics = {
        "mae": Metric("MAE", higher_is_better=False, form="{:.4g}"),
        "rmse": Metric("RMSE", higher_is_better=False, form="{:.4g}"),
        "r2": Metric("R2", form="{:.4f}", highest=1),
        "loss": LOSS,
    }
    targets = TargetKind.NUMBERS
    offers = ColumnObjective.offers | {"probe", "resizing"}
    # A crop or an erased patch changes a count, a flip an angle, and jitter a brightness.
    defaults = {**IMAGE_AUGMENTATION_OFF, "AUG.HFLIP": 0.0, "AUG.COLOR_JITTER": 0.0}
    averages = True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.load({})

    def fit_targets(self, labels: np.ndarray) -> None:
        for name, column in zip(self.task.classes, labels.T):
            if np.isnan(column).all():
                raise InputError(
                    f"No training image has a {name!r}. Leave it out of DATA.LABEL_COLUMNS."
                )
        mean, std = np.nanmean(labels, 0, np.float64), np.nanstd(labels, 0, np.float64)
        self.load({"mean": mean, "std": np.where(std > 0, std, 1)})

    def state(self) -> dict[str, Any]:
        return {"mean": self.mean.tolist(), "std": self.std.tolist()}

    def load(self, state: Mapping[str, Any]) -> None:
        # These are no buffers, so that they stay on the host.
        ones = np.ones(len(self.task.classes))
        self.mean = torch.tensor(state.get("mean", 0 * ones), dtype=torch.float64)
        self.std = torch.tensor(state.get("std", ones), dtype=torch.float64)

    @torch.no_grad()
    def fold_into(self, head: Any) -> None:
        head.weight.copy_(head.weight * self.std[:, None])
        head.bias.copy_(self.decode(head.bias))
        self.load({})

    @torch.no_grad()
    def adopt_rows(self, head: Any, rows: Mapping[int, int], state: Mapping[str, Any]) -> None:
        """Rescale head parameters copied from a pretrained model to this run's standardization.

        `rows` maps an output index of this head to the pretrained head's. `state` holds the old
        targets' `mean` and `std`; it is empty for an export, which predicts in the original units.
        """
        for row, source in rows.items():
            mean = state["mean"][source] if "mean" in state else 0.0
            std = state["std"][source] if "std" in state else 1.0
            ratio = float(std / self.std[row])
            head.weight[row] *= ratio
            shift = (mean - self.mean[row]) / self.std[row]
            head.bias[row] = head.bias[row].double() * ratio + shift

    def encode(self, targets: Tensor) -> Tensor:
        return ((targets - self.mean) / self.std).float()

    def decode(self, outputs: Tensor) -> Tensor:
        """Convert the head's standardized outputs into the user's units."""
        return outputs * self.std + self.mean

    def answers(self, outputs: Tensor) -> Tensor:
        return self.decode(outputs)

    def outputs_for(self, answers: Tensor) -> Tensor:
        return self.encode(answers)

    def elementwise_loss(self, outputs: Tensor, values: Tensor) -> Tensor:
        return (outputs - values) ** 2

    def accumulate(self, outputs: Tensor, batch: Batch, images: int) -> Records:
        targets = self.decode(self.plain_targets(batch, 0))
        losses = self.loss(outputs, batch)
        return {"loss": losses, "targets": targets, "outputs": self.decode(outputs)}

    def column_scores(self, records: Records) -> dict[int, dict[str, float]]:
        return {
            column: {
                "mae": float(np.abs(outputs - targets).mean()),
                "rmse": float(np.sqrt(np.square(outputs - targets).mean())),
                "r2": metrics.r2(targets, outputs),
            }
            for column, targets, outputs in self.known_pairs(records)
        }

    def postprocess(self, output: Tensor, top_k: int) -> dict[str, Any]:
        return super().postprocess(self.decode(output), top_k)

    def reported(self, output: Tensor, source: Tensor, zoomed: Tensor) -> dict[str, Tensor]:
        return {"values": output}

    def top_output(self, output: Tensor) -> int:
        return 0
