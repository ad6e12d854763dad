"""One class for each image."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from torch import Tensor

from swin.data.batch import Batch
from swin.objectives.base import LOSS, Metric, Objective, Records
from swin.weights import imagenet


class Classification(Objective):
    metrics = {"top1": Metric("top-1"), "top5": Metric("top-5"), "loss": LOSS}

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Cross entropy against mixed, smoothed targets, which are never built."""
        log_probabilities, smoothing = outputs.log_softmax(-1), self.task.label_smoothing
        chosen = log_probabilities.gather(1, batch.targets)
        likelihood = batch.lam * chosen[:, 0] + (1 - batch.lam) * chosen[:, 1]
        if smoothing:
            likelihood = (1 - smoothing) * likelihood + smoothing * log_probabilities.mean(-1)
        return -likelihood

    def accumulate(self, outputs: Tensor, batch: Batch) -> Records:
        """An image with a logit that is not finite hits nothing."""
        labels, predicted = batch.targets[:, 0], outputs.argmax(1)
        finite = outputs.isfinite().all(1)
        best_five = outputs.topk(min(5, outputs.shape[1])).indices
        return {
            "label": labels,
            "predicted": predicted,
            "confidence": outputs.softmax(1).amax(1).nan_to_num(),
            "loss": -outputs.log_softmax(1).gather(1, labels[:, None])[:, 0],
            "top1": (predicted == labels) & finite,
            "top5": ((predicted == labels) | (best_five == labels[:, None]).any(1)) & finite,
        }

    def summarize(self, records: Records) -> dict[str, float]:
        scores = super().summarize(records)
        for name in ("top1", "top5") if len(self.task.classes) > 5 else ("top1",):
            scores[name] = 100 * int(records[name].sum()) / len(records[name])
        return scores

    def interpret(self, output: Tensor, top_k: int) -> dict[str, Any]:
        best = output.softmax(0).topk(min(top_k, len(output)))
        pairs = zip(best.indices.tolist(), best.values.tolist())
        return {"predictions": [{"label": self._names[n], "probability": p} for n, p in pairs]}

    @cached_property
    def _names(self) -> list[str]:
        return imagenet.readable(self.task.classes)
