"""Keeping a GPU or NPU fed: batches come from a thread, and outcomes are read a step late."""

import functools
import json
import multiprocessing
import os
import signal
import threading
import time

import pytest
import torch

from swin.data.loader import TrainingLoader
from swin.engine.devices.accelerators import Npu
from swin.engine.parallel.ranks import Ranks
from swin.engine.parallel.strategy import Strategy
from swin.formats.checkpoint import first_non_finite
from swin.run.loop import Trainer
from tests.support import SGD, Job, assert_equal, distance, wait_until
from tests.support.layouts import start
from tests.support.npu import install, on_npu
from tests.support.queued import SMALL, queue_on_the_cpu, spoil, warnings

NPU = ["MODEL.DEVICE", "npu", "DATA.NUM_WORKERS", 1]


def watch():
    """Prints each turn of the loop's waits. A batch can only be pinned inside the step before."""
    install()
    from torch_npu import npu

    on_main, steps, turns = [], [], []
    pin, accumulate, sync = torch.Tensor.pin_memory, Strategy.accumulate, Trainer._sync_flags

    def pinning(tensor):
        if tensor.shape[1:] == (3, 16, 16) and tensor.any():  # images, and not the blank ones
            wait_until(lambda: len(steps) == len(on_main), 30)
            on_main.append(threading.current_thread() is threading.main_thread())
        return pin(tensor)

    def stepping(self, batch):
        steps.append(None)
        wait_until(lambda: len(on_main) == min(8, len(steps) + 1), 30)
        return accumulate(self, batch)

    def turning(self, problems):
        turns.append(npu.counts.waits)
        waits = [after - before for before, after in zip(turns, turns[1:])]
        print("seen", json.dumps({"waits": waits, "on_main": on_main}))
        return sync(self, problems)

    torch.Tensor.pin_memory = pinning
    Strategy.accumulate, Trainer._sync_flags = stepping, turning


def test_an_ordinary_update_never_waits_and_the_next_batch_comes_meanwhile(project):
    command = project.command("--max-steps", 8, opts=[*SMALL, *NPU])
    seen = json.loads(on_npu(*command, prepare=watch).ok().out.split("seen ")[-1].splitlines()[0])
    # The first update's images go to TensorBoard, and the sixth is logged.
    assert seen["waits"][1:] == [0, 0, 0, 0, 1, 0, 0]
    assert seen["on_main"] == [True] + [False] * 7


def count_clipping_kernels():
    install()
    from torch_npu import npu

    device = Npu(Ranks())
    values = [torch.randn(n % 7 + 1, 3).t() for n in range(96)]
    grads = [value.to(device.torch_device) for value in values]
    launches = []
    for multiply in (torch._foreach_mul_, device.multiply_all, device.multiply_all):
        factor = torch.tensor(len(launches) + 2.0).to(device.torch_device)
        before = npu.counts.kernels
        multiply(grads, factor)
        launches.append(npu.counts.kernels - before)
    assert all(torch.equal(grad.cpu(), value * 2 * 3 * 4) for grad, value in zip(grads, values))
    print(json.dumps(launches))


def test_the_npu_clips_in_a_few_launches():
    by_one_tensor, _, ours = Job(main=count_clipping_kernels).wait().json()
    assert by_one_tensor >= 96 and ours <= 3


def spoil_on_npu(updates):
    install()
    spoil(updates)


def assert_same_outcome(project, one, other):
    project.assert_close_runs(one, other)
    a, b = project.checkpoint(one), project.checkpoint(other)
    assert a["progress"] == pytest.approx(b["progress"], rel=1e-5)
    assert a["backend"]["updates"] == b["backend"]["updates"]
    assert distance(a["backend"]["weights"], b["backend"]["weights"]) < 1e-5
    saved = [torch.load(path, weights_only=True) for path in project.folder(one).rglob("*.pth")]
    assert saved and not any(map(first_non_finite, saved))


@pytest.mark.slow
def test_skipping_stopping_and_resuming_on_the_npu_are_as_on_the_cpu(project, monkeypatch):
    bad = {1, 4, 8, 10, 11}  # the first; one before another; the last of a call; a streak
    opts = [*SMALL, "TRAIN.MAX_SKIPPED_STEPS", 2, "TRAIN.SAVE_STEPS", 5]
    spoil(bad, monkeypatch.setattr)
    for steps, code, saved in [(8, 0, 8), (12, 1, 8)]:
        expected = project.train("--max-steps", steps, opts=opts, tag="cpu")
        command = project.command("--max-steps", steps, opts=[*opts, *NPU])
        found = on_npu(*command, prepare=functools.partial(spoil_on_npu, bad))
        assert found.code == expected.code == code, found.err
        assert warnings(found) == warnings(expected) != []
        assert project.checkpoint()["step"] == saved
        assert_same_outcome(project, "default", "cpu")
    assert "diverged at update 11" in found.err


@pytest.mark.parametrize(
    "name, can_skip",
    [("adamw", True), ("adamw", False), ("sgd", True), ("lamb", True), ("muon", True)],
)
@pytest.mark.slow
def test_every_optimizer_takes_an_update_back(project, monkeypatch, name, can_skip):
    opts = [*SMALL, "TRAIN.OPTIMIZER.NAME", name, "MODEL.DROP_RATE", 0.1]
    bad = {1, 3, 4, 8}
    spoil(bad, monkeypatch.setattr)
    expected = project.train("--max-steps", 10, opts=opts, tag="waiting").ok()
    queue_on_the_cpu(can_skip, patch=monkeypatch.setattr)
    found = project.train("--max-steps", 10, opts=opts).ok()
    assert warnings(found) == warnings(expected) and len(warnings(found)) >= len(bad)
    assert_same_outcome(project, "default", "waiting")

    # When the outcomes are read, and where a run was cut, changes no bit.
    for steps in (3, 10):
        project.train("--max-steps", steps, opts=[*opts, "TRAIN.SAVE_STEPS", 1], tag="resumed").ok()
    for part in ("model", "backend", "progress"):
        assert_equal(project.checkpoint("resumed")[part], project.checkpoint()[part])


@pytest.mark.slow
def test_ranks_agree_on_a_queued_update(project, monkeypatch):
    opts = [*SGD, "PRINT_FREQ", 3, "TRAIN.EMA_DECAY", 0.9]
    spoil({1}, monkeypatch.setattr)
    project.train("--max-steps", 3, opts=opts, tag="one").ok()
    prepare = functools.partial(queue_on_the_cpu, bad={1})
    start(
        project, "2 stages x 2 replicas", "--max-steps", 3, opts=opts, prepare=prepare
    ).wait().ok()
    assert_same_outcome(project, "default", "one")


def test_a_stop_ends_the_thread_and_a_stuck_worker(project, monkeypatch):
    queue_on_the_cpu(patch=monkeypatch.setattr)
    load, step = TrainingLoader._load, Trainer._step

    def stuck(self, job):
        return load(self, job) if job[0] < 2 else time.sleep(600)

    def stopped(self, *arguments):
        step(self, *arguments)
        if self.progress.step == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(TrainingLoader, "_load", stuck)
    monkeypatch.setattr(Trainer, "_step", stopped)
    children = set(multiprocessing.active_children())
    assert project.train(opts=[*SMALL, "DATA.NUM_WORKERS", 1]).code == 128 + signal.SIGTERM
    assert project.checkpoint()["step"] == 2
    assert set(multiprocessing.active_children()) <= children
    assert not any(thread.name.startswith("prefetch") for thread in threading.enumerate())
