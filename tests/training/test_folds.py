"""Cross-validation, and training on everything."""

import contextlib
import copy
import csv
import json

import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import swin
from swin.data.folds import fold_numbers
from swin.data.split import Split
from tests.support import Job, assert_equal, cli
from tests.support.objectives import NUMBERS, TAGS, write_table
from tests.support.scores import flat


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize("seed", range(10))
def test_folds_are_even_in_each_class_and_keep_groups_whole(seed):
    rng = np.random.default_rng(seed)
    folds, images = int(rng.integers(2, 7)), int(rng.integers(100, 300))
    labels = rng.choice(4, images, p=[0.6, 0.25, 0.1, 0.05]).astype(np.int32)

    def counts(numbers, labels):
        return np.array([np.bincount(labels[numbers == n], minlength=4) for n in range(folds)])

    numbers = fold_numbers(Split("", None, labels, list("abcd")), folds, seed)
    assert np.ptp(counts(numbers, labels), axis=0).max() <= 1 >= np.ptp(np.bincount(numbers))
    tags = (labels[:, None] == np.arange(1, 4)).astype(np.float32)
    numbers = fold_numbers(Split("", None, tags, list("bcd")), folds, seed)
    assert np.ptp(counts(numbers, labels), axis=0).max() <= 1

    groups = rng.integers(images // 3, size=images)
    labels = labels[groups]
    numbers = fold_numbers(Split("", None, labels, list("abcd"), groups=groups), folds, seed)
    assert len(set(zip(groups, numbers))) == len(set(groups))
    assert np.ptp(counts(numbers, labels), axis=0).max() <= np.bincount(groups).max()


@pytest.mark.slow
def test_an_interrupted_cross_validation_ends_as_a_whole_one(project):
    given = {"data": project.data / "train", "output": project.output, "folds": 2}
    opts = {"TRAIN.EPOCHS": 1, "TEST.CALIBRATE": True}
    whole = swin.cross_validate(project.cfg, opts, tag="whole", **given)
    calls = iter(range(3))  # the second fold fails after its first update
    with pytest.raises(ZeroDivisionError):
        swin.cross_validate(
            project.cfg, opts, callbacks=lambda _: next(calls, None) is None and 1 / 0, **given
        )
    assert project.checkpoint("default-fold1")["step"] == 1
    project.data = given["data"]
    out = project.train("--folds", 2, "--epochs", 1, opts=["TEST.CALIBRATE", True]).ok().out
    assert out.count("already finished") == 1 and "+-" in out
    folder = project.folder("default-folds")
    assert (folder / "predictions.csv").read_text() == whole.predictions.read_text()
    assert json.loads((folder / "scores.json").read_text())["scores"] == whole.scores

    rows = rows_of(whole.predictions)
    assert [row["path"] for row in rows] == sorted(map(str, given["data"].glob("*/*")))
    targets = [row["label"] for row in rows]
    probabilities = [[float(row[name]) for name in ("blue", "green", "red")] for row in rows]
    assert whole.scores["loss"] == pytest.approx(reference.log_loss(targets, probabilities))
    each = [swin.evaluate(run.last) for run in whole.runs]
    assert each == whole.fold_scores
    assert whole.std["loss"] == pytest.approx(np.std([one["loss"] for one in each], ddof=1))
    cli("eval", "--checkpoint", *(run.last for run in whole.runs)).refused("trained other models")


@pytest.mark.slow
@pytest.mark.parametrize("task, score", [(TAGS, "map"), (NUMBERS, "mae")])
def test_tags_and_numbers_are_cross_validated_in_groups(tiny, tmp_path, task, score):
    write_table(tmp_path / "data", "train", 60, 0)
    write_table(tmp_path / "data", "val", 9, 1)
    for table in tmp_path.glob("data/*.csv"):
        header, *lines = table.read_text().splitlines()
        lines = [f"{line},{table.stem}{number // 4}" for number, line in enumerate(lines)]
        table.write_text("\n".join([f"{header},part", *lines]))
    opts = [*task, "DATA.GROUP_COLUMN", "part", "TRAIN.EPOCHS", 1]
    done = swin.cross_validate(tiny, opts, data=tmp_path / "data", output=tmp_path, folds=3)
    parts = {
        (int(r["path"].rpartition("train")[2][:-4]) // 4, r["fold"])
        for r in rows_of(done.predictions)
    }
    assert len(parts) == 15 and done.scores["images"] == 60
    assert done.mean[score] == pytest.approx(np.mean([run.metrics[-1][score] for run in done.runs]))
    assert swin.evaluate([run.last for run in done.runs])["images"] == 9


@pytest.mark.slow
def test_two_ranks_cross_validate_as_one_does(project):
    project.train("--folds", 2, "--epochs", 1, tag="one").ok()
    flags = ["--folds", 2, "--epochs", 1, "--batch-size", 6]
    Job(*project.command(*flags, tag="two"), ranks=2).wait().ok()
    one, two = (
        json.loads((project.folder(f"{tag}-folds") / "scores.json").read_text())["scores"]
        for tag in ("one", "two")
    )
    assert flat(one) == pytest.approx(flat(two), rel=1e-3)


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--folds", 1], ["folds is 1"]),
        (["--folds", 49], ["48 images", "49 folds"]),
        (["--folds", 2, "--resume", "last.pth"], ["--resume", "--folds"]),
        (["--folds", 2, "--opts", "MODEL.TASK", "simmim"], ["--folds", "simmim"]),
        (["--opts", "DATA.FOLD", 2], ["DATA.FOLDS"]),
    ],
)
def test_folds_that_cannot_be_made_are_refused_first(project, flags, words):
    project.train(*flags).refused(*words)
    assert not project.output.exists()


@pytest.mark.slow
def test_without_a_hold_out_every_image_trains(project, images, reference):
    project.data = images / "train"
    opts = ["DATA.VAL_SHARE", 0, "TEST.CALIBRATE", True, "TRAIN.EVAL_FREQ", 0]
    project.train("--max-steps", 5, opts=opts).ok()
    assert not project.train(opts=opts).ok().err and not project.metrics("val")
    assert "already finished" in project.train(opts=opts).ok().out
    assert swin.inspect_data(project.cfg, opts, data=project.data)["splits"]["val"]["images"] == 0
    best = project.folder() / "best.pth"
    cli("eval", "--checkpoint", best).refused("DATA.VAL_SHARE 0")
    project.data = images
    reference(tag="validated")
    assert_equal(
        project.checkpoint(name="best.pth")["model"], project.checkpoint("validated")["model"]
    )


@pytest.mark.parametrize("transform", [None, v2.RandomHorizontalFlip()])
def test_a_dataset_that_augments_its_hold_out_is_refused(project, transform):
    data = ImageFolder(project.data / "train", transform)
    refused = pytest.raises(swin.InputError, match="differs between two reads")
    with refused if transform else contextlib.nullcontext():
        swin.train(project.cfg, data=data, output=project.output, max_steps=1)


@pytest.mark.slow
def test_each_fold_trains_a_copy_of_a_users_model(project):
    model = swin.build_model(swin.load_config(project.cfg, {"MODEL.NUM_CLASSES": 3}))
    model.head = torch.nn.Sequential(torch.nn.Tanh(), model.head)
    before = copy.deepcopy(model.state_dict())
    given = {"data": project.data, "output": project.output, "folds": 2, "model": model}
    with pytest.raises(swin.InputError, match="TEST.CALIBRATE"):
        swin.cross_validate(project.cfg, {"TEST.CALIBRATE": True}, **given)
    done = swin.cross_validate(project.cfg, {"TRAIN.EPOCHS": 1}, **given)
    assert_equal(model.state_dict(), before)
    assert done.mean["loss"] == pytest.approx(np.mean([r.metrics[-1]["loss"] for r in done.runs]))

    def probability(weights):
        (result,) = swin.load_predictor(weights, model=model).predict(
            min(project.data.glob("val/*/*"))
        )
        return next(p["probability"] for p in result["predictions"] if p["label"] == "red")

    lasts = [run.last for run in done.runs]
    assert probability(lasts) == pytest.approx(np.mean(list(map(probability, lasts))))
