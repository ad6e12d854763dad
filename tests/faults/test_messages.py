"""The right message, and no traceback."""

import functools
import os
import pwd
import sys

import pytest

from tests.support import Job, cli


@pytest.mark.parametrize(
    "opts, words",
    [
        (["TRAIN.WARMUP_EPOCHS", "1e308"], ["TRAIN.WARMUP_EPOCHS", "at most"]),
        (["AUG.AUTO_AUGMENT", "rand-n99-t3aw"], ["AUG.AUTO_AUGMENT", "at most 3"]),
        (["TRAIN.LOSS_SCALING", "1e300"], ["TRAIN.LOSS_SCALING", "at most"]),
        (["TRAIN.BASE_LR", "1e300"], ["TRAIN.BASE_LR", "at most"]),
        (["TRAIN.OPTIMIZER.EPS", "1e-300"], ["TRAIN.OPTIMIZER.EPS", "at least 1e-30"]),
        (["DATA.ENCODING", "base64"], ["DATA.ENCODING", "utf-8"]),
        (["TRAIN.EARLY_STOPPING", 3], ["TRAIN.PATIENCE"]),
        (["WANDB", True], ["callback"]),
        (["WANDB.PROJECT", "x"], ["callback"]),
        (["COLOUR_SCHEME", "x"], ["nor near to one"]),
    ],
)
def test_what_would_fail_later_fails_at_the_check(opts, words):
    cli("plan", "--opts", *opts).refused(*words)


def test_a_split_is_checked_against_the_blocks_of_the_pretrained_model(best, images, tmp_path):
    command = ["train", "--cfg", "finetune", "--pretrained", best, "--data-path", images]
    command += ["--output", tmp_path, "--max-steps", 1, "--opts", "TRAIN.PROBE", "none"]
    cli(*command, "IPU.LAYERS_PER_IPU", "6,6").refused("6 blocks")
    cli(*command, "IPU.LAYERS_PER_IPU", "3,3").ok()


def test_a_home_that_does_not_exist(project):
    home = "~no-such-user-of-swin"
    cli("plan", "--cfg", f"{home}/a.yaml").refused(home)
    cli("eval", "--checkpoint", f"{home}/a.pth").refused(home)
    project.output = home
    project.train().refused("HOME", code=1)


def lose_the_account():
    def unknown(key):
        raise KeyError(key)

    pwd.getpwuid = pwd.getpwnam = unknown
    for name in ("HOME", "XDG_CACHE_HOME", "USER", "LOGNAME", "LNAME", "USERNAME"):
        os.environ.pop(name, None)
    os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)


@pytest.mark.slow
def test_no_home_and_no_account(best, tmp_path):
    line = ["export", "--checkpoint", best, "--format", "official", "--out", tmp_path / "a.pth"]
    Job(*line, prepare=lose_the_account).wait().ok()
    assert (tmp_path / "a.pth").exists()


def break_the_output(how):
    if how == "closed":  # as Python starts without it
        os.close(1)
        sys.stdout = None
    else:
        os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="only Linux has /dev/full")
@pytest.mark.parametrize("how", ["closed", "full"])
def test_a_run_needs_no_standard_output(project, how):
    prepare = functools.partial(break_the_output, how)
    assert not Job(*project.command("--max-steps", 1), prepare=prepare).wait().ok().err
    assert "Stopped at step 1" in (project.folder() / "train.log").read_text()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="only Linux has /dev/full")
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_an_answer_that_cannot_be_printed_is_a_failure(flags):
    job = Job("plan", *flags, prepare=functools.partial(break_the_output, "full"))
    job.wait().refused("standard output", "No space", code=1)
