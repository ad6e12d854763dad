"""What may leave the machine holds no local path and no credential, and names stay text."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import swin

SHAPE = {"MODEL.SWIN.DEPTHS": [2], "MODEL.SWIN.NUM_HEADS": [1]}  # which every format can hold


def files_with(text, folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [path.name for path in files if text.encode() in path.read_bytes()]


def test_no_export_or_saved_model_names_a_local_folder(tiny, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = shutil.copytree(images, tmp_path / "secret/photos")
    swin.save(swin.build_model(swin.load_config(tiny, SHAPE)), "secret/start.pth")
    opts = {**SHAPE, "DATA.VAL": data / "val", "IPU.EXECUTABLE_CACHE": "secret/cache"}
    places = {"output": "secret/runs", "tag": "secret", "pretrained": "secret/start.pth"}
    run = swin.train(tiny, opts, data=data, max_steps=1, **places)
    for format in ("official", "hf", "timm"):
        swin.export(run.last, format, f"public/{format}")
    swin.save(swin.load_model(run.last), "public/saved.pth")
    assert not files_with("secret", Path("public"))
    assert "start.pth" in Path("public/hf/README.md").read_text()


@pytest.mark.slow
def test_an_onnx_file_names_no_installed_package(tiny, tmp_path):
    swin.export(swin.build_model(swin.load_config(tiny, SHAPE)), "onnx", tmp_path / "model.onnx")
    for package in (swin, torch):
        assert not files_with(os.path.dirname(package.__file__), tmp_path)


def test_the_credentials_of_a_url_are_never_stored_and_may_change(
    project, best, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(
        torch.hub, "download_url_to_file", lambda _, to, **__: shutil.copy(best, to)
    )
    for step in (1, 2):
        url = f"https://me:hunter{step}@localhost/best.pth?signature=hunter{step}"
        flags = ["--pretrained", url, "--max-steps", step]
        result = project.train(*flags, opts=["TRAIN.DISTILL.TEACHER", url]).ok()
        assert "hunter" not in result.out + result.err
    assert not files_with("hunter", project.folder())
    assert project.checkpoint()["config"]["MODEL"]["PRETRAINED"] == "https://localhost/best.pth"
    assert (tmp_path / "cache/swin/weights").stat().st_mode & 0o077 == 0


def test_class_names_stay_text_in_a_model_card(tiny, tmp_path):
    markdown_it = pytest.importorskip("markdown_it")
    names = ["<img src=x>", "![p](pixel.png)", "__background__", "a*b*`c`&amp;"]
    model = swin.build_model(swin.load_config(tiny, {**SHAPE, "MODEL.NUM_CLASSES": 4}))
    model.classes = names
    swin.export(model, "hf", tmp_path)
    tokens = markdown_it.MarkdownIt().parse((tmp_path / "README.md").read_text())
    (line,) = [token for token in tokens if "Exported by" in token.content]
    (text,) = line.children
    assert all(name in text.content for name in names)
