"""Folds and ensembles use the user's model itself, as a copy's hooks would call the original."""

import pytest
import torch
from PIL import Image
from torch import nn

import swin
from tests.api.test_loss_module import ScaledLoss
from tests.api.test_own_model import stock
from tests.support import assert_equal, randomised


def hooked(cfg):
    model = stock(cfg)
    model.norm.adapter = adapter = nn.Linear(32, 32)
    model.norm.register_forward_hook(lambda module, inputs, output: output + adapter(output))
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(model.blocks()[0].mlp.fc1)
    return model


@pytest.mark.slow
def test_each_fold_is_the_run_that_it_would_be_alone(project):
    given = {"data": project.data / "train", "output": project.output}
    model, loss = hooked(project.cfg), ScaledLoss()
    folds = swin.cross_validate(project.cfg, folds=2, model=model, loss=loss, **given)
    opts = {"DATA.FOLDS": 2, "DATA.FOLD": 1}
    swin.train(project.cfg, opts, model=hooked(project.cfg), loss=ScaledLoss(), **given)
    project.assert_same_run(folds.runs[1].folder.name, "default")
    assert_equal(dict(model.state_dict()), dict(hooked(project.cfg).state_dict()))


def test_an_ensemble_is_the_mean_of_its_members(project, tmp_path):
    model = hooked(project.cfg).eval()
    photo = min(project.data.glob("val/red/*"))
    paths, expected = [tmp_path / "0.pth", tmp_path / "1.pth"], []
    for seed, path in enumerate(paths):
        swin.save(randomised(model, seed), path, classes=["a", "b", "c"])
        expected.append(model(model.transform(Image.open(photo))[None]).softmax(1))
    (result,) = swin.load_predictor(paths, model=hooked(project.cfg)).predict([photo])
    probabilities = [each["probability"] for each in result["predictions"]]
    assert probabilities == pytest.approx(
        torch.cat(expected).mean(0).sort(descending=True).values.tolist(), rel=1e-4
    )
