"""The runs that each release stored must open, answer and continue as they did in that release.

`write.py` made them, and says what they hold. Only public calls are used here.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import swin
from tests.stored import write

# Releases before 0.3.0 stored no run folders; tests/training/test_format.py reads their files.
STORED = sorted({path.parents[1] for path in write.FIXTURES.glob("release_*/*/*/last.pth")})
# Another CPU rounds differently, and each update carries that difference on.
TOLERANCE = {"rel": 2e-4, "abs": 2e-5}
# These count pixels, of which rounding may move a few to another class.
COUNTED = {"miou", "iou", "dice", "dice_by_class", "pixel_accuracy"}


def assert_holds(found, expected, place="result"):
    """Assert that `found` holds all that is expected, within rounding. It may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{place} lacks {key}"
            assert_holds(found[key], value, f"{place}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        for index, pair in enumerate(zip(found, expected)):
            assert_holds(*pair, f"{place}[{index}]")
    elif isinstance(expected, float):
        tolerance = {"abs": 1} if COUNTED & set(place.split(".")) else TOLERANCE
        assert found == pytest.approx(expected, **tolerance), place
    else:
        assert found == expected, place


def pixels_of(masks):
    """Return stored masks, whose rows are strings of digits, as one array."""
    return np.array([[list(row) for row in mask] for mask in masks])


class StoredRun:
    """A stored run, copied into the current directory as its release left it."""

    def __init__(self, fixture):
        self.name = fixture.name
        self.expected = json.loads((fixture / "expected.json").read_text())
        shutil.copy(fixture / "config.yaml", ".")
        shutil.copy(fixture.parent / "classification/default/last.pth", "teacher.pth")
        shutil.copytree(fixture, Path("output", self.name))
        self.last = min(Path("output", self.name).glob("*/last.pth"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The images that the stored runs were trained on."""
    folder = tmp_path_factory.mktemp("stored")
    write.write_data(folder)
    return folder / "data"


@pytest.fixture
def restore(data, tmp_path, monkeypatch):
    """A function that copies a stored run into a new current directory, beside its data."""
    monkeypatch.chdir(tmp_path)
    Path("data").symlink_to(data)
    return StoredRun


def for_each_run(name=None):
    """Run a test for each stored run, or for each release's run of that name."""
    chosen = [path for path in STORED if name in (None, path.name)]
    return pytest.mark.parametrize("fixture", chosen, ids=lambda p: f"{p.parent.name}-{p.name}")


def test_no_run_of_release_0_3_0_is_missing():
    assert len([path for path in STORED if path.parent.name == "release_0_3_0"]) == 10


@for_each_run()
def test_it_opens_with_every_stored_weight(fixture, restore):
    run = restore(fixture)
    assert_holds(write.module_answers(run.name, run.last), run.expected["module"])
    opened = swin.load_model(run.last, model=write.changed_model(run.name)).state_dict()
    stored = torch.load(run.last, weights_only=True)["model"]
    assert set(opened) == set(stored)
    # A module's head also holds the temperature, or the units of a regression.
    for key in set(stored) - {"head.weight", "head.bias"}:
        assert torch.equal(opened[key], stored[key]), key


@for_each_run()
def test_its_best_checkpoint_has_the_scores_of_its_release(fixture, restore):
    run = restore(fixture)
    found = write.scores(run.name, run.last.with_name("best.pth"))
    assert_holds(found, run.expected["best_scores"])


@for_each_run()
def test_it_gives_the_answers_of_its_release(fixture, restore):
    run = restore(fixture)
    found, expected = write.answers(run.name, run.last), run.expected["answers"]
    if "masks" in expected:
        assert (pixels_of(found["masks"]) == pixels_of(expected.pop("masks"))).mean() > 0.99
    assert_holds(found, expected)


@for_each_run()
def test_it_continues_into_the_losses_of_its_release(fixture, restore):
    run = restore(fixture)
    found = write.continue_folds() if run.name == "folds" else write.continue_run(run.name)
    assert_holds(found, run.expected["continued"])


@for_each_run("classification")
def test_it_continues_under_the_config_that_its_release_wrote(fixture, restore):
    run = restore(fixture)
    resumed = swin.train(
        run.last.with_name("config.yaml"),
        data="data/classes",
        output="output",
        max_steps=write.CONTINUED_TO,
    )
    assert_holds(write.training_losses(resumed), run.expected["continued"]["losses"])


@for_each_run("own_model")
def test_a_changed_model_does_not_open_as_a_stock_one(fixture, restore):
    with pytest.raises(swin.InputError, match="model"):
        swin.load_model(restore(fixture).last)
