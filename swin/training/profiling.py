"""Record the trace of a few steps that `--profile` asks for."""

from __future__ import annotations

import contextlib
import logging
import warnings
from pathlib import Path
from typing import Any, Callable, Iterator

import torch

log = logging.getLogger(__name__)

_WARM_UP_CALLS = 2
_TRACED_CALLS = 3


@contextlib.contextmanager
def profiling(trace: Path | None, calls: int) -> Iterator[Callable[[], None]]:
    """Profile the block into `trace`, if given. Call the yielded function after each step.

    `calls` is the number of steps to come, so that a short run still gets a trace.
    """
    if trace is None:
        yield lambda: None
        return

    def write(profiler: Any) -> None:
        profiler.export_chrome_trace(str(trace))
        log.info(f"Wrote a profiler trace to {trace}. Open it in Perfetto or chrome://tracing.")

    warmup = max(0, min(_WARM_UP_CALLS, calls - 1))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(warmup|clears events)")
        schedule = torch.profiler.schedule(wait=0, warmup=warmup, active=_TRACED_CALLS, repeat=1)
        with torch.profiler.profile(
            schedule=schedule, on_trace_ready=write, record_shapes=True
        ) as run:
            yield run.step
