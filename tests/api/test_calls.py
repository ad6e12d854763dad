import logging
import os
import random
import re
import shutil
import signal
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.datasets import ImageFolder

import swin
from tests.support import assert_equal, cli, distance
from tests.support.images import write_classes
from tests.support.paths import examples


def weights(run):
    return torch.load(run.last, weights_only=True)["model"]


def test_a_dataset_trains_and_scores_as_its_folder_does(project, images, tmp_path):
    project.train().ok()
    train, val = ImageFolder(images / "train"), ImageFolder(images / "val")
    arrays = [(np.asarray(image), val.classes[label]) for image, label in val]
    run = swin.train(project.cfg, data=train, val_data=arrays, output=tmp_path)
    assert_equal(weights(run), project.checkpoint()["model"])
    assert [line for line in run.metrics if line["split"] == "val"] == project.metrics("val")
    expected = cli("eval", "--checkpoint", project.folder() / "best.pth", "--json").json()
    assert swin.evaluate(run.best, val) == swin.evaluate(run.best, images) == expected


class Jittered(ImageFolder):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image.rotate(random.uniform(-30, 30)), label


def test_a_random_dataset_resumes_to_the_bit(tiny, images, tmp_path):
    given = {"data": Jittered(images / "val"), "val_data": images / "train", "output": tmp_path}
    whole = swin.train(tiny, tag="whole", **given)
    swin.train(tiny, max_steps=3, **given)
    assert_equal(weights(swin.train(tiny, {"DATA.NUM_WORKERS": 1}, **given)), weights(whole))


def cross_entropy(outputs, targets):
    return F.cross_entropy(outputs, targets, reduction="none", label_smoothing=0.1)


def test_a_users_loss_is_mixed_as_ours_is_and_a_resume_knows_its_name(tiny, images, tmp_path):
    given = {"opts": {"TRAIN": {"OPTIMIZER": {"NAME": "sgd"}}}, "data": images, "output": tmp_path}
    ours, theirs = (
        swin.train(tiny, tag="ours", **given),
        swin.train(tiny, loss=cross_entropy, **given),
    )
    assert 0 < distance(weights(theirs), weights(ours)) < 1e-6
    with pytest.raises(swin.InputError, match="the loss was cross_entropy"):
        swin.train(tiny, **given)


def test_a_callback_sees_every_line_and_may_stop_the_run(tiny, images, tmp_path):
    seen = []

    def until_evaluated(line):
        if line["split"] == "val":
            raise swin.StopTraining

    given = {"data": images, "output": tmp_path}
    run = swin.train(tiny, callbacks=[until_evaluated, seen.append], **given)
    assert seen == run.metrics and seen[-1]["step"] == 4 and run.best.exists()
    assert_equal(weights(swin.train(tiny, **given)), weights(swin.train(tiny, tag="b", **given)))


def test_an_interrupt_saves_and_is_raised(tiny, images, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        interrupt = [lambda line: os.kill(os.getpid(), signal.SIGINT)]
        swin.train(tiny, data=images, output=tmp_path, callbacks=interrupt)
    assert torch.load(tmp_path / "tiny/default/last.pth")["step"] == 1


def process_state():
    logger = logging.getLogger("swin")
    return [
        (torch.get_num_threads(), threading.active_count(), torch.is_grad_enabled()),
        (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        [signal.getsignal(number) for number in signal.Signals],
        (logger.level, logger.propagate, list(logger.handlers), list(logging.root.handlers)),
        (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.allow_tf32),
    ]


def test_calls_leave_the_process_as_they_found_it(tiny, images, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    threads = torch.get_num_threads()
    torch.set_num_threads(os.cpu_count() + 1)
    try:
        before = process_state()
        run = swin.train(tiny, "TRAIN.DETERMINISTIC True", data=images, output=tmp_path)
        swin.evaluate(run.best)
        swin.export(run.best, "official", tmp_path / "a.pth")
        swin.load_predictor(run.best).predict([images / "val/red"])
        swin.load_model(run.best)
        assert process_state() == before
    finally:
        torch.set_num_threads(threads)


def test_predictions_for_paths_images_and_arrays(best, images):
    path, model = min(images.glob("val/red/*")), swin.load_model(best)
    image = Image.open(path)
    results = swin.load_predictor(best).predict([path, image, np.asarray(image)], top_k=2)
    assert results[0]["path"] == str(path) and results[1] == results[2]
    printed = cli("predict", "--checkpoint", best, path, "--top-k", 2, "--json").json()
    probability, index = model(model.transform(image)[None]).softmax(1)[0].max(0)
    expected = {"label": model.classes[index], "probability": pytest.approx(probability.item())}
    assert [result["predictions"][0] for result in (printed, *results)] == [expected] * 4


def test_a_fresh_head_and_pretrained_weights(best):
    trained, fresh = swin.load_model(best), swin.load_model(best, num_classes=7)
    images = torch.randn(2, 3, 32, 32)
    assert fresh(images).shape == (2, 7) and torch.equal(fresh.embed(images), trained.embed(images))
    cfg = swin.load_config("finetune", {"MODEL.PRETRAINED": best})
    assert_equal(swin.build_model(cfg, pretrained=True).state_dict(), trained.state_dict())
    with pytest.warns(UserWarning, match="pretrained=True"), torch.device("meta"):
        swin.build_model(cfg)


def test_edits_after_defrost_count(tiny, best, tmp_path):
    swin.export(best, "official", tmp_path / "bare.safetensors")
    cfg = swin.load_config(tiny)
    cfg.defrost()
    cfg.MODEL.SWIN.QK_SCALE = 0.1
    assert swin.load_model(tmp_path / "bare.safetensors", cfg).arch.qk_scale == 0.1
    cfg.TRAIN.EPOCHS = -1
    with pytest.raises(swin.InputError, match="TRAIN.EPOCHS"):
        swin.train(cfg)


PIXELS = np.zeros((8, 8, 3), np.uint8)


@pytest.mark.parametrize(
    "given, words",
    [
        ({"data": [(torch.zeros(3, 8, 8), 0)] * 30}, "Tensor of torch.float32"),
        ({"data": [PIXELS] * 30}, "(image, target)"),
        ({"data": [(PIXELS, 0.5)] * 30}, "0.5"),
        ({"data": iter([])}, "map-style"),
        ({"data": None}, "data path"),
        ({"loss": lambda outputs, targets: outputs}, 'reduction="none"'),
        ({"max_steps": 0}, "max_steps"),
        ({"callbacks": ["print"]}, "callbacks"),
    ],
)
def test_bad_input_raises(tiny, images, tmp_path, given, words):
    with pytest.raises(swin.InputError, match=re.escape(words)):
        swin.train(tiny, output=tmp_path, **{"data": images, **given})


@pytest.mark.slow
def test_the_manuals_folds_are_one_call(images, best, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "photos/train", 48, seed=7)
    shutil.copytree(images / "val", tmp_path / "photos/val")
    namespace = {"weights": best}
    exec(examples("experiments.md")[0], namespace)
    folds = namespace["folds"]
    assert [run.metrics[-1]["images"] for run in folds.runs] == [10, 10, 10, 9, 9]
    assert folds.scores["top1"] > 90 and len(namespace["predictor"].members) == 5


@pytest.mark.slow
def test_the_manuals_search_keeps_only_each_trials_best_weights(best, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "photos/train", 24, seed=7)
    write_classes(tmp_path / "photos/val", 12, seed=8)
    namespace = {"weights": best}
    exec(examples("experiments.md")[1], namespace)
    assert [path.name for path in tmp_path.glob("output/*/*/*.pth*")] == ["best.pth"] * 4
    study = namespace["study"]
    chosen = tmp_path / f"output/finetune/trial{study.best_trial.number}/best.pth"
    assert swin.evaluate(chosen)["top1"] == study.best_value
    assert cli("compare", "output").ok().out.count("trial") == 4


@pytest.mark.slow
def test_the_manuals_examples_run_twice(images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").symlink_to(images)
    namespace, scores = {}, []
    for _ in range(2):
        for cell in examples("python.md"):
            exec(cell, namespace)
        scores.append(namespace["scores"]["top1"])
    assert 80 < scores[0] <= scores[1]  # the second time resumes what the callback stopped
    assert all(p.grad is not None for p in namespace["backbone"].parameters())
