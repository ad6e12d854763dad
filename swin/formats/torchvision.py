"""torchvision's format: the bare state dict of its `SwinTransformer`."""

from __future__ import annotations

import torch

from swin.formats import base
from swin.formats.base import Destination, Exported, Format, Renames, State
from swin.formats.official import derived_buffers
from swin.model.architecture import Architecture

_RENAMES: Renames = [
    ("patch_embed.proj.", "features.0.0."),
    ("patch_embed.norm.", "features.0.2."),
    ("mlp.fc1.", "mlp.0."),
    ("mlp.fc2.", "mlp.3."),
]


def _from_torchvision(state: State) -> State:
    """Convert torchvision's names, in which `features` alternates stages and patch mergings."""
    state = base.renamed(state, _RENAMES, back=True)
    state = base.renumbered(state, r"features\.(\d*[13579])\.", "layers.{}.blocks.", 0.5, -0.5)
    state = base.renumbered(state, r"features\.(\d*[02468])\.", "layers.{}.downsample.", 0.5, -1)
    if base.version_of(state) == 2:  # torchvision zeroes the keys' third of the bias on every call
        for attention in base.prefixes(state, "qkv.bias"):
            q_bias, _, v_bias = state.pop(f"{attention}qkv.bias").chunk(3)
            state.update({f"{attention}q_bias": q_bias, f"{attention}v_bias": v_bias})
    return state


def _to_torchvision(state: State) -> State:
    state = dict(state)
    for attention in base.prefixes(state, "q_bias"):
        q_bias, v_bias = state.pop(f"{attention}q_bias"), state.pop(f"{attention}v_bias")
        state[f"{attention}qkv.bias"] = torch.cat([q_bias, torch.zeros_like(q_bias), v_bias])
    state = base.renumbered(state, r"layers\.(\d+)\.blocks\.", "features.{}.", 2, 1)
    state = base.renumbered(state, base.DOWNSAMPLE, "features.{}.", 2, 2)
    return base.renamed(state, _RENAMES)


def _stage_difference(arch: Architecture, index: int) -> str | None:
    if arch.stages[index].window != (arch.window_size,) * 2:
        return "it pads the feature map to the window, and we shrink the window"
    return None


def _write(source: Exported, out: Destination) -> None:
    state = dict(source.model.state_dict())
    for name, buffer in derived_buffers(source.model).items():
        if not name.endswith("attn_mask"):
            state[name] = buffer.flatten() if name.endswith("position_index") else buffer
    base.write_state_dict(_to_torchvision(state), out.path, out)


FORMAT = Format(
    name="torchvision",
    library="torchvision",
    offers=frozenset(),
    differences=lambda arch: base.size_differences(arch, _stage_difference),
    matches=lambda state: any(name.startswith("features.0.0.") for name in state),
    read=_from_torchvision,
    write=_write,
)
