"""The optimizers, their schedule and the EMA. Their state is stored by parameter name."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from swin.engine.parallel.strategy import Shards
from swin.model import SwinTransformer
from swin.model.architecture import unit_of
from swin.model.resolution import Curriculum

_INPUT_AND_OUTPUT_CONVS = (
    "patch_embed.convs.0.weight",
    "proj.weight",
    "classifier.weight",
    "regressor.weight",
)


def freeze_stages(model: SwinTransformer, stages: int) -> None:
    """Freeze the stem and the first stages. Freezing them all leaves only the head to learn."""
    frozen = {unit.name for unit in model.arch.units if unit.stage < stages} - {"head"}
    for name, parameter in model.named_parameters():
        if unit_of(name, model.arch.block) in frozen:
            parameter.requires_grad_(False)


def parameter_groups(
    model: SwinTransformer,
    weight_decay: float,
    layer_decay: float,
    muon_parts: Sequence[str] = ("blocks",),
) -> list[Group]:
    """Group the trainable parameters by learning rate factor, weight decay and use of Muon."""
    below_top = {unit.name: model.arch.units[-1].layer - unit.layer for unit in model.arch.units}
    not_decayed = model.no_weight_decay()
    names: dict[tuple[float, float, bool], list[str]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decays = parameter.dim() > 1 and name not in not_decayed
            hidden = decays and _muon_part(model, name, parameter) in muon_parts
            lr_scale = layer_decay ** below_top.get(model.unit_of(name), 0)
            names.setdefault((lr_scale, weight_decay if decays else 0.0, hidden), []).append(name)
    return [Group(members, *settings) for settings, members in names.items()]


def _muon_part(model: SwinTransformer, name: str, weight: Tensor) -> str | None:
    """Return where the parameter `name` lies, "blocks", "stem" or "head", if Muon can train it.

    Return None for a parameter that Muon does not suit, such as the weight of a layer that reads
    the pixels or gives the model's outputs.
    """
    if name.startswith("layers."):
        return "blocks" if weight.dim() == 2 or name.endswith(model.arch.block.stacked) else None
    if weight.dim() != 4 or name.endswith(_INPUT_AND_OUTPUT_CONVS):
        return None
    return "head" if name.startswith("head.") else "stem"


class Group(NamedTuple):
    """The names of the parameters that share a learning rate scale and a weight decay."""

    names: Sequence[str]
    lr_scale: float
    weight_decay: float
    hidden_matrices: bool  # Muon orthogonalizes these, and gives the others to AdamW


@dataclass(frozen=True)
class OptimizerRecipe:
    """An optimizer's name, hyperparameters and parameter groups, without any tensors."""

    name: str
    groups: Sequence[Group]
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    momentum: float = 0.9

    def groups_among(self, parameters: Mapping[str, nn.Parameter]) -> list[Group]:
        """Return the parameter groups with only the names in `parameters`, omitting empty ones."""
        groups = (g._replace(names=[n for n in g.names if n in parameters]) for g in self.groups)
        return [group for group in groups if group.names]

    @property
    def arguments(self) -> dict[str, Any]:
        """Return the constructor keywords that torch, timm and PopTorch have in common."""
        if self.name == "sgd":
            return {"lr": 0.0, "momentum": self.momentum, "nesterov": self.momentum > 0}
        return {"lr": 0.0, "betas": self.betas, "eps": self.eps}


def torch_groups(
    groups: Sequence[Group], parameters: Mapping[str, nn.Parameter]
) -> list[dict[str, Any]]:
    """Convert groups of names to the `param_groups` that a torch optimizer takes."""
    return [
        {"params": [parameters[name] for name in group.names], "weight_decay": group.weight_decay}
        for group in groups
    ]


def set_learning_rate(optimizer: torch.optim.Optimizer, groups: Sequence[Group], lr: float) -> None:
    for settings, group in zip(optimizer.param_groups, groups):
        settings["lr"] = lr * group.lr_scale


class NamedOptimizer:
    """A torch optimizer whose state is saved by parameter name, to load on any number of ranks."""

    def __init__(
        self,
        recipe: OptimizerRecipe,
        parameters: Mapping[str, nn.Parameter],
        adamw_options: Mapping[str, Any],
        fast_bfloat16: bool,
        shards: Shards | None = None,
    ) -> None:
        self._groups = recipe.groups_among(parameters)
        self._names = [name for group in self._groups for name in group.names]
        # A rank has no group if a RowOptimizer updates all of its parameters.
        groups = torch_groups(self._groups, parameters) or [{"params": []}]
        self.torch: torch.optim.Optimizer
        if recipe.name == "adamw":
            self.torch = torch.optim.AdamW(groups, **recipe.arguments, **adamw_options)
        elif recipe.name == "sgd":
            foreach = adamw_options.get("foreach")
            self.torch = torch.optim.SGD(groups, **recipe.arguments, foreach=foreach)
        elif recipe.name == "lamb":
            from timm.optim import Lamb

            from swin.engine.optim.timm_based import ShardedLamb

            # The backend clips gradients itself.
            lamb: Any = ShardedLamb if shards else Lamb
            self.torch = lamb(groups, **recipe.arguments, max_grad_norm=None)
        else:
            from swin.engine.optim.timm_based import BatchedMuon, Float32Muon

            for settings, group in zip(groups, self._groups):
                settings["use_fallback"] = not group.hidden_matrices
            muon = BatchedMuon if fast_bfloat16 else Float32Muon
            self.torch = muon(
                groups,
                **recipe.arguments,
                momentum=recipe.momentum,
                nesterov=True,
                ns_coefficients="quintic",
            )
        if recipe.name in ("lamb", "muon"):  # which cannot update each shard independently
            self.torch.shards = shards  # type: ignore[union-attr]

    def set_learning_rate(self, lr: float) -> None:
        set_learning_rate(self.torch, self._groups, lr)

    @property
    def is_fused(self) -> bool:
        return bool(self.torch.defaults.get("fused"))

    def step_unless(self, skip: Tensor) -> None:
        """Step a fused optimizer unless the device flag `skip` is set, without a host sync."""
        self.torch.found_inf = skip.float()  # type: ignore[attr-defined]
        self.torch.step()

    @torch.no_grad()
    def snapshot(self) -> Callable[[], None]:
        """Copy the parameters and optimizer state, and return a function that restores them."""
        state = {parameter: dict(values) for parameter, values in self.torch.state.items()}
        groups = [dict(settings) for settings in self.torch.param_groups]
        values = [value for holder in (*state.values(), *groups) for value in holder.values()]
        values += [parameter for settings in groups for parameter in settings["params"]]
        tensors = [value for value in values if isinstance(value, Tensor)]
        # Multiplying by 1 copies a whole list in a few kernels, if it is all on one device.
        lists = [[t for t in tensors if t.is_cpu == on_host] for on_host in (False, True)]
        pairs = [pair for part in lists if part for pair in zip(part, torch._foreach_mul(part, 1))]

        def restore() -> None:
            for tensor, copy in pairs:
                tensor.detach().copy_(copy)
            self.torch.state.clear()
            self.torch.state.update(state)
            self.torch.param_groups = groups

        return restore

    def state(self) -> dict[str, dict[str, Any]]:
        """Return each parameter's optimizer state by the parameter's name, on the host."""
        state = {}
        for settings, group in zip(self.torch.param_groups, self._groups):
            # LAMB counts steps for each group.
            shared = {"group_step": settings["step"]} if "step" in settings else {}
            for name, parameter in zip(group.names, settings["params"]):
                values = {**self.torch.state.get(parameter, {}), **shared}
                state[name] = {
                    key: value.detach().cpu() if isinstance(value, Tensor) else value
                    for key, value in values.items()
                    if value is not None
                }
        return state

    def load(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        """Load the result of `state`, keeping the current hyperparameters."""
        packed = self.torch.state_dict()
        for settings in packed["param_groups"]:
            for index in settings["params"]:
                values = dict(state[self._names[index]])
                if "group_step" in values:
                    step = values.pop("group_step")
                    settings["step"] = step.clone() if isinstance(step, Tensor) else step
                if values:
                    packed["state"][index] = values
        self.torch.load_state_dict(packed)
        # Torch 2.0 leaves `step` on the host, but the kernel needs it on the device.
        if self.is_fused:
            for parameter, values in self.torch.state.items():
                values["step"] = values["step"].to(parameter.device)


class EMA:
    """An exponential moving average of the trainable weights. A decay of 0 turns it off."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], decay: float) -> None:
        self.decay = decay
        self.updates = 0
        self._parameters = {name: p for name, p in parameters.items() if decay and p.requires_grad}
        self._averages = {name: _copy(p) for name, p in self._parameters.items()}

    @torch.no_grad()
    def update(self, updates: int = 1) -> float:
        """Take `updates` EMA steps towards the weights, and return the product of their decays."""
        kept = 1.0
        for _ in range(updates):
            self.updates += 1
            # The decay warms up, or the random initial weights would linger in the average.
            kept *= min(self.decay, (1 + self.updates) / (10 + self.updates))
        if self._averages:
            weights = [parameter.data.float() for parameter in self._parameters.values()]
            torch._foreach_lerp_(list(self._averages.values()), weights, 1 - kept)
        return kept

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Temporarily replace the model's parameters by their moving averages."""
        weights = {name: _copy(parameter) for name, parameter in self._parameters.items()}
        self._set_weights(self._averages)
        try:
            yield
        finally:
            self._set_weights(weights)

    def state(self, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        """Return checkpoint entries, given the model's current parameters as `weights`.

        `model` holds the averaged parameters, `weights` the unaveraged ones, and `updates` the
        number of EMA steps.
        """
        averages = {name: average.cpu() for name, average in self._averages.items()}
        return {
            "model": {**weights, **averages},
            "weights": {name: weights[name] for name in averages},
            "updates": self.updates,
        }

    def load(self, state: Mapping[str, Any]) -> dict[str, Tensor]:
        """Restore the averages from `state`, and return the raw weights to continue training."""
        self.updates = state.get("updates", 0)
        for name, average in self._averages.items():
            average.copy_(state["model"][name])
        return {**state["model"], **state.get("weights", {})}

    def _set_weights(self, values: Mapping[str, Tensor]) -> None:
        for name, parameter in self._parameters.items():
            parameter.data.copy_(values[name])


def _copy(parameter: nn.Parameter) -> Tensor:
    """Copy a parameter to a plain float32 tensor, even if PopTorch has replaced its class."""
    return torch.empty(parameter.shape, device=parameter.device).copy_(parameter.data)


_LINEAR_END = 0.01  # the linear schedule ends at this fraction of the peak, as Microsoft's does


@dataclass(frozen=True)
class Schedule:
    """A learning rate schedule with linear warm-up. All lengths are in optimizer updates."""

    name: str
    steps: int
    peak: float
    warmup_steps: int = 0
    first: float = 0.0
    last: float = 0.0
    cosine_after_warmup: bool = True
    decay_steps: int = 1
    milestones: Sequence[int] = ()
    decay: float = 0.1
    curriculum: Curriculum | None = None  # If set, cosine and linear decay go by FLOPs spent.

    def work(self, steps: int) -> float:
        """Return the FLOPs of the first `steps` updates, in units of one full-size update.

        The result is less than `steps` only with progressive resizing, which starts on small
        images.
        """
        return self.curriculum.work(steps) if self.curriculum else steps

    def __call__(self, step: int) -> float:
        """Return the learning rate of the update with the zero-based index `step`."""
        if step < self.warmup_steps:
            return self.first + (self.peak - self.first) * step / self.warmup_steps
        if self.name == "step":
            return self.peak * self.decay ** (step // self.decay_steps)
        if self.name == "multistep":
            return self.peak * self.decay ** sum(step >= at for at in self.milestones)
        start = self.warmup_steps if self.cosine_after_warmup or self.name == "linear" else 0
        before = self.work(start)
        done = min(1.0, (self.work(step) - before) / max(1, self.work(self.steps) - before))
        if self.name == "linear":
            return self.peak * (1 - (1 - _LINEAR_END) * done)
        return self.last + (self.peak - self.last) * (1 + math.cos(math.pi * done)) / 2
