"""torchvision's format: the bare state dict of its `SwinTransformer`."""

from __future__ import annotations

from pathlib import Path

import torch

from swin.formats import base
from swin.formats.base import Exported, Format, Renames, State
from swin.formats.official import derived_buffers
from swin.model.architecture import Architecture


def _renames(state: State) -> Renames:
    """Return the (swin, torchvision) pairs of name fragments for converting this state dict."""
    stages = range(1 + len(base.prefixes(state, "reduction.weight")))
    return [
        ("patch_embed.proj.", "features.0.0."),
        ("patch_embed.norm.", "features.0.2."),
        ("mlp.fc1.", "mlp.0."),
        ("mlp.fc2.", "mlp.3."),
        *((f"layers.{n}.blocks.", f"features.{2 * n + 1}.") for n in stages),
        *((f"layers.{n}.downsample.", f"features.{2 * n + 2}.") for n in stages),
    ]


def _read(state: State) -> State:
    state = base.renamed(state, _renames(state), back=True)
    if base.version_of(state) == 2:  # torchvision zeroes the keys' third of the bias on every call
        for attention in base.prefixes(state, "qkv.bias"):
            q_bias, _, v_bias = state.pop(f"{attention}qkv.bias").chunk(3)
            state.update({f"{attention}q_bias": q_bias, f"{attention}v_bias": v_bias})
    return state


def _stage_difference(arch: Architecture, index: int) -> str | None:
    if arch.stages[index].window != (arch.window_size,) * 2:
        return "it pads the feature map to the window, and we shrink the window"
    return None


def _write(source: Exported, path: Path) -> State:
    state = dict(source.model.state_dict())
    for name, buffer in derived_buffers(source.model).items():
        if not name.endswith("attn_mask"):
            state[name] = buffer.flatten() if name.endswith("position_index") else buffer
    for attention in base.prefixes(state, "q_bias"):
        q_bias, v_bias = state.pop(f"{attention}q_bias"), state.pop(f"{attention}v_bias")
        state[f"{attention}qkv.bias"] = torch.cat([q_bias, torch.zeros_like(q_bias), v_bias])
    return base.renamed(state, _renames(state))


FORMAT = Format(
    name="torchvision",
    library="torchvision",
    offers=frozenset(),
    differences=lambda arch: base.size_differences(arch, _stage_difference),
    matches=lambda state: any(name.startswith("features.0.0.") for name in state),
    read=_read,
    write=_write,
)
