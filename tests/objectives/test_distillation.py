import json
import shutil

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import swin
from tests.support import COLOURS, picture, randomised
from tests.support.objectives import PLAIN, assert_plain_loop_agrees, normalised

TEACHER = "TRAIN.DISTILL.TEACHER"
NAMES = ["red", "mauve", "blue", "green"]


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """As timm puts a model on the hub: with its own size, normalisation and order of classes."""
    folder = tmp_path_factory.mktemp("resnet")
    model = timm.create_model("test_resnet", num_classes=4).eval()
    save_file(randomised(model).state_dict(), folder / "model.safetensors")
    recipe = {"input_size": [3, 48, 48], "mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": "test_resnet", "num_classes": 4, "label_names": NAMES}
    (folder / "config.json").write_text(json.dumps({**config, "pretrained_cfg": recipe}))
    return folder, model


def test_the_loss_is_a_plain_loops(tiny, resnet, tmp_path):
    rng, (folder, teacher) = np.random.default_rng(0), resnet
    data = [(np.array(picture(COLOURS[name], rng, (32, 32))), name) for name in [*COLOURS] * 4]
    opts = {**PLAIN, TEACHER: folder, "TRAIN.DISTILL.WEIGHT": 0.7, "TRAIN.DISTILL.TEMPERATURE": 3}
    opts["DATA.COPIES"] = "keep"
    run = swin.train(tiny, opts, data=data, val_data=data, output=tmp_path)

    pixels = torch.from_numpy(np.stack([image for image, _ in data])).permute(0, 3, 1, 2) / 255
    larger = F.interpolate(pixels, 48, mode="bicubic", antialias=True).clamp(0, 1)
    taught = teacher(2 * larger - 1)[:, [2, 3, 0]].detach()

    def loss(model):
        outputs = model(normalised([image for image, _ in data]))
        soft = F.kl_div(
            (outputs / 3).log_softmax(1), (taught / 3).softmax(1), reduction="batchmean"
        )
        hard = F.cross_entropy(outputs, torch.arange(12) % 3, label_smoothing=0.1)
        return 0.7 * 9 * soft + 0.3 * hard

    assert_plain_loop_agrees(run, loss)  # which also finds no weight of the teacher's in the file


def test_a_class_that_the_teacher_lacks_is_refused(project, forty_classes, best):
    project.data = forty_classes
    project.train(opts=[TEACHER, best]).refused("c00", "by name", "blue")


def test_a_resume_knows_the_teacher_by_its_weights(project, best, resnet, tmp_path):
    project.train("--max-steps", 1, opts=[TEACHER, best]).ok()
    project.train(opts=[TEACHER, resnet[0]]).refused("teacher")
    project.train().refused("teacher")
    project.train("--max-steps", 2, opts=[TEACHER, shutil.copy(best, tmp_path / "moved.pth")]).ok()


def test_with_weight_one_a_student_learns_from_unlabelled_images(project, images, best, tmp_path):
    project.data = tmp_path / "unsorted"
    project.data.mkdir()
    for path in images.glob("train/*/*"):
        shutil.copy(path, project.data)
    project.train(opts=[TEACHER, best]).refused("label")
    opts = [TEACHER, best, "TRAIN.DISTILL.WEIGHT", 1, "AUG.AUTO_AUGMENT", "none", "TRAIN.EPOCHS", 8]
    project.train(opts=opts).ok()
    assert swin.evaluate(project.folder() / "last.pth", images)["top1"] > 90
