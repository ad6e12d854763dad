"""OpenMMLab's format, which we only read: a classifier, or the backbone of a larger model."""

from __future__ import annotations

import re

from swin.formats import base, official, timm
from swin.formats.base import Format, Renames, State

_RENAMES: Renames = [
    ("patch_embed.proj.", "patch_embed.projection."),
    ("attn.", "attn.w_msa."),
    ("mlp.fc1.", "ffn.layers.0.0."),
    ("mlp.fc2.", "ffn.layers.1."),
]


def _matches(state: State) -> bool:
    return any(".w_msa." in name or name.startswith("backbone.patch_embed.") for name in state)


def _from_mmlab(stored: State) -> State:
    """Convert an OpenMMLab state dict to swin's names. A detector or segmenter loses its head."""
    prefix = "backbone." if any(name.startswith("backbone.") for name in stored) else ""
    state = {k[len(prefix) :]: v for k, v in stored.items() if k.startswith(prefix)}
    head = ("head.weight", "head.bias", "head.fc.weight", "head.fc.bias")
    state.update({name: stored[name] for name in head if name in stored})
    # OpenMMLab merges patches with `nn.Unfold`. Microsoft's fork of it says `layers`, and does not.
    is_unfolded = any(name.startswith("stages.") for name in state)
    state = base.substituted(base.renamed(state, _RENAMES, back=True), r"^stages\.", "layers.")
    state = timm.from_timm(state)  # mmpretrain's head, and its V2's merges, are named as in timm.

    # Each stage that feeds a neck has a norm. The last stage's norm becomes our final norm.
    state = base.substituted(state, rf"^norm{base.count_stages(state) - 1}\.", "norm.")
    state = {name: value for name, value in state.items() if not re.match(r"norm\d", name)}
    if positions := [v for k, v in state.items() if k == "absolute_pos_embed" and v.dim() == 4]:
        state["absolute_pos_embed"] = positions[0].flatten(2).transpose(1, 2)

    before_merging = ("reduction.",) if base.version_of(state) == 2 else ("reduction.", "norm.")
    for name, value in state.items():
        is_merged = name.partition(".downsample.")[2].startswith(before_merging)
        if is_unfolded and is_merged and value.shape[-1] % 4 == 0:
            # `nn.Unfold` orders by (channel, row, column), and we by (column, row, channel).
            state[name] = value.unflatten(-1, (-1, 2, 2)).transpose(-3, -1).flatten(-3)
    return state


FORMAT = Format(
    name="mmlab",
    library="mmpretrain",
    offers=official.OPTIONS | {"extra_norms"},
    differences=lambda arch: base.size_differences(arch, base.fixed_table_difference),
    matches=_matches,
    read=_from_mmlab,
)
