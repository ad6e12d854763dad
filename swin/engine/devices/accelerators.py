"""NVIDIA GPUs and Ascend NPUs, and the prefetching that keeps them busy."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Collection, Generator, Iterable, Iterator

import torch
from torch import Tensor

from swin.data import workers
from swin.data.batch import Batch, Loaded
from swin.engine.devices.base import BFLOAT16, MIXED_HALF, TANH_GELU, Device, Precision
from swin.engine.parallel.ranks import Ranks
from swin.errors import DeviceMissing, InputError
from swin.utils import compat, host

_HALF_MATMULS = {"float32 multiplied in float16": 1e-2}


class Accelerator(Device):
    """The base class of a rank's GPU or NPU, which is driven by a module like `torch.cuda`."""

    _has_bfloat16: bool

    def __init__(self, module: Any, ranks: Ranks) -> None:
        if ranks.local_world_size > module.device_count():
            raise InputError(
                f"{ranks.local_world_size} ranks were started on this node, but it shows "
                f"{module.device_count()} {self.name} devices. Start one rank for each device."
            )
        module.set_device(ranks.local_rank)
        self.streams = module
        self.torch_device = torch.device(f"{self.name}:{ranks.local_rank}")
        self._chip = module.get_device_name(ranks.local_rank)

    @contextlib.contextmanager
    def configured(self, deterministic: bool = False) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self._apply_settings(stack)
            if deterministic:
                was_on = torch.are_deterministic_algorithms_enabled()
                only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
                stack.callback(torch.use_deterministic_algorithms, was_on, warn_only=only_warned)
                torch.use_deterministic_algorithms(True)
            yield

    def _apply_settings(self, stack: contextlib.ExitStack) -> None:
        """Apply the vendor's own process-wide settings, until the stack closes."""

    def describe(self) -> str:
        return f"{self.torch_device} ({'; '.join([self._chip, *self.approximations()])})"

    def memory(self) -> int | None:
        return self.streams.get_device_properties(self.torch_device).total_memory

    def default_precision(self, width: int) -> Precision:
        return BFLOAT16 if self._has_bfloat16 else MIXED_HALF

    def lacks(self, precision: Precision) -> str | None:
        if precision == BFLOAT16 and not self._has_bfloat16:
            return f"{self.torch_device} ({self._chip}) has no bfloat16"
        return None


class Cuda(Accelerator):
    """The NVIDIA GPU that belongs to this rank."""

    name = "cuda"
    collectives = "cpu:gloo,cuda:nccl"
    fused_adamw_can_skip = True

    def __init__(self, ranks: Ranks) -> None:
        if not torch.cuda.is_available():
            problem = "finds no GPU" if torch.version.cuda else "was built without CUDA"
            remedy = "Install NVIDIA's driver and a CUDA build of torch"
            raise DeviceMissing("cuda", f"torch {torch.__version__} {problem}", remedy)
        super().__init__(torch.cuda, ranks)
        major, minor = torch.cuda.get_device_capability(self.torch_device)
        self._has_bfloat16 = major >= 8
        self._check_build(major, minor)

    def _check_build(self, major: int, minor: int) -> None:
        """Raise DeviceMissing if torch has no kernels for compute capability `major.minor`."""
        listings = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
        built = [(kind, (int(first), int(second))) for kind, first, second in listings]
        # A binary runs on the later minors of its major. PTX, named `compute`, runs on all later.
        usable = [version for kind, version in built if version[0] == major or kind == "compute"]
        if not built or any(version <= (major, minor) for version in usable):  # ROCm names none
            return
        listed = ", ".join(
            "{}.{}".format(*version) for version in sorted({version for _, version in built})
        )
        build = "CUDA 13 (cu130) or later" if major >= 10 else "CUDA 12.6 (cu126)"
        raise DeviceMissing(
            "cuda",
            f"{self.describe()} has compute capability {major}.{minor}, and torch "
            f"{torch.__version__} has kernels for {listed} only",
            f"Install torch's build for {build}" if major >= 5 else "Use a newer GPU",
        )

    def _apply_settings(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(compat.without_tf32())
        # Torch may read this only at the process's first matmul, which a later run depends on.
        stack.enter_context(host.default_environment(CUBLAS_WORKSPACE_CONFIG=":4096:8"))

    def versions(self) -> dict[str, str]:
        return {"CUDA": str(torch.version.cuda)}


class Npu(Accelerator):
    """The Ascend NPU that belongs to this rank."""

    name = "npu"
    collectives = "cpu:gloo,npu:hccl"

    def __init__(self, ranks: Ranks) -> None:
        self._package = _import_torch_npu()
        self._npu = torch.npu  # type: ignore[attr-defined]
        if not self._npu.is_available():
            remedy = "Check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES (digits and commas only)"
            raise DeviceMissing("npu", "torch_npu finds no NPU", remedy)
        super().__init__(self._npu, ranks)
        # The 910B introduced bfloat16, fused AdamW and prebuilt kernels by default.
        self._has_bfloat16 = self._is_910b_or_later = bool(self._npu.is_bf16_supported())
        # Older releases have no such switch, and a user may prefer the vendor's own kernels.
        self._matches_torch = (
            hasattr(self._npu, "use_compatible_impl")
            and os.environ.get("TORCH_NPU_USE_COMPATIBLE_IMPL", "1") == "1"
        )
        self._factor_layouts: list[Any] = []

    def _apply_settings(self, stack: contextlib.ExitStack) -> None:
        """Turn off HF32 convolutions and the tanh GELU, so that `float` means float32."""
        stack.enter_context(host.setting(self._npu.conv, "allow_hf32", False))
        if self._matches_torch:
            stack.callback(self._npu.use_compatible_impl, self._npu.are_compatible_impl_enabled())
            self._npu.use_compatible_impl(True)

    def approximations(self) -> dict[str, float]:
        return {
            **({} if self._is_910b_or_later else _HALF_MATMULS),
            **({} if self._matches_torch else TANH_GELU),
        }

    def scaler(self, first_scale: float) -> Any:
        """Return torch_npu's GradScaler, as the Ascend 910A can overflow without giving inf."""
        return self._npu.amp.GradScaler(init_scale=first_scale)

    def adamw_options(self, scaled: bool) -> dict[str, bool]:
        """Return the keywords for fused AdamW, or {} on older NPUs or if the loss is `scaled`.

        The NPU's fused kernel ignores a gradient scaler.
        """
        return {"fused": True} if self._is_910b_or_later and not scaled else {}

    def multiply_all(self, tensors: list[Tensor], factor: Tensor) -> None:
        """Multiply the tensors in place by a scalar, which is expanded to each tensor's layout.

        torch_npu has a batched kernel for a list times a list, but none for a list times one
        tensor.
        """
        layouts = [(tensor.shape, tensor.stride()) for tensor in tensors]
        if layouts != self._factor_layouts:
            self._factors = factor.new_empty(max(tensor.numel() for tensor in tensors))
            self._factor_views = [self._factors.as_strided(*layout) for layout in layouts]
            self._factor_layouts = layouts
        self._factors.copy_(factor)
        torch._foreach_mul_(tensors, self._factor_views)

    def versions(self) -> dict[str, str]:
        cann = self._npu.utils.get_cann_version("CANN")
        return {"torch_npu": self._package.__version__, "CANN": cann or "unknown"}


def _import_torch_npu() -> Any:
    try:
        return importlib.import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            remedy = f"Install CANN and the torch-npu release for torch {torch.__version__}"
            raise DeviceMissing("npu", "torch-npu is not installed", remedy) from None
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        remedy = "Install CANN and source its set_env.sh"
        raise DeviceMissing("npu", f"torch-npu cannot start ({cause})", remedy) from None


def prefetched(
    items: Iterable[Loaded],
    move: Callable[[Batch], Batch],
    device: Device,
    cpus: Collection[int],
    in_background: bool,
) -> Generator[Loaded, None, None]:
    """Yield `items` with their batches on the device, copying one ahead on a side stream.

    `move` copies one batch. With `in_background`, a thread on the cores `cpus` loads the next item.
    Close this generator before `items`, as that thread may still be reading from them.
    """
    streams = device.streams
    side = streams.Stream()
    source = iter(items)
    closed = threading.Event()

    def start_thread() -> None:
        streams.set_device(device.torch_device.index)  # the current device is per thread
        if hasattr(os, "sched_setaffinity"):  # torch_npu pins the thread that started this one
            os.sched_setaffinity(0, cpus)
        workers.give_up_when(closed)

    def fetch() -> Loaded | None:
        item = next(source, None)
        with streams.stream(side):
            return item and item._replace(batch=move(item.batch))

    with ThreadPoolExecutor(1, "prefetch", start_thread) as thread:
        try:
            ready = fetch()  # not in the thread: workers die with the thread that forked them
            while ready is not None:
                main = streams.current_stream()
                main.wait_stream(side)
                for tensor in ready.batch.tensors():
                    if not tensor.is_cpu:
                        tensor.record_stream(main)  # or the side stream could reuse it too soon
                take_next = thread.submit(fetch).result if in_background else fetch
                yield ready
                ready = take_next()
        finally:
            closed.set()
