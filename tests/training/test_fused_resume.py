"""Also run with torch 2.0.1, which leaves a loaded AdamW's counts on the host."""

import torch

from swin.engine.optim import Group, NamedOptimizer, OptimizerRecipe


def test_fused_adamw_gets_its_counts_on_the_device():
    weight = torch.nn.Parameter(torch.empty(3, device="meta"))
    recipe = OptimizerRecipe("adamw", [Group(["weight"], 1, 0, False)])
    optimizer = NamedOptimizer(recipe, {"weight": weight}, {}, fast_bfloat16=False)
    for settings in (optimizer.torch.defaults, *optimizer.torch.param_groups):
        settings["fused"] = True  # which the constructor allows only on a real device
    moments = {name: torch.ones(3) for name in ("exp_avg", "exp_avg_sq")}
    optimizer.load({"weight": {"step": torch.tensor(2.0), **moments}})
    assert [value.device.type for value in optimizer.torch.state[weight].values()] == ["meta"] * 3
