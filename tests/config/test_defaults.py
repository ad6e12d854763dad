"""Which recipes mirror, and how a task's defaults rank among the config files."""

import pytest

from swin import load_config, train
from swin.config import load
from swin.config.layers import shipped_names
from swin.objectives import objective_class
from swin.run.resolve.pixels import with_whole_images

FOR_ANY_IMAGES = {"finetune", "probe", "segment", "detect"}


@pytest.mark.parametrize("name", shipped_names())
def test_only_published_recipes_mirror_and_keep_copies(name):
    cfg = load_config(name)
    expected = (0, "group") if name in FOR_ANY_IMAGES else (0.5, "keep")
    if name == "quickstart":  # which is also the default config for any other images
        expected = 0.5, "group"
    if name == "fashion_mnist":  # our own recipe for a published benchmark
        expected = 0, "keep"
    assert expected == (cfg.AUG.HFLIP, cfg.DATA.COPIES)


@pytest.mark.parametrize(
    "name, is_microsofts",
    [
        ("swin_tiny_patch4_window7_224", True),
        ("swin_mlp_tiny_c24_patch4_window8_256", True),
        ("swinv2_base_patch4_window12to16_192to256_22kto1k_ft", True),
        ("simmim_finetune", True),
        ("swin_tiny_letters", False),
    ],
)
def test_microsofts_files_keep_the_papers_settings(name, is_microsofts, tmp_path):
    (path := tmp_path / "theirs.yaml").write_text(f"MODEL: {{NAME: {name}}}")
    cfg = load_config(path, {"MODEL.NAME": "renamed"})
    assert ((0.5, "keep") if is_microsofts else (0, "group")) == (cfg.AUG.HFLIP, cfg.DATA.COPIES)
    assert load_config(path, {"AUG.HFLIP": 0}).AUG.HFLIP == 0
    assert load_config("finetune", {"MODEL.NAME": name}).AUG.HFLIP == 0


@pytest.fixture
def uncropped_regression(monkeypatch):
    defaults = {"AUG.CROP_SCALE": [1.0, 1.0], "AUG.HFLIP": 0.0}
    monkeypatch.setattr(objective_class("regression"), "defaults", defaults)
    return {"MODEL.TASK": "regression"}


def test_a_tasks_defaults_win_over_shipped_files_for_other_tasks(uncropped_regression, tmp_path):
    assert load_config("swin_t", uncropped_regression).AUG.HFLIP == 0
    assert load_config("swin_t", {**uncropped_regression, "AUG.HFLIP": 0.5}).AUG.HFLIP == 0.5
    (path := tmp_path / "mine.yaml").write_text("BASE: swin_t\nAUG: {HFLIP: 0.25}")
    assert load_config(path, uncropped_regression).AUG.HFLIP == 0.25


def test_a_shipped_file_for_the_task_wins_over_its_defaults(monkeypatch):
    monkeypatch.setattr(objective_class("simmim"), "defaults", {"AUG.HFLIP": 0.0})
    assert load_config("simmim", {"MODEL.TASK": "simmim"}).AUG.HFLIP == 0.5


def test_a_task_that_does_not_crop_is_evaluated_on_whole_images(uncropped_regression):
    assert with_whole_images(load("swin_t", uncropped_regression)).preprocessing.resize == "squash"
    asked = load("swin_t", {**uncropped_regression, "TEST.CROP": True})
    assert with_whole_images(asked).preprocessing.resize == "crop"


def test_the_default_config_mirrors_no_images_but_fashion_mnist(images, tmp_path):
    opts = {"DATA.BATCH_SIZE": 4, "MODEL.SWIN.EMBED_DIM": 6}
    for steps in (1, 2):
        run = train("quickstart", opts, data=images, output=tmp_path, max_steps=steps)
        assert load_config(run.folder / "config.yaml").AUG.HFLIP == 0
