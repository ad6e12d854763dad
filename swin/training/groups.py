"""Which parameters learn, how fast, and with what weight decay."""

from __future__ import annotations

from swin.backends.optimizers import Group
from swin.model import SwinTransformer
from swin.spec.architecture import Architecture, unit_of

_POSITIONAL = ("absolute_pos_embed", "relative_position_bias_table", "cpb_mlp", "logit_scale")


def freeze_stages(model: SwinTransformer, stages: int) -> None:
    """The stem and the first stages. With every stage goes the last norm, leaving the head."""
    if stages == 0:
        return
    for name, parameter in model.named_parameters():
        top, number, *_ = f"{name}.".split(".")
        stage = (
            int(number) if top == "layers" else len(model.arch.depths) - 1 if top == "norm" else 0
        )
        parameter.requires_grad_(top == "head" or stage >= stages)


def parameter_groups(
    model: SwinTransformer, weight_decay: float, layer_decay: float
) -> list[Group]:
    below_top = _layers_below_top(model.arch)
    names: dict[tuple[float, float, bool], list[str]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decays = parameter.dim() > 1 and not any(word in name for word in _POSITIONAL)
            hidden = decays and name.startswith("layers.")
            lr_scale = layer_decay ** below_top[unit_of(name)]
            names.setdefault((lr_scale, weight_decay * decays, hidden), []).append(name)
    return [Group(members, *settings) for settings, members in names.items()]


def _layers_below_top(arch: Architecture) -> dict[str, int]:
    """The stem, each block (with a merge that follows it) and the head are a layer each."""
    below, remaining = {}, arch.depth + 1
    for unit in arch.unit_names:
        remaining -= unit.endswith(".attn") or unit == "norm"
        below[unit] = remaining
    return below
