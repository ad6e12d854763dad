"""Every wait ends."""

import errno
import functools
import os
import resource
import signal
import socket
import time

import psutil
import pytest
import torch

from swin.data import workers
from swin.data.batch import Batch, Loaded
from swin.data.io.stores import Files
from swin.formats import files
from swin.run.loop import Signals
from swin.utils import host
from tests.support import Job, cli, wait_until
from tests.support.faults import is_alive


def get_stuck(where, after, marker):
    """Reads in the split `where` hang once the trainer has logged an update."""
    read = Files.read

    def stuck(self, row):
        if f"/{where}/" in self.location(row) and after.exists() and after.stat().st_size:
            marker.write_text(str(os.getpid()))
            time.sleep(1000)
        return read(self, row)

    Files.read = stuck


@pytest.mark.parametrize(
    "number, where, count",
    [(signal.SIGTERM, "train", 1), (signal.SIGHUP, "val", 1), (signal.SIGTERM, "train", 0)],
)
def test_a_signal_saves_however_stuck_the_loader_is(project, tmp_path, number, where, count):
    marker, metrics = tmp_path / "stuck", project.folder() / "metrics.jsonl"
    command = project.command(opts=["DATA.NUM_WORKERS", count, "SAVE_FREQ", 9, "TRAIN.EPOCHS", 9])
    job = Job(*command, prepare=functools.partial(get_stuck, where, metrics, marker))
    wait_until(lambda: marker.exists() and marker.read_text())
    reader = psutil.Process(int(marker.read_text()))
    wait_until(lambda: psutil.Process(job.processes[0].pid).status() == psutil.STATUS_SLEEPING)
    job.signal(number)
    result = job.wait()
    assert (result.code, result.err) == (128 + number, "") and number.name in result.out
    assert project.checkpoint()["step"] == project.metrics("train")[-1]["step"]
    assert not is_alive(reader)


def test_under_nohup_a_hangup_stays_ignored():
    before, signals = signal.signal(signal.SIGHUP, signal.SIG_IGN), Signals()
    try:
        with signals.listening():
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert not signals.stop


def limit_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))


def test_too_few_file_descriptors(project):
    job = Job(*project.command(opts=["DATA.NUM_WORKERS", 8]), prepare=limit_descriptors)
    job.wait().refused("ulimit -n", "DATA.NUM_WORKERS", code=1)


def test_too_few_processes(project, monkeypatch):
    def refuse():
        raise OSError(errno.EAGAIN, "Resource temporarily unavailable")

    monkeypatch.setattr(os, "fork", refuse)
    project.train(opts=["DATA.NUM_WORKERS", 1]).refused("ulimit -u", "DATA.NUM_WORKERS", code=1)


def numbered(job):
    batch = Batch.blank(4, (3, 224, 224))
    batch.images[:] = job
    return Loaded(batch, {job: "a note"})


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="it reads Linux's /proc")
def test_batches_come_in_order_outlive_their_slots_and_take_no_dev_shm():
    def in_dev_shm():
        with open("/proc/self/maps") as maps:
            return maps.read().count("/dev/shm")

    before, descriptors, found = in_dev_shm(), len(os.listdir("/proc/self/fd")), []
    for loaded in workers.in_order(numbered, range(20), 3, 4 * 3 * 224 * 224):
        found.append(loaded)
        assert in_dev_shm() <= before
    for job, loaded in enumerate(found):
        assert all(map(torch.equal, loaded.batch.tensors(), numbered(job).batch.tensors()))
        assert job in loaded.problems
    assert len(found) == 20 and len(os.listdir("/proc/self/fd")) <= descriptors


def test_a_bug_in_a_worker_comes_back_with_its_traceback():
    with pytest.raises(RuntimeError, match=r"(?s)worker failed.*ZeroDivisionError"):
        list(workers.in_order(lambda job: 1 / job, [0], 1, 1))


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has affinities")
@pytest.mark.parametrize("count, warns", [(2, False), (3, True)])
def test_far_more_processes_than_cores_get_a_warning(project, monkeypatch, count, warns):
    one = {min(host.cpus())}
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: one)
    err = project.train("--max-steps", 1, opts=["DATA.NUM_WORKERS", count]).ok().err
    assert ("share 1 core" in err and "--cpus-per-task" in err) == warns


def test_a_server_that_never_answers(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(files, "_SILENT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/best.pth"
        cli("eval", "--checkpoint", url).refused(url, "timed out")
    assert socket.getdefaulttimeout() is None
