"""Runs the real commands in other processes, which a test can signal."""

import contextlib
import gc
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

from swin.cli import run
from tests.support.commands import Result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def restore_sighup():
    """Let this process receive SIGHUP. Under nohup, children inherit that it is ignored."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def ended(process):
    """Wait for a Popen, and return its exit code, standard output and standard error."""
    out, err = process.communicate(timeout=240)
    return process.returncode, out, err


# Each process is forked from one that has made the slow imports, then runs the real entry point.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    [
        "tests.support",
        "swin.run.train",
        "torch._dynamo",
        "timm",
        "pytest",
        "torch.utils.tensorboard",
        "torch.distributed.pipelining",
        "torch.distributed.fsdp",
    ]
)


def _process(arguments, environment, logs, prepare, main):
    gc.freeze()  # or a collection would copy every page that the imports filled
    os.setsid()
    restore_sighup()
    os.environ.update(environment)
    for descriptor, path in enumerate(logs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    multiprocessing.set_start_method("fork", force=True)
    if prepare:
        prepare()
    sys.argv = ["swin", *arguments]
    main()


class Job:
    """The command, running in a process group of its own for each rank.

    Each rank first calls `prepare`. `main` is a function to run in the command's place.
    """

    def __init__(self, *arguments, ranks=1, environment=None, prepare=None, main=run):
        self._folder = tempfile.TemporaryDirectory()
        self._logs = [Path(self._folder.name, name) for name in ("out", "err")]
        for path in self._logs:
            path.touch()
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "WORLD_SIZE": str(ranks),
        }
        self.processes = []
        for rank in map(str, range(ranks)):
            own = {**shared, "RANK": rank, "LOCAL_RANK": rank, **(environment or {})}
            given = ([str(word) for word in arguments], own, self._logs, prepare, main)
            self.processes.append(_processes.Process(target=_process, args=given))
            self.processes[-1].start()

    @property
    def running(self):
        return any(process.is_alive() for process in self.processes)

    def signal(self, number, ranks=None):
        for rank in range(len(self.processes)) if ranks is None else ranks:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.processes[rank].pid, number)

    def wait(self):
        try:
            wait_until(lambda: not self.running, 240)
        except BaseException:
            self.signal(9)
            raise
        self.codes = [process.exitcode for process in self.processes]
        with self._folder:
            return Result(max(self.codes, key=abs), *(path.read_text() for path in self._logs))
