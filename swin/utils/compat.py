"""Every check of a library's version, and of torch's state where it has no public way to ask.

The oldest supported torch is 2.0.1, which PopTorch needs.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import re
from typing import Any, Callable, ContextManager, Iterator

import torch
from torch.nn.modules import module as every_module

from swin.errors import InputError

_VERSION = tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])

UINT8_RESIZE = _VERSION >= (2, 1)
MODULE_COMPILE = _VERSION >= (2, 2)
QUEUED_UPDATES = _VERSION >= (2, 2)  # `_foreach_mul_` by a tensor
CPU_HALF = _VERSION >= (2, 3)
CPU_FUSED_ADAMW = _VERSION >= (2, 4)
# Before, CUDA's kernel refused a 1 x 1 convolution's gradient for the strides of its unit axes.
FUSED_ADAMW_TAKES_ANY_STRIDES = _VERSION >= (2, 5)
PICKLE_ALLOW_LIST = _VERSION >= (2, 6)
PIPELINING = _VERSION >= (2, 7)
SHARDING = _VERSION >= (2, 7)
TRITON_OPERATORS = _VERSION >= (2, 7)
DYNAMO_ONNX = _VERSION >= (2, 9)
# This keyword stops DDP from broadcasting the buffers in each forward pass.
DDP_WITHOUT_BUFFER_SYNC: dict[str, Any] = {
    "forward_sync_buffers" if _VERSION >= (2, 13) else "broadcast_buffers": False
}


def require(present: bool, feature: str, version: str) -> None:
    """Raise InputError unless `present`, naming the torch `version` that `feature` needs."""
    if not present:
        raise InputError(f"{feature} needs torch {version} or later; found {torch.__version__}.")


def timm_takes_odd_maps() -> bool:
    """Return whether the installed timm's Swin handles odd feature maps and 1 x 1 windows."""
    version = re.findall(r"\d+", importlib.metadata.version("timm"))[:3]
    return tuple(map(int, version)) >= (1, 0, 31)


def has_triton() -> bool:
    """Return whether Triton is usable. torch pins Triton, so only torch's version is checked."""
    return TRITON_OPERATORS and importlib.util.find_spec("triton") is not None


def is_compiling() -> bool:
    """Return whether the caller runs under `torch.compile` or `torch.export`."""
    return _VERSION >= (2, 3) and torch.compiler.is_compiling()


def is_capturing() -> bool:
    """Return whether the caller runs under a compiler, a tracer or a `torch.func` transform."""
    return is_compiling() or _is_transforming()


def is_only_compiling() -> bool:
    """Return whether the caller runs under `torch.compile`, and not under export or tracing."""
    if _VERSION < (2, 7) or not torch.compiler.is_compiling():  # older ones cannot detect export
        return False
    # Read the flag, as some versions trace `is_exporting()` to True under `torch.compile` too.
    return not (torch.compiler._is_exporting_flag or _is_transforming())


def constant_when_compiled(function: Callable[..., bool]) -> Callable[..., bool]:
    """Make `torch.compile` call the function while it traces, and treat the result as a constant.

    `torch.compiler.assume_constant_result` does the same, but takes seconds to import the compiler.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def has_hooks(module: torch.nn.Module) -> bool:
    """Return whether the module has a forward or backward hook of its own."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def has_global_hooks() -> bool:
    """Return whether a forward or backward hook is registered for all modules."""
    forward = every_module._global_forward_hooks or every_module._global_forward_pre_hooks
    backward = every_module._global_backward_hooks or every_module._global_backward_pre_hooks
    return bool(forward or backward)


def _is_transforming() -> bool:
    return (
        torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def active_mode() -> str | None:
    """Return the class name of an active TorchDispatchMode or TorchFunctionMode, or None.

    Modes are not reported while compiling or tracing, nor is that of `torch.set_default_device`.
    """
    if is_capturing():  # a compiler has modes of its own
        return None
    if torch._C._len_torch_dispatch_stack():
        return type(torch._C._get_dispatch_stack_at(0)).__name__
    for index in range(torch._C._len_torch_function_stack()):
        name = type(torch._C._get_function_stack_at(index)).__name__
        if name != "DeviceContext":  # that of `torch.set_default_device`
            return name
    return None


@contextlib.contextmanager
def without_cudnn_attention() -> Iterator[None]:
    if _VERSION < (2, 3) or not torch.backends.cuda.cudnn_sdp_enabled():
        yield
        return
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Disable TF32 for CUDA's float32 matmuls and convolutions within the block.

    From 2.9, torch has a newer flag for each operator, and reading an older flag that contradicts
    it raises. So both kinds of flag are set, and both are restored.
    """
    backends: Any = torch.backends
    operators = []
    if _VERSION >= (2, 9):
        cudnn = backends.cudnn
        operators = [backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn]
    precisions = [operator.fp32_precision for operator in operators]
    matmul = "highest"  # the defaults, which hold where only the newer flags were set
    convolutions = True
    with contextlib.suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with contextlib.suppress(RuntimeError):
        convolutions = backends.cudnn.allow_tf32

    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False
    for operator in operators:
        operator.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = convolutions
        for operator, precision in zip(operators, precisions):
            operator.fp32_precision = "none"  # which inherits the backend's, as it may have before
            if operator.fp32_precision != precision:
                operator.fp32_precision = precision


def cpu_autocast_dtype() -> torch.dtype | None:
    """Return the dtype of the active CPU autocast, or None outside autocast."""
    if _VERSION >= (2, 4):
        return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None


def without_autocast(device: str) -> ContextManager[Any]:
    if _VERSION >= (2, 4):
        is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    else:
        is_on = device in ("cpu", "cuda")
    return torch.autocast(device, enabled=False) if is_on else contextlib.nullcontext()


def grad_scaler(device: str, init_scale: float | None) -> torch.amp.GradScaler:
    """Return a gradient scaler. Without a scale it is disabled, and only steps the optimizer."""
    options: dict[str, Any] = {"init_scale": init_scale} if init_scale else {"enabled": False}
    if _VERSION >= (2, 3):
        return torch.amp.GradScaler(device, **options)
    return torch.cuda.amp.GradScaler(**options)
