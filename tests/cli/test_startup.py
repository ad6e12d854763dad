"""What a short command does not wait for."""

import subprocess
import sys

import timm.data

import swin
from swin.data import imagenet

PREDICT = """
import atexit, gc, sys
from PIL import Image
from swin.cli import run

Image.new("RGB", (40, 30)).save("photo.png")
slow = {"timm", "torchvision", "torch._dynamo"}
atexit.register(lambda: print("imported", slow & set(sys.modules), "collects", gc.isenabled()))
run("predict")
"""


def test_predict_names_imagenets_classes_without_importing_timm_or_the_compiler(tmp_path):
    model = swin.build_model(swin.load_config("quickstart", ["MODEL.NUM_CLASSES", 1000]))
    model.classes = timm.data.ImageNetInfo().label_names()
    model.head.bias.data[9] = 100
    swin.save(model, tmp_path / "model.pth")
    command = [sys.executable, "-c", PREDICT, "--checkpoint", "model.pth", "photo.png"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "ostrich" in printed
    assert printed.endswith("imported set() collects True\n")


def test_the_names_are_those_of_timms_public_interface():
    small, large = map(timm.data.ImageNetInfo, ("imagenet-1k", "imagenet-21k-goog"))
    assert imagenet.synsets(1000) == small.label_names()
    assert imagenet.synsets(21_841)[:9000] == large.label_names()[:9000]
    assert imagenet.readable(large.label_names()) == large.label_descriptions()
