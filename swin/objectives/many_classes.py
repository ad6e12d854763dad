"""Classification that never holds all logits: chunked in evaluation, and sampled in training."""

from __future__ import annotations

import math
from typing import Any, ContextManager, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.data.batch import Batch, Position
from swin.engine.optim.optimizers import OptimizerRecipe
from swin.engine.optim.rows import RowOptimizer
from swin.engine.parallel.ranks import Ranks
from swin.objectives.base import Records, Task
from swin.objectives.classification import Classification
from swin.objectives.hooks import UpdateHook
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

    def infer(self, head: Any, features: Tensor, batch: Batch | None = None) -> Tensor:
        assert batch is not None
        with compat.without_autocast(features.device.type):
            features = features.float()
            labels = batch.targets[:, 0]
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
            own = ((features * head.weight[labels]).sum(1) + head.bias[labels]) / self.temperature
            # float32 holds whole numbers up to 16 million.
            return torch.cat([own[:, None] - total, best - total, classes.float()], 1)

    def accumulate(self, outputs: Tensor, batch: Batch, images: int) -> Records:
        labels = batch.targets[:, 0]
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

    def as_row(self, output: Tensor) -> list[tuple[str, Any]]:
        ((best, probability),) = self.topk(output, 1)
        return [("label", self.task.classes[best]), ("probability", probability)]


class SampledSoftmax(ChunkedSoftmax):
    """Trains copies of some rows of the head in each update, which its hook fills and writes back.

    Targets are [samples, 5]: both labels, the seed of the step's draw, and both labels' rows.
    """

    needs_host = True
    # A stored run may have begun under other rules.
    corrects_logits = False  # by each class's inclusion probability, which slows learning
    ages_moments = True
    inclusion: Tensor  # each row's probability of being in the set; 1 without the correction

    def __init__(self, task: Task, count: int, width: int) -> None:
        super().__init__(task)
        self.rows = nn.ParameterDict(
            {"weight": torch.zeros(count, width), "bias": torch.zeros(count)}
        )
        self.register_buffer("inclusion", torch.ones(count), persistent=False)

    def state(self) -> dict[str, Any]:
        return {"corrects_logits": self.corrects_logits, "ages_moments": self.ages_moments}

    def load(self, state: Mapping[str, Any]) -> None:
        self.corrects_logits = state.get("corrects_logits", self.corrects_logits)
        self.ages_moments = state.get("ages_moments", self.ages_moments)

    def prepare(self, batch: Batch, position: Position) -> Batch:
        more = torch.zeros(len(batch.targets), 3, dtype=torch.int64)
        more[:, 0] = derived_seed(position.seed, Stream.CLASSES, position.step or 0)
        return batch._replace(targets=torch.cat([batch.targets, more], 1))

    def update_hook(self, head: Any, recipe: OptimizerRecipe, keeps_ema: bool) -> UpdateHook:
        if head is None:
            return _JoinChoice(self)
        head.requires_grad_(False)
        optimizer = RowOptimizer(recipe, head, self.rows, keeps_ema, self.ages_moments)
        return _UpdateRows(self, optimizer)

    def choose_rows(self, batch: Batch, ranks: Ranks) -> tuple[Tensor, Batch]:
        """Return the global batch's classes and then random others, the same on every rank."""
        targets = batch.targets.cpu().numpy().copy()
        own = targets[batch.weights.cpu().numpy() > 0, 0]  # a partner is some sample's own, too
        present = np.unique(np.concatenate(ranks.all_gather(own)))
        others = len(self.task.classes) - len(present)
        wanted = len(self.inclusion) - len(present)
        drawn = np.sort(np.random.default_rng(targets[0, 2]).choice(others, wanted, replace=False))
        drawn += np.searchsorted(present - np.arange(len(present)), drawn, "right")  # skips those
        if self.corrects_logits:
            self.inclusion.fill_(wanted / max(others, 1))[: len(present)] = 1
        # A label that is absent counts for nothing, and may point at any row.
        targets[:, 3:] = present.searchsorted(targets[:, :2]).clip(max=len(self.inclusion) - 1)
        batch = batch._replace(targets=torch.from_numpy(targets).to(batch.targets.device))
        return torch.from_numpy(np.concatenate([present, drawn])), batch

    def forward(self, head: nn.Module, features: Tensor, batch: Batch) -> Tensor:
        logits = F.linear(features, self.rows["weight"], self.rows["bias"]).float()
        with compat.without_autocast(logits.device.type):
            # A class stands for 1 / inclusion classes, in the partition function and in the mean.
            total = (logits - self.inclusion.log()).logsumexp(1, keepdim=True)
            mean = None
            if self.task.label_smoothing:
                mean = (logits / self.inclusion).sum(1) / (1 / self.inclusion).sum() - total[:, 0]
            return self._cross_entropy(logits.gather(1, batch.targets[:, 3:]) - total, mean, batch)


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
