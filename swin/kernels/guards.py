"""Chooses the kernel for a call, and finds the hooks, patches and replacements that rule it out.

Each `changed_*` function returns a phrase for a warning, which names the first user's change that a
kernel would bypass. It returns None if there is no such change.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin.kernels import cpu
from swin.kernels.formulas import region_mask
from swin.model.attention import DotProductAttention, WindowAttention
from swin.model.blocks import Block, Mlp
from swin.model.blocks.v2 import BlockV2, CosineAttention
from swin.model.drop import Branch
from swin.model.equivalence import log_once, patched, remember
from swin.model.replaceable import LayerNorm, Linear
from swin.model.windows import Windows
from swin.utils import compat


def choose(setting: str, x: Tensor) -> str:
    """Return the kind of kernel that the MODEL.KERNELS value `setting` selects for the input `x`.

    The kinds are `native` (C), `triton`, `fused` (torch's fused attention), `gather` (other torch
    operators) and `plain` (the model's own code, which export and `torch.func` always get).
    """
    compiling = compat.is_only_compiling()
    if (compat.is_capturing() and not compiling) or type(x) is not Tensor:
        return "plain"
    if setting in ("fused", "gather", "plain"):
        return setting
    if setting == "triton":
        return "plain" if _is_under_a_mode() else setting
    if x.is_cuda:
        return "fused"
    if compiling:
        return "plain"
    # Any float mask sends the NPU's fused attention down the matmul path, so it gains nothing.
    if setting == "torch" or not cpu.takes(x):
        return "gather"
    return "plain" if _is_under_a_mode() else "native"


def _is_under_a_mode() -> bool:
    """Return whether a TorchDispatchMode or TorchFunctionMode is active, and warn once if so.

    Such a mode cannot see the operations inside a custom kernel, so the kernels are not used.
    """
    mode = compat.active_mode()
    if mode:
        log_once("mode", mode, f"Under {mode}, every layer runs without our kernels.")
    return bool(mode)


def allows_kernel(layer: Any, change: str | None) -> bool:
    """Return whether `layer` may use its fast kernel, which it may unless `change` is given.

    `change` names a user's hook or patch that the kernel would bypass. It is logged once.
    """
    if change and not compat.is_capturing():
        kind = type(layer).__name__
        where = f"{layer.label} and any {kind} like it" if layer.label else f"Each such {kind}"
        log_once(kind, change, f"{where} will leave the fast path and run as written, as {change}.")
    return not change


def changed_call(module: Any, kind: type[nn.Module], role: str) -> str | None:
    """Return how `module` differs from an unhooked, unpatched instance of `kind`, or None.

    The result is a phrase for a warning, such as "its norm has a hook", where `role` is "norm".
    """
    if type(module) is not kind:
        return f"its {role} is a {type(module).__module__}.{type(module).__name__}"
    if compat.has_hooks(module):
        return f"its {role} has a hook"
    if compat.has_global_hooks():
        return "every module has a hook"
    return patched(module, "forward", "__call__")


def changed_linear(layer: Any) -> str | None:
    """Name a user's change to a `Linear` that the C matmul would bypass, or return None."""
    return (
        _unusual_tensor(layer, "weight")
        or (layer.bias is not None and _unusual_tensor(layer, "bias"))
        or patched(Linear, "forward")
        or patched(nn.Linear, "forward")
        or patched(F, "linear")
    )


def changed_layer_norm(norm: Any) -> str | None:
    """Name a user's change to a `LayerNorm` that the C kernel would bypass, or return None."""
    if len(norm.normalized_shape) != 1:
        return "a LayerNorm spans several dimensions"
    return (
        _unusual_tensor(norm, "weight")
        or _unusual_tensor(norm, "bias")
        or patched(LayerNorm, "forward")
        or patched(nn.LayerNorm, "forward")
        or patched(F, "layer_norm")
    )


def _unusual_tensor(layer: nn.Module, name: str) -> str | None:
    # Reading a parametrized tensor computes it, and may advance its state, as a spectral norm's.
    if isinstance(getattr(type(layer), name, None), property):
        return f"the {name} of a {type(layer).__name__} is computed"
    tensor = getattr(layer, name)
    if type(tensor) in (nn.Parameter, Tensor):
        return None
    kind = "None" if tensor is None else f"a {type(tensor).__name__}"
    return f"the {name} of a {type(layer).__name__} is {kind}"


def changed_mlp(mlp: Any) -> str | None:
    """Name a user's hook or patch in an `Mlp` that its C kernel would bypass, or return None."""
    return (
        patched(Mlp, "forward")
        or changed_call(getattr(mlp, "act", None), nn.GELU, "act")
        or (mlp.act.approximate != "none" and "its GELU is approximate")
        or patched(F, "gelu")
        or _changed_projections(mlp, ("fc1", "fc2"), "drop")
        or _added_submodule(mlp, "fc1", "act", "fc2", "drop")
    )


def changed_attention(attention: Any) -> str | None:
    """Name a user's hook or patch in a `WindowAttention` that fusing would bypass, or return None.

    This covers the whole layer, including its linear projections, padding and position bias.
    """
    is_cosine = isinstance(attention, CosineAttention)
    return (
        changed_attend(attention)
        or patched(attention, "attend", "project", "position_bias")
        or patched(attention.windows, "pad", "crop")
        or _changed_projections(attention, ("qkv", "proj"), "proj_drop")
        or (patched(attention, "unit_length") if is_cosine else None)
        or _added_submodule(attention, "windows", "cpb_mlp", "qkv", "softmax", "proj", "proj_drop")
    )


def _added_submodule(layer: nn.Module, *known: str) -> str | None:
    # A comparison cannot see a submodule that an edit adds as an identity, to be replaced later.
    added = [name for name, _ in layer.named_children() if name not in known]
    return f"it has an added submodule, {added[0]}" if added else None


def _changed_projections(layer: nn.Module, linears: tuple[str, str], dropout: str) -> str | None:
    for name in linears:
        linear = getattr(layer, name, None)
        if change := changed_call(linear, Linear, name) or changed_linear(linear):
            return change
    return changed_call(getattr(layer, dropout, None), nn.Dropout, dropout) or patched(F, "dropout")


def changed_attend(attention: Any) -> str | None:
    """Name a user's change to the windows or softmax that a kernel would bypass, or return None."""
    if isinstance(attention.scale, Tensor):  # A kernel would give it no gradient.
        return "its scale is a tensor"
    return (
        patched(WindowAttention, "attend")
        or patched(attention.windows, "split", "join")
        or changed_call(getattr(attention, "softmax", None), nn.Softmax, "softmax")
        or (attention.softmax.dim != -1 and "its softmax has another dim")
        or patched(F, "softmax")
        or patched(Tensor, "softmax")
        or (None if _tables_fit(attention.windows) else "its windows' shift or mask is changed")
    )


def _tables_fit(windows: Any) -> bool:
    """Return whether the index tables that kernels read still match the windows' shift and mask.

    The answer is cached on `windows` until the shift or the mask changes.
    """
    if compat.is_capturing() or windows.tokens.is_meta:  # Neither has values to compare.
        return getattr(windows, "tables_fit", True)
    mask = windows.mask
    version = None if mask is None else (mask.data_ptr(), mask.is_inference() or mask._version)
    state = (windows.shift, version)
    if state != getattr(windows, "compared_state", None):
        windows.compared_state = state
        windows.tables_fit = _compare_tables(windows)
    return windows.tables_fit


def _compare_tables(windows: Windows) -> bool:
    tokens = windows.tokens.cpu()
    indices = torch.arange(tokens.numel(), device="cpu").reshape(1, *windows.padded, 1)
    mask = region_mask(windows.regions.cpu()).float()
    if windows.mask is None:
        has_same_mask = not mask.any()
    else:
        is_learned = windows.mask.requires_grad
        has_same_mask = not is_learned and torch.equal(windows.mask.cpu().float(), mask)
    return has_same_mask and torch.equal(windows.split(indices)[..., 0], tokens)


def _remember_originals() -> None:
    """Record the functions that kernels bypass, so that `patched` notices their replacement."""
    remember(Linear.forward, LayerNorm.forward, Mlp.forward)
    remember(Block.branch, BlockV2.branch, Branch.added_to)
    remember(WindowAttention.forward, WindowAttention.attend, WindowAttention.position_bias)
    remember(DotProductAttention.project, CosineAttention.project, CosineAttention.unit_length)
    remember(Windows.pad, Windows.crop, Windows.split, Windows.join)

    modules = (nn.Linear, nn.LayerNorm, nn.GELU, nn.Dropout, nn.Softmax)
    functions: list[Any] = [F.linear, F.layer_norm, F.gelu, F.dropout, F.softmax, Tensor.softmax]
    functions += [nn.Module.__call__, *(module.forward for module in modules)]
    for function in functions:  # Torch may have been patched before this package was imported.
        if inspect.isfunction(function):
            if function.__globals__["__name__"].startswith("torch."):
                remember(function)
        elif inspect.isbuiltin(function) or inspect.ismethoddescriptor(function):
            remember(function)


_remember_originals()
