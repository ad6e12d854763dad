"""Compiles the C kernels, caches the shared library, and calls into it."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import logging
import math
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_double, c_long, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swin.utils import host

log = logging.getLogger(__name__)

_FOLDER = Path(__file__).parent
_FLAGS = ["-O2", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-fPIC"]


class _Unavailable(Exception):
    """The kernels cannot be built on this machine. The message says why."""


def _instruction_flags() -> list[str]:
    if platform.system() != "Linux":
        # Elsewhere the compiler's OpenMP runtime is not torch's, and two in a process can crash.
        raise _Unavailable("the kernels are for Linux")
    if not {"avx2", "fma"} <= host.cpu_features():
        raise _Unavailable("the kernels are for x86 CPUs with AVX2")
    avx512 = {"avx512f", "avx512dq", "avx512bw", "avx512vl"}
    sets = {"avx2", "fma"}
    if avx512 <= host.cpu_features():
        sets |= avx512 | (host.cpu_features() & {"avx512_bf16", "avx512_vnni"})
    flags = [f"-m{name.replace('_', '')}" for name in sorted(sets)]
    if "avx_vnni" in host.cpu_features():
        flags.append("-DCPU_HAS_AVX_VNNI")  # Compilers before GCC 11 would refuse -mavxvnni.
    return [*flags, "-mtune=haswell"]


def _compile(command: list[str]) -> bytes:
    """Build the shared library, and return its bytes followed by their SHA-256."""
    if not shutil.which(command[0]):
        raise _Unavailable(f"there is no C compiler `{command[0]}`; install gcc or set CC")
    log.info("Compiling the CPU kernels, which takes a few seconds the first time.")

    def run(*arguments: str) -> None:
        done = subprocess.run([*command, *arguments], capture_output=True, text=True)
        if done.returncode:
            errors = (line for line in done.stderr.splitlines() if "error" in line.lower())
            raise _Unavailable(f"`{command[0]}` could not build the kernels: {next(errors, '')}")

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(host.cores()) as pool:

        def compile_object(source: Path) -> str:
            target = f"{scratch}/{source.stem}.o"
            run("-c", str(source), "-o", target)
            return target

        largest_first = sorted(_FOLDER.glob("*.c"), key=os.path.getsize, reverse=True)
        built = Path(scratch, "kernels.so")
        run("-shared", *pool.map(compile_object, largest_first), "-lm", "-o", str(built))
        content = built.read_bytes()
    return content + hashlib.sha256(content).digest()


def _is_intact(path: Path) -> bool:
    """Return whether a cached library ends in its own SHA-256. A truncated one crashes on load."""
    content = path.read_bytes() if os.access(path, os.R_OK) else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def _store(content: bytes, target: Path) -> Path:
    """Write the compiled library `content` to `target` atomically, and return the file's path.

    If the cache folder is not writable, the file goes to a temporary folder instead.
    """
    temporary = target.with_suffix(f".{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(content)
        return temporary.replace(target)
    except OSError:  # With a read-only cache, each process compiles for itself.
        target = host.scratch_folder() / target.name
        target.write_bytes(content)
        return target


@functools.lru_cache(maxsize=None)
def _library() -> ctypes.CDLL | str:
    """Return the loaded kernels, or the reason why they are unavailable."""
    try:
        command = [*shlex.split(os.environ.get("CC") or "gcc"), *_FLAGS, *_instruction_flags()]
        digest = hashlib.sha256(repr((command, platform.libc_ver())).encode())
        for source in sorted(_FOLDER.glob("*.[ch]")):
            digest.update(source.read_bytes())
        target = host.cache_folder() / f"kernels-{digest.hexdigest()[:16]}.so"
        if not _is_intact(target):
            target = _store(_compile(command), target)
        return ctypes.CDLL(str(target))
    except (_Unavailable, OSError) as error:
        return str(error)


def why_unavailable() -> str | None:
    """Return why the C kernels cannot be used on this machine, or None if they can."""
    library = _library()
    return library if isinstance(library, str) else None


def takes(x: torch.Tensor) -> bool:
    """Return whether the C kernels are available and accept `x` as an input."""
    return x.is_cpu and x.dtype == torch.float32 and x.numel() > 0 and not why_unavailable()


def multiplies_in(autocast: torch.dtype | None) -> bool:
    """Return whether the C GEMM supports this autocast dtype. None means no autocast."""
    return autocast is None or (autocast == torch.bfloat16 and has_bf16_matmul())


def lanes() -> int:
    """Return how many floats fit one SIMD register: 8 with AVX2, and 16 with AVX-512."""
    return _library().lanes()  # type: ignore[union-attr]


def has_bf16_matmul() -> bool:
    """Return whether the C GEMM is used for bfloat16, which it is on AMD CPUs with AVX512-BF16.

    Intel CPUs are left to torch, whose matmuls can use AMX.
    """
    return {"sse4a", "avx512_bf16"} <= host.cpu_features()


def floats(layout: str, *sizes: int) -> int:
    """Return how many float32 elements to allocate for a buffer of the C kernels.

    `layout` is "packed" for a prepacked weight, or "stored" for one token's saved activations.
    `sizes` are the matmul's `Rounding`, and then the weight's shape or the activations' width.
    """
    function = getattr(_library(), f"{layout}_floats")
    function.restype = ctypes.c_long
    return function(*map(ctypes.c_long, sizes))


def empty(*shape: int) -> torch.Tensor:
    """Return an uninitialized float32 tensor that is aligned to a cache line.

    For the aligned allocation of `torch.empty`, glibc splits a small chunk off each side. Those
    chunks outlive the tensor and fragment the heap, which doubles the memory of activations.
    """
    count = math.prod(shape)
    memory = np.empty(count + 15, np.float32)
    start = -memory.ctypes.data // 4 % 16
    return torch.from_numpy(memory[start : start + count].reshape(shape))


def call(kernel: str, *arguments: torch.Tensor | ctypes.Structure | float | None) -> None:
    """Call a C kernel with torch's thread count, followed by `arguments`.

    A tensor or a struct is passed by address, an int as `long`, and a float as `double`.
    """
    converted: list[object] = []
    for value in (torch.get_num_threads(), *arguments):
        if isinstance(value, int):
            converted.append(ctypes.c_long(value))
        elif isinstance(value, float):
            converted.append(ctypes.c_double(value))
        elif isinstance(value, ctypes.Structure):
            converted.append(ctypes.byref(value))
        else:
            converted.append(ctypes.c_void_p(None if value is None else value.data_ptr()))
    if getattr(_library(), kernel)(*converted):
        raise MemoryError(f"the {kernel} kernel could not allocate its workspace")


def _fields(kind: type, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Struct(ctypes.Structure):
    """A ctypes struct with the layout of one in kernels.h or branch.c, which explain each field."""

    def __init__(self, **values: Any) -> None:
        self._held: list[Any] = []
        self.update(**values)

    def update(self, **values: Any) -> None:
        """Set fields by name. A tensor is stored as its address, and the struct keeps it alive."""
        self._held.append(values)
        for name, value in values.items():
            setattr(self, name, value.data_ptr() if isinstance(value, Tensor) else value)


class Operand(_Struct):
    """A GEMM operand is a strided matrix: A as [M, K], or B transposed, as [N, K]."""

    _fields_ = [("data", c_void_p), *_fields(c_long, "row_stride col_stride"), ("packed", c_void_p)]


class RowMap(_Struct):
    """A C struct that tells a kernel which samples to process, and the order of their tokens."""

    _fields_ = [*_fields(c_long, "tokens map_tokens"), *_fields(c_void_p, "samples order")]


class Attention(_Struct):
    """A C struct with the sizes, position bias and mask regions of a window attention."""

    _fields_ = [
        *_fields(c_long, "windows n heads dim"),
        ("scale", c_double),
        *_fields(c_void_p, "bias regions temperatures"),
    ]


class BranchStruct(_Struct):
    """A C struct with all arguments of the fused residual branch kernel, forward or backward."""

    _fields_ = [
        *_fields(c_long, "type parts slots window_slots rows run"),
        *_fields(c_long, "width hidden inner out_width samples kept norms_last"),
        *_fields(c_double, "eps scale"),
        ("row_map", RowMap),
        ("attention", ctypes.POINTER(Attention)),
        *_fields(c_void_p, "norm_weight norm_bias"),
        *_fields(Operand, "first second"),
        *_fields(c_void_p, "first_bias second_bias x stored y out"),
        *_fields(c_void_p, "grad_out grad_first grad_second sums grad_bias grad_temperatures"),
    ]
