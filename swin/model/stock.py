"""Tells the stock code and modules from those that someone has edited, patched or hooked.

A kernel computes what some Python functions would, without calling them. Each of those is marked
`@mirrored`, and the kernel runs only while they are as they were when it was tested against them.
A comparison of outputs would miss an edit that shows only on other inputs, or only in backward.
"""

from __future__ import annotations

import hashlib
import inspect
import logging
import tokenize
from types import CodeType
from typing import Any, Callable, Iterator, TypeVar

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from swin.utils import compat

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

# After a change that the kernels still match, tests/model/test_as_written.py prints the new line.
DIGESTS = {
    "Block.forward": "0bfa4d23718e",
    "Branch.added_to": "7397412570ed",
    "CosineAttention.project": "dbc7bca8460c",
    "DotProductAttention.project": "3d7698f825ae",
    "LayerNorm.forward": "8aeae9cab310",
    "Linear.forward": "6bfcb95a0039",
    "Mlp.forward": "c2a0149d97f9",
    "Stage.forward": "c95a3ebee17b",
    "SwinTransformer._last_map": "a47869a71208",
    "SwinTransformer.forward": "f6fc6bceb498",
    "WindowAttention._attend": "437fa90d593e",
    "WindowAttention.forward": "5999e00ecec2",
    "WindowAttention.position_bias": "92081941e18e",
    "Windows.join": "f0bb294c864c",
    "Windows.split": "68a8b6e82741",
    "post_norm_branch": "0567edef92fc",
    "pre_norm_branch": "fe167736cf86",
    "unit_length": "a8d224326bf2",
}

_LAYOUT = (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE)
_CODE: dict[Any, CodeType | None] = {}  # of each stock function; None for one that is written in C
_MIRRORED: list[Any] = []
_LOGGED: set[tuple[str, str]] = set()


def digest(function: Callable[..., Any]) -> str:
    """Hash a function's source, without its comments, docstrings and line breaks."""
    try:
        lines = iter(inspect.getsourcelines(function)[0])
    except OSError:
        return "unreadable"
    words = [
        token.string or ";"  # the end of an indented block has no text
        for token in tokenize.generate_tokens(lambda: next(lines, ""))
        if token.type not in _LAYOUT and token.string[:3] != '"""'
    ]
    return hashlib.sha256("".join(words).encode()).hexdigest()[:12]


def mirrored(function: Function) -> Function:
    """Mark a function whose result some faster code gives without calling it."""
    _MIRRORED.append(function)
    if digest(function) == DIGESTS.get(function.__qualname__):
        _CODE[function] = function.__code__
    return function


def mirrored_functions() -> list[Any]:
    return list(_MIRRORED)


def changed_code(owner: Any, *names: str) -> str | None:
    """Say which of these functions of a class or a Python module is not stock, if any is not."""
    is_compiling = compat.is_compiling()  # A compiler cannot follow a function to its code.
    for name in names:
        function = getattr(owner, name)
        # A notebook's autoreload puts new code into the old function.
        is_stock = function in _CODE and (
            is_compiling or getattr(function, "__code__", None) is _CODE[function]
        )
        if not is_stock:
            return f"{owner.__name__}.{name} is edited or replaced"
    return None


def changed_methods(module: nn.Module, *names: str) -> str | None:
    """Say which of these methods of a module is not stock, if any is not."""
    for name in names:
        if name in module.__dict__:
            return f"the {name} of one {type(module).__name__} is replaced"
    return changed_code(type(module), *names)


def changed_call(module: nn.Module, kind: type[nn.Module], role: str) -> str | None:
    """Say why calling the module would not just run the stock `forward` of that class."""
    if type(module) is not kind:
        return f"its {role} is a {type(module).__module__}.{type(module).__name__}"
    if has_hooks(module):
        return f"its {role} has a hook"
    if _has_global_hooks():
        return "every module has a hook"
    return changed_methods(module, "forward", "__call__")


def own_forward(module: nn.Module) -> str | None:
    """Say why running a module's parts in turn would not be the same as calling it."""
    if has_hooks(module):
        return f"a {type(module).__name__} has a hook"
    return changed_methods(module, "forward")


def has_hooks(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def _has_global_hooks() -> bool:
    forward = every_module._global_forward_hooks or every_module._global_forward_pre_hooks
    backward = every_module._global_backward_hooks or every_module._global_backward_pre_hooks
    return bool(forward or backward)


def changed_everywhere() -> Iterator[str]:
    """Describe each edit or patch of a mirrored function, which changes every model."""
    for function in _MIRRORED:
        holder, _, name = function.__qualname__.rpartition(".")
        owner = function.__globals__[holder] if holder else inspect.getmodule(function)
        if reason := changed_code(owner, name):
            yield reason


def allows_kernel(layer: Any, reason: str | None) -> bool:
    """Return whether there is no reason against a kernel. Log a reason the first time it occurs."""
    if reason and not compat.is_capturing():
        kind = type(layer).__name__
        where = f"{layer.label} and any {kind} like it" if layer.label else f"Each such {kind}"
        log_once(kind, reason, f"{where} will leave the fast path and run as written, as {reason}.")
    return not reason


def log_once(subject: str, reason: str, message: str) -> None:
    if (subject, reason) not in _LOGGED:
        _LOGGED.add((subject, reason))
        log.warning(message)


def _trust_torch() -> None:
    """Count as stock those of torch's functions that kernels skip, unless they are patched."""
    modules = (nn.Linear, nn.LayerNorm, nn.GELU, nn.Dropout, nn.Softmax)
    functions: list[Any] = [F.linear, F.layer_norm, F.gelu, F.dropout, F.softmax, Tensor.softmax]
    functions += [nn.Module.__call__, *(module.forward for module in modules)]
    for function in functions:
        if inspect.isfunction(function):
            if function.__globals__["__name__"].startswith("torch."):
                _CODE[function] = function.__code__
        elif inspect.isbuiltin(function) or inspect.ismethoddescriptor(function):
            _CODE[function] = None


_trust_torch()
