"""A simulated `npu` device: torch's spare device type, backed by the CPU's kernels.

As on hardware, an operator refuses a tensor that was left on the host. It also refuses float64,
and a tensor whose copy on a side stream nobody has waited for. Importing it cannot be undone, so
tests do that in another process.

`npu.counts` tells how often the host would have waited for the device to run out of work.

It has the vendor's defaults: convolutions round their operands to HF32, and GELU is the tanh form.

SIMULATED_CHIP=910A takes bfloat16 away, and multiplies float32 in float16. SIMULATED_FAULT names an
operator to make 5% wrong.
"""

import ctypes
import functools
import os

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import npu

__version__ = "simulated"

_setup_privateuseone_for_python_backend("npu", npu)

_CPU, _NPU = 1, 12  # DLPack's device types
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ALSO = ("convolution", "convolution_backward", "native_layer_norm")
_LOW_PRECISION = ("linear", "matmul", "conv2d")
_CONVOLUTIONS = ("convolution", "convolution_backward")
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", *_CONVOLUTIONS)
# The host needs their result, or its size, before it can go on.
_WAITING = ("_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount")

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabel(tensor, device_type):
    """The same memory, on the other device."""
    capsule = torch._C._to_dlpack(tensor)
    device = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)
    device[:] = device_type, 0
    return torch._C._from_dlpack(capsule)


def _to_host(tensor):
    if tensor.is_cpu:
        if tensor.dim():
            raise RuntimeError("Expected all tensors to be on the same device: npu:0 and cpu")
        return tensor
    npu.check_arrived(tensor)
    return _relabel(tensor, _CPU)


def _to_device(tensor):
    if tensor.dtype == torch.float64:
        raise RuntimeError("The NPU has no float64")
    return _relabel(tensor, _NPU)


def _to_hf32(tensor):
    """With 11 of float32's 23 bits of mantissa."""
    return ((tensor.view(torch.int32) + 2**11) & -(2**12)).view(torch.float32)


@functools.lru_cache(maxsize=None)
def _honours_approximate(name):
    """The vendor's kernel asks at its first call, and keeps the answer in a static variable."""
    return npu.are_compatible_impl_enabled()


def _with_vendor_arithmetic(name, arguments):
    if name in ("gelu", "gelu_backward") and not _honours_approximate(name):
        return {**arguments, "approximate": "tanh"}
    if name in _PRODUCTS and npu.get_device_name() == "Ascend910A":
        rounded = lambda tensor: tensor.half().float()  # noqa: E731
    elif name in _CONVOLUTIONS and npu.conv.allow_hf32:
        rounded = _to_hf32
    else:
        return arguments
    return {
        key: rounded(value) if key != "out" and getattr(value, "dtype", 0) == torch.float else value
        for key, value in arguments.items()
    }


def _kernel(operator):
    arguments = operator._schema.arguments
    written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
    is_faulty = operator._schema.name == f"aten::{os.environ.get('SIMULATED_FAULT')}"

    def run(*args, **kwargs):
        npu.note_kernel()
        if operator._opname in _WAITING:
            npu.note_wait()
        named = {**dict(zip((a.name for a in arguments), args)), **kwargs}
        host = tree_map_only(torch.Tensor, _to_host, named)
        if "device" in host:
            host["device"] = torch.device("cpu")
        if operator._opname.startswith("bitwise_") and "Tensor" in operator._overloadname:
            # Torch hands a wrapped scalar to Python as a number, which these do not take back.
            host["other"] = torch.as_tensor(host["other"])
        unsized = [n for n in written if isinstance(host[n], torch.Tensor) and not host[n].numel()]
        host.update({name: host[name].clone() for name in unsized})  # so that it can grow
        given = list(_with_vendor_arithmetic(operator._opname, host).items())
        result = operator(*(value for _, value in given[: len(args)]), **dict(given[len(args) :]))
        for name in unsized:
            named[name].data = _to_device(host[name])
        originals = {id(a): b for a, b in zip(tree_leaves(host), tree_leaves(named))}
        return tree_map_only(
            torch.Tensor,
            lambda t: (
                originals[id(t)] if id(t) in originals else _to_device(t * 1.05 if is_faulty else t)
            ),
            result,
        )

    return run


def _copy(target, source, non_blocking=False):
    hosts = [tensor if tensor.is_cpu else _to_host(tensor) for tensor in (target, source)]
    if target.is_cpu != source.is_cpu and not non_blocking:
        npu.note_wait()
    if target.is_cpu and non_blocking:
        npu.download_later(target, hosts[1].clone())
    else:
        hosts[0].copy_(hosts[1])
    if source.is_cpu and not target.is_cpu:
        npu.note_copy(target)
    return target


def _resize(tensor, size, memory_format=None):
    tensor.data = torch.empty(size, dtype=tensor.dtype, device=tensor.device)
    return tensor


def _multiply_lists(tensors, others):
    """op-plugin takes 48 pairs of like layout in a launch. It has no form for a single tensor."""
    pairs = list(zip(tensors, others))
    is_batched = all((a.shape, a.stride()) == (b.shape, b.stride()) for a, b in pairs)
    for index, (tensor, other) in enumerate(pairs):
        if index % 48 == 0 or not is_batched:
            npu.note_kernel()
        _to_host(tensor).mul_(_to_host(other))


def _autocast(operator):
    def lower(tensor):
        return tensor.to(torch.get_autocast_dtype("npu")) if tensor.is_floating_point() else tensor

    def run(*args):
        with torch._C._ExcludeDispatchKeyGuard(
            torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
        ):
            return operator(*tree_map_only(torch.Tensor, lower, args))

    return run


def _register():
    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    kernels = {"copy_": _copy, "resize_": _resize, "_foreach_mul_.List": _multiply_lists}
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, name = full_name.partition("::")
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CPU")
        if space == "aten" and name not in kernels and (has_kernel or name in _ALSO):
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if operator.is_view or packet == "set_":
                kernels[name] = lambda *a, _op=operator, **k: _op.redispatch(_CPU_KEYS, *a, **k)
            else:
                kernels[name] = _kernel(operator)
    for name, kernel in kernels.items():
        aten.impl(name, kernel, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _LOW_PRECISION:
        aten.impl(name, _autocast(getattr(torch.ops.aten, name).default), "AutocastPrivateUse1")
    return aten, everything


_libraries = _register()
torch.Tensor.pin_memory = torch.Tensor.clone
torch.Tensor.record_stream = npu.note_record
