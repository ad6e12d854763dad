"""Swin-MoE's block, under the parameter names of Microsoft's Tutel.

Tokens compete for an expert's capacity only within a routing group, which is a few consecutive
images of the global batch, and all noise follows from each image's seed. So neither depends on how
a batch is cut. Shapes use G for groups, T for a group's tokens, E for experts and K for choices.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.errors import InputError
from swin.model.attention import DotProductAttention
from swin.model.blocks import Block
from swin.model.drop import Drop
from swin.model.geometry import Cost, Geometry, StageShape, ceil_div
from swin.model.replaceable import Linear, ProvisionalLinear, checkpoint
from swin.utils import compat
from swin.utils.seeding import hashed_keys, hashed_uniforms


@dataclass(frozen=True)
class Experts:
    """The settings of MODEL.SWIN_MOE: which blocks have experts, and how tokens are routed."""

    moe_blocks: tuple[tuple[int, ...], ...] = ()  # for each stage; -1 stands for none
    num_experts: int = 0
    num_local_experts: int = 1  # Microsoft's configs set this. It has no effect.
    top_value: int = 1
    capacity_factor: float = 1.25
    group_size: int = 1
    eval_capacity: bool = False
    use_bpr: bool = True
    normalize_gate: bool = False
    gate_noise: float = 1.0
    is_gshard_loss: bool = False
    aux_loss_weight: float = 0.01
    cosine_router: bool = False
    cosine_router_dim: int = 256
    cosine_router_init_t: float = 0.5
    moe_drop: float = 0.0
    mlp_fc2_bias: bool = True

    def __bool__(self) -> bool:
        return any(index >= 0 for indices in self.moe_blocks for index in indices)

    def are_in(self, stage: int, index: int) -> bool:
        return stage < len(self.moe_blocks) and index in self.moe_blocks[stage]

    def capacity(self, tokens: int) -> int:
        """Return the most tokens that one expert accepts when `tokens` are routed together."""
        return self.top_value * int(self.capacity_factor * ceil_div(tokens, self.num_experts))


class ContinuousBiasAttention(DotProductAttention):
    """V1's attention, with V2's network for the position bias but without its sigmoid."""

    def _add_parameters(self, arch: Geometry, stage: int) -> None:
        dim = arch.stages[stage].dim
        self._add_bias_mlp(arch, stage)
        self.qkv = Linear(dim, 3 * dim, bias=arch.qkv_bias)

    def bias_table(self) -> Tensor:
        with compat.without_autocast(self.relative_coords_table.device.type):
            return self.cpb_mlp(self.relative_coords_table)


class LinearRouter(nn.Module):
    """Scores the experts by a linear map of each token."""

    def __init__(self, dim: int, settings: Experts) -> None:
        super().__init__()
        self.wg = ProvisionalLinear(dim, settings.num_experts, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.wg(x)


class CosineRouter(nn.Module):
    """Scores the experts by the cosine between a projected token and a vector for each."""

    def __init__(self, dim: int, settings: Experts) -> None:
        super().__init__()
        width = settings.cosine_router_dim
        self.temperature = nn.Parameter(torch.full((1,), -math.log(settings.cosine_router_init_t)))
        self.sim_matrix = nn.Parameter(0.01 * torch.randn(width, settings.num_experts))
        self.cosine_projector = ProvisionalLinear(dim, width)

    def forward(self, x: Tensor) -> Tensor:
        directions = F.normalize(self.cosine_projector(x), dim=-1)
        cosines = directions @ F.normalize(self.sim_matrix, dim=0)
        return cosines * self.temperature.clamp(max=math.log(100)).exp()


class Routing(NamedTuple):
    """The experts that each token is sent to. All but `loss` are [groups, tokens, choices]."""

    chosen: Tensor  # the experts
    gates: Tensor  # the factors on their outputs
    is_accepted: Tensor  # False where the expert was full
    loss: Tensor | None  # [G]: how uneven the load is


def route(logits: Tensor, noise: Tensor | None, settings: Experts, is_limited: bool) -> Routing:
    """Choose each token's experts from the router's logits, which are [groups, tokens, experts].

    Training passes standard normal `noise` for the logits, and then gets a load-balancing loss.
    With `is_limited`, an expert rejects the tokens beyond its capacity.
    """
    deviation = settings.gate_noise / settings.num_experts
    noisy = logits if noise is None else logits + deviation * noise
    probabilities = noisy.softmax(-1)
    gates, chosen = probabilities.topk(settings.top_value)
    is_accepted = torch.ones_like(chosen, dtype=torch.bool)
    if is_limited and settings.capacity_factor:
        is_accepted = _within_capacity(chosen, gates[..., 0].detach(), settings)

    loss = None
    if noise is not None and settings.is_gshard_loss:
        shares = F.one_hot(chosen[..., 0], settings.num_experts).to(logits.dtype).mean(1)
        loss = settings.num_experts * (probabilities.mean(1) * shares).sum(-1)
    elif noise is not None:
        clean = logits.softmax(-1)
        # Tutel subtracts a logit from a probability here, and the published models learned so.
        margins = (clean - noisy.gather(-1, chosen[..., -1:])) / deviation
        load = (1 + torch.erf(margins / math.sqrt(2))) / 2
        loss = (_squared_variation(clean.sum(1)) + _squared_variation(load.sum(1))) / 2

    if settings.normalize_gate and settings.top_value > 1:
        gates = gates / gates.sum(-1, keepdim=True)
    return Routing(chosen, gates, is_accepted, loss)


def _within_capacity(chosen: Tensor, priority: Tensor, settings: Experts) -> Tensor:
    """Return a mask like `chosen`, False where a token's chosen expert is already full.

    `chosen` is [groups, tokens, top-k] expert indices. All first choices are served before any
    second choice, by descending `priority` if `settings.use_bpr` is set, or else in token order.
    """
    tokens, choices = chosen.shape[1:]
    if not settings.use_bpr:
        priority = -torch.arange(tokens, device=chosen.device).expand_as(priority)
    order = priority.sort(dim=1, descending=True, stable=True).indices[..., None].expand_as(chosen)
    queue = chosen.gather(1, order).transpose(1, 2).flatten(1)  # [G, K * T]
    arrived = F.one_hot(queue, settings.num_experts).cumsum(1).gather(2, queue[..., None])
    fits = (arrived <= settings.capacity(tokens)).reshape(-1, choices, tokens).transpose(1, 2)
    return torch.zeros_like(fits).scatter(1, order, fits)


def _squared_variation(values: Tensor) -> Tensor:
    return values.var(-1) / (values.mean(-1) ** 2 + 1e-10)


class ExpertMlps(nn.Module):
    """The two linear layers of every expert. Both weights are [experts, hidden, channels]."""

    def __init__(self, arch: Geometry, dim: int, settings: Experts) -> None:
        super().__init__()
        count = settings.num_experts
        hidden = arch.hidden_dim(dim)
        self.dropout = settings.moe_drop
        self.batched_fc1_w = nn.Parameter(torch.empty(count, hidden, dim))
        self.batched_fc2_w = nn.Parameter(torch.empty(count, hidden, dim))
        self.batched_fc1_bias = nn.Parameter(torch.zeros(count, hidden))
        has_bias = settings.mlp_fc2_bias
        self.batched_fc2_bias = nn.Parameter(torch.zeros(count, dim)) if has_bias else None
        nn.init.normal_(self.batched_fc1_w, std=arch.init_std)
        nn.init.normal_(self.batched_fc2_w, std=arch.init_std)

    def forward(self, x: Tensor, counts: list[int], keys: Tensor | None) -> Tensor:
        """Run expert 0 on the first `counts[0]` rows of x, expert 1 on the next rows, and so on.

        `keys` holds a dropout seed for each row.
        """
        layers = zip(x.split(counts), self.batched_fc1_w, self.batched_fc1_bias)
        hidden = F.gelu(torch.cat([F.linear(rows, weight, bias) for rows, weight, bias in layers]))
        if keys is not None and self.dropout:
            is_kept = hashed_uniforms(keys, hidden.shape[1]) >= self.dropout
            hidden = hidden * is_kept / (1 - self.dropout)
        biases = [None] * len(counts) if self.batched_fc2_bias is None else self.batched_fc2_bias
        last = zip(hidden.split(counts), self.batched_fc2_w, biases)
        return torch.cat([F.linear(rows, weight.t(), bias) for rows, weight, bias in last])


class MixtureOfExperts(nn.Module):
    """Routes the tokens of [batch, height, width, channels], and runs their experts."""

    def __init__(self, arch: Geometry, dim: int, settings: Experts) -> None:
        super().__init__()
        self.settings = settings
        router = CosineRouter if settings.cosine_router else LinearRouter
        self._moe_layer: Any = nn.ModuleDict(
            {
                "gates": nn.ModuleList([router(dim, settings)]),
                "experts": ExpertMlps(arch, dim, settings),
            }
        )

    def forward(
        self, x: Tensor, keys: Tensor | None, keep: Tensor | None, recomputes: bool = False
    ) -> tuple[Tensor, Routing]:
        """Return the experts' output for the feature map x, and the routing decisions.

        `keys` holds a random seed for each token in training, and is None in evaluation. `keep` is
        the stochastic depth mask: dropped images are still routed, as in Microsoft's code, but no
        expert computes them. `recomputes` turns on gradient checkpointing.
        """
        settings = self.settings
        routing = self._route(x, keys)
        runs = routing.is_accepted.flatten()
        if keep is not None:
            runs = runs & keep.to(x.device).bool().repeat_interleave(len(runs) // len(x))
        experts = routing.chosen.flatten().masked_fill(~runs, settings.num_experts)
        choices, counts = _by_expert(experts, settings.num_experts)
        tokens = torch.div(choices, settings.top_value, rounding_mode="floor")
        if keys is not None:  # each of a token's choices has its own dropout
            keys = hashed_keys(keys.flatten(), 1 + settings.top_value)[:, 1:].flatten()[choices]

        def run(rows: Tensor) -> Tensor:
            return self._moe_layer.experts(rows, counts, keys)

        flat = x.flatten(0, 2)
        rows = flat.index_select(0, tokens)
        outputs = checkpoint(run, rows) if recomputes else run(rows)
        outputs = outputs * routing.gates.flatten().index_select(0, choices)[:, None]
        # Each choice has a row of its own, so no sum depends on the order of a GPU's threads.
        spread = flat.new_zeros(experts.shape[0], flat.shape[1])
        spread = spread.index_put((choices,), outputs.to(flat.dtype))
        return spread.reshape(*x.shape[:3], settings.top_value, -1).sum(3), routing

    def _route(self, x: Tensor, keys: Tensor | None) -> Routing:
        settings = self.settings
        tokens = x.shape[1] * x.shape[2]
        with compat.without_autocast(x.device.type):
            logits = self._moe_layer.gates[0](x).flatten(0, 2)
            if keys is None:
                return route(logits[None], None, settings, settings.eval_capacity)
            if len(x) % settings.group_size:
                raise InputError(
                    f"A training batch has {len(x)} images; it must have a multiple of "
                    f"MODEL.SWIN_MOE.GROUP_SIZE, {settings.group_size}."
                )
            logits = logits.reshape(-1, settings.group_size * tokens, settings.num_experts)
            uniforms = hashed_uniforms(hashed_keys(keys, 1).flatten(), settings.num_experts)
            noise = math.sqrt(2) * torch.erfinv(2 * uniforms - 1)
            return route(logits, noise.reshape(logits.shape).to(logits.dtype), settings, True)


def _by_expert(experts: Tensor, count: int) -> tuple[Tensor, list[int]]:
    """Return the indices that sort the expert ids `experts`, and how often each id occurs.

    `count` is the number of experts. An id equal to `count` means no expert, and is left out.
    """
    if compat.is_capturing():  # a graph can hold the size of a tensor, but no list of values
        parts = [(experts == expert).nonzero()[:, 0] for expert in range(count)]
        return torch.cat(parts), [part.shape[0] for part in parts]
    counts = F.one_hot(experts, count + 1).sum(0).tolist()[:count]  # the only wait for a GPU
    return experts.sort(stable=True).indices[: sum(counts)], counts


class BlockMoe(Block):
    """Swin-MoE's block. In the blocks that MOE_BLOCKS lists, experts replace the MLP."""

    attention_class = ContinuousBiasAttention
    section = "MODEL.SWIN_MOE"
    not_decayed = ("cpb_mlp", "fc1_bias", "fc2_bias", "cosine_projector", "sim_matrix")
    stacked = ("batched_fc1_w", "batched_fc2_w")
    has_auxiliary_loss = True

    mlp: Any
    # How many tokens each expert took, followed by how many found their expert full
    expert_counts: Tensor | None = None

    def __init__(self, arch: Any, stage: int, index: int, drop: Drop, dropout: float) -> None:
        super().__init__(arch, stage, index, drop, dropout)
        self.settings: Experts = arch.experts
        self.number = sum(arch.depths[:stage]) + index
        self.has_experts = self.settings.are_in(stage, index)
        if self.has_experts:
            self.mlp = MixtureOfExperts(arch, arch.stages[stage].dim, self.settings)
        elif not self.settings.mlp_fc2_bias:
            self.mlp.fc2.bias = None

    def mlp_half(self, x: Tensor, keep: Tensor | None) -> Tensor:
        if not self.has_experts:
            return super().mlp_half(x, keep)
        drop = self.drop_path
        if not drop.is_active:
            keep = None
        elif keep is None:
            keep = drop.draw(x)
        keys = self._token_keys(x) if self.training else None
        recomputes = self.checkpointing and self.training and torch.is_grad_enabled()
        output, routing = self.mlp(self.norm2(x), keys, keep, recomputes)
        if routing.loss is not None:
            self._record(routing)
        return x + output * drop.scale if drop.is_active else x + output

    def _token_keys(self, x: Tensor) -> Tensor:
        seeds = self.seeds
        self.seeds = None
        if seeds is None:  # as in a user's own loop
            seeds = torch.randint(2**24, (len(x),))
        of_block = hashed_keys(seeds.to(x.device).long(), self.number + 1)[:, -1]
        return hashed_keys(of_block, x.shape[1] * x.shape[2])

    def _record(self, routing: Any) -> None:
        settings = self.settings
        loss = routing.loss.repeat_interleave(settings.group_size)
        self.auxiliary_loss = settings.aux_loss_weight * loss.float()
        served = routing.chosen.masked_fill(~routing.is_accepted, settings.num_experts)
        counts = F.one_hot(served.flatten(), settings.num_experts + 1).sum(0)  # `bincount` waits
        self.expert_counts = counts if self.expert_counts is None else self.expert_counts + counts

    @classmethod
    def estimate_costs(cls, arch: Any, stage: int, index: int) -> tuple[Cost, Cost]:
        attention, mlp = super().estimate_costs(arch, stage, index)
        experts = arch.experts
        shape = arch.stages[stage]
        norm = 2 * shape.dim
        each = mlp.parameters - norm - (0 if experts.mlp_fc2_bias else shape.dim)
        if not experts.are_in(stage, index):
            return attention, mlp._replace(parameters=norm + each)
        router = shape.dim * experts.num_experts
        if experts.cosine_router:
            router = (shape.dim + 1 + experts.num_experts) * experts.cosine_router_dim + 1
        return attention, Cost(
            parameters=norm + router + experts.num_experts * each,
            flops=experts.top_value * mlp.flops + 2 * shape.tokens * router,
            activations=experts.top_value * (mlp.activations + 2 * shape.tokens * shape.dim),
        )

    @staticmethod
    def _bias_parameters(arch: Geometry, shape: StageShape) -> int:
        return (3 + shape.heads) * 512 + (3 * shape.dim if arch.qkv_bias else 0)
