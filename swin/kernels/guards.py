"""Says why a kernel would not give a layer's result. Each function returns None where it would."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin import kernels
from swin.model import stock
from swin.model.windows import Windows
from swin.utils import compat

_MASKED = -100.0  # as cpu/attention.c has it


def linear(layer: Any) -> str | None:
    """Say why our GEMM would not give the result of this `Linear`."""
    return (
        _odd_tensor(layer, "weight")
        or (layer.bias is not None and _odd_tensor(layer, "bias"))
        or stock.changed_code(type(layer), "forward")
        or stock.changed_code(nn.Linear, "forward")
        or stock.changed_code(F, "linear")
    )


def layer_norm(norm: Any) -> str | None:
    """Say why our kernel would not give the result of this `LayerNorm`."""
    if len(norm.normalized_shape) != 1:
        return "a LayerNorm spans several dimensions"
    return (
        _odd_tensor(norm, "weight")
        or _odd_tensor(norm, "bias")
        or stock.changed_code(type(norm), "forward")
        or stock.changed_code(nn.LayerNorm, "forward")
        or stock.changed_code(F, "layer_norm")
    )


def _odd_tensor(layer: nn.Module, name: str) -> str | None:
    # Reading a parametrized tensor computes it, and may advance its state, as a spectral norm's.
    if isinstance(getattr(type(layer), name, None), property):
        return f"the {name} of a {type(layer).__name__} is computed"
    tensor = getattr(layer, name)
    if type(tensor) in (nn.Parameter, Tensor):
        return None
    found = "None" if tensor is None else f"a {type(tensor).__name__}"
    return f"the {name} of a {type(layer).__name__} is {found}"


def attention_kernel(attention: Any, x: Tensor) -> str:
    """Return the kernel that `kernels.choose` gives, or `plain` for a changed attention."""
    chosen = kernels.choose(attention.kernels, x)
    if chosen == "plain" or stock.allows_kernel(attention, within_windows(attention)):
        return chosen
    return "plain"


def within_windows(attention: Any) -> str | None:
    """Say why a kernel would not partition the map and attend as this `WindowAttention` does."""
    softmax = attention.softmax
    if isinstance(attention.scale, Tensor):  # a kernel would give it no gradient
        return "its scale is a tensor"
    return (
        stock.changed_methods(attention, "forward", "_attend")
        or stock.changed_methods(attention.windows, "split", "join")
        or stock.changed_call(softmax, nn.Softmax, "softmax")
        or (softmax.dim != -1 and "its softmax has another dim")
        or stock.changed_code(F, "softmax")
        or stock.changed_code(Tensor, "softmax")
        or (None if _tables_fit(attention.windows) else "its windows' shift or mask is changed")
    )


def _tables_fit(windows: Windows) -> bool:
    """Return whether the tables that kernels read still describe the windows' shift and mask."""
    if compat.is_capturing() or windows.tokens.is_meta:  # neither has values to compare
        return windows.tables_fit
    mask = windows.mask
    version = None if mask is None else (mask.data_ptr(), mask.is_inference() or mask._version)
    state = (windows.shift, version)
    if state != windows.compared_state:
        windows.compared_state = state
        windows.tables_fit = _compare_tables(windows)
    return windows.tables_fit


def _compare_tables(windows: Windows) -> bool:
    tokens = windows.tokens.cpu()
    regions = windows.regions.cpu()
    indices = torch.arange(tokens.numel(), device="cpu").reshape(1, *windows.padded, 1)
    apart = regions[:, :, None] != regions[:, None]
    if windows.mask is None:
        has_same_mask = not apart.any()
    else:
        is_learned = windows.mask.requires_grad
        has_same_mask = not is_learned and torch.equal(windows.mask.cpu().float(), apart * _MASKED)
    return has_same_mask and torch.equal(windows.split(indices)[..., 0], tokens)
