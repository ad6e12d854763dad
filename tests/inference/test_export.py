import dataclasses
import json
import random

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch import nn

import swin
from swin.data.transforms.preprocess import Preprocessing
from swin.errors import InputError, RunError
from swin.formats import FORMATS, differences
from swin.formats import onnx as export_onnx
from swin.formats.base import Exported
from swin.inference.export import write_files
from swin.model import SwinTransformer
from swin.model.architecture import Architecture
from swin.utils.outputs import Outputs
from tests.support import V2, cli, randomised, relative, slow
from tests.support.models import ARCH, random_architecture
from tests.support.peers import BUILDERS, logits_of
from tests.support.scores import flat


def exported(arch, layout, out):
    """Write a random model with the format's writer, which refuses no architecture."""
    model = randomised(SwinTransformer(arch)).eval()
    preprocessing = Preprocessing(
        arch.img_size, arch.in_chans, (0.5,) * arch.in_chans, (0.2,) * arch.in_chans
    )
    model.classes = [f"class {n}" for n in range(arch.num_classes)]
    content = FORMATS[layout].write(Exported(model, preprocessing, {}, {}), out)
    write_files(content, out, Outputs(), "export")
    return model


def in_its_library(arch, layout, path):
    if layout == "hf":
        model, info = transformers.AutoModelForImageClassification.from_pretrained(
            path, output_loading_info=True
        )
        assert not any(info.values())
        return model
    model = BUILDERS[layout](arch)
    model.load_state_dict(torch.load(path, weights_only=True))
    return model


def any_geometry(version, seed):
    rng = random.Random(seed)
    height, stages = rng.choice([16, 24, 30, 32, 40, 48, 64]), rng.randint(1, 3)
    return Architecture(
        version,
        (height, rng.choice([height, height, 32, 56])),
        num_classes=4,
        embed_dim=8,
        depths=(rng.choice([1, 2, 2, 2]) if stages > 1 else 2,) * stages,
        num_heads=(2,) * stages,
        window_size=rng.choice([2, 3, 4, 4]),
        mlp_ratio=rng.choice([2.0, 4.0]),
        qkv_bias=rng.random() < 0.8,
        pretrained_window_sizes=(6,) * stages if version == 2 and rng.random() < 0.3 else (),
    )


@pytest.mark.parametrize("layout", BUILDERS)
@pytest.mark.parametrize("version", [1, 2])
def test_what_is_not_refused_loads_strictly_and_gives_our_logits(tmp_path, layout, version):
    written = 0
    for seed in range(-1, 40):
        arch = (
            any_geometry(version, seed) if seed >= 0 else dataclasses.replace(ARCH, version=version)
        )
        if differences(arch, layout):
            assert seed >= 0
            continue
        ours = exported(arch, layout, tmp_path / f"{seed}.pth")
        images, written = torch.randn(2, 3, *arch.img_size), written + 1
        theirs = in_its_library(arch, layout, tmp_path / f"{seed}.pth")
        assert relative(logits_of(theirs, images), ours(images)) < 1e-5, arch
    assert written >= 10


@pytest.mark.parametrize("layout", ["official", "timm", "torchvision", "hf"])
def test_a_model_that_the_target_cannot_represent_is_refused(project, tmp_path, layout):
    project.train("--max-steps", 1, opts=["MODEL.SWIN.APE", True, "DATA.IMG_SIZE", 40]).ok()
    command = ["export", "--checkpoint", project.folder() / "last.pth", "--format", layout]
    cli(*command, "--out", tmp_path / "out").refused(
        "cannot pad" if layout == "official" else "APE"
    )
    assert not (tmp_path / "out").exists()


# A format that holds only weights, and the config of a kind of model that it can hold
KINDS = {
    "v1": ("timm", "swin_t", "SWIN", {}),
    "v2": ("torchvision", "swin_t", "SWINV2", {"MODEL.TYPE": "swinv2"}),
    "mlp": ("official", "swin_t", "SWIN_MLP", {"MODEL.TYPE": "swin_mlp"}),
    "upernet": ("hf", "segment", "SWIN", {}),
}


@pytest.fixture(params=KINDS)
def model_and_format(request):
    format, cfg, section, opts = KINDS[request.param]
    sizes = {"EMBED_DIM": 8, "DEPTHS": [2, 2, 2], "NUM_HEADS": [1, 1, 1], "WINDOW_SIZE": 4}
    opts = {**opts, **{f"MODEL.{section}.{key}": value for key, value in sizes.items()}}
    opts.update({"DATA.IMG_SIZE": 64, "MODEL.NUM_CLASSES": 3, "MODEL.PRETRAINED": ""})
    return randomised(swin.build_model(swin.load_config(cfg, opts))).eval(), format


def patch_forward(monkeypatch, kind, change):
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **kw: change(forward(*args, **kw)))


def test_code_that_changes_no_result_refuses_no_export(model_and_format, tmp_path, monkeypatch):
    model, format = model_and_format
    swin.save(model, tmp_path / "saved.pth")
    for kind in {type(module) for module in model.modules()} - {nn.ModuleList}:
        patch_forward(monkeypatch, kind, lambda output: output)
    random_state = torch.get_rng_state()
    with torch.autocast("cpu"):
        swin.export(tmp_path / "saved.pth", format, tmp_path / "out.pth")
    assert (tmp_path / "out.pth").exists() and torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("part", ["layers.0.blocks.0.mlp", "layers.0.downsample", "head"])
def test_code_that_changes_a_result_is_refused(model_and_format, tmp_path, monkeypatch, part):
    model, format = model_and_format
    swin.save(model, tmp_path / "saved.pth")
    kind = type(model.get_submodule(part))
    patch_forward(
        monkeypatch, type(model) if kind is nn.Linear else kind, lambda x: x + x * x / 100
    )
    with pytest.raises(InputError, match="edited or patched.*onnx"):
        swin.export(tmp_path / "saved.pth", format, tmp_path / "out.pth")
    assert not (tmp_path / "out.pth").exists()


def test_a_changed_model_is_refused(model_and_format, tmp_path):
    model, format = model_and_format
    model.layers[0].blocks[0].mlp.act = nn.ReLU()
    with pytest.raises(InputError, match="mlp.act.*onnx"):
        swin.export(model, format, tmp_path / "out.pth")


def test_the_official_file_has_microsofts_buffers_and_comes_back(best, images, tmp_path):
    cli("export", "--checkpoint", best, "--format", "official", "--out", tmp_path / "a.pth").ok()
    state = torch.load(tmp_path / "a.pth", weights_only=True)["model"]
    assert [name for name in state if name.endswith("attn_mask")] == ["layers.0.blocks.1.attn_mask"]
    assert state["layers.2.blocks.0.attn.relative_position_index"].shape == (4, 4)
    again = cli("eval", "--checkpoint", tmp_path / "a.pth", "--data-path", images, "--json").json()
    assert flat(again) == pytest.approx(flat(cli("eval", "--checkpoint", best, "--json").json()))
    cli("export", "--checkpoint", best, "--format", "official", "--out", best).refused("checkpoint")


@pytest.mark.parametrize("crops", [True, False])
def test_transformers_preprocesses_an_exported_model_as_we_do(project, images, tmp_path, crops):
    project.train("--max-steps", 4, opts=["DATA.IMG_SIZE", 64, "TEST.CROP", crops]).ok()
    last, out, path = project.folder() / "last.pth", tmp_path / "hf", min(images.glob("val/red/*"))
    cli("export", "--checkpoint", last, "--format", "hf", "--out", out).ok()
    ours, again = (
        cli("predict", "--checkpoint", source, path, "--json").json() for source in (last, out)
    )
    theirs = transformers.pipeline("image-classification", out)(Image.open(path))
    assert again == ours
    assert {p["label"]: p["score"] for p in theirs} == pytest.approx(
        {p["label"]: p["probability"] for p in ours["predictions"]}, abs=1e-3
    )


@pytest.mark.parametrize(
    "opts",
    [
        ["DATA.RESIZE", "pad", "DATA.IMG_SIZE", "32,96"],
        slow([*V2, "DATA.RESIZE", "squash", "MODEL.TASK", "multilabel", "TEST.CALIBRATE", True]),
        slow(["DATA.IMG_SIZE", 64]),
    ],
)
def test_timm_opens_an_exported_folder_and_answers_as_we_do(project, images, tmp_path, opts):
    project.train("--max-steps", 4, opts=opts).ok()
    last, out, path = (
        project.folder() / "last.pth",
        tmp_path / "timm",
        min(images.glob("val/red/*")),
    )
    for _ in range(2):
        assert not cli("export", "--checkpoint", last, "--format", "timm", "--out", out).ok().err
    theirs = timm.create_model(f"local-dir:{out}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    ours = swin.load_model(last)
    assert theirs.pretrained_cfg["label_names"] == ours.classes
    expected = ours(ours.transform(Image.open(path))[None])
    assert relative(theirs(transform(Image.open(path))[None]), expected) < 1e-5
    again = swin.evaluate(out, images)
    assert flat(again) == pytest.approx(flat(swin.evaluate(last)), rel=1e-4)

    card = (out / "README.md").read_text()
    assert f"| macro F1 | {again['macro_f1']:.2f}% " in card and "| Training images | 48 |" in card
    assert "TRAIN.EPOCHS: 2" in card and str(images.parent) not in card


def test_hf_says_that_it_cannot_pad_and_leaves_an_edited_card(best, images, tmp_path):
    pads = ["--opts", "DATA.RESIZE", "pad", "DATA.IMG_SIZE", 64]
    command = ["export", "--checkpoint", best, "--format", "hf", "--out", tmp_path, *pads]
    assert "DATA.RESIZE pad" in cli(*command).ok().err
    assert "DATA.RESIZE pad" in (tmp_path / "README.md").read_text()
    assert flat(swin.evaluate(tmp_path, images)) == pytest.approx(
        flat(swin.evaluate(best, opts=pads[1:]))
    )
    (tmp_path / "README.md").write_text("mine")
    assert "No model card" in cli(*command).ok().out
    assert (tmp_path / "README.md").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["timm", "hf"])
def test_a_non_square_model_is_refused_only_where_the_logits_differ(tmp_path, layout):
    for seed in range(50):
        rng = random.Random(seed)
        size = tuple(rng.sample([16, 20, 24, 36, 40, 48, 64, 96], 2))
        arch = dataclasses.replace(any_geometry(1 + seed % 2, seed), img_size=size)
        images = torch.randn(2, 3, *size)
        ours = exported(arch, layout, tmp_path / f"{seed}.pth")(images)
        try:
            theirs = logits_of(in_its_library(arch, layout, tmp_path / f"{seed}.pth"), images)
        except RuntimeError:
            theirs = -ours
        assert (relative(theirs, ours) < 1e-5) == (not differences(arch, layout)), arch


@pytest.mark.slow
def test_onnx_through_the_command(best, tmp_path):
    cli("export", "--checkpoint", best, "--format", "onnx", "--out", tmp_path / "a.onnx").ok()
    session, images = onnxruntime.InferenceSession(tmp_path / "a.onnx"), torch.randn(5, 3, 32, 32)
    outputs = session.run(["logits", "embeddings"], {"images": images.numpy()})
    logits, embeddings = map(torch.from_numpy, outputs)
    model = swin.load_model(best)
    assert relative(logits, model(images)) < 1e-5 > relative(embeddings, model.embed(images))
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == ["blue", "green", "red"]
    assert json.loads(metadata["preprocessing"])["std"] == [0.229, 0.224, 0.225]


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_onnx_of_a_padded_model_with_random_weights(tmp_path, version):
    arch = dataclasses.replace(
        random_architecture(0),
        version=version,
        img_size=(23, 38),
        depths=(2, 1),
        num_heads=(1, 1),
        window_size=3,
    )
    model, images = (
        exported(arch, "onnx", tmp_path / "a.onnx"),
        torch.randn(4, *arch.boundary_shapes[0]),
    )
    logits = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(
        None, {"images": images.numpy()}
    )[0]
    assert relative(torch.from_numpy(logits), model(images)) < 1e-5


@pytest.mark.slow
def test_a_graph_that_is_right_only_at_batch_1_is_not_written(tmp_path, monkeypatch):
    capture, forward = export_onnx._capture, SwinTransformer.forward

    def faulty(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(
                SwinTransformer, "forward", lambda self, images: forward(self, images).flip(0)
            )
            return capture(*arguments)

    monkeypatch.setattr(export_onnx, "_capture", faulty)
    with pytest.raises(RunError, match="at batch 3"):
        exported(
            dataclasses.replace(ARCH, depths=(1,), num_heads=(1,)), "onnx", tmp_path / "a.onnx"
        )
    assert not list(tmp_path.iterdir())


def test_weights_without_class_names_are_scored_once_they_are_named(project, tmp_path):
    project.train("--max-steps", 1).ok()
    command = ["export", "--checkpoint", project.folder() / "last.pth", "--format"]
    assert not cli(*command, "official", "--out", tmp_path / "whole.pth").ok().err
    bare = tmp_path / "bare.safetensors"
    assert not cli(*command, "official", "--out", bare).ok().err
    scoring = ["eval", "--cfg", project.cfg, "--data-path", project.data, "--checkpoint"]
    cli(*scoring, bare).refused("names no classes", "swin.save")
    named, last = tmp_path / "named.pth", project.folder() / "last.pth"
    swin.save(swin.load_model(bare, project.cfg), named, classes=["blue", "green", "red"])
    assert swin.evaluate(named, project.data) == swin.evaluate(last)
    cli(*scoring, named).refused("Leave out --cfg", "--opts")
    cli(*scoring, bare.rename(tmp_path / "model.onnx")).refused("Give the checkpoint")


@pytest.mark.slow
def test_int8_reports_the_agreement_that_its_file_has(best, images, tmp_path):
    flags = ["--checkpoint", best, "--int8", "--out", tmp_path / "small.onnx"]
    cli("export", *flags, "--format", "timm").refused("--int8", "onnx")
    out = cli("export", *flags, "--format", "onnx").ok().out
    session, model = onnxruntime.InferenceSession(tmp_path / "small.onnx"), swin.load_model(best)
    pixels = torch.stack([model.transform(Image.open(path)) for path in images.glob("val/*/*")])
    found = np.concatenate([session.run(None, {"images": x[None].numpy()})[0] for x in pixels])
    expected = model(pixels).detach().numpy()
    assert 1e-4 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.05
    assert f"answer for {np.mean(found.argmax(1) == expected.argmax(1)):.1%}" in out
    assert "On 101 images" in out and "classes" in session.get_modelmeta().custom_metadata_map


def test_a_replaced_transform_is_not_dropped_silently(best, tmp_path):
    model = swin.load_model(best)
    for transform in (lambda image: image, swin.load_model(best, opts={"DATA.STD": 1}).transform):
        model.transform = transform
        with pytest.raises(swin.InputError, match="del model.transform"):
            swin.save(model, tmp_path / "mine.pth")
    del model.transform
    swin.save(model, tmp_path / "mine.pth")
    assert swin.load_model(tmp_path / "mine.pth").classes == model.classes
