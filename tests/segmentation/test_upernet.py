"""UperNet against transformers' own, in both directions, and against ONNX Runtime."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

import swin
from tests.segmentation.shapes import NAMES, OPTS, scene
from tests.support import randomised, slow

SIZES = [slow((512, 512)), (224, 224), (160, 290)]


def their_model(**options):
    backbone = transformers.SwinConfig(
        embed_dim=8,
        depths=[2, 2, 2, 2],
        num_heads=[1, 2, 2, 4],
        out_features=["stage1", "stage2", "stage3", "stage4"],
    )
    sizes = {"hidden_size": 12, "auxiliary_in_channels": 32, "auxiliary_channels": 10}
    labels = dict(enumerate(["sky", "tree", "wall", "ground"]))
    config = transformers.UperNetConfig(
        backbone_config=backbone, id2label=labels, **{**sizes, **options}
    )
    model = randomised(transformers.UperNetForSemanticSegmentation(config)).eval()
    torch.manual_seed(0)
    for name, statistic in model.named_buffers():
        if name.endswith("running_mean"):
            statistic.normal_(0, 0.3)
        elif name.endswith("running_var"):
            statistic.uniform_(0.3, 2)
    return model


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upernet")
    model = their_model()
    model.save_pretrained(folder)
    return model, folder


@torch.no_grad()
def assert_same_logits(ours, theirs, size):
    images = torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0))
    expected = theirs(images).logits
    assert expected.std() > 0.1
    torch.testing.assert_close(ours(images), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", SIZES)
def test_their_weights_give_their_logits(theirs, size):
    ours = swin.load_model(theirs[1])
    assert ours.classes == ["sky", "tree", "wall", "ground"]
    assert_same_logits(ours, theirs[0], size)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("norm", ["weight", "frozen"])
def test_our_export_gives_our_logits(norm, size, tmp_path):
    shape = {"MODEL.SWIN.DEPTHS": [2] * 4, "MODEL.SWIN.NUM_HEADS": [1, 2, 2, 4]}
    keys = {"MODEL.SWIN.WINDOW_SIZE": 7, "MODEL.NUM_CLASSES": 5, "MODEL.SEG.NORM": norm}
    keys["DATA.ZOOM"] = 1.5
    ours = randomised(swin.build_model(swin.load_config("segment", {**OPTS, **shape, **keys})))
    for name, parameter in ours.named_parameters():
        parameter.data += name.endswith("gain")
    swin.export(ours.eval(), "hf", tmp_path / "hf")
    theirs, found = transformers.AutoModelForSemanticSegmentation.from_pretrained(
        tmp_path / "hf", output_loading_info=True
    )
    assert not any(found.values())
    assert_same_logits(ours, theirs.eval(), size)
    loaded = swin.load_model(tmp_path / "hf")
    assert_same_logits(loaded, theirs, size)
    assert loaded.transform(np.zeros((40, 60, 3), np.uint8)).shape == (3, 60, 90)


def test_the_training_loss_is_theirs(theirs):
    from swin.data.batch import Batch
    from swin.objectives.parts import Task
    from swin.objectives.segmentation import Segmentation

    ours = swin.load_model(theirs[1])
    images, masks = torch.randn(2, 3, 70, 90), torch.randint(4, (2, 70, 90))
    batch = Batch.blank(2, ())._replace(images=images, targets={"masks": masks.short()})
    losses = Segmentation(Task(ours.classes, settings={"MODEL.SEG.LOSS": "ce"}))(
        ours.head, ours.units()[0].run(images, None), batch
    )
    torch.testing.assert_close(losses.mean(), theirs[0](images, labels=masks).loss)


def test_fine_tuning_keeps_a_published_head_and_its_classes_by_name(theirs, scenes, tmp_path):
    opts = {key: value for key, value in OPTS.items() if not key.startswith("MODEL.")}
    opts.update({"TRAIN.BASE_LR": 0, "TRAIN.WARMUP_LR": 0, "MODEL.DEVICE": "cpu"})
    run = swin.train(
        "segment", opts, data=scenes, output=tmp_path, pretrained=theirs[1], max_steps=1
    )
    images = torch.randn(1, 3, 64, 64)
    with torch.no_grad():
        found, expected = swin.load_model(run.last)(images), theirs[0](images).logits
    torch.testing.assert_close(found[:, [0, 2]], expected[:, [3, 1]], atol=1e-4, rtol=0)


def test_another_pyramid_is_refused(tmp_path):
    their_model(pool_scales=[1, 2, 4, 8]).save_pretrained(tmp_path)
    with pytest.raises(swin.InputError, match="pool_scales"):
        swin.load_model(tmp_path)


def test_without_an_auxiliary_head(tmp_path):
    model = their_model(use_auxiliary_head=False)
    model.save_pretrained(tmp_path)
    assert_same_logits(swin.load_model(tmp_path), model, (40, 70))


def test_an_export_predicts_as_its_run(segmenter, tmp_path):
    swin.export(segmenter.best, "hf", tmp_path / "hf")
    image = scene(20)[0]
    masks = [
        swin.load_predictor(w).predict(image)[0]["mask"] for w in (segmenter.best, tmp_path / "hf")
    ]
    assert (masks[0] == masks[1]).all()
    for layout in ("timm", "official", "torchvision"):
        with pytest.raises(swin.InputError, match="segmentation.*hf or onnx"):
            swin.export(segmenter.best, layout, tmp_path / "other.pth")


@pytest.mark.slow
def test_onnx(segmenter, tmp_path):
    swin.export(segmenter.best, "onnx", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    images = torch.randn(3, 3, 32, 32)
    (logits,) = session.run(None, {"images": images.numpy()})
    expected = swin.load_model(segmenter.best)(images).detach()
    torch.testing.assert_close(torch.from_numpy(logits), expected, atol=1e-4, rtol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == NAMES
