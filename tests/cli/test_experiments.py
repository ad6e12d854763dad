"""The flags for common keys, `swin keys`, `swin compare` and `run.best_score`."""

import pytest

import swin
from swin.config.keys import KEYS
from tests.support import cli


def test_runs_are_compared_by_their_best_scores_and_the_keys_that_differ(project, finished):
    flags = ["--epochs", 1, "--lr", "2e-3", "--img-size", "32x48"]
    done = project.train(*flags, "--opts", "TRAIN.WARMUP_EPOCHS", 0, tag="short").ok()
    assert "32 x 48 px" in done.out and "1 epoch," in done.out
    assert project.metrics("train", "short")[0]["lr"] == pytest.approx(2e-3)

    long, short = cli("compare", finished.folder(), project.output, "--json").json()["runs"]
    assert long["scores"]["top1"] == max(line["top1"] for line in finished.metrics("val"))
    assert (short["steps"], long["keys"]["TRAIN.EPOCHS"]) == (4, 6) and short["seconds"] > 0
    assert set(short["keys"]) == {
        *("TRAIN.EPOCHS", "TRAIN.BASE_LR", "TRAIN.WARMUP_EPOCHS"),
        *("DATA.IMG_SIZE", "AUG.AUTO_AUGMENT"),
    }
    table = cli("compare", finished.folder(), project.folder("short")).ok()
    assert "[32, 48]" in table.out and not table.err

    folder = project.folder("short")
    again = swin.train(folder / "config.yaml")
    assert again.best_score == short["best_score"] == project.metrics("val", "short")[0]["top1"]
    assert swin.train(folder / "config.yaml", tag="unscored", max_steps=1).best_score is None


@pytest.mark.slow
def test_the_rate_of_lr_is_not_scaled_by_the_batch(project):
    project.cfg = "swin_t"
    small = ["MODEL.SWIN.EMBED_DIM", 24, "MODEL.DEVICE", "cpu", "DATA.NUM_WORKERS", 0]
    flags = ["--lr", "2e-3", "--img-size", 32, "--batch-size", 2, "--max-steps", 1]
    assert "0.002 at its peak" in project.train(*flags, opts=small).ok().out


def test_keys_are_found_by_name_first_and_then_by_meaning():
    assert list(cli("keys", "--json").json()) == list(KEYS)
    found = cli("keys", "resize", "--json").json()
    assert next(iter(found)) == "DATA.RESIZE" and "DATA.INTERPOLATION" in found
    assert cli("keys", "VERTICAL", "flip").ok().out.split()[:2] == ["AUG.VFLIP", "0.0"]
