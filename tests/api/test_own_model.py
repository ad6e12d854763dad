"""A user's changed Swin, through the trainer and the other calls."""

import copy
import functools
import os
import signal
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torchvision.datasets import ImageFolder

import swin
from swin.model import BLOCKS
from swin.objectives import OBJECTIVES
from tests.support import SGD, Job, assert_equal, cli, randomised, relative
from tests.support.ipu import IPU
from tests.support.layouts import FOUR_21K, TWO
from tests.support.paths import examples
from tests.support.scores import flat

EMA = ["TRAIN.EMA_DECAY", 0.9, "TRAIN.SAVE_STEPS", 2]


class Normed(nn.Module):
    """A layer, and then a BatchNorm over its channels."""

    def __init__(self, layer, channels):
        super().__init__()
        self.layer = layer
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x):
        return self.norm(self.layer(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def stock(cfg, opts=(), seed=0):
    torch.manual_seed(seed)
    return swin.build_model(swin.load_config(cfg, ["MODEL.NUM_CLASSES", 3, *opts]))


def with_relu(cfg, opts=(), seed=0):
    model = stock(cfg, opts, seed)
    for block in model.blocks():
        block.mlp.act = nn.ReLU()
    return model


def with_batch_norm(cfg, opts=(), seed=0):
    model = with_relu(cfg, opts, seed)
    model.layers[0].downsample = Normed(model.layers[0].downsample, 16)
    model.layers[2].blocks[1].mlp = Normed(model.layers[2].blocks[1].mlp, 32)
    return model


def train(project, model, opts=(), **options):
    return swin.train(
        project.cfg, opts, data=project.data, output=project.output, model=model, **options
    )


def in_ranks(project, make, opts, tag, killed_at, options):
    """Train in one process of a Job. Each rank seeds its model differently."""

    def kill(line):
        if line["step"] == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)

    model = make(project.cfg, seed=int(os.environ["RANK"]))
    run = train(project, model, opts, tag=tag, callbacks=[kill], **options)
    assert_equal(dict(model.state_dict()), torch.load(run.last, weights_only=True)["model"])


def job(project, make, opts, tag="default", ranks=1, killed_at=None, **options):
    main = functools.partial(in_ranks, project, make, opts, tag, killed_at, options)
    return Job(ranks=ranks, main=main).wait()


@pytest.mark.slow
def test_an_unchanged_model_trains_as_the_stock_one(project, reference):
    reference(tag="stock")
    model = stock(project.cfg, ["MODEL.DROP_PATH_RATE", 0.05])  # the run's config has the last word
    run = train(project, model)
    project.assert_same_run("default", "stock")
    assert_equal(dict(model.state_dict()), project.checkpoint()["model"])
    assert model.classes == project.checkpoint()["classes"] and model.drop.rate == 0.05
    cli("eval", "--checkpoint", run.best).refused("model=")


@pytest.mark.slow
def test_a_batch_norm_resumes_to_the_bit_and_needs_its_model(project, tmp_path):
    whole = train(project, with_batch_norm(project.cfg), EMA, tag="whole")
    train(project, with_batch_norm(project.cfg), EMA, max_steps=3)
    model = with_batch_norm(project.cfg, seed=1)
    train(project, model, EMA)
    project.assert_same_run("default", "whole")
    assert model.layers[0].downsample.norm.num_batches_tracked == 8

    fresh = with_batch_norm(project.cfg, seed=2)
    before = copy.deepcopy(fresh.state_dict())
    scores = swin.evaluate(whole.last, model=fresh, report=tmp_path / "report")
    assert_equal(dict(fresh.state_dict()), dict(before))
    assert fresh.training and (tmp_path / "report/report.html").exists()
    assert scores["loss"] == pytest.approx(project.metrics("val")[-1]["loss"])
    photos = ImageFolder(project.data / "val", model.transform)
    logits = model(torch.stack([image for image, _ in photos]))
    loss = F.cross_entropy(logits, torch.tensor(photos.targets))
    assert scores["loss"] == pytest.approx(loss.item(), rel=1e-4)

    train(project, fresh, EMA)  # the run is finished, and still fills the model
    assert_equal(dict(fresh.state_dict()), dict(model.state_dict()))
    project.train(opts=EMA).refused("model=")
    project.train("--resume", whole.last, opts=EMA).refused("model=")


@pytest.mark.slow
@pytest.mark.parametrize("ranks, split", [(1, []), (2, []), (4, TWO)])
def test_a_killed_run_resumes_to_the_bit(project, ranks, split):
    opts = [*EMA, *split, "DATA.BATCH_SIZE", 3, "TRAIN.ACCUMULATION_STEPS", 4 // min(ranks, 2)]
    run = functools.partial(job, project, with_batch_norm, opts, ranks=ranks, pipeline=bool(split))
    run(tag="whole").ok()
    assert run(killed_at=5).code == -signal.SIGKILL
    run().ok()
    project.assert_same_run("default", "whole")
    scores = swin.evaluate(project.folder() / "last.pth", model=with_batch_norm(project.cfg))
    assert scores["loss"] == pytest.approx(project.metrics("val")[-1]["loss"])


def with_other_blocks(cfg, seed=0):
    model = stock(cfg, seed=seed)
    model.layers[0].blocks[0] = nn.Identity()
    block = model.layers[2].blocks[0]  # the 21k mapping cuts it
    original = block.forward
    block.forward = lambda x, keep: original(x, keep) / 2
    return model


@pytest.mark.slow
def test_a_pipeline_keeps_a_block_with_its_own_forward_whole(project):
    opts = [*SGD, "DATA.BATCH_SIZE", 2, "TRAIN.ACCUMULATION_STEPS", 6]
    train(project, with_other_blocks(project.cfg), opts, max_steps=5)
    split = [*opts, *FOUR_21K]
    job(project, with_other_blocks, split, "cut", ranks=4, pipeline=True, max_steps=5).ok()
    project.assert_close_runs("default", "cut")


def test_names_that_all_fit_do_not_make_a_model_stock(project, tmp_path):
    best = train(project, with_relu(project.cfg), max_steps=4).best
    photo = min(project.data.glob("val/red/*"))
    given = ["--checkpoint", best]
    cli("eval", *given).refused("model=", "mlp.act")
    cli("predict", *given, photo).refused("model=")
    cli("export", *given, "--format", "onnx", "--out", tmp_path / "x.onnx").refused("model=")
    project.train(opts=["TRAIN.DISTILL.TEACHER", best], tag="student").refused("model=")
    assert "own model" in project.train("--pretrained", best, "--max-steps", 1, tag="next").ok().err
    with pytest.raises(swin.InputError, match="model="):
        swin.load_model(best)
    for call in (swin.evaluate, lambda _, model: train(project, model)):
        with pytest.raises(swin.InputError, match="mlp.act was ReLU and is now unmodified"):
            call(best, model=stock(project.cfg))
    with pytest.raises(swin.InputError, match="mlp.act is changed .ReLU"):
        swin.export(best, "timm", tmp_path / "timm.pth", model=with_relu(project.cfg))


def test_predictors_share_one_patched_model(project, tmp_path):
    model = with_other_blocks(project.cfg)
    photo = min(project.data.glob("val/red/*"))
    expected, predictors = [], []
    for seed in range(2):
        swin.save(randomised(model, seed), tmp_path / f"{seed}.pth", classes=["a", "b", "c"])
        pixels = model.transform(Image.open(photo))[None]
        expected.append((model.eval()(pixels).softmax(1).max().item(), model.embed(pixels)))
        predictors.append(swin.load_predictor(tmp_path / f"{seed}.pth", model=model))
    randomised(model, 2)
    for predictor, (probability, features) in [*zip(predictors, expected)] * 2:
        top = predictor.predict([photo])[0]["predictions"][0]
        assert top["probability"] == pytest.approx(probability, rel=1e-4)
        assert relative(torch.from_numpy(predictor.embed([photo])), features) < 1e-5
    assert model.head.out_features == 3


@pytest.mark.slow
def test_onnx_holds_the_changes(project, tmp_path):
    import onnxruntime  # not above, as every rank of a Job imports this file

    model = with_batch_norm(project.cfg)
    run = train(project, model)
    swin.export(run.last, "onnx", tmp_path / "own.onnx", model=with_batch_norm(project.cfg))
    images = torch.randn(3, 3, 32, 32)
    session = onnxruntime.InferenceSession(tmp_path / "own.onnx")
    (logits,) = session.run(["logits"], {"images": images.numpy()})
    assert relative(torch.from_numpy(logits), model(images)) < 1e-4


@pytest.mark.slow
def test_frozen_shared_and_added_parameters(project):
    def make():
        model = stock(project.cfg)
        model.layers[0].requires_grad_(False)
        model.layers[1].blocks[1].mlp = model.layers[1].blocks[0].mlp
        model.gain = nn.Parameter(torch.ones(1))
        model.norm.register_forward_hook(lambda _, __, out: out * model.gain)
        return model

    model = make()
    run = train(project, model, [*EMA, "TRAIN.LAYER_DECAY", 0.8], max_steps=4)
    assert_equal(model.layers[0].state_dict(), make().layers[0].state_dict())
    assert model.gain != 1
    trained = {name for name, p in model.named_parameters() if p.requires_grad}
    assert project.checkpoint()["backend"]["optimizer"].keys() == trained
    assert not any(name.startswith("layers.0") for name in trained)
    loss = swin.evaluate(run.last, model=make())["loss"]
    assert loss == pytest.approx(project.metrics("val")[-1]["loss"])
    with pytest.raises(swin.InputError, match="frozen now"):
        train(project, make().requires_grad_(), [*EMA, "TRAIN.LAYER_DECAY", 0.8])


@pytest.mark.slow
def test_a_skipped_update_leaves_the_buffers_alone(project):
    model = with_batch_norm(project.cfg)
    calls = []

    def spoil_the_second(module, inputs, out):
        calls.append(module.training)
        return out * torch.nan if module.training and sum(calls) == 2 else out

    model.patch_embed.register_forward_hook(spoil_the_second)
    train(project, model, max_steps=4)
    assert project.checkpoint()["progress"]["skipped"] == 1
    assert model.layers[0].downsample.norm.num_batches_tracked == 3


@pytest.mark.parametrize("task", ["multilabel", "regression", "simmim"])
@pytest.mark.slow
def test_every_task_trains_saves_and_scores(project, task, tmp_path):
    opts = ["MODEL.TASK", task, *["DATA.MASK_PATCH_SIZE", 8] * (task == "simmim")]
    data = [(image, [label, label == 0, 1 - label % 2]) for image, label in photos_of(project)]
    data = [(image, [float(value > 0) for value in values]) for image, values in data]
    model = with_relu(project.cfg, opts)
    given = {"data": data, "val_data": data[::4], "output": project.output}
    opts += ["DATA.COPIES", "keep"]
    run = swin.train(project.cfg, opts, model=model, max_steps=4, **given)
    swin.save(model, tmp_path / "saved.pth")
    scores = [
        swin.evaluate(path, data[::4], model=with_relu(project.cfg, opts))
        for path in (run.last, tmp_path / "saved.pth")
    ]
    assert scores[0]["loss"] == pytest.approx(run.metrics[-1]["loss"])
    if task == "regression":  # whose loss is in the units of the head
        for each in scores:
            del each["loss"], each["intervals"]["loss"]
    assert flat(scores[1]) == pytest.approx(flat(scores[0]), rel=1e-4)


def photos_of(project):
    return list(ImageFolder(project.data / "train"))


def own_forward(model):
    model.forward = lambda images: 0


def deeper(model):
    model.layers[0].blocks.append(nn.Identity())


def long_head(model):
    model.head = nn.Sequential(nn.Linear(32, 8), nn.Linear(8, 3))


def own_rate(model):
    model.layers[0].blocks[1].drop_path.rate = 0.7


@pytest.mark.parametrize(
    "change, opts, words",
    [
        (lambda model: nn.Sequential(model), [], "Pass its `0`"),
        (lambda model: model.reset_classifier(5), [], r"reset_classifier\(3\)"),
        (lambda model: model.requires_grad_(False), [], "nothing to train"),
        (lambda model: model.head.requires_grad_(False) and None, [], "head of `model` is frozen"),
        (own_forward, [], "forward of one SwinTransformer is replaced"),
        (deeper, [], "nn.Identity"),
        (own_rate, [], "MODEL.DROP_PATH_RATE"),
        (long_head, ["TRAIN.PROBE", "first"], "TRAIN.PROBE"),
        (None, ["DATA.IMG_SIZE", 64], "DATA.IMG_SIZE is 64, but `model` was built with 32"),
        (None, ["MODEL.DROP_RATE", 0.1], "MODEL.DROP_RATE"),
        (None, ["MODEL.PRETRAINED", "other.pth"], "swin.load_model"),
        (None, ["MODEL.TASK", "simmim"], "another task's head"),
        (None, IPU, "swin.register_block"),
    ],
)
def test_refusals_come_before_any_checkpoint(project, poptorch, change, opts, words):
    model = stock(project.cfg)
    model = (change and change(model)) or model
    with pytest.raises(swin.InputError, match=words):
        train(project, model, opts)
    assert not list(project.output.rglob("*.pth"))


@pytest.mark.slow
def test_lora_needs_a_head_that_trains_or_has_been_trained(project, best):
    import peft

    def lora(num_classes, **options):
        model = swin.load_model(best, num_classes=num_classes)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["qkv"], **options))

    with pytest.raises(swin.InputError, match="frozen, but was not trained.*modules_to_save"):
        train(project, lora(3), max_steps=1)
    assert train(project, lora(3, modules_to_save=["head"]), max_steps=1).last.exists()
    assert train(project, lora(None), max_steps=1, tag="trained").last.exists()


def test_a_saved_model_serves_every_command(best, finished, tmp_path):
    path = tmp_path / "saved.pth"
    model = swin.load_model(best)
    swin.save(randomised(copy.deepcopy(model)), path)
    swin.save(model, path)
    data = ["--data-path", finished.data, "--json"]
    photo = min(finished.data.glob("val/red/*"))
    for command in (["eval", *data], ["predict", photo, "--json"]):
        found, expected = (cli(*command, "--checkpoint", own).json() for own in (path, best))
        assert found == expected
    cli("export", "--checkpoint", path, "--format", "timm", "--out", tmp_path / "timm.pth").ok()
    project = copy.copy(finished)
    project.output = tmp_path
    assert "kept 3 of" in project.train("--pretrained", path, "--max-steps", 1).ok().out
    project.train("--resume", path, tag="resumed").refused("--pretrained")


def test_what_save_refuses_and_what_it_marks(best, tmp_path):
    model = swin.load_model(best)
    path = tmp_path / "saved.pth"
    (tmp_path / "notes.txt").write_text("mine")
    for target, classes, words in [
        (best, None, "did not write it"),
        (tmp_path / "notes.txt", None, "did not write it"),
        (path, ["a", "b"], "3 outputs, but `classes` has 2"),
        (path, ["a", "b", "a"], "repeats 'a'"),
        (path, "abc", "is a str"),
    ]:
        with pytest.raises(swin.InputError, match=words):
            swin.save(model, target, classes=classes)
    model.head = nn.Linear(32, 2)
    with pytest.raises(swin.InputError, match="model.classes has 3"):
        swin.save(model, path)
    swin.save(model, path, classes=["no", "yes"])
    assert swin.load_model(path).classes == ["no", "yes"]
    randomised(model).layers[0].blocks[0].attn.scale = 1.0  # no name and no class shows this
    swin.save(model, path, classes=["no", "yes"])
    cli("eval", "--checkpoint", path).refused("model=")


@pytest.mark.slow
def test_the_manuals_examples(project, images, tmp_path, monkeypatch, request):
    import transformers

    small_windows = ["MODEL.SWIN.WINDOW_SIZE", 2]  # transformers cannot shrink a window
    project.train(opts=[*small_windows, "TRAIN.EPOCHS", 6, "AUG.AUTO_AUGMENT", "none"]).ok()
    best = project.folder() / "best.pth"
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").symlink_to(images)
    page = types.ModuleType("extending")
    page.weights = str(best)
    monkeypatch.setitem(sys.modules, "extending", page)
    request.addfinalizer(lambda: (BLOCKS.pop("qk_norm", None), OBJECTIVES.pop("colour", None)))
    torch.manual_seed(0)  # for the examples' fresh heads
    for cell in examples("extending.md"):
        exec(cell, vars(page))

    assert page.scores["top1"] > 80
    pixels = page.pixels
    theirs = transformers.AutoModelForImageClassification.from_pretrained("merged")
    assert relative(theirs(pixels).logits, page.merged(pixels)) < 1e-4
    name = "layers.0.blocks.0.attn.qkv.weight"
    assert not torch.equal(*(m.state_dict()[name] for m in (page.merged, swin.load_model(best))))
    assert theirs.config.id2label[0] == page.photos.classes[0]
    assert swin.evaluate(page.run.best)["top1"] > 80
    losses = [line["loss"] for line in page.colours.metrics if line["split"] == "val"]
    assert losses[-1] < losses[0]
    assert torch.equal(swin.load_model("mine.pth")(pixels), page.model.eval()(pixels))
