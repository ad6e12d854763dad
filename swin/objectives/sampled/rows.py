"""Apply AdamW, SGD and the EMA sparsely, to only the rows of a head that an update uses."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor, nn

from swin.engine.optim import OptimizerRecipe


class RowOptimizer(torch.optim.Optimizer):
    """An optimizer that updates only selected rows of a head's weight and bias.

    Its parameters are copies of those rows, so DDP and gradient clipping see only them. An
    update that leaves a row out counts as a zero in Adam's second moment.
    """

    def __init__(
        self,
        recipe: OptimizerRecipe,
        head: nn.Module,
        copies: nn.ParameterDict,
        keeps_ema: bool,
    ) -> None:
        super().__init__(list(copies.values()), {"lr": 0.0})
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

    @torch.no_grad()
    def choose(self, ids: Tensor) -> None:
        """Copy the rows `ids` into the parameters. The ids must be distinct and on the host."""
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
    def write_back(self, ema_kept: float) -> None:
        """Write the updated rows back to the head and its EMA. Call this after `step`.

        Each row's average first catches up with the updates in which the row was not selected.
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
        decay, age = self._second_moment_clock(steps)
        with self._rows_of(name, "exp_avg") as mean, self._rows_of(name, "exp_avg_sq") as square:
            mean.lerp_(rows.grad, 1 - beta1)
            square.mul_(self._per_row(decay, rows)).addcmul_(rows.grad, rows.grad, value=1 - beta2)
        # `mean` and `square` are copies, which were stored above and may now be overwritten.
        square.sqrt_().div_(self._per_row((1 - beta2**age).sqrt(), rows)).add_(self._recipe.eps)
        mean.mul_(self._per_row(lr / (1 - beta1**steps), rows))
        rows.mul_(1 - lr * self._decays[name]).addcdiv_(mean, square, value=-1)

    def _second_moment_clock(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Return each selected row's decay of its second moment, and the updates that it spans."""
        beta1, beta2 = self._recipe.betas
        elapsed = self._updates - self._last_update[self._host_ids].double()
        # The first moment decays once for each use. If the second forgot a large gradient sooner,
        # their ratio would grow with every use of a rarely drawn row.
        decay = (beta2**elapsed).clamp(min=min(beta1, beta2))
        return decay, torch.full_like(steps, self._updates)

    def _sgd(self, name: str, rows: Any, lr: float) -> None:
        grad = rows.grad.add(rows, alpha=self._decays[name])
        momentum = self._recipe.momentum
        if momentum:
            with self._rows_of(name, "momentum_buffer") as velocity:
                grad.add_(velocity.mul_(momentum).add_(grad), alpha=momentum)
        rows.add_(grad, alpha=-lr)

    @contextlib.contextmanager
    def _rows_of(self, name: str, moment: str) -> Iterator[Tensor]:
        """Yield the selected rows of a moment, and store them back when the block ends."""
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
    def ema_swapped_in(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, averages in self._averages.items():
            self._averages[name], self._tables[name].data = self._tables[name].data, averages

    def add_state(self, state: dict[str, Any]) -> None:
        """Add this optimizer's state to the backend's, whose `model` must hold the raw weights."""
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
        if "optimizer" in state:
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
                self._moments[name] = {
                    key: value.to(table.device) for key, value in stored[name].items()
                }
