"""Compiles the kernels once per machine, and calls them."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import math
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

from swin.utils import host

_FOLDER = Path(__file__).parent
_FLAGS = ["-O2", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-fPIC"]


class _Unavailable(Exception):
    pass


def _instruction_flags() -> list[str]:
    if platform.system() != "Linux":
        # Elsewhere the compiler's OpenMP runtime is not torch's, and two in a process can crash.
        raise _Unavailable("the kernels are for Linux")
    if not {"avx2", "fma"} <= host.cpu_features():
        raise _Unavailable("the kernels are for x86 CPUs with AVX2")
    wide = {"avx512f", "avx512dq", "avx512bw", "avx512vl"}
    sets = {"avx2", "fma"}
    if wide <= host.cpu_features():
        sets |= wide | (host.cpu_features() & {"avx512_bf16", "avx512_vnni"})
    return [*(f"-m{name.replace('_', '')}" for name in sorted(sets)), "-mtune=haswell"]


def _compile(command: list[str]) -> bytes:
    """The library, followed by its hash, which the loader ignores."""
    if not shutil.which(command[0]):
        raise _Unavailable(f"there is no C compiler `{command[0]}`; install gcc or set CC")
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, "kernels.so")
        sources = sorted(map(str, _FOLDER.glob("*.c")))
        done = subprocess.run(
            [*command, "-shared", *sources, "-lm", "-o", str(built)], capture_output=True, text=True
        )
        if done.returncode:
            errors = (line for line in done.stderr.splitlines() if "error" in line)
            raise _Unavailable(f"`{command[0]}` could not build the kernels: {next(errors, '')}")
        content = built.read_bytes()
    return content + hashlib.sha256(content).digest()


def _is_whole(path: Path) -> bool:
    """Loading a library that is cut short kills the process."""
    content = path.read_bytes() if os.access(path, os.R_OK) else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def _store(content: bytes, target: Path) -> Path:
    """Ranks may compile at once, so each writes apart and renames."""
    own = target.with_suffix(f".{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        own.write_bytes(content)
        return own.replace(target)
    except OSError:  # a read-only home: each process then compiles for itself
        target = host.scratch_folder() / target.name
        target.write_bytes(content)
        return target


@functools.lru_cache(maxsize=None)
def _library() -> ctypes.CDLL | str:
    """The loaded kernels, or the reason why there are none."""
    try:
        command = [*shlex.split(os.environ.get("CC") or "gcc"), *_FLAGS, *_instruction_flags()]
        digest = hashlib.sha256(repr((command, platform.libc_ver())).encode())
        for source in sorted(_FOLDER.glob("*.[ch]")):
            digest.update(source.read_bytes())
        target = host.cache_folder() / f"kernels-{digest.hexdigest()[:16]}.so"
        if not _is_whole(target):
            target = _store(_compile(command), target)
        return ctypes.CDLL(str(target))
    except (_Unavailable, OSError) as error:
        return str(error)


def why_unavailable() -> str | None:
    library = _library()
    return library if isinstance(library, str) else None


def is_available() -> bool:
    return why_unavailable() is None


def takes(x: torch.Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and x.numel() > 0 and is_available()


def multiplies_in(autocast: torch.dtype | None) -> bool:
    return autocast is None or (autocast == torch.bfloat16 and has_bf16_matmul())


def lanes() -> int:
    """Floats in one of the kernels' vectors."""
    return _library().lanes()  # type: ignore[union-attr]


def has_bf16_matmul() -> bool:
    """On AMD's CPUs. Intel's have AMX, which only torch's products use."""
    return {"sse4a", "avx512_bf16"} <= host.cpu_features()


def floats(layout: str, *sizes: int) -> int:
    """The size of `packed` or `stored` values."""
    function = getattr(_library(), f"{layout}_floats")
    function.restype = ctypes.c_long
    return function(*map(ctypes.c_long, sizes))


def empty(*shape: int) -> torch.Tensor:
    """Floats on a cache line's boundary. For torch's own, glibc splits a sliver off each side.
    Those outlive the tensor and keep freed blocks apart, which doubles what activations take."""
    count = math.prod(shape)
    memory = np.empty(count + 15, np.float32)
    start = -memory.ctypes.data // 4 % 16
    return torch.from_numpy(memory[start : start + count].reshape(shape))


def call(kernel: str, *arguments: torch.Tensor | ctypes.Structure | float | None) -> None:
    """A tensor or a struct is passed as its address, an int as `long`, a float as `double`."""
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
