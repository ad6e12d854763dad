"""Classification that never holds all logits: chunked in evaluation, and sampled in training."""

from __future__ import annotations

import math
from typing import Any, ContextManager, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.data.batch import Batch, Position
from swin.engine.base import UpdateHook
from swin.engine.optim import OptimizerRecipe
from swin.engine.parallel.ranks import Ranks
from swin.objectives.classification import Classification
from swin.objectives.parts import Records, Task
from swin.objectives.sampled.rows import RowOptimizer
from swin.utils import compat
from swin.utils.seeding import Stream, derived_seed

_CLASSES_AT_ONCE = 2**14


class ChunkedSoftmax(Classification):
    """Evaluates a chunk of classes at a time.

    An output holds the label's log-probability, the top classes' ones, and their indices.
    """

    metrics = {name: m for name, m in Classification.metrics.items() if name != "auroc"}
    needs_targets = True
    averages = False
    widest_row = 0

    def infer(self, head: Any, features: Tensor, batch: Batch | None = None) -> Tensor:
        assert batch is not None
        with compat.without_autocast(features.device.type):
            features = features.float()
            labels = batch.targets["labels"][:, 0]
            total = features.new_full((len(features), 1), -math.inf)
            best, classes = features[:, :0], labels.new_empty(len(features), 0)
            for start in range(0, len(head.weight), _CLASSES_AT_ONCE):
                block = slice(start, start + _CLASSES_AT_ONCE)
                logits = F.linear(features, head.weight[block], head.bias[block]) / self.temperature
                total = torch.cat([total, logits], 1).logsumexp(1, keepdim=True)
                top = logits.topk(min(self.top_k, logits.shape[1]))
                best = torch.cat([best, top.values], 1)
                classes = torch.cat([classes, top.indices + start], 1)
                best, kept = best.topk(min(self.top_k, best.shape[1]))
                classes = classes.gather(1, kept)
            of_label = (
                (features * head.weight[labels]).sum(1) + head.bias[labels]
            ) / self.temperature
            # float32 holds whole numbers up to 16 million.
            return torch.cat([of_label[:, None] - total, best - total, classes.float()], 1)

    def accumulate(self, outputs: Tensor, batch: Batch, images: int) -> Records:
        labels = batch.targets["labels"][:, 0]
        best, classes = outputs[:, 1:].chunk(2, 1)
        return {
            "label": labels,
            "predicted": classes[:, 0].long(),
            "confidence": best[:, 0].exp(),
            "loss": -outputs[:, 0],
            "among_five": (classes[:, :5] == labels[:, None]).any(1),
        }

    def topk(self, output: Tensor, count: int) -> list[tuple[int, float]]:
        best, classes = output[1:].chunk(2)
        return list(zip(classes.long().tolist(), best.exp().tolist()))[:count]


class SampledSoftmax(ChunkedSoftmax):
    """Trains copies of some rows of the head in each update, which its hook fills and writes back.

    Beside `labels`, a batch's targets are `seed`, from which the update's classes are drawn, and
    `rows`, which says where each label lies among those classes.
    """

    needs_host = True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        count, width = task.arch.sampled_classes, task.arch.stages[-1].dim
        self.rows = nn.ParameterDict(
            {"weight": torch.zeros(count, width), "bias": torch.zeros(count)}
        )

    def prepare(self, batch: Batch, position: Position) -> Batch:
        labels = batch.targets["labels"]
        seed = derived_seed(position.seed, Stream.CLASSES, position.step or 0)
        drawing = {"seed": torch.full_like(labels[:, 0], seed), "rows": torch.zeros_like(labels)}
        return batch._replace(targets={"labels": labels, **drawing})

    def update_hook(self, head: Any, recipe: OptimizerRecipe, keeps_ema: bool) -> UpdateHook:
        if head is None:
            return _JoinChoice(self)
        head.requires_grad_(False)
        optimizer = RowOptimizer(recipe, head, self.rows, keeps_ema)
        return _UpdateRows(self, optimizer)

    def choose_rows(self, batch: Batch, ranks: Ranks) -> tuple[Tensor, Batch]:
        """Return the classes that this update trains, and the batch with its `rows` filled in.

        They are the global batch's classes, followed by random others. Every rank draws the same.
        """
        labels = batch.targets["labels"].cpu().numpy()
        local = labels[batch.weights.cpu().numpy() > 0, 0]  # a mixup partner is also a sample
        present = np.unique(np.concatenate(ranks.all_gather(local)))
        count = len(self.rows["bias"])
        others = len(self.task.classes) - len(present)
        rng = np.random.default_rng(int(batch.targets["seed"][0]))
        drawn = np.sort(rng.choice(others, count - len(present), replace=False))
        drawn += np.searchsorted(present - np.arange(len(present)), drawn, "right")  # skips those
        # A label that is absent counts for nothing, and may point at any row.
        rows = torch.from_numpy(present.searchsorted(labels).clip(max=count - 1))
        targets = {**batch.targets, "rows": rows.to(batch.targets["rows"].device)}
        return torch.from_numpy(np.concatenate([present, drawn])), batch._replace(targets=targets)

    def forward(self, head: nn.Module, features: Tensor, batch: Batch) -> Tensor:
        # Correcting the logits by each class's chance of being drawn was seen to slow learning.
        logits = F.linear(features, self.rows["weight"], self.rows["bias"]).float()
        with compat.without_autocast(logits.device.type):
            total = logits.logsumexp(1, keepdim=True)
            mean = None
            if self.task.label_smoothing:
                mean = logits.sum(1) / logits.shape[1] - total[:, 0]
            return self._cross_entropy(logits.gather(1, batch.targets["rows"]) - total, mean, batch)


class _JoinChoice(UpdateHook):
    """Takes part in choosing the rows, on a rank that does not hold the head."""

    def __init__(self, objective: SampledSoftmax) -> None:
        self._objective = objective

    def before_update(self, batch: Batch, lr: float, ranks: Ranks) -> Batch:
        return self._objective.choose_rows(batch, ranks)[1]


class _UpdateRows(UpdateHook):
    """Copies the chosen rows out of the head before an update, and back after it."""

    optimizer: RowOptimizer

    def __init__(self, objective: SampledSoftmax, optimizer: RowOptimizer) -> None:
        self._objective = objective
        self.optimizer = optimizer

    def before_update(self, batch: Batch, lr: float, ranks: Ranks) -> Batch:
        ids, batch = self._objective.choose_rows(batch, ranks)
        self.optimizer.choose(ids)
        self.optimizer.param_groups[0]["lr"] = lr
        return batch

    def after_update(self, ema_kept: float) -> None:
        self.optimizer.write_back(ema_kept)

    def evaluating(self) -> ContextManager[Any]:
        return self.optimizer.ema_swapped_in()

    def add_state(self, state: dict[str, Any]) -> None:
        self.optimizer.add_state(state)

    def load(self, state: Mapping[str, Any]) -> None:
        self.optimizer.load(state)
