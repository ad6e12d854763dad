"""Intervals and slices through the commands, and what the reports show."""

import csv
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import swin
from swin.inference import evaluate as eval_command
from swin.objectives import OBJECTIVES
from swin.objectives.base import Objective
from swin.objectives.parts import Metric
from tests.support import cli, slow, write_classes
from tests.support.objectives import NUMBERS, TAGS, write_table
from tests.support.scores import flat


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_the_checkpoint_the_last_line_eval_and_the_report_give_one_interval(project, tmp_path):
    out = project.train("--epochs", 1).ok().out
    best = project.folder() / "best.pth"
    stored = torch.load(best, weights_only=True)["intervals"]
    scores = swin.evaluate(best, report=tmp_path / "report")
    assert flat(scores["intervals"]) == pytest.approx(flat(stored), rel=1e-4)
    low, high = stored["top1"]
    assert low < scores["top1"] <= high and f"{low:.2f}% to {high:.2f}%" in out
    assert f"[{low:.2f}, {high:.2f}]" in (tmp_path / "report/report.html").read_text()


def test_a_slice_scores_as_its_images_do_alone(best, images, tmp_path, monkeypatch):
    cli("eval", "--checkpoint", best, "--by", "site").refused("--by site", "table")
    alone = tmp_path / "alone"
    shutil.copytree(images / "val/red", alone / "red")
    shutil.copytree(images / "val/blue", alone / "blue")
    expected = swin.evaluate(best, alone)
    assert expected["absent"] == ["green"]
    read = eval_command.evaluation_data

    def with_sites(*arguments):
        split = read(*arguments)
        paths = map(split.store.location, range(len(split)))
        sites = np.array(["<b>" if Path(path).parent.name == "green" else "a" for path in paths])
        return replace(split, column={"site": sites}.get)

    monkeypatch.setattr(eval_command, "evaluation_data", with_sites)
    flags = ["--by", "site", "--json", "--report", tmp_path / "report"]
    slices = cli("eval", "--checkpoint", best, *flags).json()["slices"]
    assert list(slices) == ["<b>", "a"] and slices["<b>"]["absent"] == ["blue", "red"]
    assert flat(slices["a"]) == pytest.approx(flat(expected), rel=1e-4)
    assert "&lt;b&gt;" in (tmp_path / "report/report.html").read_text()


def test_folds_get_the_report_and_the_columns_of_eval(tiny, images, tmp_path):
    opts = {"TRAIN.EPOCHS": 1, "TRAIN.BASE_LR": 1e-6, "TRAIN.MIN_LR": 0}
    folds = swin.cross_validate(tiny, opts, data=images / "train", output=tmp_path, folds=2)
    rows = rows_of(folds.predictions)
    assert all(row["label"] == Path(row["path"]).parent.name for row in rows)
    wrong = {row["path"]: row["label"] for row in rows if row["label"] != row["prediction"]}
    assert folds.scores["top1"] == pytest.approx(100 - 100 * len(wrong) / len(rows))
    page = folds.report.read_text()
    shown = re.findall(r'<figure title="(.*?)">.*?<figcaption>(\w+), taken', page, re.S)
    assert shown and set(shown) <= set(wrong.items())
    assert "[{:.2f}, {:.2f}]".format(*folds.scores["intervals"]["top1"]) in page


@pytest.mark.slow
def test_the_folds_f1_is_that_of_their_table_and_galleries_hold_only_errors(tiny, tmp_path):
    write_table(tmp_path / "data", "train", 48, 0)
    opts = [*TAGS[:3], "red,blue", "TRAIN.EPOCHS", 1]
    folds = swin.cross_validate(tiny, opts, data=tmp_path / "data", output=tmp_path, folds=2)
    rows = rows_of(folds.predictions)
    true, chosen = (
        np.array([[tag in row[title].split() for tag in ("red", "blue")] for row in rows])
        for title in ("target", "labels")
    )
    f1 = np.mean(2 * (true & chosen).sum(0) / (true.sum(0) + chosen.sum(0)))
    assert folds.scores["macro_f1"] == pytest.approx(100 * f1)
    assert swin.evaluate(folds.runs[0].last)["macro_f1"] == folds.runs[0].metrics[-1]["macro_f1"]
    assert folds.report.read_text().count("<figure") == min(24, (true != chosen).any(1).sum())


def test_suspects_are_only_the_labels_that_the_head_disputes(best, tmp_path):
    write_classes(tmp_path / "data/train", 30, seed=7)
    min(tmp_path.glob("data/train/red/*")).rename(tmp_path / "data/train/blue/wrong.png")
    swin.evaluate(best, tmp_path / "data", split="train", report=tmp_path)
    pairs = re.findall(r"(\w+); that head says <b>(\w+)", (tmp_path / "report.html").read_text())
    assert pairs[0] == ("blue", "red") and all(label != other for label, other in pairs)


class Scored(Objective):
    """A task whose records and scores have no loss."""

    metrics = {"size": Metric("size", form="{:.3f}")}

    def loss(self, outputs, batch):
        return outputs.square().mean(1)

    def accumulate(self, outputs, batch, images):
        return {"size": outputs.norm(dim=1)}

    def summarize(self, records):
        return {"size": records["size"].mean().item()}


def test_a_task_needs_no_validation_loss(tiny, images, tmp_path, monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "scored", f"{__name__}.Scored")
    run = swin.train(
        tiny, {"MODEL.TASK": "scored", "TRAIN.EPOCHS": 1}, data=images, output=tmp_path
    )
    scores = swin.evaluate(run.best, report=tmp_path / "report")
    low, high = scores["intervals"]["size"]
    assert low < scores["size"] == pytest.approx(run.best_score) and scores["size"] < high


def test_regression_trains_on_the_image_as_it_is(tiny):
    cfg = swin.load_config(tiny, NUMBERS)
    assert cfg.AUG.CROP_SCALE == [1, 1] and cfg.AUG.AUTO_AUGMENT == "none"
    assert not any(cfg.AUG[key] for key in ("REPROB", "MIXUP", "CUTMIX", "COLOR_JITTER"))
    assert not swin.load_config("swin_t", NUMBERS).AUG.HFLIP
    assert swin.load_config(tiny, [*NUMBERS, "AUG.MIXUP", 0.2]).AUG.MIXUP == 0.2


@pytest.mark.parametrize("runs", [2, slow(24)])
def test_compare_shows_every_run_with_its_value(finished, tmp_path, runs):
    stored = torch.load(finished.folder() / "last.pth", weights_only=True)
    for number in range(runs):
        folder = tmp_path / f"trial_{number:02}"
        folder.mkdir()
        shutil.copy(finished.folder() / "config.yaml", folder)
        stored["config"]["TRAIN"]["BASE_LR"] = (number + 1) / 1000
        stored["run"]["validation"] = str(number)
        torch.save(stored, folder / "last.pth")
    out = cli("compare", tmp_path).ok().out
    assert "TRAIN.BASE_LR" in out and "not comparable" in out
    assert max(map(len, out.splitlines())) <= 100
    assert all(f"trial_{n:02}" in out and f"{(n + 1) / 1000:g}" in out for n in range(runs))


@pytest.mark.parametrize("name, plain", [("caf\u00e9\u2019s", "cafe's"), ("\u732b", "\u72ac")])
def test_a_heat_maps_caption_shows_no_escape_codes(best, images, tmp_path, name, plain):
    stored = torch.load(best, weights_only=True)
    pictures = []
    for number, text in enumerate((name, plain)):
        weights, maps = tmp_path / f"{number}.pth", tmp_path / str(number)
        torch.save({**stored, "classes": [f"{text}{n}" for n in range(3)]}, weights)
        cli(
            "predict", "--checkpoint", weights, min(images.glob("val/red/*")), "--heatmaps", maps
        ).ok()
        pictures.append(min(maps.rglob("*.png")).read_bytes())
    assert pictures[0] == pictures[1]
