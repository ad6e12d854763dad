"""Published weights beside their libraries. This needs the hub, so pytest runs it only by name."""

import os

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

import swin
from tests.support import relative

NAME = "microsoft/swin-tiny-patch4-window7-224"
TIMM_NAME = "swin_tiny_patch4_window7_224.ms_in1k"
SIZES = [(500, 375), (224, 224), (97, 311)]


def download(repository):
    assert os.environ["HF_HUB_OFFLINE"] == "0", "set HF_HUB_OFFLINE=0"
    try:
        huggingface_hub.hf_hub_download(repository, "model.safetensors")
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {type(error).__name__}")


def smooth_image(size):
    coarse = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)
    return Image.fromarray(coarse).resize(size)


@pytest.fixture(scope="module")
def theirs():
    download(NAME)
    model = transformers.AutoModelForImageClassification.from_pretrained(NAME).eval()
    return model, transformers.ViTImageProcessorPil.from_pretrained(NAME)


@pytest.mark.parametrize("size", SIZES)
def test_pixels_logits_and_names(theirs, size):
    image, (model, processor) = smooth_image(size), theirs
    ours, pixels = swin.load_model(NAME), processor(image, return_tensors="pt").pixel_values
    torch.testing.assert_close(ours.transform(image)[None], pixels, atol=1e-6, rtol=0)
    logits = model(pixels).logits
    assert relative(ours(pixels), logits) < 1e-5
    (best,) = swin.load_predictor(NAME).predict([image], top_k=1)[0]["predictions"]
    assert best["label"] == model.config.id2label[int(logits.argmax())]


@pytest.mark.parametrize("size", SIZES)
def test_timms_pixels_logits_and_names(size):
    download(f"timm/{TIMM_NAME}")
    image = smooth_image(size)
    model = timm.create_model(TIMM_NAME, pretrained=True).eval()
    pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None]
    ours = swin.load_model(f"timm/{TIMM_NAME}")
    torch.testing.assert_close(ours.transform(image)[None], pixels, atol=1e-6, rtol=0)
    logits = model(pixels)
    assert relative(ours(pixels), logits) < 1e-5
    (best,) = swin.load_predictor(f"timm/{TIMM_NAME}").predict([image], top_k=1)[0]["predictions"]
    assert best["label"] == timm.data.ImageNetInfo().index_to_description(int(logits.argmax()))
