"""What this computer offers: cores, instruction sets, a cache folder and an allocator."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import signal
from pathlib import Path

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4  # from glibc's malloc.h
_PR_SET_PDEATHSIG = 1  # from linux/prctl.h


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.lru_cache(maxsize=None)
def cpu_features() -> frozenset[str]:
    """Linux's names for the instruction sets; empty elsewhere."""
    try:
        with open("/proc/cpuinfo") as lines:
            line = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    except OSError:
        return frozenset()
    features = line.partition(":")[2].split()
    if os.environ.get("ATEN_CPU_CAPABILITY") == "avx2":  # torch's own way to do without the rest
        features = [name for name in features if not name.startswith(("avx512", "amx"))]
    return frozenset(features)


def has_native_bfloat16() -> bool:
    return bool({"avx512_bf16", "amx_bf16"} & cpu_features())


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "swin"


def keep_freed_memory() -> None:
    """Stops glibc from unmapping large tensors, which the next step would fault back in."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MXFAST, 0)  # small free blocks would keep the large ones from joining


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def die_with_parent() -> None:
    """So that a killed job leaves no process behind to hold a device or the run folder."""
    if platform.system() == "Linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
