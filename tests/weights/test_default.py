"""The default weights' repository, as timm's own code saves it, with random values."""

import re
import shlex
import shutil

import pytest
import timm
from PIL import Image

import swin
from tests.support import ROOT, cli, randomised, write_classes
from tests.support.hub import loopback_hub

NAME = swin.load_config("finetune").MODEL.PRETRAINED


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serve the default name. Return timm's model of it, which is narrowed, and the hub's files."""
    model = randomised(timm.create_model(NAME.partition("/")[2], embed_dim=6, depths=(2, 2, 2, 2)))
    saved = tmp_path / "saved"
    timm.models._hub.save_for_hf(model, saved, safe_serialization=True)
    answers = {path.name: path.read_bytes() for path in saved.iterdir()}
    with loopback_hub(NAME, answers, tmp_path / "cache", monkeypatch):
        yield model.eval(), answers


def test_it_predicts_as_timm_does_with_the_names_of_imagenet_22k(hub, images):
    model, _ = hub
    path = min(images.glob("val/red/*"))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    probabilities = model(transform(Image.open(path))[None]).softmax(1)[0]
    probability, index = probabilities.max(0)
    best = cli("predict", "--checkpoint", NAME, path, "--json").json()["predictions"][0]
    names = timm.data.ImageNetInfo("imagenet-21k-goog")
    assert len(probabilities) == 21_841
    assert best["label"] == names.index_to_description(int(index))
    assert best["probability"] == pytest.approx(probability.item(), rel=1e-4)
    cli("predict", "--checkpoint", "timm/absent", path).refused("timm/absent", "hub")


@pytest.mark.slow
def test_finetune_takes_its_model_from_the_hub_and_resumes_without_it(hub, images, tmp_path):
    command = ["train", "--cfg", "finetune", "--data-path", images, "--output", tmp_path]
    command += ["--batch-size", 2, "--max-steps"]
    assert "reset the head for 3 classes" in cli(*command, 1).ok().out
    shutil.rmtree(tmp_path / "cache")
    hub[1].clear()
    assert "after step 1" in cli(*command, 2).ok().out


@pytest.mark.slow
def test_the_readmes_commands_run_as_typed(hub, tmp_path, monkeypatch):
    commands = re.findall(r"^swin (.*finetune.*?)(?:#.*)?$", (ROOT / "README.md").read_text(), re.M)
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "my_photos", 18)
    Image.open(min(tmp_path.glob("my_photos/red/*"))).save("photo.jpg")
    assert [command.split()[0] for command in commands] == ["train", "eval", "predict"]
    trained, _, predicted = (cli(*shlex.split(command)).ok().out for command in commands)
    assert NAME in trained and (tmp_path / "report" / "report.html").is_file()
    assert re.search("red|green|blue", predicted)[0] == "red"
