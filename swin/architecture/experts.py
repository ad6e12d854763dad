"""The settings of Swin-MoE's expert layers."""

from __future__ import annotations

from dataclasses import dataclass

from swin.architecture.geometry import ceil_div


@dataclass(frozen=True)
class Experts:
    """Says which blocks have experts and how tokens reach them, as MODEL.SWIN_MOE.* does."""

    moe_blocks: tuple[tuple[int, ...], ...] = ()  # for each stage; -1 stands for none
    num_experts: int = 0
    num_local_experts: int = 1  # Microsoft's, which decides nothing here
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
        """Return how many of a routing group's tokens one expert takes at most."""
        return self.top_value * int(self.capacity_factor * ceil_div(tokens, self.num_experts))
