"""Faster implementations of the model's layers. Importing this package registers them.

A kernel is chosen at each call, from the input tensor. Wherever its result might differ from that
of the model's own code, which `guards` checks, the model's code runs instead.
"""

from __future__ import annotations

import torch

from swin.kernels import attention, cpu, fusing, guards, triton_attention
from swin.kernels.cpu.state import keeping_rounding
from swin.model.replaceable import REPLACEMENTS

KERNELS = {
    "native": "tuned, with compiled CPU kernels",
    "fused": "tuned, with fused attention",
    "gather": "tuned, with torch operations only",
    "plain": "plain roll and matmul attention",
}

REPLACEMENTS.update(
    {
        "attention": attention.attend,
        "linear": fusing.linear,
        "layer norm": fusing.layer_norm,
        "mlp": fusing.mlp,
        "pre-norm branch": fusing.pre_norm_branch,
        "post-norm branch": fusing.post_norm_branch,
        "precision": keeping_rounding,
    }
)


def describe(setting: str, device: torch.device) -> str:
    """Return a phrase for the log that names the kernels that MODEL.KERNELS `setting` selects."""
    if setting == "triton":
        triton_attention.require_device(device)
        where = "Triton's interpreter" if triton_attention.is_interpreted() else "Triton"
        return f"tuned, with window attention in {where}"
    chosen = guards.choose(setting, torch.empty(1, device=device))
    if chosen == "gather" and device.type == "cpu" and setting in ("auto", "native"):
        return f"{KERNELS[chosen]} ({cpu.why_unavailable()})"
    return KERNELS[chosen]
