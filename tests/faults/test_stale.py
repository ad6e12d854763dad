"""A repeated call resumes its run, and one with other code or files is refused."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torchvision import transforms

import swin


@pytest.fixture
def train(project):
    """A function that trains the project's one run up to a step, and returns the step reached."""

    def call(step, opts=(), **given):
        where = {"data": project.data, "output": project.output}
        swin.train(project.cfg, opts, max_steps=step, **where, **given)
        return project.checkpoint()["step"]

    return call


def focal(gamma):
    def loss(outputs, targets):
        losses = F.cross_entropy(outputs, targets, reduction="none")
        return (1 - torch.exp(-losses)) ** gamma * losses

    return loss


def weighted(last):
    return nn.CrossEntropyLoss(torch.tensor([1.0, 1.0, last]), reduction="none")


class Scaled(nn.Module):
    def __init__(self, layer, scale):
        super().__init__()
        self.layer, self.scale = layer, scale

    def forward(self, x):
        return self.layer(x) * self.scale


def scaled(cfg, scale):
    """Return a changed model, whose weights are new random ones at each call."""
    model = swin.build_model(cfg)
    model.reset_classifier(3)
    block = model.layers[0].blocks[0]
    block.mlp = Scaled(block.mlp, scale)
    return model


@pytest.mark.parametrize(
    "argument, build",
    [
        ("loss", lambda cfg, n: focal(n)),
        ("loss", lambda cfg, n: weighted(n)),
        ("transform", lambda cfg, n: transforms.RandomRotation(10 * n)),
        ("transform", lambda cfg, n: transforms.RandomHorizontalFlip(0.4 * n)),
        ("model", scaled),
    ],
)
@pytest.mark.slow
def test_code_of_the_same_name_is_compared_by_its_results(project, train, argument, build):
    train(1, **{argument: build(project.cfg, 1)})
    assert train(2, **{argument: build(project.cfg, 1)}) == 2
    edited = {argument: build(project.cfg, 2)}
    with pytest.raises(swin.InputError, match=f"`{argument}` gives other results"):
        train(2, **edited)
    assert train(3, {"MODEL.RESUME": project.folder() / "last.pth"}, **edited) == 3


def test_a_transform_that_cannot_be_seeded_still_resumes(train):
    def rotate(image):
        return image.rotate(np.random.default_rng().uniform(0, 360))

    train(1, transform=rotate)
    assert train(2, transform=rotate) == 2


def test_a_loss_is_the_same_after_its_parameters_have_learned(train):
    class Tempered(nn.Module):
        def __init__(self, temperature):
            super().__init__()
            self.temperature = nn.Parameter(torch.tensor(temperature))

        def forward(self, outputs, targets):
            return F.cross_entropy(outputs / self.temperature, targets, reduction="none")

    train(1, loss=Tempered(1.0))
    assert train(2, loss=Tempered(0.9)) == 2


def test_a_run_without_fingerprints_resumes(project, train):
    train(1, loss=focal(1))
    content = project.checkpoint()
    del content["run"]["fingerprints"]
    torch.save(content, project.folder() / "last.pth")
    assert train(2, loss=focal(1)) == 2


def test_replaced_pretrained_weights_are_noticed_and_deleted_ones_are_not_needed(
    tiny, train, tmp_path
):
    start = tmp_path / "start.pth"
    swin.save(swin.build_model(tiny), start)
    train(1, pretrained=start)
    assert train(2, pretrained=start) == 2
    swin.save(swin.build_model(tiny), start)
    with pytest.raises(swin.InputError, match="other pretrained weights"):
        train(3, pretrained=start)
    start.unlink()
    assert train(3, pretrained=start) == 3


def test_a_model_from_other_weights_is_noticed_but_the_trained_one_resumes(tiny, train, tmp_path):
    for name in "ab":
        swin.save(swin.build_model(tiny), tmp_path / f"{name}.pth")
    model = swin.load_model(tmp_path / "a.pth", num_classes=3)
    train(1, model=model)
    assert train(2, model=model) == 2
    assert train(3, model=swin.load_model(tmp_path / "a.pth", num_classes=3)) == 3
    with pytest.raises(swin.InputError, match="other pretrained weights"):
        train(4, model=swin.load_model(tmp_path / "b.pth", num_classes=3))


@pytest.mark.parametrize("split, words", [("train", "edited"), ("val", "validation data")])
def test_any_edited_image_is_noticed(project, train, tmp_path, split, words):
    project.data = shutil.copytree(project.data, tmp_path / "data")
    for copy in range(40):  # so that the hashed sample leaves most training images out
        Image.new("RGB", (32, 32), (200, copy, 0)).save(project.data / f"train/red/z{copy}.png")
    train(1)
    edited = sorted(project.data.glob(f"{split}/blue/*"))[1]
    Image.new("RGB", (32, 32)).save(edited)
    with pytest.raises(swin.InputError, match=words):
        train(2)


def test_a_resume_keeps_as_many_checkpoints_as_the_run_did(project, train):
    train(5, {"TRAIN.SAVE_STEPS": 1, "TRAIN.KEEP_CHECKPOINTS": 50})
    train(6)
    assert len(list(project.folder().glob("checkpoints/*"))) == 5
    train(7, {"TRAIN.KEEP_CHECKPOINTS": 1})
    assert len(list(project.folder().glob("checkpoints/*"))) == 1
