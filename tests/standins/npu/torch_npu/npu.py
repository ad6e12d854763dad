"""`torch.npu`, as far as we use it."""

import contextlib
import os
import threading
import types

import torch

_CHIP = os.environ.get("SIMULATED_CHIP", "910B")
_owed = {}  # address of a tensor copied on a side stream -> what is still to be done for it


class Stream:
    def __init__(self, device=None, priority=0, **kwargs):
        pass

    def wait_stream(self, stream):
        for owed in list(_owed.values()):
            owed.discard("wait_stream")


_default_stream = Stream()


class _Thread(threading.local):
    """Each thread has its own current device and stream."""

    device, stream = None, _default_stream


_thread = _Thread()


def current_stream(device=None):
    return _thread.stream


@contextlib.contextmanager
def stream(stream):
    before, _thread.stream = _thread.stream, stream
    yield
    _thread.stream = before


# On the default stream: the kernels launched, and the times that the host waited for all of them.
counts = types.SimpleNamespace(kernels=0, waits=0)
_downloads = []  # copies to the host that nobody has waited for


def note_kernel():
    counts.kernels += _thread.stream is _default_stream


def note_wait():
    counts.waits += _thread.stream is _default_stream


def download_later(target, values):
    """Until an event says otherwise, the host's memory holds nothing of use."""
    _downloads.append((target.fill_(torch.nan), values))


class Event:
    def record(self, stream=None):
        self._kernels, self._downloads = counts.kernels, _downloads.copy()
        _downloads.clear()

    def synchronize(self):
        if self._kernels == counts.kernels:  # nothing is queued behind it, so the device idles
            note_wait()
        for target, values in self._downloads:
            target.copy_(values)


def note_copy(tensor):
    assert _thread.device is not None, "call set_device first"
    if _thread.stream is not _default_stream:
        _owed[tensor.data_ptr()] = {"wait_stream", "record_stream"}


def note_record(tensor, stream):
    _owed.get(tensor.data_ptr(), set()).discard("record_stream")


def check_arrived(tensor):
    if _thread.stream is _default_stream and _owed.get(tensor.data_ptr()):
        raise RuntimeError(f"A prefetched tensor was used without {_owed[tensor.data_ptr()]}")


class GradScaler:
    """Like the vendor's, it has a `dynamic` key and cannot drive a fused optimizer."""

    def __init__(self, init_scale=2.0**16):
        self._scale, self._overflowed = init_scale, False

    def scale(self, outputs):
        return outputs * self._scale

    def get_scale(self):
        return self._scale

    def step(self, optimizer):
        if optimizer.defaults.get("fused"):
            raise TypeError("step() got an unexpected keyword argument 'grad_scaler'")
        grads = [
            p.grad.div_(self._scale) for group in optimizer.param_groups for p in group["params"]
        ]
        self._overflowed = not all(grad.isfinite().all() for grad in grads)
        if not self._overflowed:
            optimizer.step()

    def update(self):
        self._scale /= 2 if self._overflowed else 1

    def state_dict(self):
        return {"scale": self._scale, "dynamic": True}

    def load_state_dict(self, state_dict):
        self._scale, _ = state_dict["scale"], state_dict["dynamic"]


conv = types.SimpleNamespace(allow_hf32=True)
_options = {"compatible": os.environ.get("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1"}


def use_compatible_impl(is_enable):
    _options["compatible"] = is_enable


def are_compatible_impl_enabled():
    return _options["compatible"]


amp = types.SimpleNamespace(GradScaler=GradScaler)
utils = types.SimpleNamespace(get_cann_version=lambda module="CANN": "")


def set_device(device):
    _thread.device = device


def get_device_name(device_name=None):
    return f"Ascend{_CHIP}"


def is_bf16_supported(including_emulation=False):
    return _CHIP != "910A"


def get_amp_supported_dtype():
    return [torch.float16, *[torch.bfloat16] * is_bf16_supported()]


def device_count():
    return 1


def current_device():
    return 0


def is_available():
    return True


is_initialized = is_available


def _is_in_bad_fork():
    return False


def manual_seed_all(seed):
    pass
