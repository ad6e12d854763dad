"""A run owns its folder, and loses neither its best weights nor a user's edits."""

import shutil

import pytest
import torch

import swin
from swin.errors import RunError
from swin.formats import checkpoint
from swin.run.folder import RunFolder
from tests.support import Project, assert_equal, cli, wait_until
from tests.support.faults import cut_short, snapshot


@pytest.fixture(scope="module")
def one_epoch(tiny, images, tmp_path_factory):
    """Stopped at step 5 of 8, one after its first evaluation."""
    done = Project(tiny, images, tmp_path_factory.mktemp("one_epoch"))
    done.train("--max-steps", 5).ok()
    return done


@pytest.fixture
def begun(project, one_epoch):
    shutil.copytree(one_epoch.output, project.output)
    return project


def test_a_config_edited_in_the_run_folder_is_kept(begun):
    path = begun.folder() / "config.yaml"
    edited = "# mine\n" + path.read_text().replace("PRINT_FREQ: 1", "PRINT_FREQ: 2")
    path.write_text(edited)
    out = cli("train", "--cfg", path, "--output", begun.output, "--max-steps", 6).ok().out
    cli("train", "--cfg", path, "--max-steps", 7).ok()
    (kept,) = begun.folder().glob("config.*.yaml")
    assert kept.read_text() == edited and kept.name in out


def test_best_holds_the_weights_alone_and_resumes_with_its_state(begun, tmp_path):
    best, whole = (begun.checkpoint(name=name) for name in ("best.pth", "best.pth.state"))
    assert not best["backend"] and whole["backend"]["optimizer"]
    assert_equal(best["model"], whole["model"])
    begun.train("--resume", begun.folder() / "best.pth", "--max-steps", 5, tag="again").ok()
    assert_equal(begun.checkpoint("again")["model"], begun.checkpoint()["model"])
    alone = shutil.copy(begun.folder() / "best.pth", tmp_path)
    begun.train("--resume", alone, tag="other").refused("best.pth.state", "--pretrained")


class Killed(BaseException):
    pass


def test_a_best_that_is_ahead_of_last_is_not_replaced_by_a_worse(project, monkeypatch):
    opts, save = ["TRAIN.BEST_METRIC", "loss"], RunFolder.save_best

    def save_and_die(*args):
        save(*args)
        raise Killed

    project.train("--max-steps", 1, opts=opts).ok()
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(RunFolder, "save_best", save_and_die)
        project.train(opts=opts)
    best = (project.folder() / "best.pth").read_bytes()
    (before,) = project.metrics("val")
    still = [*opts, "TRAIN.BASE_LR", 0, "TRAIN.WARMUP_LR", 0, "TRAIN.MIN_LR", 0]
    out = project.train("--resume", project.folder() / "last.pth", opts=still).ok().out
    assert min(line["loss"] for line in project.metrics("val")) > before["loss"]
    assert (project.folder() / "best.pth").read_bytes() == best and "(best)" not in out


def test_a_kill_between_the_two_files_of_the_best_changes_no_bit(project, one_epoch, monkeypatch):
    write = checkpoint.write

    def die_before_best(content, path):
        if path.name == "best.pth":
            raise Killed
        write(content, path)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(checkpoint, "write", die_before_best)
        project.train()
    project.train("--max-steps", 5).ok()
    shutil.copytree(one_epoch.folder(), project.folder("whole"))
    project.assert_same_run("default", "whole")


@pytest.mark.parametrize("steps", [5, 6], ids=["nothing to do", "resumes"])
def test_a_damaged_best_is_named_kept_and_restored(begun, one_epoch, steps):
    cut_short(begun.folder() / "best.pth")
    result = begun.train("--max-steps", steps).ok()
    assert "best.pth is damaged" in result.err and "restored" in result.out
    assert (begun.folder() / "best.pth.damaged-1").stat().st_size == 5000
    assert_equal(begun.checkpoint(name="best.pth"), one_epoch.checkpoint(name="best.pth"))


@pytest.mark.parametrize("steps", [5, 6], ids=["nothing to do", "resumes"])
def test_the_closing_words_do_not_point_to_a_best_that_is_lost(begun, steps):
    for name in ("best.pth", "best.pth.state"):
        cut_short(begun.folder() / name)
    result = begun.train("--max-steps", steps).ok()
    assert "best.pth is damaged" in result.err and "The best" not in result.out
    assert "best.pth" not in result.out.partition("Next:")[2]


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("is_taken", [False, True])
def test_a_run_stops_when_its_folder_is_removed(project, one_epoch, is_taken):
    left = []

    def remove(line):
        (events,) = project.folder().glob("tensorboard/*")
        wait_until(lambda: list(line)[-1].encode() in events.read_bytes())  # a thread writes them
        shutil.rmtree(project.folder())
        if is_taken:
            shutil.copytree(one_epoch.folder(), project.folder())
        left.append(snapshot(project.output))

    with pytest.raises(RunError, match="removed or replaced"):
        swin.train(project.cfg, data=project.data, output=project.output, callbacks=[remove])
    assert [snapshot(project.output)] == left


def edit_last(project, change):
    content = project.checkpoint()
    change(content)
    torch.save(content, project.folder() / "last.pth")


def test_a_key_that_the_checkpoint_lacks_is_compared_as_its_default(begun):
    def as_released(content):
        del content["config"]["TRAIN"]["BALANCE"], content["config"]["MODEL"]["TASK"]

    edit_last(begun, as_released)
    begun.train(opts=["TRAIN.BALANCE", "loss"]).refused("TRAIN.BALANCE was 'none'")
    begun.train(opts=["MODEL.TASK", "multilabel"]).refused("MODEL.TASK was 'classification'")
    begun.train("--max-steps", 6).ok()


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda content: content["model"].pop("head.bias"), "head.bias"),
        (lambda content: content["model"].update({"head.bias": torch.zeros(9)}), "head.bias"),
        (lambda content: content["model"]["norm.bias"].fill_(torch.nan), "norm.bias"),
        (lambda content: content["backend"]["optimizer"].pop("head.bias"), "optimizer"),
        (lambda content: content["progress"].pop("step"), "progress.step"),
        (lambda content: content["config"].pop("TRAIN"), "config"),
        (lambda content: content.pop("classes"), "classes"),
    ],
)
def test_a_checkpoint_that_lacks_a_part_is_refused(begun, change, words):
    edit_last(begun, change)
    begun.train("--resume", begun.folder() / "last.pth", tag="new").refused(words, "last.pth")
    assert not begun.folder("new").exists()
