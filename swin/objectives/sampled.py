"""Classification with very many classes: chunked softmax to evaluate, sampled softmax to train."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Iterator, Mapping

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
from swin.utils import compat
from swin.utils.seeding import Stream, derived_seed

_CLASSES_AT_ONCE = 2**14


class ChunkedSoftmax(Classification):
    """A classifier that evaluates its logits a chunk of classes at a time, to save memory.

    An image's output holds the true label's log-probability, then the top k log-probabilities, then
    those k classes' indices.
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
            logit = (features * head.weight[labels]).sum(1) + head.bias[labels]
            of_label = logit[:, None] / self.temperature
            # float32 holds whole numbers up to 16 million.
            return torch.cat([of_label - total, best - total, classes.float()], 1)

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
    """Trains a classifier by sampled softmax: each optimizer step uses only a subset of classes.

    It trains copies of those classes' rows of the head's parameters. Beside `labels`, a batch's
    targets are `seed`, which draws the subset, and `rows`, each label's index in the subset.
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
        return RowOptimizer(self, recipe, head, keeps_ema)

    def choose_rows(self, batch: Batch, ranks: Ranks) -> tuple[Tensor, Batch]:
        """Return the class ids for this step's sampled softmax, and the batch with `rows` set.

        The ids are the classes in the global batch, then random negatives, and are equal on all
        ranks. The target `rows` gives each label's index among those ids.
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
    """A hook that joins sampled softmax's all-gather of labels, on a pipeline rank with no head."""

    def __init__(self, objective: SampledSoftmax) -> None:
        self._objective = objective

    def before_update(self, batch: Batch, lr: float, ranks: Ranks) -> Batch:
        return self._objective.choose_rows(batch, ranks)[1]


class RowOptimizer(torch.optim.Optimizer, UpdateHook):
    """For sampled softmax, applies AdamW or SGD, and the EMA, to only the sampled rows of the head.

    Its parameters are copies of those classes' rows, so DDP and gradient clipping see only them. It
    fills the copies before each step and writes them back after it. A step that does not sample a
    class counts as a zero gradient in Adam's second moment.
    """

    def __init__(
        self, objective: SampledSoftmax, recipe: OptimizerRecipe, head: nn.Module, keeps_ema: bool
    ) -> None:
        copies = objective.rows
        super().__init__(list(copies.values()), {"lr": 0.0})
        self._objective = objective
        self._recipe = recipe
        self._tables: dict[str, Any] = {f"head.{name}": getattr(head, name) for name in copies}
        self._copies = dict(zip(self._tables, copies.values()))
        self._decays = {name: g.weight_decay for g in recipe.groups for name in g.names}
        self._moments: dict[str, dict[str, Tensor]] = {name: {} for name in self._tables}
        self._steps = torch.zeros(len(self._tables["head.bias"]), dtype=torch.int64)
        self._updates = 0
        self._last_update = torch.zeros_like(self._steps)  # the last that used each row
        self._averages = {
            n: table.detach().clone() for n, table in self._tables.items() if keeps_ema
        }
        # These are the log of the product of all EMA decays, now and at each row's last update.
        self._log_kept = 0.0
        self._log_kept_by = torch.zeros(len(self._steps) if keeps_ema else 0, dtype=torch.float64)

    @property
    def optimizer(self) -> RowOptimizer:  # type: ignore[override]
        return self  # An attribute would be a cycle, which keeps the head's memory after a run.

    def before_update(self, batch: Batch, lr: float, ranks: Ranks) -> Batch:
        ids, batch = self._objective.choose_rows(batch, ranks)
        self.choose(ids)
        self.param_groups[0]["lr"] = lr
        return batch

    @torch.no_grad()
    def choose(self, ids: Tensor) -> None:
        """Copy the head's weight rows and biases of the classes `ids` into the trained copies.

        The ids must be distinct and on the CPU.
        """
        self._host_ids = ids
        self._ids = ids.to(self._tables["head.bias"].device)
        for name, table in self._tables.items():
            self._copies[name].copy_(table.index_select(0, self._ids))

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        self._updates += 1
        self._steps[self._host_ids] += 1
        update = self._adamw if self._recipe.name == "adamw" else self._sgd
        for name, rows in self._copies.items():
            update(name, rows, self.param_groups[0]["lr"])
        self._last_update[self._host_ids] = self._updates

    @torch.no_grad()
    def after_update(self, ema_kept: float) -> None:
        """Write the sampled classes' updated parameters back to the head, and update their EMA.

        `ema_kept` is this step's EMA decay. Each class's EMA first catches up with the steps in
        which the class was not sampled.
        """
        for name, averages in self._averages.items():
            missed = -torch.expm1(self._log_kept - self._log_kept_by[self._host_ids])
            before, rows = (t.index_select(0, self._ids) for t in (self._tables[name], averages))
            rows.lerp_(before, self._per_row(missed, rows)).lerp_(self._copies[name], 1 - ema_kept)
            averages.index_copy_(0, self._ids, rows)
        if self._averages:
            self._log_kept += math.log(ema_kept)
            self._log_kept_by[self._host_ids] = self._log_kept
        for name, table in self._tables.items():
            table.index_copy_(0, self._ids, self._copies[name])

    def _adamw(self, name: str, rows: Any, lr: float) -> None:
        beta1, beta2 = self._recipe.betas
        steps = self._steps[self._host_ids].double()
        elapsed = self._updates - self._last_update[self._host_ids].double()
        # The first moment decays once for each use. If the second forgot a large gradient sooner,
        # their ratio would grow with every use of a rarely drawn row.
        decay = (beta2**elapsed).clamp(min=min(beta1, beta2))
        age = torch.full_like(steps, self._updates)
        with self._rows_of(name, "exp_avg") as mean, self._rows_of(name, "exp_avg_sq") as square:
            mean.lerp_(rows.grad, 1 - beta1)
            square.mul_(self._per_row(decay, rows)).addcmul_(rows.grad, rows.grad, value=1 - beta2)
        # `mean` and `square` are copies, which were stored above and may now be overwritten.
        square.sqrt_().div_(self._per_row((1 - beta2**age).sqrt(), rows)).add_(self._recipe.eps)
        mean.mul_(self._per_row(lr / (1 - beta1**steps), rows))
        rows.mul_(1 - lr * self._decays[name]).addcdiv_(mean, square, value=-1)

    def _sgd(self, name: str, rows: Any, lr: float) -> None:
        grad = rows.grad.add(rows, alpha=self._decays[name])
        if momentum := self._recipe.momentum:
            with self._rows_of(name, "momentum_buffer") as velocity:
                grad.add_(velocity.mul_(momentum).add_(grad), alpha=momentum)
        rows.add_(grad, alpha=-lr)

    @contextlib.contextmanager
    def _rows_of(self, name: str, moment: str) -> Iterator[Tensor]:
        """Yield the sampled classes' rows of the optimizer state `moment` of parameter `name`.

        The rows are a copy, which is written back when the `with` block ends.
        """
        moments = self._moments[name]
        if moment not in moments:  # allocated late, so that a resume never holds two copies
            moments[moment] = torch.zeros_like(self._tables[name])
        rows = moments[moment].index_select(0, self._ids)
        yield rows
        moments[moment].index_copy_(0, self._ids, rows)

    @staticmethod
    def _per_row(values: Tensor, rows: Tensor) -> Tensor:
        return values.float().to(rows.device).reshape(-1, *[1] * (rows.dim() - 1))

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, averages in self._averages.items():
            self._averages[name], self._tables[name].data = self._tables[name].data, averages

    def add_state(self, state: dict[str, Any]) -> None:
        """Add this optimizer's moments, step counts and EMA to the checkpoint dict `state`.

        `state["model"]` must hold the head's trained parameters. With an EMA, they move to
        `state["weights"]`, and the averages take their place.
        """
        for name, moments in self._moments.items():
            state["optimizer"][name] = {key: value.cpu() for key, value in moments.items()}
        state["optimizer"]["head.bias"].update(
            steps=self._steps,
            last_update=self._last_update,
            log_kept=self._log_kept,
            log_kept_by=self._log_kept_by,
        )
        for name, averages in self._averages.items():
            state["weights"][name] = state["model"][name]
            state["model"][name] = averages.cpu()

    def load(self, state: Mapping[str, Any]) -> None:
        for name, averages in self._averages.items():
            averages.copy_(state["model"][name])
        if "optimizer" not in state:
            return
        stored = {name: dict(state["optimizer"][name]) for name in self._tables}
        self._steps = stored["head.bias"].pop("steps")
        self._last_update = stored["head.bias"].pop("last_update")
        self._updates = int(self._last_update.max())
        log_kept = stored["head.bias"].pop("log_kept")
        log_kept_by = stored["head.bias"].pop("log_kept_by")
        if len(log_kept_by) == len(self._log_kept_by):  # else the EMA was turned on or off
            self._log_kept = log_kept
            self._log_kept_by = log_kept_by
        for name, table in self._tables.items():
            self._moments[name] = {key: t.to(table.device) for key, t in stored[name].items()}
