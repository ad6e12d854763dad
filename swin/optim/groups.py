"""Decides which parameters learn, how fast, and with what weight decay."""

from __future__ import annotations

from swin.model import SwinTransformer
from swin.optim.optimizers import Group


def freeze_stages(model: SwinTransformer, stages: int) -> None:
    """Freeze the stem and the first stages. Freezing them all leaves only the head to learn."""
    frozen = {unit.name for unit in model.arch.units if unit.stage < stages} - {"head"}
    for name, parameter in model.named_parameters():
        if model.unit_of(name) in frozen:
            parameter.requires_grad_(False)


def parameter_groups(
    model: SwinTransformer, weight_decay: float, layer_decay: float
) -> list[Group]:
    """Group the trainable parameters by their learning rate's factor and their weight decay."""
    below_top = {unit.name: model.arch.units[-1].layer - unit.layer for unit in model.arch.units}
    not_decayed = model.no_weight_decay()
    names: dict[tuple[float, float, bool], list[str]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decays = parameter.dim() > 1 and name not in not_decayed
            is_matrix = parameter.dim() == 2 or name.endswith(model.arch.block.stacked)
            hidden = decays and is_matrix and name.startswith("layers.")
            lr_scale = layer_decay ** below_top.get(model.unit_of(name), 0)
            names.setdefault((lr_scale, weight_decay if decays else 0.0, hidden), []).append(name)
    return [Group(members, *settings) for settings, members in names.items()]
