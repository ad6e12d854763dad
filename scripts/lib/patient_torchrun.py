"""torchrun, except that a stop waits for the ranks and is never restarted from.

torchrun kills its ranks 30 seconds after a signal. Only recent versions have a setting for that,
and they ignore it on a second signal, which a scheduler that signals every process does send.
"""

import contextlib
import functools
import os
import signal
import sys
import time
from pathlib import Path

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SubprocessContext

STOPS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
STOPPED = {128 + number for number in STOPS}
EXIT_SECONDS = 2


def handle_stops(handler):
    for number in STOPS:
        signal.signal(number, handler)


def let_ranks_exit():
    """Briefly: their work is done, and gloo can hang while it shuts down."""
    handle_stops(signal.SIG_IGN)
    deadline = time.monotonic() + EXIT_SECONDS
    with contextlib.suppress(ChildProcessError):  # none is left
        while time.monotonic() < deadline:
            os.waitpid(-1, os.WNOHANG)
            time.sleep(0.02)


def stop(pids, number, frame):
    """torchrun stands still while this runs. On its way out, it ends the ranks that are left."""
    handle_stops(signal.SIG_IGN)
    with contextlib.suppress(ProcessLookupError):  # a rank has ended already
        for pid in pids:
            os.kill(pid, number)
        os.wait()  # ranks leave together, so the first to end means saved or failed
    let_ranks_exit()
    sys.exit(128 + number)


def start(self, original=SubprocessContext.start):
    original(self)
    handle_stops(functools.partial(stop, list(self.pids().values())))


def close(self, *args, original=SubprocessContext.close, **kwargs):
    """The ranks also stop for a signal to another node, which torchrun would take for a failure."""
    reported = Path(os.environ["SWIN_EXIT_CODE_FILE"]).read_text().split()
    stopped = STOPPED.intersection(map(int, reported))
    if stopped and signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:  # else we have waited
        let_ranks_exit()
    original(self, *args, **kwargs)
    if stopped:
        sys.exit(max(stopped))
    # A handler in Python would not run while torchrun waits for other nodes in C++.
    handle_stops(signal.SIG_DFL)


if __name__ == "__main__":
    SubprocessContext.start, SubprocessContext.close = start, close
    run.main()
