"""What multi-label classification and regression share: a target in each column, or none."""

from __future__ import annotations

from typing import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from swin.data.batch import Batch, Position
from swin.objectives.base import Objective, Records


class Columns(Objective):
    """A batch's targets are [samples, own and partner's, value and whether known, columns]."""

    def blank(self, samples: int, shape: Sequence[int], branches: int, dtype: torch.dtype) -> Batch:
        targets = torch.zeros(samples, 2, 2, len(self.task.classes))
        return Batch.blank(samples, shape, branches, dtype)._replace(targets=targets)

    def prepare(self, batch: Batch, position: Position) -> Batch:
        """No NaN reaches the device: a 910A would turn it into 0."""
        values = self.encode(batch.targets.float())
        return batch._replace(
            targets=torch.stack([values.nan_to_num(), 1 - values.isnan().float()], 2)
        )

    def encode(self, targets: Tensor) -> Tensor:
        return targets

    def elementwise_loss(self, outputs: Tensor, values: Tensor) -> Tensor:
        raise NotImplementedError

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        values, known = batch.targets[:, :, 0], batch.targets[:, :, 1]
        losses = (self.elementwise_loss(outputs[:, None], values) * known).mean(-1)
        return batch.lam * losses[:, 0] + (1 - batch.lam) * losses[:, 1]

    def plain_targets(self, batch: Batch, side: int) -> Tensor:
        values, known = batch.targets[:, side, 0], batch.targets[:, side, 1]
        return values.masked_fill(known == 0, torch.nan)

    @staticmethod
    def known_pairs(records: Records) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each column that has any target, with its targets and the outputs for them."""
        for column, (targets, outputs) in enumerate(
            zip(records["targets"].T, records["outputs"].T)
        ):
            known = ~targets.isnan()
            if known.any():
                yield column, targets[known].double().numpy(), outputs[known].double().numpy()

    def column_scores(self, records: Records) -> dict[int, dict[str, float]]:
        raise NotImplementedError

    def summarize(self, records: Records) -> dict[str, float]:
        scores, columns = super().summarize(records), list(self.column_scores(records).values())
        for name in self.metrics:
            if values := [column[name] for column in columns if name in column]:
                scores[name] = float(np.mean(values))
        return scores
