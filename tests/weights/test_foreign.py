"""The less common files that transformers, timm and Microsoft's SimMIM code write."""

import dataclasses
import json
import logging

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

import swin
from swin.errors import InputError
from swin.model import SwinTransformer
from tests.support import cli, randomised, relative
from tests.support.models import ARCH
from tests.support.peers import hf_model, timm_model

IMAGES = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
SQUARE = {"height": 64, "width": 64}


def photos():
    rng = np.random.default_rng(0)
    for height, width in rng.integers(50, 160, (16, 2)):
        yield Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))


def assert_same_pixels(ours, processor):
    for photo in photos():
        theirs = processor(photo, return_tensors="pt").pixel_values[0]
        torch.testing.assert_close(ours.transform(photo), theirs, atol=1e-5, rtol=0)


@pytest.fixture
def warnings(caplog, monkeypatch):
    """The package's log records, whatever its calls do to its logger."""
    monkeypatch.setattr(logging.getLogger("swin.formats"), "handlers", [caplog.handler])
    return caplog


def test_microsofts_fine_tuned_simmim_v2_has_no_mask_token(tmp_path):
    model = randomised(SwinTransformer(dataclasses.replace(ARCH, version=2))).eval()
    state = {k.replace("cpb_mlp", "rpe_mlp"): v for k, v in model.state_dict().items()}
    config = {"DATA": {"IMG_SIZE": 64}, "MODEL": {"SWINV2": {"WINDOW_SIZE": ARCH.window_size}}}
    torch.save({"model": state, "config": config}, tmp_path / "theirs.pth")
    assert relative(swin.load_model(tmp_path / "theirs.pth")(IMAGES), model(IMAGES)) < 1e-6


@pytest.mark.parametrize("kind", ["Model", "ForMaskedImageModeling"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_transformers_model_without_a_classifier(tmp_path, images, version, kind):
    config = hf_model(dataclasses.replace(ARCH, version=version), ["a", "b"]).config
    config.encoder_stride = 4 * 2 ** (len(ARCH.depths) - 1)
    family = "Swinv2" if version == 2 else "Swin"
    theirs = randomised(getattr(transformers, family + kind)(config)).eval()
    theirs.save_pretrained(tmp_path)
    ours = swin.load_model(tmp_path, num_classes=3)
    features = theirs.base_model(IMAGES).last_hidden_state.mean(1)
    assert relative(ours.embed(IMAGES), features) < 1e-5
    cli("predict", "--checkpoint", tmp_path, images / "val/red").refused(tmp_path, "--pretrained")


def test_one_output_from_transformers_is_a_number(tmp_path):
    theirs = randomised(hf_model(dataclasses.replace(ARCH, num_classes=1)))
    theirs.save_pretrained(tmp_path)
    photo = next(photos())
    (answer,) = swin.load_predictor(tmp_path).predict([photo])
    expected = theirs(swin.load_model(tmp_path).transform(photo)[None]).logits.item()
    assert list(answer["values"].values()) == [pytest.approx(expected, rel=1e-4)]


def test_a_sharded_folder(tmp_path):
    theirs = randomised(hf_model(ARCH))
    theirs.save_pretrained(tmp_path, max_shard_size="40KB")
    index = tmp_path / "model.safetensors.index.json"
    shards = sorted(tmp_path.glob("model-*"))
    assert len(shards) > 1
    for source in (tmp_path, index):
        assert relative(swin.load_model(source)(IMAGES), theirs(IMAGES).logits) < 1e-5
    with pytest.raises(InputError, match="one shard.*folder"):
        swin.load_model(shards[0])
    shards[1].unlink()
    with pytest.raises(InputError, match=f"missing.*{shards[1].name}"):
        swin.load_model(tmp_path)
    for content in ({}, {"weight_map": {"a": "../other.safetensors"}}, {"weight_map": {"a": 1}}):
        index.write_text(json.dumps(content))
        with pytest.raises(InputError, match="weight_map"):
            swin.load_model(tmp_path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("transformers")
    hf_model(ARCH).save_pretrained(path)
    return path


@pytest.mark.parametrize(
    "family, options",
    [
        ("ViT", {"size": SQUARE}),
        ("ViT", {"size": SQUARE, "do_rescale": False, "image_mean": 120.0, "image_std": 60.0}),
        ("ViT", {"size": SQUARE, "do_normalize": False}),
        ("Bit", {"size": {"shortest_edge": 75}, "crop_size": SQUARE}),
        ("Bit", {"size": {"shortest_edge": 64}, "crop_size": SQUARE}),
        ("DeiT", {"size": {"height": 75, "width": 75}, "crop_size": SQUARE}),
        ("ConvNext", {"size": {"shortest_edge": 64}, "crop_pct": 0.9}),
        ("ConvNext", {"size": {"shortest_edge": 64}}),
    ],
)
def test_our_pixels_are_the_processors(folder, warnings, family, options):
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**options)
    processor.save_pretrained(folder)
    assert_same_pixels(swin.load_model(folder), processor)
    assert not warnings.text


@pytest.mark.parametrize(
    "content, words",
    [
        ({"image_processor_type": "LevitImageProcessor", "size": SQUARE}, "LevitImageProcessor"),
        ({"do_resize": False}, "does not resize"),
        ({"size": {"shortest_edge": 64}}, "keeps each image's shape"),
        ({"size": 96}, "96 x 96"),
        ({"size": 48, "do_center_crop": True, "crop_size": 64}, "pads"),
        ({"size": [70, 90], "do_center_crop": True, "crop_size": 64}, "other fractions"),
    ],
)
def test_what_we_cannot_follow_is_said(folder, warnings, content, words):
    (folder / "preprocessor_config.json").write_text(json.dumps(content))
    swin.load_model(folder)
    assert words in warnings.text


@pytest.mark.parametrize(
    "content", [{"do_center_crop": True}, {"size": "large"}, {"size": {}}, {"rescale_factor": 0}]
)
def test_a_broken_processor_is_refused(folder, content):
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": 1, **content}))
    with pytest.raises(InputError, match="preprocessor_config.json"):
        swin.load_model(folder)


def test_timms_squash_is_followed_by_its_crop(tmp_path):
    theirs = timm_model(ARCH)
    recipe = {"input_size": (3, 64, 64), "crop_mode": "squash", "crop_pct": 0.85}
    recipe.update(interpolation="bicubic", mean=(0.5,) * 3, std=(0.2,) * 3)
    config = {"architecture": "swin", "model_args": {"window_size": 4}, "pretrained_cfg": recipe}
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    ours, transform = swin.load_model(tmp_path), timm.data.create_transform(**recipe)
    for photo in photos():
        torch.testing.assert_close(ours.transform(photo), transform(photo), atol=1e-5, rtol=0)


@pytest.mark.parametrize("squash", [False, True])
@pytest.mark.parametrize("rounding", ["even", "down"])
def test_an_export_gives_our_pixels_up_to_a_crops_rounding(tmp_path, warnings, squash, rounding):
    hf_model(ARCH).save_pretrained(tmp_path)
    opts = {"TEST.CROP_PCT": 0.85, "TEST.CROP_SQUASH": squash, "TEST.CROP_ROUNDING": rounding}
    swin.export(tmp_path, "hf", tmp_path / "out", opts=opts)
    assert not warnings.text
    processor = transformers.BitImageProcessorPil.from_pretrained(tmp_path / "out")
    rounded_down = {**opts, "TEST.CROP_ROUNDING": "down"}
    assert_same_pixels(swin.load_model(tmp_path, opts=rounded_down), processor)
    before, after = swin.load_model(tmp_path, opts=opts), swin.load_model(tmp_path / "out")
    assert all(torch.equal(before.transform(photo), after.transform(photo)) for photo in photos())


@pytest.mark.parametrize("family", ["Swin", "Swinv2"])
def test_a_saved_backbone_of_transformers_gives_its_features(family, tmp_path):
    shape = {"embed_dim": 16, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4}
    config = getattr(transformers, f"{family}Config")(image_size=64, **shape)
    theirs = randomised(getattr(transformers, f"{family}Backbone")(config)).eval()
    theirs.save_pretrained(tmp_path)
    ours = swin.load_model(tmp_path, num_classes=2)
    images = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    features = ours.forward_features(images)[-1].permute(0, 2, 3, 1)
    features = ours.norm(features) if family == "Swin" else features  # A V2 backbone has no norm.
    assert relative(features, theirs(images).feature_maps[-1].permute(0, 2, 3, 1)) < 1e-4
