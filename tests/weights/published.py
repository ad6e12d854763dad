"""Published weights beside transformers. It needs the hub, so pytest collects it only by name."""

import os

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import swin
from tests.support import relative

NAME = "microsoft/swin-tiny-patch4-window7-224"


@pytest.fixture(scope="module")
def theirs():
    assert os.environ["HF_HUB_OFFLINE"] == "0", "set HF_HUB_OFFLINE=0"
    try:
        huggingface_hub.hf_hub_download(NAME, "model.safetensors")
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {type(error).__name__}")
    model = transformers.AutoModelForImageClassification.from_pretrained(NAME).eval()
    return model, transformers.ViTImageProcessorPil.from_pretrained(NAME)


@pytest.mark.parametrize("size", [(500, 375), (224, 224), (97, 311)])
def test_pixels_logits_and_names(theirs, size):
    coarse = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)
    image, (model, processor) = Image.fromarray(coarse).resize(size), theirs
    ours, pixels = swin.load_model(NAME), processor(image, return_tensors="pt").pixel_values
    torch.testing.assert_close(ours.transform(image)[None], pixels, atol=1e-6, rtol=0)
    logits = model(pixels).logits
    assert relative(ours(pixels), logits) < 1e-5
    (best,) = swin.load_predictor(NAME).predict([image], top_k=1)[0]["predictions"]
    assert best["label"] == model.config.id2label[int(logits.argmax())]
