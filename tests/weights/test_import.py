import argparse
import dataclasses
import functools
import http.server
import shutil
import threading
import types

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from yacs.config import CfgNode

import swin
from tests.support import V2, cli, randomised, relative
from tests.support.models import ARCH
from tests.support.peers import BUILDERS, hf_model, logits_of, timm_model
from tests.support.scores import flat

IMAGES = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
TIMM_NAME = "swin_tiny_patch4_window7_224"


@pytest.mark.parametrize("library", BUILDERS)
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("prefix", ["", "module._orig_mod."])
def test_logits_match_the_library_that_saved_them(tmp_path, tiny, library, version, prefix):
    theirs = randomised(BUILDERS[library](dataclasses.replace(ARCH, version=version)))
    state = {prefix + name: value.clone() for name, value in theirs.state_dict().items()}
    path = tmp_path / ("weights.pth" if prefix else "weights.safetensors")
    torch.save({"state_dict": state}, path) if prefix else save_file(state, path)
    cfg = swin.load_config(tiny, ["DATA.IMG_SIZE", 64, *V2 * (version == 2)])
    assert relative(swin.load_model(path, cfg)(IMAGES), logits_of(theirs, IMAGES)) < 1e-5


@pytest.mark.parametrize("version", [1, 2])
def test_a_saved_folder_brings_its_architecture_names_and_preprocessing(tmp_path, images, version):
    theirs = randomised(
        hf_model(dataclasses.replace(ARCH, version=version), ["red", "blue", "green"])
    )
    processor = transformers.ViTImageProcessorPil(
        size={"height": 64, "width": 64}, image_std=[0.2, 0.3, 0.4]
    )
    theirs.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    path = min(images.glob("val/red/*"))
    expected = (
        theirs(**processor(Image.open(path), return_tensors="pt")).logits.softmax(1)[0].tolist()
    )
    found = cli("predict", "--checkpoint", tmp_path, path, "--json").json()["predictions"]
    assert {p["label"]: p["probability"] for p in found} == pytest.approx(
        dict(zip(["red", "blue", "green"], expected)), abs=1e-5
    )
    assert (
        cli("eval", "--checkpoint", tmp_path, "--data-path", images, "--json").json()["images"]
        == 101
    )


def test_a_url_is_downloaded_once(best, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(
        "swin.formats.files.host", types.SimpleNamespace(cache_folder=lambda: tmp_path)
    )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=best.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            scores = cli("eval", "--checkpoint", f"{url}/best.pth", "--json").json()
            cli("eval", "--checkpoint", f"{url}/absent.pth").refused("404")
        finally:
            server.shutdown()
    assert scores == cli("eval", "--checkpoint", f"{url}/best.pth", "--json").json()
    assert scores == cli("eval", "--checkpoint", best, "--json").json()


NAMES = ["blue", "green", "red"]


@pytest.fixture
def numbered(images, tmp_path):
    """Images whose classes are numbers, on which weights without class names can be scored."""
    for number, name in enumerate(NAMES):
        shutil.copytree(images / "val" / name, tmp_path / f"numbered/{number}")
    return tmp_path / "numbered"


@pytest.mark.parametrize("key", ["model", "state_dict"])
def test_a_pickled_config_opens_and_is_used(best, images, tmp_path, key):
    config = CfgNode({"DATA": {"IMG_SIZE": 32}, "MODEL": {"SWIN": {"WINDOW_SIZE": 4}}})
    state = torch.load(best, weights_only=True)["model"]
    state["layers.0.blocks.1.attn_mask"] = torch.zeros(1)
    torch.save({key: state, "config": config, "classes": NAMES}, tmp_path / "theirs.pth")
    scores = cli(
        "eval", "--checkpoint", tmp_path / "theirs.pth", "--data-path", images, "--json"
    ).json()
    # In batches of another size, for which MKL's products differ in the last bit.
    assert flat(scores) == pytest.approx(flat(cli("eval", "--checkpoint", best, "--json").json()))


def test_timms_training_file_opens(tmp_path):
    theirs = randomised(timm_model(ARCH))
    arguments = argparse.Namespace(img_size=64, model_kwargs={"window_size": 4})
    torch.save(
        {"state_dict": theirs.state_dict(), "args": arguments, "arch": TIMM_NAME},
        tmp_path / "a.pth.tar",
    )
    assert relative(swin.load_model(tmp_path / "a.pth.tar")(IMAGES), theirs(IMAGES)) < 1e-5


class Other:
    pass


def without(key):
    return lambda state: {name: value for name, value in state.items() if name != key}


REFUSALS = {
    "another class": (
        lambda state: {"model": state, "extra": Other()},
        ["Other", "could run code"],
    ),
    "missing key": (
        without("layers.1.blocks.0.norm1.bias"),
        ["lacks", "layers.1.blocks.0.norm1.bias"],
    ),
    "left-over key": (lambda state: {**state, "distil.weight": torch.ones(1)}, ["distil.weight"]),
    "another width": (
        lambda _: timm_model(dataclasses.replace(ARCH, embed_dim=16)).state_dict(),
        ["[16, 3, 4, 4]", "EMBED_DIM"],
    ),
    "another model": (lambda _: torch.nn.Linear(2, 2).state_dict(), ["not a Swin"]),
    "no state dict": (lambda _: [1, 2], ["not a state dict"]),
    "NaN": (
        lambda state: {**state, "norm.bias": state["norm.bias"] * torch.nan},
        ["norm.bias", "NaN"],
    ),
    "truncated": (lambda state: state, ["cut short"]),
}


@pytest.mark.parametrize("kind", REFUSALS)
def test_what_does_not_fit_is_refused_by_name(project, best, numbered, tmp_path, kind):
    change, words = REFUSALS[kind]
    path = tmp_path / "theirs.pth"
    torch.save(change(torch.load(best, weights_only=True)["model"]), path)
    if kind == "truncated":
        path.write_bytes(path.read_bytes()[:-100])
    cli("eval", "--checkpoint", path, "--cfg", project.cfg, "--data-path", numbered).refused(
        path, *words
    )
    project.train("--pretrained", path).refused(path, *words)
    assert not project.output.exists()


def test_bare_weights_need_a_config_and_another_geometry_is_pointed_out(
    project, numbered, tmp_path
):
    path = tmp_path / "theirs.pth"
    torch.save(timm_model(ARCH).state_dict(), path)
    command = ["eval", "--checkpoint", path, "--data-path", numbered]
    cli(*command).refused("--cfg")
    assert (
        "rolls before it pads"
        in cli(*command, "--cfg", project.cfg, "--opts", "DATA.IMG_SIZE", 80).ok().err
    )
