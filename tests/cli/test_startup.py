"""What a short command does not wait for."""

import subprocess
import sys

import timm.data
from PIL import Image

import swin
from swin.data import imagenet
from tests.support import ROOT

PREDICT = """
import atexit, gc, sys
from swin.cli import run

slow = {"timm", "torchvision", "torch._dynamo"}
atexit.register(lambda: print("imported", slow & set(sys.modules), "collects", gc.isenabled()))
run("predict")
"""


def test_predict_names_imagenets_classes_without_importing_timm_or_the_compiler(tmp_path):
    model = swin.build_model(swin.load_config("quickstart", ["MODEL.NUM_CLASSES", 1000]))
    model.classes = timm.data.ImageNetInfo().label_names()
    model.head.bias.data[9] = 100
    weights, photo = tmp_path / "model.pth", tmp_path / "photo.png"
    swin.save(model, weights)
    Image.new("RGB", (40, 30)).save(photo)
    command = [sys.executable, "-c", PREDICT, "--checkpoint", weights, photo]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert "ostrich" in printed
    assert printed.endswith("imported set() collects True\n")


def test_the_names_are_those_of_timms_public_interface():
    small, large = map(timm.data.ImageNetInfo, ("imagenet-1k", "imagenet-21k-goog"))
    assert imagenet.synsets(1000) == small.label_names()
    assert imagenet.synsets(21_841)[:9000] == large.label_names()[:9000]
    assert imagenet.readable(large.label_names()) == large.label_descriptions()
