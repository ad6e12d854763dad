"""The base class of multi-label classification and regression, where targets may be missing."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from swin.data.batch import Batch, Position
from swin.data.split import Split
from swin.objectives.base import TEMPLATES, Objective
from swin.objectives.parts import Records, ReportSection


class ColumnObjective(Objective):
    """A task with one target column per model output: a multi-label tag or a regression target.

    Each column is scored over the images that have a target in it. A batch's targets are `values`
    and the 0/1 mask `known`, each [samples, 2, columns], for a sample and its mixup partner.
    """

    def blank(self, samples: int, shape: Sequence[int], branches: int, dtype: torch.dtype) -> Batch:
        shape_of_targets = samples, 2, len(self.task.classes)
        targets = {name: torch.zeros(shape_of_targets) for name in ("values", "known")}
        return Batch.blank(samples, shape, branches, dtype)._replace(targets=targets)

    def prepare(self, batch: Batch, position: Position) -> Batch:
        """Return the batch with its labels as the targets `values` and a 0/1 mask, `known`.

        The mask replaces NaN as the sign of a missing label, as an Ascend 910A turns NaN into 0.
        """
        values = self.encode(batch.targets["labels"].float())
        known = 1 - values.isnan().float()
        return batch._replace(targets={"values": values.nan_to_num(), "known": known})

    def encode(self, targets: Tensor) -> Tensor:
        """Convert targets from the dataset's units to the scale on which the head predicts."""
        return targets

    def elementwise_loss(self, outputs: Tensor, values: Tensor) -> Tensor:
        """Return the loss of each output against its target, without any reduction."""
        raise NotImplementedError

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        values, known = batch.targets["values"], batch.targets["known"]
        losses = (self.elementwise_loss(outputs[:, None], values) * known).mean(-1)
        return batch.lam * losses[:, 0] + (1 - batch.lam) * losses[:, 1]

    def plain_targets(self, batch: Batch, side: int) -> Tensor:
        values, known = batch.targets["values"][:, side], batch.targets["known"][:, side]
        return values.masked_fill(known == 0, torch.nan)

    @staticmethod
    def known_pairs(records: Records) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield (output index, targets, predictions) for each tag or regression target.

        Images whose target is missing (NaN) are left out, as is an output that has no targets.
        """
        columns = (records[name].double().numpy().T for name in ("targets", "outputs"))
        for column, (targets, outputs) in enumerate(zip(*columns)):
            if (known := ~np.isnan(targets)).any():
                yield column, targets[known], outputs[known]

    def column_scores(self, records: Records) -> dict[int, dict[str, float]]:
        """Return {output index: {metric: value}} for each tag or target that can be scored."""
        raise NotImplementedError

    def is_wrong(self, records: Records) -> np.ndarray:
        """Return a boolean per evaluated image: whether the report may list it as an error."""
        return records["loss"].numpy() > 0

    def describe_prediction(self, records: Records, row: int) -> str:
        """Format the prediction for the image at index `row` of the evaluation `records`."""
        return ", ".join(f"{value:.4g}" for value in records["outputs"][row].tolist())

    def summarize(self, records: Records) -> dict[str, float]:
        scores = super().summarize(records)
        columns = self.column_scores(records).values()
        for name in self.metrics:
            if values := [column[name] for column in columns if name in column]:
                scores[name] = float(np.mean(values))
        return scores

    def report(self, records: Records, split: Split) -> ReportSection:
        answers = list(zip(records["index"].numpy(), records["outputs"].numpy()))
        order = np.argsort(-records["loss"].numpy())
        worst = order[self.is_wrong(records)[order]][:24]
        values = {
            "columns": self.column_scores(records),
            "metrics": {name: metric for name, metric in self.metrics.items() if name != "loss"},
            "thresholds": self.state().get("thresholds"),
            "worst": [(answers[row][0], self.describe_prediction(records, row)) for row in worst],
        }
        return ReportSection(TEMPLATES / "columns.html", values, _rows(split, answers))


def _rows(split: Split, answers: Sequence[tuple[int, np.ndarray]]) -> Iterator[list[Any]]:
    yield ["path", *(f"{name}{end}" for name in split.classes for end in ("", " (predicted)"))]
    for index, outputs in answers:
        values = np.stack([split.labels[index], outputs], 1).flatten()
        cells = ["" if np.isnan(value) else float(f"{value:.7g}") for value in values]
        yield [split.location(index), *cells]
