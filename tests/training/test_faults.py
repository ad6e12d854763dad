import gc
import os
import resource
import shutil
import signal
import types

import psutil
import pytest
import torch

from swin.engine.eager import EagerBackend
from swin.formats.checkpoint import first_non_finite
from tests.support import Job, assert_equal, wait_until, write_classes
from tests.support.faults import is_alive
from tests.support.layouts import start


def spoil(updates, patch=setattr):
    """Makes one MLP give NaN during the given updates."""
    step, count = EagerBackend.step, [0]

    def spoiled(self, batch, lr):
        if not count[0]:
            self.model.layers[2].blocks[0].mlp.register_forward_hook(
                lambda module, _, out: (
                    out * torch.nan if count[0] in updates and module.training else out
                )
            )
        count[0] += 1
        return step(self, batch, lr)

    patch(EagerBackend, "step", spoiled)


def test_a_lone_bad_update_is_skipped_and_counted(project, monkeypatch):
    spoil({}, monkeypatch.setattr)  # a hooked block is not fused, and so rounds differently
    project.train("--max-steps", 2, tag="before").ok()
    monkeypatch.undo()
    spoil({3}, monkeypatch.setattr)
    assert "update 3 is not finite" in project.train("--max-steps", 3).ok().err
    assert_equal(project.checkpoint()["model"], project.checkpoint("before")["model"])
    monkeypatch.undo()
    assert "1 updates were skipped" in project.train().ok().out
    assert [record["loss"] is None for record in project.metrics("train")[1:4]] == [
        False,
        True,
        False,
    ]


def spoil_from_the_third():
    spoil(range(3, 100))


@pytest.mark.parametrize("layout", ["accumulation", "2 stages"])
@pytest.mark.slow
def test_a_streak_ends_the_run_and_names_the_unit(project, layout):
    result = start(
        project, layout, opts=["TRAIN.SAVE_STEPS", 1], prepare=spoil_from_the_third
    ).wait()
    assert result.code == 1 and "Traceback" not in result.err
    assert (
        "update 7" in result.err
        and "layers.2.blocks.0.mlp" in result.err
        and "BASE_LR" in result.err
    )
    assert project.checkpoint()["step"] == 2


def test_a_real_divergence_leaves_only_finite_checkpoints(project):
    project.train(opts=["TRAIN.BASE_LR", 1e30, "TRAIN.SAVE_STEPS", 1]).refused("diverged", code=1)
    saved = [torch.load(path, weights_only=True) for path in project.folder().rglob("*.pth")]
    assert saved and not any(map(first_non_finite, saved))


def assert_intact(project, step):
    assert project.checkpoint()["step"] == step
    assert not list(project.folder().rglob("*.partial"))


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))


@pytest.mark.slow
def test_a_full_disk(project):
    project.train("--max-steps", 2).ok()
    Job(*project.command(), prepare=limit_file_size).wait().refused(
        "best.pth", "Free some space", code=1
    )
    assert_intact(project, 2)
    project.train().ok()


def test_too_little_space_is_found_before_training(project, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=10**6))
    project.train().refused("1 MB free", "KEEP_CHECKPOINTS", code=1)
    assert not project.output.exists()


def test_an_unwritable_folder(project):
    project.output.write_text("a file")
    project.train().refused(project.output, "cannot be written")


def test_a_dead_loader_worker(project):
    job = Job(*project.command(opts=["TRAIN.EPOCHS", 500, "DATA.NUM_WORKERS", 2]))
    wait_until((project.folder() / "last.pth").exists)
    workers = sorted(psutil.Process(job.processes[0].pid).children(), key=lambda worker: worker.pid)
    workers[0].kill()
    job.wait().refused("loader worker died", "DATA.NUM_WORKERS", code=1)
    assert not psutil.wait_procs(workers, 10)[1]
    assert_intact(project, project.checkpoint()["step"])


def test_workers_die_with_a_killed_trainer(project):
    job = Job(*project.command(opts=["TRAIN.EPOCHS", 500, "DATA.NUM_WORKERS", 2]))
    wait_until(lambda: project.metrics("train"))
    workers = psutil.Process(job.processes[0].pid).children()
    os.kill(job.processes[0].pid, signal.SIGKILL)
    job.wait()
    assert len(workers) >= 2
    wait_until(lambda: not any(map(is_alive, workers)), 20)


def test_running_out_of_memory(project, monkeypatch):
    project.train("--max-steps", 2).ok()
    monkeypatch.setattr(EagerBackend, "_backward", lambda *args: torch.empty(2**50))
    project.train().refused("Out of memory", "--batch-size", code=1)
    assert_intact(project, 2)


def report_resources():
    step, count = EagerBackend.step, [0]

    def counted(*args):
        count[0] += 1
        if count[0] in (40, 200):
            gc.collect()
            me = psutil.Process()
            print("uses", me.memory_info().rss, me.num_fds(), len(me.children()), me.num_threads())
        return step(*args)

    EagerBackend.step = counted


@pytest.mark.slow
def test_memory_files_and_processes_stay_flat_over_200_epochs(project, tmp_path):
    project.data = write_classes(tmp_path / "few", 6)
    opts = ["TRAIN.EPOCHS", 200, "DATA.BATCH_SIZE", 3, "DATA.NUM_WORKERS", 1]
    opts += ["MODEL.SWIN.DEPTHS", 1, "MODEL.SWIN.NUM_HEADS", 1]
    out = Job(*project.command(opts=opts), prepare=report_resources).wait().ok().out
    early, late = (
        list(map(int, line.split()[1:])) for line in out.splitlines() if line.startswith("uses")
    )
    print(early, late)
    assert late[0] - early[0] < 10e6 and late[1] <= early[1] + 4 and late[2] <= early[2]
    assert late[3] <= early[3] + 1
