"""Which parameters learn, how fast, and with what weight decay."""

from __future__ import annotations

from swin.architecture.shape import unit_of
from swin.model import SwinTransformer
from swin.optim.optimizers import Group

_NOT_DECAYED = (
    "absolute_pos_embed",
    "relative_position_bias_table",
    "cpb_mlp",
    "logit_scale",
    "mask_token",
)


def freeze_stages(model: SwinTransformer, stages: int) -> None:
    """The stem and the first stages. With every stage goes the last norm, leaving the head."""
    frozen = {unit.name for unit in model.arch.units if unit.stage < stages} - {"head"}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(unit_of(name) not in frozen)


def parameter_groups(
    model: SwinTransformer, weight_decay: float, layer_decay: float
) -> list[Group]:
    below_top = {unit.name: model.arch.units[-1].layer - unit.layer for unit in model.arch.units}
    names: dict[tuple[float, float, bool], list[str]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decays = parameter.dim() > 1 and not any(word in name for word in _NOT_DECAYED)
            hidden = decays and name.startswith("layers.")
            lr_scale = layer_decay ** below_top[unit_of(name)]
            names.setdefault((lr_scale, weight_decay if decays else 0.0, hidden), []).append(name)
    return [Group(members, *settings) for settings, members in names.items()]
