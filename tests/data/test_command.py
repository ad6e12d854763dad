"""`swin data`, and what the other commands make of data."""

import io

import numpy as np
import pytest
from PIL import Image

from swin import train
from tests.data.downloads import image, images, pets, write
from tests.support import cli


def test_it_shows_what_training_would_read(project, tmp_path):
    files = {**images("train/{c}/{n}.png", pets()), **images("val/{c}/{n}.png", pets(3, 50))}
    files["val/cat/copy.png"] = image(0)
    files["train/fox/<b>.png"] = image(1)
    files["train/dog/cut.png"] = image(7)[:60]
    files["train/dog/scan.nii"] = bytes(200)
    root = write(tmp_path / "data", files)
    command = ["data", "--cfg", project.cfg, "--data-path", root]
    cli(*command).refused("dog: 1 of 6", "DATA.MAX_UNREADABLE")
    cap = ["--opts", "DATA.MAX_UNREADABLE", 0.2]
    found = cli(*command, "--json", *cap, "DATA.IMG_SIZE", 8).json()

    assert [split["images"] for split in found["splits"].values()] == [14, 3]
    assert found["splits"]["train"]["sizes"]["median"] == [8, 8]
    assert found["counts"]["train"] == {"cat": 4, "dog": 5, "fox": 5}
    assert list(found["unreadable"]) == [str(root / "train/dog/cut.png")]
    assert found["duplicates"] == {
        "across_splits": [[str(root / "train/cat/0.png"), str(root / "val/cat/copy.png")]],
        "under_two_labels": [[str(root / "train/dog/1.png"), str(root / "train/fox/<b>.png")]],
        "other": [],
    }
    assert [entry["files"] for entry in found["ignored"]] == [1]
    assert any("unreadable" in warning for warning in found["warnings"])
    pixels = np.stack([Image.open(io.BytesIO(image(n))) for n in [*range(12), 1]]) / 255
    assert found["mean"] == pytest.approx(pixels.mean(axis=(0, 1, 2)), abs=1e-4)
    assert found["std"] == pytest.approx(pixels.std(axis=(0, 1, 2)), abs=1e-4)

    assert "Under two labels" in cli(*command, "--report", tmp_path / "report", *cap).ok().out
    page = (tmp_path / "report/data.html").read_text()
    assert page.count("data:image/jpeg") >= 20 and "<b>.png" not in page


def test_the_page_replaces_only_an_earlier_one(tmp_path):
    root = write(tmp_path / "data", images("{c}/{n}.png", pets(6)))
    command = ["data", "--data-path", root, "--report", tmp_path]
    for _ in range(2):
        assert not cli(*command).ok().err
    (tmp_path / "data.html").write_text("Mine")
    cli(*command).refused("data.html exists")
    assert (tmp_path / "data.html").read_text() == "Mine"
    cli(*command, "--overwrite").ok()


def test_a_newline_in_a_name_starts_no_line_of_the_log(project, tmp_path):
    files = {**images("{c}/{n}.png", pets(24)), "cat/a\nForged.png": "", "b\nForged/x.txt": ""}
    project.data = write(tmp_path / "data", files)
    shown = cli("data", "--cfg", project.cfg, "--data-path", project.data)
    for result in (shown.ok(), project.train("--batch-size", 11).ok()):
        assert "a\\nForged.png" in result.err
        assert "\nForged" not in result.out + result.err


def test_own_predictions_are_not_scored_as_labels(best, tmp_path):
    root = write(tmp_path, images("{n}.png", pets(3)))
    cli("predict", "--checkpoint", best, root, "--top-k", 1, "--csv", root / "val.csv").ok()
    for path in (root, root / "val.csv"):
        result = cli("eval", "--checkpoint", best, "--data-path", path)
        assert result.code == 2 and "own predictions" in result.err
    cli("predict", "--checkpoint", best, root, "--wide", "--csv", root / "val.csv").ok()
    assert "own predictions" in cli("eval", "--checkpoint", best, "--data-path", root).ok().err


@pytest.mark.parametrize(
    "task, metric, targets",
    [("multilabel", "map", [[0, 1], [1, 1], [1, 0]]), ("regression", "mae", [0.5, 2, -1])],
)
def test_a_dataset_trains_other_tasks(project, task, metric, targets):
    dataset = [(Image.open(io.BytesIO(image(n))), targets[n % 3]) for n in range(18)]
    opts = {"MODEL.TASK": task, "TRAIN.EPOCHS": 1}
    run = train(project.cfg, opts, data=dataset[3:], val_data=dataset[:3], output=project.output)
    assert run.metrics[-1]["images"] == 3 and np.isfinite(run.metrics[-1][metric])
    assert len(project.checkpoint()["model"]["head.bias"]) == np.size(targets[0])
