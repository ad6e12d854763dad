import functools
import itertools
import os
import random
import shutil
import signal
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import V2, Job, assert_equal, slow, wait_until
from tests.support.configs import MUON_ON_THE_STEM
from tests.support.faults import cut_short, snapshot
from tests.support.layouts import start

EVERYTHING = ["TRAIN.EMA_DECAY", 0.9, "MODEL.DROP_RATE", 0.1, "TRAIN.EPOCHS", 3]
LONG = ["TRAIN.EPOCHS", 500]
KILLS = int(os.environ.get("SWIN_TEST_KILLS", 4))


@pytest.mark.parametrize(
    "opts",
    [
        [],
        slow(V2),
        slow(["TRAIN.OPTIMIZER.NAME", "muon", *MUON_ON_THE_STEM]),
        slow(["TRAIN.OPTIMIZER.NAME", "lamb"]),
        slow(["PRECISION", "half"]),
        slow(["TRAIN.CHUNK_SIZE", 5, "TRAIN.OPTIMIZER.NAME", "muon"]),
    ],
    ids=["adamw", "v2", "muon", "lamb", "scaler", "chunks"],
)
def test_stopping_anywhere_with_any_workers_changes_no_bit(project, opts):
    opts = [*EVERYTHING, *opts]
    project.train(opts=opts, tag="whole").ok()
    for stop, workers in [(3, 0), (4, 2), (9, 1), (12, 0)]:
        project.train("--max-steps", stop, opts=[*opts, "DATA.NUM_WORKERS", workers]).ok()
        assert project.checkpoint()["step"] == stop
    project.assert_same_run("default", "whole")


def die_in_a_save(number):
    """Make this process kill itself halfway through writing its checkpoint of that number."""
    save = torch.save
    saves = itertools.count(1)

    def dying(content, file, **options):
        save(content, file, **options)
        if getattr(file, "name", "").endswith(".partial") and next(saves) == number:
            file.truncate(file.tell() // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = dying


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["accumulation", "3 ranks", "2 stages", "2 shards"])
def test_sigkill_at_random_moments_and_during_saves(project, layout):
    opts = [*EVERYTHING[:-1], KILLS + 1, "TRAIN.SAVE_STEPS", 2]
    start(project, layout, opts=opts, tag="whole").wait().ok()
    rng = random.Random(0)
    folder = project.folder()
    cut_saves = 0
    for kill in range(KILLS):
        during_a_save = kill % 2 == 0
        if during_a_save:
            prepare = functools.partial(die_in_a_save, rng.randint(2, 4))
            job = start(project, layout, opts=opts, prepare=prepare)
        else:
            started = time.time()
            job = start(project, layout, opts=opts)
            wait_until(lambda: _logged_since(project, started) or not job.running)  # noqa: B023
            time.sleep(rng.uniform(0, 0.25))
            job.signal(signal.SIGKILL)
        result = job.wait()
        if result.code == 0:
            break
        assert result.code == -signal.SIGKILL, result.err
        if during_a_save:
            assert list(folder.glob(".*.partial"))
            cut_saves += 1
    assert cut_saves > 0
    start(project, layout, opts=opts).wait().ok()
    project.assert_same_run("default", "whole")
    assert not list(folder.rglob("*.partial"))
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 4 * KILLS + 5))


def _logged_since(project, moment):
    """Whether this attempt has reached its loop."""
    events = list((project.folder() / "tensorboard").glob("events.*"))
    try:
        return any(path.stat().st_mtime > moment for path in events)
    except FileNotFoundError:
        return False


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_whole_group_saves_and_exits(project, number):
    opts = [*LONG, "DATA.NUM_WORKERS", 2]
    job = Job(*project.command(opts=opts))
    wait_until(lambda: len(project.metrics("train")) >= 2)
    job.signal(number)
    result = job.wait()
    assert (result.code, result.err) == (128 + number, "") and "same command" in result.out
    step = project.checkpoint()["step"]
    assert step == project.metrics("train")[-1]["step"]
    for tag in ("default", "whole"):
        project.train("--max-steps", step + 5, opts=LONG, tag=tag).ok()
    project.assert_same_run("default", "whole")


def stop_in_evaluation():
    from swin.engine.eager import EagerBackend

    predict = EagerBackend._predict
    EagerBackend._predict = lambda *args: (os.kill(os.getpid(), signal.SIGTERM), predict(*args))[1]


def test_an_interrupted_evaluation_is_made_up_for(project, reference):
    assert Job(*project.command(), prepare=stop_in_evaluation).wait().code == 143
    assert project.checkpoint()["step"] == 4 and not project.metrics("val")
    project.train().ok()
    reference(tag="whole")
    project.assert_same_run("default", "whole")


def test_sigusr1_saves_and_goes_on_and_a_second_job_is_kept_out(project):
    opts = [*LONG, "SAVE_FREQ", 500, "DATA.NUM_WORKERS", 1]
    job = Job(*project.command(opts=opts))
    wait_until(lambda: project.metrics("train"))
    assert not (project.folder() / "last.pth").exists()
    job.signal(signal.SIGUSR1)
    wait_until((project.folder() / "last.pth").exists)
    step = project.checkpoint()["step"]
    project.train(opts=opts).refused("Another job", "--tag")
    wait_until(lambda: project.metrics("train")[-1]["step"] > step + 1)
    job.signal(signal.SIGKILL)
    job.wait()
    project.train("--max-steps", step + 1, opts=opts).ok()


def hang_in_a_step():
    from swin.engine.eager import EagerBackend

    def hang(*args):
        for _ in range(2):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.1)
        time.sleep(1000)

    EagerBackend.step = hang


def test_a_second_ctrl_c_stops_at_once(project):
    result = Job(*project.command(), prepare=hang_in_a_step).wait()
    assert (result.code, result.err) == (130, "Interrupted.\n")


def test_saving_by_minutes_keeps_a_set_number(project):
    project.train(
        "--max-steps", 7, opts=["TRAIN.SAVE_MINUTES", 1e-9, "TRAIN.KEEP_CHECKPOINTS", 3]
    ).ok()
    earlier = sorted((project.folder() / "checkpoints").iterdir())
    assert [torch.load(path, weights_only=True)["step"] for path in earlier] == [4, 5, 6]


def test_a_finished_run_is_left_alone(project):
    project.train().ok()
    before = snapshot(project.folder())
    assert "already finished" in project.train().ok().out
    assert snapshot(project.folder()) == before


def flip_a_weight_bit(path):
    content = bytearray(path.read_bytes())
    tensor = torch.load(path, weights_only=True)["model"]["head.weight"]
    content[content.index(tensor.numpy().tobytes()) + 40] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage", [flip_a_weight_bit, cut_short, lambda path: path.write_bytes(b"")]
)
def test_a_damaged_checkpoint_is_kept_and_the_one_before_is_used(project, reference, damage):
    reference(tag="whole")
    project.train("--max-steps", 6).ok()
    damage(project.folder() / "last.pth")
    damaged = (project.folder() / "last.pth").read_bytes()
    result = project.train().ok()
    assert "last.pth is damaged" in result.err and "after step 4" in result.out
    assert (project.folder() / "last.pth.damaged-1").read_bytes() == damaged
    project.assert_same_run("default", "whole")


def test_with_no_sound_checkpoint_it_stops_unless_resume_names_one(project):
    project.train("--max-steps", 5, tag="other").ok()
    project.train("--max-steps", 6).ok()
    for path in project.folder().rglob("*.pth"):
        cut_short(path)
    before = snapshot(project.folder())
    project.train().refused("No checkpoint", "--resume")
    assert snapshot(project.folder()) == before
    assert (
        "after step 5" in project.train("--resume", project.folder("other") / "last.pth").ok().out
    )
    assert (project.folder() / "replaced-1" / "last.pth").stat().st_size == 5000


def test_resume_wins_over_the_folders_own_run_and_loses_nothing(project):
    project.train().ok()
    final = project.checkpoint()
    (earlier,) = (project.folder() / "checkpoints").iterdir()
    assert "after step 4" in project.train("--resume", earlier, "--max-steps", 5).ok().out
    assert project.checkpoint()["step"] == 5 and project.checkpoint(name="best.pth")["step"] == 4
    assert_equal(project.checkpoint(name="replaced-1/last.pth")["model"], final["model"])


@pytest.mark.parametrize(
    "opts, words",
    [
        (["MODEL.SWIN.EMBED_DIM", 16], ["EMBED_DIM was 8 and is now 16", "--pretrained"]),
        (["SEED", 1], ["SEED was 0 and is now 1", "--resume"]),
        (["DATA.BATCH_SIZE", 8], ["global batch was 12", "--batch-size 6 --accumulation-steps 2"]),
        (["TRAIN.EPOCHS", 3], ["TRAIN.EPOCHS", "--resume", "--tag"]),
        (["AUG.MIXUP", 0.1], ["AUG.MIXUP"]),
        (["TRAIN.OPTIMIZER.NAME", "sgd"], ["OPTIMIZER.NAME"]),
        (["TRAIN.AUTO_RESUME", False], ["AUTO_RESUME"]),
    ],
)
def test_a_changed_run_is_refused(project, opts, words):
    project.train("--max-steps", 1).ok()
    before = snapshot(project.folder())
    project.train(opts=opts).refused(*words)
    assert snapshot(project.folder()) == before


def test_moved_data_is_the_same_and_changed_data_is_not(project, tmp_path):
    project.train("--max-steps", 1).ok()
    project.data = shutil.copytree(project.data, tmp_path / "moved")
    project.train("--max-steps", 2).ok()
    min(project.data.glob("train/red/*")).rename(project.data / "train/blue/was-red.png")
    project.train().refused("training data")


def test_resume_with_more_epochs_follows_the_new_schedule(project):
    project.train().ok()
    project.train(opts=["TRAIN.EPOCHS", 3], tag="long").ok()
    project.train("--resume", project.folder() / "last.pth", opts=["TRAIN.EPOCHS", 3]).ok()
    rates = [
        [record["lr"] for record in project.metrics("train", tag)] for tag in ("default", "long")
    ]
    assert rates[0][8:] == rates[1][8:] and rates[0][7] < rates[1][7] and len(rates[0]) == 12
