"""Features that once worked only apart, and calls made from unusual processes."""

import csv
import gc
import multiprocessing
import shutil
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import swin
from swin.objectives.classification import Classification
from swin.objectives.parts import Task
from swin.run import build as models
from swin.run import probe
from tests.pairs import colours
from tests.pairs.colours import Colours
from tests.support import V2, assert_equal, cli, distance
from tests.support.objectives import PLAIN, assert_plain_loop_agrees, normalised

NUMBERS = {"MODEL.TASK": "regression", "MODEL.SWIN.WINDOW_SIZE": 2}  # which transformers can hold
SHORT = {"TRAIN.EPOCHS": 1}


def weights(run):
    return torch.load(run.last, weights_only=True)["model"]


def test_no_probe_is_fitted_to_images_without_labels(tiny, best, tmp_path):
    opts = {**SHORT, "TRAIN.DISTILL.TEACHER": best, "TRAIN.DISTILL.WEIGHT": 1}
    given = {"data": Colours("val", None), "pretrained": best, "output": tmp_path}
    runs = [swin.train(tiny, {**opts, "TRAIN.PROBE": p}, tag=p, **given) for p in ("first", "none")]
    assert_equal(*map(weights, runs))


def test_the_data_command_reads_what_a_student_trains_on(tiny, best, images):
    opts = {"TRAIN.DISTILL.TEACHER": best, "TRAIN.DISTILL.WEIGHT": 1}
    splits = swin.inspect_data(tiny, opts, data=images / "val/red")["splits"]
    assert splits["train"]["images"] + splits["val"]["images"] == 33


@pytest.mark.slow
def test_int8_is_compared_on_the_hold_out_and_exports_without_it(tiny, images, tmp_path):
    data = shutil.copytree(images / "val", tmp_path / "data")
    run = swin.train(tiny, SHORT, data=data, output=tmp_path)
    export = ["export", "--checkpoint", run.last, "--format", "onnx", "--int8", "--out"]
    assert "On 9 images" in cli(*export, tmp_path / "a.onnx").ok().out
    shutil.rmtree(data)
    assert "compared with the original on no image" in cli(*export, tmp_path / "b.onnx").ok().err


def test_a_regression_head_keeps_its_predictions_whatever_its_units(tiny, tmp_path):
    data = Colours("val", "numbers")
    first = swin.train(tiny, NUMBERS, data=data, output=tmp_path)
    swin.export(first.last, "hf", tmp_path / "hf")
    pixels = torch.randn(2, 3, 32, 32)
    expected = swin.load_model(first.last)(pixels)
    data.samples = data.samples[3:]  # which have another mean
    frozen = {**NUMBERS, **SHORT, "TRAIN.BASE_LR": 0, "TRAIN.MIN_LR": 0, "TRAIN.WARMUP_LR": 0}
    for start in (first.last, tmp_path / "hf"):
        run = swin.train(tiny, frozen, data=data, pretrained=start, output=tmp_path, tag=start.name)
        torch.testing.assert_close(swin.load_model(run.last)(pixels), expected)
    built = swin.build_model(
        swin.load_config(tiny, {**NUMBERS, "MODEL.PRETRAINED": first.last}), True
    )
    torch.testing.assert_close(built.eval()(pixels), expected)


def test_balancing_weighs_a_users_loss_as_torch_weighs_classes(tiny, tmp_path):
    labels = [0] * 9 + [1] * 3
    data = [(np.array(colours.image_of(label, seed)), label) for seed, label in enumerate(labels)]
    run = swin.train(
        tiny,
        {**PLAIN, "TRAIN.BALANCE": "loss"},
        data=data,
        val_data=[(np.array(colours.image_of(label, 99)), label) for label in (0, 1)],
        loss=lambda outputs, targets: F.cross_entropy(outputs, targets, reduction="none"),
        output=tmp_path,
    )
    pixels = normalised([image for image, _ in data])
    weight = torch.tensor([1.0, 3.0])
    assert_plain_loop_agrees(
        run, lambda model: F.cross_entropy(model(pixels), torch.tensor(labels), weight)
    )


def test_suspects_show_a_number_as_a_number(tiny, tmp_path):
    data = [(colours.image_of(n % 3, n), [float(n % 3)]) for n in range(30)]
    run = swin.train(tiny, {**NUMBERS, **SHORT}, data=data, output=tmp_path)
    swin.evaluate(run.last, data, report=tmp_path, split="train")
    rows = csv.DictReader((tmp_path / "suspects.csv").read_text().splitlines())
    assert {row["label"] for row in rows} == {"0", "1", "2"}


def test_a_probe_in_chunks_is_the_same_fit_and_holds_no_more_logits(monkeypatch):
    labels = np.arange(120) % 20
    torch.manual_seed(0)
    features = torch.randn(20, 8)[labels] + torch.randn(120, 8)
    objective = Classification(Task([str(n) for n in range(20)]))
    whole = probe.fit_probe(objective, features, labels, 0, judges_all=True)
    sizes = []
    objective.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[1].numel()))
    monkeypatch.setattr(probe, "_LOGITS_AT_ONCE", 5000)
    chunked = probe.fit_probe(objective, features, labels, 0, judges_all=True)
    assert max(sizes) <= 5000 and chunked.penalty == whole.penalty
    torch.testing.assert_close(chunked.losses, whole.losses, atol=0.02, rtol=0)
    held_out = torch.stack([chunked.held_out(row) for row in range(120)])
    losses = F.cross_entropy(held_out, torch.from_numpy(labels), reduction="none")
    torch.testing.assert_close(losses, chunked.losses)


def test_a_probe_whose_loss_is_not_finite_says_so(tiny, tmp_path):
    data = [(colours.image_of(0, n), [n, np.nan if n % 2 else n]) for n in range(20)]
    with pytest.raises(swin.RunError, match="probe's loss.*missing targets"):
        swin.train(
            tiny,
            {**NUMBERS, "TRAIN.PROBE": "only"},
            data=data,
            loss=lambda outputs, targets: (outputs - targets).abs().mean(1),
            output=tmp_path,
        )


def test_the_plan_is_of_the_model_that_the_weights_give(best):
    plan = cli("plan", "--cfg", "finetune", "--pretrained", best, "--json").json()
    model = swin.load_model(best, num_classes=1000)
    assert plan["parameters"] == sum(parameter.numel() for parameter in model.parameters())
    assert plan["resolutions"][0]["map"] == [8, 8]
    cli("plan", "--cfg", "finetune", "--pretrained", best.with_name("no.pth")).refused("no.pth")
    assert "config's own model" in cli("plan", "--cfg", "finetune").ok().err  # the hub is off


@pytest.mark.parametrize("opts", [[], V2], ids=["V1", "V2"])
def test_weights_load_at_another_size_as_a_run_would_start_from_them(project, opts):
    project.train("--max-steps", 2, opts=opts).ok()
    last = project.folder() / "last.pth"
    loaded = swin.load_model(last, opts={"DATA.IMG_SIZE": 48})
    cfg = swin.load_config("finetune", {"DATA.IMG_SIZE": 48, "MODEL.PRETRAINED": last})
    built = swin.build_model(cfg, pretrained=True).eval()
    assert loaded.arch == built.arch != swin.load_model(last).arch
    pixels = torch.randn(2, 3, 48, 48)
    torch.testing.assert_close(loaded(pixels), built(pixels))


class EndsEarly(Colours):
    has_begun = False

    def __getitem__(self, index):
        if index == 15 and self.has_begun:
            raise StopIteration
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_datasets_stop_iteration_is_an_error_and_not_the_end(tiny, tmp_path, workers):
    val = EndsEarly("val", "classes")
    with pytest.raises(RuntimeError):
        swin.train(
            tiny,
            {**SHORT, "DATA.NUM_WORKERS": workers},
            data=Colours("train", "classes"),
            val_data=val,
            callbacks=[lambda line: setattr(val, "has_begun", True)],
            output=tmp_path,
        )
    assert not list(tmp_path.rglob("best.pth"))


def test_a_failing_callback_saves_and_then_raises(project, reference):
    def tracker(line):
        if line["split"] == "val":
            raise ConnectionError("the tracker is down")

    with pytest.raises(ConnectionError, match="the tracker is down"):
        swin.train(project.cfg, data=project.data, output=project.output, callbacks=[tracker])
    assert project.checkpoint()["step"] == project.checkpoint(name="best.pth")["step"] == 4
    project.train().ok()
    reference(tag="whole")
    project.assert_same_run("default", "whole")


def test_predicting_from_threads_leaves_the_process_as_it_was(best, images):
    predictor = swin.load_predictor(best)
    files = sorted(images.glob("val/red/*"))
    expected = predictor.predict(files)
    before = Image.MAX_IMAGE_PIXELS, list(warnings.filters), torch.get_num_threads()
    results = []
    threads = [
        threading.Thread(target=lambda: results.append(predictor.predict(files))) for _ in range(8)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [expected] * 8
    assert (Image.MAX_IMAGE_PIXELS, warnings.filters, torch.get_num_threads()) == before


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_works_where_gradients_are_off(project, reference, mode):
    with mode():
        swin.train(project.cfg, data=project.data, output=project.output)
        assert not torch.is_grad_enabled()
    reference(tag="whole")
    assert distance(project.checkpoint()["model"], project.checkpoint("whole")["model"]) == 0


def test_a_pools_worker_trains_without_loader_workers(project, monkeypatch):
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    result = project.train("--max-steps", 1, opts=["DATA.NUM_WORKERS", 1]).ok()
    assert "DATA.NUM_WORKERS" in result.err and "Pool" in result.err


def test_an_object_in_the_place_of_a_path_is_refused_by_name(tiny, images):
    module = torch.nn.Linear(1, 1)
    with pytest.raises(swin.InputError, match="`pretrained` is a Linear"):
        swin.train(tiny, data=images, pretrained=module)
    with pytest.raises(swin.InputError, match="`checkpoint` is a Linear"):
        swin.load_predictor(module)
    with pytest.raises(swin.InputError, match="`cfg` is a dict"):
        swin.train({"SEED": 1})


@pytest.mark.parametrize("opts", [{}, {"PRECISION": "half"}, {"MODEL.HEAD.SAMPLED_CLASSES": 12}])
def test_the_model_is_freed_on_return_without_a_collection(project, monkeypatch, opts):
    parameters = []
    build = models.build_model

    def watched(*arguments):
        model = build(*arguments)
        parameters.extend(map(weakref.ref, model.parameters()))
        return model

    monkeypatch.setattr(models, "build_model", watched)
    swin.train(project.cfg, opts, data=project.data, output=project.output, max_steps=1)
    parameters.clear()  # torch's first optimizer imports a module, which keeps the stack alive
    gc.disable()
    try:
        swin.train(project.cfg, opts, data=project.data, output=project.output, max_steps=4)
        assert parameters and not any(parameter() is not None for parameter in parameters)
    finally:
        gc.enable()


def test_messages_are_true_of_this_run(project):
    summary = project.train(opts=["TRAIN.EPOCHS", 1]).ok().out
    assert "1 epoch, 4 updates" in summary and "JPEG" not in summary
    with pytest.raises(
        swin.InputError, match=r"^the arguments: TEST.TTAX is not a config key, nor"
    ):
        swin.load_config(project.cfg, {"TEST.TTAX": 1})
