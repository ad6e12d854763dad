"""What this computer offers: cores, instruction sets, a cache, and process-wide settings."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import platform
import shutil
import signal
import tempfile
from pathlib import Path
from typing import Any, Iterator

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = 1, -1, -3, -4  # glibc's malloc.h
# Small free blocks would keep the large ones from joining.
_KEEPING = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1, _M_MXFAST: 0}
# glibc cannot be asked for its settings. Its own thresholds rise to these once tensors are freed.
_USUAL = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26, _M_MXFAST: 128}
_PR_SET_PDEATHSIG = 1  # from linux/prctl.h


def cpus() -> frozenset[int]:
    """Those that this thread may use."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def cores() -> int:
    return len(cpus())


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
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return scratch_folder() if cache.startswith("~") else Path(cache, "swin")  # "~": no home


@functools.lru_cache(maxsize=None)
def scratch_folder() -> Path:
    """Private to this process, and gone with it."""
    folder = tempfile.mkdtemp(prefix="swin-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@contextlib.contextmanager
def setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def default_environment(**values: str) -> Iterator[None]:
    """Sets the variables that the user has not."""
    added = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Stops glibc from unmapping large tensors, which the next step would fault back in."""
    _tune_malloc(_KEEPING)
    try:
        yield
    finally:
        _tune_malloc(_USUAL)


def _tune_malloc(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option in options.items():
            ctypes.CDLL(None).mallopt(*option)


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def die_with_parent() -> None:
    """So that a killed job leaves no process behind to hold a device or the run folder."""
    if platform.system() == "Linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
